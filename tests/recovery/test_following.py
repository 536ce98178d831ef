"""Readers, handles and subscribers follow a run wherever it goes, on a virtual clock."""

import gc

import pytest
import trio

from m4trix_trio import AgentNetwork, RunCancelledError, RunHandedOverError, SubscriberOverflowError, proxy
from m4trix_trio.runtime import ordering
from m4trix_trio.runtime.run.run import LiveRun
from m4trix_trio.stores.sql.writes import Append
from m4trix_trio.transports import MemoryTransport
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import CANCELLED, COMPLETED, FAILED, Answer, Done, Note, Start, Token, Work, collect, names, on, stored

from .kit import Process, crash


@on(Start)
async def counter(ctx):
    for n in range(ctx.payload.n):
        ctx.emit(Note(n))
        await trio.sleep(1)
    ctx.emit(Done())


@on(Answer)
async def closer(ctx):
    ctx.emit(Done(ctx.payload.n))


def wire(net):
    client = net.create_channel("client").proxy(proxy.sse())
    for each in counter, closer:
        net.register_agent(each).subscribe("main").publish_to(client)
    net.ends_on(Done)


network = AgentNetwork.setup(wire, name="test", ignore_warnings=WARNING_CODES)
IDS = {"run_id": "run", "context_id": "chat"}
with_and_without_transport = pytest.mark.parametrize("new_transport", [lambda: None, MemoryTransport])


def ids(events):
    return [event.event_id for event in events]


async def own(process, payload, task_status, **options):
    with process.scope:
        async with process.running(network, **options) as plane:
            task_status.started(await plane.start(payload, **IDS))
            await trio.sleep_forever()


async def unload(plane, disk):
    """Make the plane's runs leave it, with no owner and no time at which they are due."""
    disk.execute("UPDATE claims SET owner = '', due = NULL")
    for run in plane._services.table.live_runs():
        run.hand_over_or_cancel("unloaded")
    await trio.sleep(1)


@with_and_without_transport
@pytest.mark.parametrize(("recover", "end"), [(True, COMPLETED), (False, FAILED)])
async def test_a_reader_outlives_the_owner(autojump_clock, disk, new_transport, recover, end):
    options, owner = {"recover": recover, "transport": new_transport()}, Process(disk)
    async with trio.open_nursery() as nursery, Process(disk).running(network, **options) as plane:
        await nursery.start(lambda task_status: own(owner, Start(8), task_status, **options))
        run = await plane.attach(**IDS)
        async with run.events() as events:
            seen = [await anext(events) for _ in range(4)]
            owner.kill()
            seen += await collect(events)
        assert (ids(seen), seen[-1].name) == (ids(await stored(plane, run)), end)
        assert run.outcome.kind == (None if recover else "abandoned")


@with_and_without_transport
async def test_the_first_feed_goes_on_after_a_takeover(autojump_clock, disk, new_transport):
    frozen, transport, seen = Process(disk), new_transport(), []
    async with frozen.running(network, transport=transport) as plane:
        async with plane.bridge("client", trigger_events=[Start, Work]).start(Work(), **IDS) as feed:
            frozen.cut_off = True
            async with Process(disk).running(network, transport=transport) as other:
                await trio.sleep(30)
                frozen.cut_off = False
                await (await other.attach(**IDS)).publish(Start(3))
                seen = [event.name async for batch in feed for event in batch]
    assert seen == ["note", "note", "note", "done", COMPLETED]


@pytest.mark.parametrize("busy_for", [0, 60], ids=["waiting", "slow"])
async def test_a_reader_gets_every_token_of_a_run_that_its_own_plane_takes_over(autojump_clock, disk, busy_for):
    @on(Start)
    async def talker(ctx):
        ctx.emit(Note())
        if ctx.attempt == 1:
            await trio.sleep_forever()
        ctx.emit(Token())
        ctx.emit(Done())

    def wire(net):
        net.register_agent(talker).subscribe("main").publish_to("main")
        net.ends_on(Done)

    talking = AgentNetwork.setup(wire, name="test", ignore_warnings=WARNING_CODES)
    await crash(disk, talking, Start())
    async with Process(disk).running(talking) as plane, (await plane.attach(**IDS)).events() as events:
        await trio.sleep(busy_for)
        seen = await collect(events)
    assert names(seen) == ["start", "note", "token", "done", COMPLETED]


@pytest.mark.parametrize("how", ["publish", "cancel"])
async def test_handles_let_go_of_an_unloaded_run_and_find_it_again(autojump_clock, disk, how):
    seen, beats, outcomes = [], [], []

    async def read(feed):
        while not seen or not seen[-1].ends_run:
            beats.append(batch := await feed.next_within(0.05))
            seen.extend(batch)

    async def wait(run):
        outcomes.append(await run.wait())

    async with Process(disk).running(network) as plane:
        bridge = plane.bridge("client", trigger_events=[Work])
        async with bridge.start(Work(), run_id=f"unloaded-{how}") as feed, trio.open_nursery() as nursery:
            nursery.start_soon(read, feed)
            nursery.start_soon(wait, run := feed.run)
            await run.publish(Note(), channel="client")
            await unload(plane, disk)
            beats.clear()
            await trio.sleep(5)
            gc.collect()
            assert [each for each in gc.get_objects() if type(each) is LiveRun and each.spec.id == run.id] == []
            assert (plane.statistics().active_runs, len(beats) > 90) == (0, True)
            await run.publish(Answer(7)) if how == "publish" else run.cancel()
    assert [event.name for event in seen] == (["note", "done", COMPLETED] if how == "publish" else ["note", CANCELLED])
    assert outcomes == [run.outcome]


async def test_many_readers_of_runs_with_no_owner_share_one_look_until_the_plane_closes(autojump_clock, disk):
    async def read(run):
        with pytest.raises(RunHandedOverError):
            async with run.events() as events:
                await collect(events)

    async def calls_in_ten_seconds():
        before = process.half_calls
        await trio.sleep(10)
        return (process.half_calls - before) // 2

    process = Process(disk)
    async with trio.open_nursery() as nursery, process.running(network) as plane:
        runs = [await plane.start(Work()) for _ in range(100)]
        await unload(plane, disk)
        idle = await calls_in_ten_seconds()
        for run in runs:
            nursery.start_soon(read, run)
        await trio.sleep(2)
        assert await calls_in_ten_seconds() - idle < 55


async def test_a_cancellation_that_meets_a_stale_copy_reaches_the_new_owner(autojump_clock, disk):
    frozen = Process(disk)
    async with frozen.running(network) as plane:
        run = await plane.start(Work())
        frozen.cut_off = True
        async with Process(disk).running(network):
            await trio.sleep(30)
            frozen.cut_off = False
            run.cancel("enough")
            assert (await run.wait()).reason == "enough"


@pytest.mark.parametrize("was_stored", [True, False])
async def test_a_publish_that_meets_a_takeover_is_stored_once(autojump_clock, disk, was_stored):
    async def freeze(work, urgent=False):
        if not isinstance(work, Append):
            return await frozen.read(work)
        del frozen.write
        if was_stored:
            await frozen.write(work)
        frozen.cut_off = True
        await trio.sleep(4)
        frozen.cut_off = False
        raise ConnectionError("the answer was lost")

    frozen, options = Process(disk), {"transport": MemoryTransport(), "lease": 1}
    async with frozen.running(network, **options) as plane, Process(disk).running(network, **options) as other:
        run = await plane.start(Work())
        frozen.write = freeze
        await run.publish(Note())
        await trio.sleep(1)
        assert (names(await stored(plane, run)), other.statistics().active_runs) == (["work", "note"], 1)


async def test_a_client_that_reads_through_the_store_holds_off_the_reconnect_window(autojump_clock, disk):
    async with Process(disk).running(network, False) as owner, Process(disk).running(network, False) as other:
        async with owner.bridge("client", trigger_events=[Work], reconnect_window=5).start(Work(), **IDS) as first:
            pass
        async with other.bridge("client").follow(await other.attach(**IDS)) as feed:
            assert (await feed.next_within(30), first.run.outcome) == ([], None)
        with trio.fail_after(15):
            assert (await first.run.wait()).reason == "client-abort"


async def test_a_request_that_is_queued_in_another_plane_can_be_repeated_and_cancelled(autojump_clock, disk):
    told, seen = [], []

    async def while_queued(*ids):
        told.append(ids)

    async def request(plane, run_id):
        options = {"context_id": "chat", "run_id": run_id, "on_busy": "queue", "while_queued": while_queued}
        async with plane.bridge("client", trigger_events=[Start]).start_once(Start(1), cause="a", **options) as feed:
            seen.append([event.id async for batch in feed for event in batch])

    async def be_cancelled(plane):
        with pytest.raises(RunCancelledError, match="enough"):
            await request(plane, "third")

    async with Process(disk).running(network, False) as one, Process(disk).running(network, False) as other:
        first = await one.start(Work(), context_id="chat", on_busy="queue")
        async with trio.open_nursery() as nursery:
            for job in (request, one, "second"), (request, other, "second"), (be_cancelled, one):
                nursery.start_soon(*job)
                await trio.sleep(1)
            assert told == [("chat", "second"), ("chat", "second"), ("chat", "third")]
            await other.bridge("client").cancel_by_id("third", "enough", context_id="chat")
            first.cancel()
    assert (len(seen[0]), seen[1]) == (3, seen[0])


class Delaying(MemoryTransport):
    """Keeps back the events of the first plane that sends any, while `is_holding`."""

    def __init__(self):
        super().__init__()
        self.is_holding, self.held, self.first = False, [], None

    def publish(self, message):
        self.first = self.first or message.sender
        if self.is_holding and message.sender == self.first:
            self.held.append(message)
        else:
            super().publish(message)

    def thaw(self):
        for message in self.held:
            super().publish(message)


async def gather(events):
    seen = []
    with trio.move_on_after(60):
        async for event in events:
            seen.append(event)
    return seen


@pytest.mark.parametrize("recover", [True, False])
@pytest.mark.parametrize(("heard_for", "dies_after"), [(0, 3.5), (1.5, 2), (1.5, 9)])
async def test_a_subscriber_gets_what_an_owner_never_sent_and_not_what_it_sends_late(
    autojump_clock, disk, recover, heard_for, dies_after
):
    transport, owner = Delaying(), Process(disk)
    options = {"recover": recover, "transport": transport}
    async with trio.open_nursery() as nursery, Process(disk).running(network, **options) as plane:
        async with plane.subscribe("client") as events:
            transport.is_holding = not heard_for
            run = await nursery.start(lambda task_status: own(owner, Start(6), task_status, **options))
            await trio.sleep(heard_for)
            transport.is_holding = True
            await trio.sleep(dies_after)
            owner.kill()
            seen = await gather(events)
            transport.thaw()
            assert (ids(seen), await gather(events)) == (ids(await stored(plane, run))[1:], [])
    assert transport.held


async def test_a_subscriber_that_has_forgotten_a_run_gets_an_error_and_no_repeat(autojump_clock, disk, monkeypatch):
    monkeypatch.setattr(ordering, "REMEMBERED_RUNS", 1)
    async with Process(disk).running(network, transport=MemoryTransport()) as plane, plane.subscribe("main") as events:
        first, second = await plane.start(Work()), await plane.start(Work())
        await unload(plane, disk)
        await first.publish(Answer())
        second.cancel()
        assert names([await anext(events), await anext(events)]) == ["work", "work"]
        with pytest.raises(SubscriberOverflowError, match="subscribe again"):
            await anext(events)
