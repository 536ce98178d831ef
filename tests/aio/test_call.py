"""asyncio functions in agents, whichever loop the program began with, and the errors for forgetting `aio`."""

import asyncio
import contextlib
import contextvars
import threading

import aiohttp
import aiohttp.web
import anyio
import asyncpg
import httpx
import pytest
import trio
import trio.lowlevel
import uvloop

import m4trix_trio as m
from m4trix_trio import aio
from m4trix_trio.stores import MemoryStore, StoreKey, open_sqlite_store
from m4trix_trio.transports import open_redis_transport
from tests.http.apps import exposed
from tests.kit import Done, Start, Token, finisher, network_of, on


@pytest.fixture(params=["trio", "asyncio", "uvloop"])
def in_agent(request):
    """Runs an async function of `ctx` as an agent, in a program on each kind of loop."""

    def run(logic, **options):
        @on(Start, **options)
        async def subject(ctx):
            await logic(ctx)
            ctx.complete()

        async def main():
            async with network.run() if request.param == "trio" else aio.open(network) as plane:
                await plane.execute(Start())

        network = network_of(subject)
        if request.param == "trio":
            trio.run(main)
        else:
            (asyncio if request.param == "asyncio" else uvloop).run(main())

    return run


def test_results_errors_and_context_variables_cross(in_agent):
    number = contextvars.ContextVar("number")

    async def divided(by):
        await asyncio.sleep(0.001)
        return number.get() / by

    @in_agent
    async def logic(ctx):
        number.set(6)
        assert await aio.call(divided, 2) == 3
        with pytest.raises(ZeroDivisionError):
            await aio.call(divided, 0)


def test_cancellation_crosses_and_waits_for_cleanup(in_agent):
    log = []

    async def lingering():
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.02)
            log.append("cleaned up")

    @in_agent
    async def logic(ctx):
        with trio.move_on_after(0.2) as scope:
            await aio.call(lingering)
        assert (scope.cancelled_caught, log) == (True, ["cleaned up"])
        with trio.move_on_after(0):
            await aio.call(lingering)
        assert log == ["cleaned up"]


def test_a_function_cancelled_from_the_asyncio_side_is_an_ordinary_error(in_agent):
    async def cancels_itself():
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    @in_agent
    async def logic(ctx):
        with pytest.raises(m.InvocationError, match="asyncio side cancelled"):
            await aio.call(cancels_itself)


def test_the_function_reaches_its_context_through_call_trio(in_agent):
    async def work(ctx):
        await aio.call_trio(ctx.emit, Token())
        await aio.call_trio(ctx.flush)
        return len(await aio.call_trio(ctx.history.run))

    @in_agent
    async def logic(ctx):
        assert await aio.call(work, ctx) == 1
        with pytest.raises(m.InvocationError, match=r"aio\.call_trio"):
            await aio.call(ctx.flush)


def test_a_pool_and_a_session_last_from_call_to_call(in_agent, dsn):
    async def fetch(session, url):
        async with session.get(url) as response:
            return await response.text()

    async def begin():
        async def hello(request):
            return aiohttp.web.Response(text="hello")

        await (runner := aiohttp.web.ServerRunner(aiohttp.web.Server(hello))).setup()
        await aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner, aiohttp.ClientSession()

    @in_agent
    async def logic(ctx):
        pool = await aio.call(lambda: asyncpg.create_pool(dsn, min_size=1))
        runner, session = await aio.call(begin)
        with trio.move_on_after(0.05):
            await aio.call(pool.execute, "SELECT pg_sleep(60)")
        assert await aio.call(pool.fetchval, "SELECT $1::int + 1", 1) == 2
        assert await aio.call(fetch, session, f"http://127.0.0.1:{runner.addresses[0][1]}") == "hello"
        for close in pool.close, session.close, runner.cleanup:
            await aio.call(close)


def test_an_asyncio_manager_is_held_by_one_task_and_learns_how_its_block_ended(in_agent):
    seen = []

    @contextlib.asynccontextmanager
    async def manager(fails_after):
        async with anyio.create_task_group():
            try:
                async with asyncio.timeout(fails_after):
                    yield "value"
            except BaseException as error:
                seen.append(failure := error)
            else:
                return
        raise failure

    @in_agent
    async def logic(ctx):
        async with aio.enter(manager, None) as value:
            assert value == "value"
        with pytest.raises(KeyError):
            async with aio.enter(manager, None):
                raise KeyError
        with trio.CancelScope() as scope:
            async with aio.enter(manager, None):
                scope.cancel()
                await trio.sleep_forever()
        with pytest.raises(TimeoutError):
            async with aio.enter(manager, 0.01):
                await trio.sleep_forever()
        assert list(map(type, seen)) == [KeyError, asyncio.CancelledError, TimeoutError]


def test_our_own_loop_ends_with_trio_and_cancels_what_was_left_on_it():
    async def leave_a_task():
        return threading.current_thread(), asyncio.create_task(asyncio.sleep(1000))

    thread, task = trio.run(aio.call, leave_a_task)
    assert (thread.is_alive(), task.cancelled()) == (False, True)


async def with_timeout():
    async with asyncio.timeout(1):
        await trio.lowlevel.checkpoint()


async def in_a_task_group():
    async with asyncio.TaskGroup():
        pass


async def in_a_nursery():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(asyncio.sleep, 0)


@pytest.mark.parametrize(
    "mistake", [lambda: asyncio.sleep(0.01), lambda: asyncio.sleep(0), with_timeout, in_a_task_group, in_a_nursery]
)
def test_awaiting_asyncio_in_an_agent_or_a_tool_names_aio(in_agent, mistake):
    @m.tool
    async def mistaken() -> None:
        """Forgets aio."""
        await mistake()

    for logic in lambda ctx: mistake(), lambda ctx: ctx.tools.execute("mistaken"):
        with pytest.raises(m.RunFailedError, match=r"aio\.call\("):
            in_agent(logic, tools=[mistaken])


async def test_so_does_it_under_invoke():
    @on(Start)
    async def mistaken(ctx):
        await asyncio.sleep(0.01)

    with pytest.raises(m.InvocationError, match=r"aio\.call\("):
        await mistaken.invoke(Start())


def test_so_does_it_in_the_hooks_of_an_app(on_asyncio, caplog):
    async def auth(request):
        await asyncio.sleep(0)

    @contextlib.asynccontextmanager
    async def resources():
        yield [await asyncio.sleep(0)]

    @on_asyncio
    async def main():
        app = exposed(auth=auth)
        async with app.open(), httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            assert (await client.post("http://127.0.0.1/")).status_code == 500
        assert "aio.call(" in caplog.text
        with pytest.raises(m.InvocationError, match=r"aio\.call\("):
            async with exposed(resources=resources).open():
                pass
        with pytest.raises(m.ArgumentError, match="not to both"):
            async with exposed(resources=resources).open(resources=[]):
                pass


def test_calling_the_trio_api_from_asyncio_names_aio(on_asyncio, tmp_path):
    @on_asyncio
    async def main():
        async def enter(manager):
            async with manager:
                pass

        async def each_is_refused(*mistakes):
            for mistake in mistakes:
                with pytest.raises(m.InvocationError, match=r"m4trix_trio\.aio"):
                    await mistake

        network = network_of(finisher)
        await each_is_refused(
            enter(network.run()),
            enter(open_sqlite_store(tmp_path / "db")),
            enter(open_redis_transport("redis://127.0.0.1:1")),
            finisher.invoke(Start()),
            MemoryStore().read_context(StoreKey.of("c")),
        )
        async with aio.open(network, store=open_sqlite_store(tmp_path / "db")) as plane:
            run = await plane.start(Start())
            await each_is_refused(
                plane.trio.execute(Start()),
                plane.trio.history("c").context(),
                plane.trio.store.list_contexts(),
                plane.trio.drain(0),
                run.trio.wait(),
            )
        assert await aio.call_trio(finisher.invoke, Start(1)) == [Done(1)]


async def test_each_side_is_told_when_it_uses_the_others_function():
    with pytest.raises(m.InvocationError, match="for asyncio code"):
        async with aio.open(network_of(finisher)):
            pass
    with pytest.raises(m.InvocationError, match=r"aio\.call\(sleep, \.\.\.\)"):
        await aio.call(asyncio.sleep(1))

    async def nested():
        await aio.call(asyncio.sleep, 0)

    with pytest.raises(m.InvocationError, match="await the function itself"):
        await aio.call(nested)
