"""G4 and G5: stored first, and read your writes."""

import pytest
import trio

from m4trix_trio import FencedError, RunEndedError, RunFailedError, StoreTimeoutError
from m4trix_trio.stores import MemoryStore, StoreKey
from tests.kit import (
    CANCELLED,
    COMPLETED,
    FAILED,
    Done,
    Note,
    Start,
    Token,
    WaitingStore,
    Work,
    collect,
    failing_on,
    finisher,
    names,
    network_of,
    on,
    sleeper,
    stored,
)


@on(Start)
async def chatty(ctx):
    ctx.emit(Work())
    ctx.emit(Token())
    ctx.emit(Done())


async def test_a_durable_event_is_stored_before_anyone_sees_it(autojump_clock):
    store, checked = WaitingStore(latency=1), []

    async def check(envelope):
        history = await store.inner.read_run(StoreKey.of(envelope.meta.context_id), envelope.meta.run_id)
        checked.append(envelope.meta in [each.meta for each in history])

    @on(Start, Work)
    async def relay(ctx):
        await check(ctx.trigger)
        ctx.emit(Work() if ctx.trigger.name == "start" else Done())

    async with network_of(relay, store=store).run() as plane, plane.stream(Start()) as events:
        async for envelope in events:
            await check(envelope)
    assert checked == [True] * 6


async def test_a_run_has_one_write_at_a_time_which_may_carry_several_events(autojump_clock):
    store = WaitingStore(latency=1)
    async with network_of(chatty, store=store).run() as plane:
        await plane.execute(Start())
    assert store.attempts == [(0, ["start"]), (1, ["work", "done"]), (2, [COMPLETED])]


async def test_a_lost_acknowledgement_stores_the_batch_once(autojump_clock):
    seen = set()

    async def lose_the_first(events):
        if events[0].meta not in seen:
            seen.add(events[0].meta)
            raise ConnectionError

    store = WaitingStore(after=lose_the_first)
    async with network_of(chatty, store=store).run() as plane:
        outcome = await plane.execute(Start(), run_id="mine")
        assert names(await stored(plane, outcome)) == ["start", "work", "done", COMPLETED]
    assert len(store.attempts) == 6


async def test_after_three_attempts_the_run_fails_and_nothing_later_is_delivered(autojump_clock):
    store, read = WaitingStore(latency=0, before=failing_on("work")), []

    async def stream(plane):
        async with plane.stream(Start()) as events:
            async for envelope in events:
                read.append(envelope)

    async with network_of(chatty, store=store).run() as plane:
        with pytest.raises(RunFailedError) as raised:
            await stream(plane)
    assert [time for time, batch in store.attempts if "work" in batch] == pytest.approx([0, 0.01, 0.03])
    assert names(read) == ["start", FAILED]
    assert (raised.value.outcome.kind, raised.value.outcome.event) == ("store-error", None)
    assert isinstance(raised.value.__cause__, OSError)
    assert b"secret" not in read[-1].to_json()


async def test_a_fence_is_not_retried(autojump_clock):
    store = WaitingStore(before=failing_on("work", FencedError()))
    async with network_of(chatty, store=store).run() as plane:
        with pytest.raises(RunFailedError) as raised:
            await plane.execute(Start())
    assert isinstance(raised.value.__cause__, FencedError)
    assert sum("work" in batch for _, batch in store.attempts) == 1


async def test_a_start_or_a_publish_that_cannot_be_stored_says_so(autojump_clock):
    async with network_of(store=WaitingStore(before=failing_on("work"))).run() as plane:
        with pytest.raises(RunFailedError, match="store-error"):
            await plane.start(Work(), context_id="chat")
        assert (await plane.history("chat").context()).events == []
        run = await plane.start(Start())
        with pytest.raises(RunEndedError) as raised:
            await run.publish(Work())
    assert isinstance(raised.value.__cause__, OSError)


async def test_if_only_the_end_cannot_be_stored_the_outcome_stands(autojump_clock, caplog):
    async with network_of(finisher, store=WaitingStore(before=failing_on(COMPLETED))).run() as plane:
        async with plane.stream(Start()) as events:
            assert names(await collect(events)) == ["start", "done", COMPLETED]
        assert names(await stored(plane, events.run)) == ["start", "done"]
        async with events.run.events() as again:
            assert names(await collect(again)) == ["start", "done", COMPLETED]
    assert events.run.outcome.status == "completed"
    assert "its end could not be stored" in caplog.text


async def test_a_replay_gives_the_end_of_a_run_that_stored_nothing(autojump_clock):
    async with network_of(finisher, store=WaitingStore(before=failing_on(CANCELLED))).run() as plane:
        run = await plane.start(Token())
        run.cancel()
        await run.wait()
        async with run.events() as events:
            assert (names(await collect(events)), await stored(plane, run)) == ([CANCELLED], [])


async def test_max_duration_does_not_hurry_the_writes_of_a_run_that_has_ended(autojump_clock):
    async with network_of(finisher, store=WaitingStore(latency=8)).run() as plane:
        outcome = await plane.execute(Start(), max_duration=9)
        assert names(await stored(plane, outcome)) == ["start", "done", COMPLETED]


async def test_an_error_that_a_store_error_replaces_is_logged(autojump_clock, caplog):
    @on(Start)
    async def broken(ctx):
        ctx.emit(Work())
        raise ValueError("the first problem")

    async with network_of(broken, store=WaitingStore(before=failing_on("work"))).run() as plane:
        with pytest.raises(RunFailedError, match="store-error"):
            await plane.execute(Start())
    assert "the first problem" in caplog.text


async def test_cancellation_does_not_interrupt_a_write(autojump_clock):
    async with network_of(sleeper, store=WaitingStore(latency=2)).run() as plane:
        with trio.move_on_after(1):
            await plane.execute(Start(), context_id="chat")
        assert trio.current_time() == 4
        assert names((await plane.history("chat").context()).events) == ["start", CANCELLED]


async def test_each_attempt_has_the_store_timeout(autojump_clock):
    async with network_of(store=WaitingStore(latency=1000), store_timeout=5).run() as plane:
        with pytest.raises(RunFailedError) as raised:
            await plane.execute(Start())
    assert trio.current_time() == pytest.approx(15.03)
    assert isinstance(raised.value.__cause__, StoreTimeoutError)


@pytest.mark.parametrize("hangs_on", ["start", "done", COMPLETED])
async def test_once_the_holder_is_cancelled_all_writes_share_one_deadline(autojump_clock, hangs_on):
    hung = []

    async def hang(events):
        if hung or hangs_on in names(events):
            hung.append(True)
            await trio.sleep_forever()

    async with network_of(finisher, store=WaitingStore(latency=0, before=hang)).run() as plane:
        with trio.move_on_after(3):
            await plane.execute(Start())
    assert 10 <= trio.current_time() < 13.05


async def test_a_subclass_of_the_memory_store_gets_every_append(autojump_clock):
    appended = []

    class Counting(MemoryStore):
        async def append(self, key, events, **conditions):
            appended.extend(names(events))
            return await super().append(key, events, **conditions)

    async with network_of(finisher, store=Counting()).run() as plane:
        await plane.execute(Start())
    assert appended == ["start", "done", COMPLETED]


async def test_history_reads_wait_for_what_the_invocation_emitted(autojump_clock, store):
    seen = []

    @on(Start)
    async def reader(ctx):
        ctx.emit(Note(1))
        ctx.emit(Token())
        seen.append(names(await ctx.history.run()))
        ctx.emit(Note(2))
        seen.append((await ctx.history.latest([Note])).event.decode(Note))
        ctx.emit(Note(3))
        seen.append(len((await ctx.history.context(names=["note"])).events))
        ctx.emit(Done())

    async with network_of(reader, store=store).run() as plane:
        await plane.execute(Start())
    assert seen == [["start", "note"], Note(2), 3]


async def test_a_steady_stream_of_tokens_does_not_hold_up_a_durable_event(autojump_clock):
    rounds = []

    @on(Start)
    async def talker(ctx):
        ctx.emit(Work())
        for n in range(200):
            for _ in range(70):
                ctx.emit(Token())
            rounds.append(n)
            await trio.lowlevel.checkpoint()

    @on(Work)
    async def stopper(ctx):
        ctx.complete()

    async with network_of(talker, stopper, store=WaitingStore(latency=0)).run() as plane:
        await plane.execute(Start())
    assert len(rounds) < 20


async def test_a_cancellation_that_comes_too_late_to_win_still_hurries_the_writes(autojump_clock):
    async def hang(events):
        await trio.sleep(0 if "start" in names(events) else 1000)

    async with network_of(finisher, store=WaitingStore(latency=0, before=hang)).run() as plane:
        await plane.start(Start())
        await plane.drain(1)
    assert trio.current_time() == pytest.approx(11, abs=0.05)


async def test_a_slow_cleanup_does_not_cost_a_cancelled_run_its_stored_end(autojump_clock):
    @on(Start)
    async def tidy(ctx):
        with trio.CancelScope(shield=True):
            await trio.sleep(100)

    async with network_of(tidy, store=WaitingStore()).run() as plane:
        with trio.move_on_after(1):
            await plane.execute(Start(), context_id="chat")
        assert names((await plane.history("chat").context()).events) == ["start", CANCELLED]


async def test_if_the_store_cannot_say_whether_an_id_is_used_the_start_interrupts_nothing(autojump_clock):
    class Unreadable(WaitingStore):
        async def read_run(self, key, run_id):
            raise OSError

    async with network_of(sleeper, store=Unreadable()).run() as plane:
        live = await plane.start(Start(5), context_id="chat")
        with pytest.raises(RunFailedError, match="store-error"):
            await plane.start(Start(), context_id="chat", run_id="mine", on_busy="interrupt")
        assert (await live.wait()).status == "completed"
