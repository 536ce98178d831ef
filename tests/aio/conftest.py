import asyncio
import threading

import pytest
import uvloop


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def on_asyncio(request):
    """Runs an async function at once, and fails if it leaves a task or a thread, or makes the loop log an error."""

    async def checked(main):
        logged, threads = [], set(threading.enumerate())
        asyncio.get_running_loop().set_exception_handler(lambda _, report: logged.append(report))
        async with asyncio.timeout(60):
            await main()
        left = asyncio.all_tasks() - {asyncio.current_task()}
        assert (left, set(threading.enumerate()) - threads, logged) == (set(), set(), [])

    def run(main):
        with asyncio.Runner(loop_factory=request.param) as runner:
            runner.run(checked(main))

    return run
