"""Turns and endings across planes, mostly on a virtual clock (G25, G26)."""

import msgspec
import pytest
import trio

from m4trix_trio import AgentNetwork, ContextBusyError, agent, event
from tests.kit import CANCELLED, COMPLETED, FAILED, Done, Start, names, on, open_db, quiet, sleeper

from .kit import Process, crash
from .test_resuming import named

CHAT = {"context_id": "chat"}


@on(Start)
async def counter(ctx):
    """Answers with the number of answers that came before."""
    await trio.sleep(ctx.payload.n)
    ctx.emit(Done(names((await ctx.history.context()).events).count("done")))


async def history(plane):
    return [(each.meta.run_id, each.name) for each in (await plane.history("chat").context()).events]


def turn(run_id):
    return [(run_id, name) for name in ("start", "done", COMPLETED)]


def queue(nursery, plane, run_id, seconds=1):
    nursery.start_soon(lambda: plane.execute(Start(seconds), run_id=run_id, on_busy="queue", **CHAT))


@pytest.mark.parametrize("recover", [False, True])
async def test_messages_to_two_planes_are_answered_one_after_the_other(autojump_clock, disk, recover):
    network = named(counter)
    async with Process(disk).running(network, recover) as one, Process(disk).running(network, recover) as other:
        async with trio.open_nursery() as nursery:
            for run_id, plane in zip("abcd", [one, other, other, one], strict=True):
                queue(nursery, plane, run_id)
                await quiet()
        assert await history(one) == [*turn("a"), *turn("b"), *turn("c"), *turn("d")]


async def test_a_burst_of_messages_to_two_planes_on_a_real_database_never_overlaps(db):
    network = named(counter)
    async with open_db(db) as store, open_db(db) as other_store:
        async with network.run(store=store) as one, network.run(store=other_store, recover=True) as other:
            async with trio.open_nursery() as nursery:
                for number in range(12):
                    queue(nursery, (one, other)[number % 2], f"run-{number}", 0)
            events = await history(one)
    assert (len(events), events) == (36, [each for run_id, _ in events[::3] for each in turn(run_id)])


async def test_a_message_just_after_a_deploy_waits_for_the_turn_that_was_handed_over(autojump_clock, disk):
    network = named(counter)
    async with Process(disk).running(network) as old, Process(disk).running(network) as new:
        await old.start(Start(5), run_id="a", **CHAT)
        await old.drain(0)
        assert (await new.execute(Start(), run_id="b", on_busy="queue", **CHAT)).result(Done) == Done(1)
        assert await history(new) == [*turn("a"), *turn("b")]


async def die_in_a_run(disk, network, in_session=False):
    process = Process(disk)
    with process.scope:
        async with process.running(network, recover=False) as plane, plane.open_session("chat", mode="create") as chat:
            stream = chat.stream(Start(99), run_id="a") if in_session else plane.stream(Start(99), run_id="a", **CHAT)
            async with stream:
                await quiet()
                process.kill()
                await quiet()


async def test_a_dead_planes_run_keeps_its_turn_for_a_lease_and_is_then_abandoned(autojump_clock, disk):
    await die_in_a_run(disk, named(counter))
    async with Process(disk).running(named(counter, name="another"), recover=False) as plane:
        with pytest.raises(ContextBusyError):
            await plane.execute(Start(), on_busy="reject", **CHAT)
        await trio.sleep(10)
        await plane.execute(Start(), run_id="b", on_busy="reject", **CHAT)
        assert await history(plane) == [("a", "start"), ("a", FAILED), *turn("b")]
        assert (await (await plane.attach("a", **CHAT)).wait()).kind == "abandoned"


async def test_a_rejected_run_hears_that_its_context_is_busy_even_if_the_store_then_fails(autojump_clock, disk):
    async def fail(keys):
        raise ConnectionError

    await die_in_a_run(disk, network := named(counter))
    async with Process(disk).running(network, recover=False) as plane:
        plane.store.ledger.firsts_in_line = fail
        with pytest.raises(ContextBusyError):
            await plane.execute(Start(), on_busy="reject", **CHAT)


@pytest.mark.parametrize("pause", [0, 9.9, 60])
async def test_a_session_that_is_resumed_after_a_crash_works_once_the_dead_run_is_abandoned(
    autojump_clock, disk, pause
):
    await die_in_a_run(disk, network := named(counter), in_session=True)
    await trio.sleep(pause)
    async with Process(disk).running(network, recover=False) as plane:
        async with plane.open_session("chat", mode="resume") as session:
            for run_id in "bc":
                await session.execute(Start(), run_id=run_id)
        assert await history(plane) == [("a", "start"), ("a", FAILED), *turn("b"), *turn("c")]


async def test_a_run_behind_one_that_no_plane_can_take_says_so_once(autojump_clock, disk, caplog):
    ids = await crash(disk, network := named(counter), Start(99))
    caplog.clear()
    async with Process(disk).running(network, recover=False) as plane:
        async with trio.open_nursery() as nursery:
            queue(nursery, plane, "b")
            await trio.sleep(5)
            assert caplog.messages == []  # its owner may yet be alive
            await trio.sleep(30)
            (message,) = caplog.messages
            assert ("behind run 'run'" in message, "`m4trix cancel`" in message) == (True, True)
            (await plane.attach(**ids)).cancel()
        assert await history(plane) == [("run", "start"), ("run", CANCELLED), *turn("b")]


async def test_a_waiter_that_died_with_a_recovering_plane_holds_up_no_other_plane(autojump_clock, disk):
    network, process = named(counter), Process(disk)
    async with Process(disk).running(network, recover=False) as plane:
        await plane.start(Start(1), run_id="a", **CHAT)
        with process.scope:
            async with process.running(network) as doomed, trio.open_nursery() as nursery:
                queue(nursery, doomed, "b")
                await quiet()
                process.kill()
        with trio.fail_after(30):
            await plane.execute(Start(), run_id="c", on_busy="queue", **CHAT)
        assert await history(plane) == [*turn("a"), *turn("c")]


async def test_a_waiter_that_lost_its_place_joins_again_though_the_line_never_empties(autojump_clock, disk):
    network, process = named(sleeper), Process(disk)
    async with Process(disk).running(network, False) as busy, process.running(network, False) as unlucky:
        async with trio.open_nursery() as nursery:
            await busy.start(Start(40), run_id="a", **CHAT)
            queue(nursery, unlucky, "b")
            await quiet()
            process.cut_off = True
            await trio.sleep(20)
            queue(nursery, busy, "c")
            process.cut_off = False
            await trio.sleep(10)
            queue(nursery, busy, "d")
        assert await history(busy) == [*turn("a"), *turn("c"), *turn("b"), *turn("d")]


async def test_a_cancellation_stored_while_a_run_is_being_abandoned_wins(autojump_clock, disk):
    def cancel_once_taken(work, result):
        if getattr(work, "__name__", "") == "take":
            disk.execute("UPDATE claims SET cancel = 'enough'")

    await die_in_a_run(disk, network := named(counter))
    async with Process(disk, on_commit=cancel_once_taken).running(network, recover=False) as plane:
        await trio.sleep(20)
        assert await history(plane) == [("a", "start"), ("a", CANCELLED)]


async def test_a_run_whose_event_gained_a_required_field_is_listed_with_the_reason_and_can_be_cancelled(
    autojump_clock, disk
):
    @event("start")
    class StricterStart(msgspec.Struct):
        n: int
        currency: str

    @agent(listens_to=StricterStart, id="sleeper")
    async def stricter(ctx):
        ctx.complete()

    ids = await crash(disk, named(sleeper), Start(99))
    network = AgentNetwork.setup(lambda net: net.register_agent(stricter).subscribe("main"), name="test")
    async with Process(disk).running(network) as plane:
        await trio.sleep(20)
        (row,) = [each async for each in plane.runs(status="running")]
        assert ("cannot be recovered here" in row.error, "start" in row.error) == (True, True), row.error
        (run := await plane.attach(**ids)).cancel()
        await trio.sleep(1)
        assert ((await run.wait()).status, disk.unfinished()) == ("cancelled", 0)
