"""A plane in an asyncio program."""

import asyncio
import contextvars
import inspect
import signal
import threading

import anyio
import pytest
import trio

import m4trix_trio as m
from m4trix_trio import aio
from m4trix_trio.stores import StoreKey, open_sqlite_store
from m4trix_trio.transports import open_redis_transport
from tests.http.kit import performing
from tests.kit import (
    CANCELLED,
    COMPLETED,
    Answer,
    Ask,
    Done,
    Note,
    Start,
    Token,
    Work,
    assert_nothing_left,
    collect,
    finisher,
    names,
    network_of,
    on,
    open_db,
    sleeper,
)


class Lingerer:
    """An agent that never ends by itself, and whose cleanup takes a while."""

    def __init__(self):
        self.began, self.log = asyncio.Event(), []

        @on(Start)
        async def lingerer(ctx):
            try:
                self.run = ctx.trigger.meta
                self.began.set()
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await trio.sleep(0.05)
                self.log.append("cleaned up")

        self.network = network_of(lingerer)

    async def ending(self, plane):
        return (await plane.history(self.run.context_id).context()).events[-1].name


async def read_stream(plane, payload):
    async with plane.stream(payload) as events:
        return await collect(events)


@pytest.mark.parametrize("name", ["Plane", "Run", "History", "Session", "Bridge", "Feed"])
def test_each_wrapper_has_every_public_method_with_the_same_parameters(name):
    original, wrapper = getattr(m, name), getattr(aio, name)
    for attribute, member in vars(original).items():
        if not attribute.startswith("_"):
            twin = getattr(wrapper, attribute)
            if callable(member):
                assert inspect.signature(twin).parameters.keys() == inspect.signature(member).parameters.keys()


def test_it_executes_streams_and_reads_history(on_asyncio):
    @on_asyncio
    async def main():
        async with aio.open(performing(), max_events=10) as plane:
            outcome = await plane.execute(Start(), context_id="c")
            async with plane.stream(Start(), context_id="c", channel="client") as events:
                assert names(await collect(events)) == ["token", "done", COMPLETED]
            assert (outcome.result(Done), events.run.outcome.result(Done)) == (Done(1), Done(2))
            assert names(await plane.history("c", run_id=events.run.id).run()) == ["start", "done", COMPLETED]
            await plane.store.delete_context(StoreKey.of("c"))
            assert (await plane.history("c").latest(Done), plane.run_limits.max_events) == (None, 10)


def test_a_started_run_is_followed_and_answered(on_asyncio):
    @on_asyncio
    async def main():
        async with aio.open(performing()) as plane, plane.subscribe("client") as everything:
            started = await plane.start(Work())
            run = await plane.attach(started.id, context_id=started.context_id)
            async with run.events("client") as events:
                async for each in events:
                    if isinstance(each.payload, Ask):
                        await run.reply(each, Answer(7))
            assert ((await started.wait()).result(Done), (await anext(everything)).payload) == (Done(7), Note(1))


def test_sessions_and_bridges_work(on_asyncio):
    @on_asyncio
    async def main():
        async with aio.open(performing()) as plane:
            async with plane.open_session("s", mode="create") as session:
                await session.execute(Start())
                assert (await read_stream(session, Start()))[-2].payload == Done(2)
            bridge = plane.bridge("client", trigger_events=[Start])
            async with bridge.start(bridge.decode_trigger("{}")) as feed:
                assert [each.name async for batch in feed for each in batch] == ["token", "done", COMPLETED]
            async with bridge.follow(feed.run) as again:
                assert [each.name async for batch in again for each in batch] == ["done", COMPLETED]


def test_a_failure_comes_out_as_itself_with_its_cause(on_asyncio):
    @on(Start)
    async def divider(ctx):
        ctx.emit(Done(1 // 0))

    @on_asyncio
    async def main():
        async with aio.open(network_of(divider)) as plane:
            for failing in plane.execute(Start()), read_stream(plane, Start()):
                with pytest.raises(m.RunFailedError) as raised:
                    await failing
                assert type(raised.value.__cause__) is ZeroDivisionError


@pytest.mark.parametrize("hold", [aio.Plane.execute, read_stream])
@pytest.mark.parametrize("cancellations", [1, 3])
def test_cancelling_the_asyncio_caller_cancels_the_run_and_waits_for_its_cleanup(on_asyncio, hold, cancellations):
    @on_asyncio
    async def main():
        agent = Lingerer()
        async with aio.open(agent.network) as plane:
            caller = asyncio.create_task(hold(plane, Start()))
            await agent.began.wait()
            for _ in range(cancellations):
                caller.cancel()
                await asyncio.sleep(0.001)
            with pytest.raises(asyncio.CancelledError):
                await caller
            assert agent.log == ["cleaned up"]
            assert_nothing_left(plane)
            assert await agent.ending(plane) == CANCELLED


def test_under_a_cancelled_anyio_scope_the_wait_for_cleanup_is_idle(on_asyncio):
    class Counting(asyncio.Task):
        cancellations = 0

        def cancel(self, msg=None):
            self.cancellations += 1
            return super().cancel(msg)

    async def execute(plane, scope):
        with scope:
            await plane.execute(Start())

    @on_asyncio
    async def main():
        agent, scope = Lingerer(), anyio.CancelScope()
        async with aio.open(agent.network) as plane:
            caller = Counting(execute(plane, scope))
            await agent.began.wait()
            scope.cancel()
            await caller
        assert (agent.log, scope.cancelled_caught, caller.cancellations) == (["cleaned up"], True, 1)


def test_whenever_start_is_cancelled_no_run_is_left_going(on_asyncio):
    @on_asyncio
    async def main():
        async with aio.open(network_of(sleeper)) as plane:  # leaving it would wait for such a run
            for turns in range(40):
                caller = asyncio.create_task(plane.start(Start(1000)))
                for _ in range(turns):
                    await asyncio.sleep(0)
                caller.cancel()
                await asyncio.wait([caller])
                if not caller.cancelled():
                    caller.result().cancel()
        assert_nothing_left(plane)


def test_whenever_a_step_of_a_stream_is_cancelled_no_event_is_lost(on_asyncio):
    @on(Start)
    async def talker(ctx):
        for n in range(200):
            ctx.emit(Token(n))
            await trio.lowlevel.checkpoint()
        ctx.complete()

    @on_asyncio
    async def main():
        seen, steps = [], 0
        async with aio.open(network_of(talker)) as plane, plane.stream(Start()) as events:
            while names(seen[-1:]) != [COMPLETED]:
                step, steps = asyncio.ensure_future(anext(events)), steps + 1
                for _ in range(steps % 5):
                    await asyncio.sleep(0)
                step.cancel()
                await asyncio.wait([step])
                seen += [] if step.cancelled() else [step.result()]
        assert ([each.payload.n for each in seen[1:-1]], steps > len(seen)) == (list(range(200)), True)


def test_leaving_the_block_waits_for_runs_and_an_exception_cancels_them(on_asyncio):
    @on_asyncio
    async def main():
        async with aio.open(network_of(sleeper)) as plane:
            run = await plane.start(Start(1))
        assert run.outcome.status == "completed"
        agent = Lingerer()
        with pytest.raises(KeyError):  # noqa: PT012
            async with aio.open(agent.network) as plane:
                await plane.start(Start())
                await agent.began.wait()
                raise KeyError
        assert (agent.log, await agent.ending(plane)) == (["cleaned up"], CANCELLED)
        with pytest.raises(m.PlaneClosedError):
            await plane.execute(Start())


def test_a_timeout_around_the_block_cancels_its_runs_even_as_it_closes(on_asyncio):
    @on_asyncio
    async def main():
        agent = Lingerer()
        with pytest.raises(TimeoutError):  # noqa: PT012
            async with asyncio.timeout(None) as limit, aio.open(agent.network) as plane:
                await plane.start(Start())
                await agent.began.wait()
                limit.reschedule(asyncio.get_running_loop().time() + 0.01)
        assert agent.log == ["cleaned up"]


def test_system_exit_in_an_agent_comes_out_of_the_block(on_asyncio):
    @on(Start)
    async def leaver(ctx):
        await trio.sleep(0.01)
        raise SystemExit(3)

    @on_asyncio
    async def main():
        with pytest.raises(SystemExit):  # noqa: PT012
            async with aio.open(network_of(leaver)) as plane:
                await plane.start(Start())
                await asyncio.Future()
        assert asyncio.current_task().cancelling() == 0


def test_planes_can_overlap_in_any_way_and_follow_each_other(on_asyncio):
    async def use(n):
        for _ in range(n):
            await asyncio.sleep(0)
        for _ in range(3):
            async with aio.open(network_of(finisher)) as plane:
                assert (await plane.execute(Start(n))).result(Done) == Done(n)

    @on_asyncio
    async def main():
        for gap in range(0, 90, 3):
            await asyncio.gather(use(0), use(gap))


def test_each_thread_can_have_a_loop_with_a_plane_and_no_other_may_use_it(on_asyncio):
    async def use(other):
        with pytest.raises(m.InvocationError, match="outside the thread"):
            await other.execute(Start())
        async with aio.open(network_of(finisher)) as plane:
            results.append((await plane.execute(Start(2))).result(Done))

    results = []

    @on_asyncio
    async def main():
        async with aio.open(network_of(finisher)) as plane:
            (thread := threading.Thread(target=asyncio.run, args=[use(plane)])).start()
            results.append((await plane.execute(Start(2))).result(Done))
            thread.join()

    assert results == [Done(2)] * 2


def test_agents_see_the_context_variables_of_the_asyncio_caller(on_asyncio):
    number = contextvars.ContextVar("number")

    @on(Start)
    async def reporter(ctx):
        ctx.emit(Done(number.get()))

    async def run(plane, n):
        number.set(n)
        return (await plane.execute(Start())).result(Done).n

    @on_asyncio
    async def main():
        async with aio.open(network_of(reporter)) as plane:
            assert await asyncio.gather(run(plane, 1), run(plane, 2)) == [1, 2]


def test_it_opens_a_store_and_a_transport_and_hands_a_run_over(on_asyncio, db, redis):
    network = performing(name="aio")

    def opened():
        return aio.open(network, store=open_db(db), transport=open_redis_transport(redis.url), recover=True)

    async def question(run):
        async with run.events() as events:
            async for each in events:
                if each.name == "ask":
                    return each

    @on_asyncio
    async def main():
        async with opened() as plane:
            asked = await question(first := await plane.start(Work()))
            await plane.drain(0)
        async with opened() as plane:
            run = await plane.attach(first.id, context_id=first.context_id)
            await run.reply(asked, Answer(5))
            assert (await run.wait()).result(Done) == Done(5)


def test_a_store_that_cannot_be_opened_raises_its_own_error(on_asyncio, tmp_path):
    (tmp_path / "db").write_text("not a database, by a long way " * 100)

    @on_asyncio
    async def main():
        with pytest.raises(m.StoreFormatError):
            async with aio.open(network_of(finisher), store=open_sqlite_store(tmp_path / "db")):
                pass


def test_the_hosts_handler_of_ctrl_c_stays():
    async def main():
        async with aio.open(network_of(finisher)):
            return signal.getsignal(signal.SIGINT)

    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(main()) is signal.default_int_handler
    loop.close()
