"""A real Jupyter kernel, which runs each cell in a task of its own."""

import asyncio

from jupyter_client.manager import start_new_async_kernel

from tests.test_examples import ENVIRONMENT


async def use_notebook(kernel, client):
    async def cell(code):
        printed = []
        reply = await client.execute_interactive(code, output_hook=printed.append, timeout=60, stop_on_error=False)
        if (content := reply["content"])["status"] != "ok":
            return f"{content['ename']}: {content['evalue']}"
        return "".join(each["content"]["text"] for each in printed if each["msg_type"] == "stream").strip()

    await cell("import contextlib, trio\nfrom m4trix_trio import aio\nfrom tests.kit import *")
    assert "aio.open" in await cell("async with network_of(sleeper).run(): pass")
    whole = "async with aio.open(network_of(sleeper)) as p:\n    print((await p.execute(Start(0))).result(Done))"
    assert await cell(whole) == "Done(n=0)"

    await cell("stack = contextlib.AsyncExitStack()")
    await cell("plane = await stack.enter_async_context(aio.open(network_of(sleeper)))")
    await cell("run = await plane.start(Start(1))")
    assert await cell("print((await run.wait()).result(Done))") == "Done(n=1)"

    # The kernel acts on an interrupt only when something else wakes its loop.
    await cell("import tornado.ioloop\ntornado.ioloop.PeriodicCallback(int, 50).start()")
    waiting = asyncio.create_task(cell("await plane.execute(Start(1000))"))
    while not (await asyncio.wait([waiting], timeout=1))[0]:
        await kernel.interrupt_kernel()
    assert waiting.result().startswith(("CancelledError", "KeyboardInterrupt"))
    assert await cell("print(plane.statistics().active_runs, (await plane.execute(Start(0))).status)") == "0 completed"

    assert await cell("await stack.aclose()\nprint(trio.lowlevel.in_trio_run())") == "False"
    assert await cell(whole) == "Done(n=0)"


def test_a_plane_lives_from_cell_to_cell_and_survives_an_interrupt(tmp_path):
    async def main():
        kernel, client = await start_new_async_kernel(env={**ENVIRONMENT, "IPYTHONDIR": str(tmp_path)})
        try:
            await use_notebook(kernel, client)
        finally:
            client.stop_channels()
            await kernel.shutdown_kernel(now=True)

    asyncio.run(main())
