"""One plane reaches another's runs. `tests/servers` does the same with processes, PostgreSQL and Redis."""

from contextlib import asynccontextmanager

import pytest
import trio

from m4trix_trio import (
    EventValidationError,
    PlaneClosedError,
    Principal,
    ReplyTimeoutError,
    RunEndedError,
    RunLimitExceededError,
    RunUnavailableError,
    TransportError,
    UnknownRunError,
)
from m4trix_trio.transports import MemoryTransport
from tests.http.kit import performing
from tests.kit import (
    CANCELLED,
    COMPLETED,
    Answer,
    Ask,
    Bag,
    Done,
    Note,
    Start,
    Token,
    WaitingStore,
    Work,
    assert_nothing_left,
    collect,
    names,
    network_of,
    on,
    quiet,
    stored,
)


class Cuttable(MemoryTransport):
    """Drops what is sent by the planes whose ids begin with `cut`."""

    cut, sent = None, 0

    def send(self, network, address, data):
        self.sent += len(data)
        if self.cut is None or not data[2:].lstrip(b" ").startswith(self.cut):
            super().send(network, address, data)


@on(Ask)
async def answerer(ctx):
    await trio.sleep(ctx.payload.n)
    for payload in Token(), Answer(1), Answer(2):
        ctx.emit(payload)


@asynccontextmanager
async def planes(network=None, other=None, **options):
    network = network or network_of(answerer)
    shared = {"store": WaitingStore(), "transport": Cuttable()}
    async with network.run(**shared, **options) as owner, (other or network).run(**shared) as other:
        other.transport = shared["transport"]
        yield owner, other
        await owner.drain(0)
        await quiet()
        assert_nothing_left(owner)
        assert not owner._services.others.link._served


def ids(run):
    return {"run_id": run.id, "context_id": run.context_id}


async def test_another_plane_reads_asks_and_waits_as_the_owner_would(autojump_clock):
    async with planes() as (owner, other):
        run = await owner.start(Start())
        far = await other.attach(**ids(run))
        async with far.events() as events:
            reply = await other.publish_and_await(Ask(20), Answer, where=lambda e: e.payload.n == 2, **ids(run))
            await far.publish(Done(7))
            assert names(await collect(events)) == ["start", "ask", "token", "answer", "answer", "done", COMPLETED]
        assert (reply.payload, (await far.wait()).result(Done)) == (Answer(2), Done(7))
        with pytest.raises(RunEndedError):
            await other.publish(Note(), **ids(run))


async def test_a_cancellation_reaches_the_owner_and_ends_a_far_request(autojump_clock):
    async with planes() as (owner, other), trio.open_nursery() as nursery:
        run = await owner.start(Start())
        far = await other.attach(**ids(run))
        with pytest.raises(ReplyTimeoutError):
            await far.publish_and_await(Ask(100), Answer, timeout=1)

        async def ask():
            with pytest.raises(RunEndedError):
                await far.publish_and_await(Ask(), Answer)

        nursery.start_soon(ask)
        await quiet()
        far.cancel("enough")
        assert (await far.wait()).reason == (await run.wait()).reason == "enough"


async def test_the_owner_applies_its_own_checks_and_limits_and_reports_the_refusal(autojump_clock):
    strict = network_of(answerer, max_event_bytes=50, max_events=3)
    async with planes(strict, other=network_of(answerer)) as (owner, other):
        run = await owner.start(Start(), principal=(ada := Principal("ada")))
        for principal in None, Principal("bob"):
            with pytest.raises(UnknownRunError):
                await other.publish(Note(), principal=principal, **ids(run))
        far = await other.attach(principal=ada, **ids(run))
        with pytest.raises(EventValidationError, match="max_event_bytes=50") as refusal:
            await far.publish(Bag("x" * 100))
        assert (refusal.value.event_name, refusal.value.issues[0].path) == ("bag", "$")
        await far.publish(Note())
        await far.publish(Note())
        with pytest.raises(RunLimitExceededError) as breach:
            await far.publish(Note())
        assert (breach.value.limit, breach.value.max, (await far.wait()).limit) == ("events", 3, "events")


async def test_a_far_publish_waits_for_room_and_cancelled_meanwhile_has_published_nothing(autojump_clock):
    async with planes(capacity=1) as (owner, other):
        run = await owner.start(Ask(100))
        await other.publish(Ask(1), **ids(run))
        with trio.move_on_after(50):
            await other.publish(Ask(2), **ids(run))
        await other.publish(Ask(3), **ids(run))
        assert [each.payload["n"] for each in await stored(owner, run) if each.name == "ask"] == [100, 1, 3]


async def test_an_owner_that_stops_answering_gives_a_clear_error_in_bounded_time(autojump_clock, caplog):
    async with planes() as (owner, other):
        run = await owner.start(Start())
        far = await other.attach(**ids(run))
        async with far.events() as events:
            assert (await anext(events)).name == "start"
            other.transport.cut = owner._subscriptions.plane_id.encode()
            with trio.fail_after(7), pytest.raises(RunUnavailableError, match="stopped answering"):
                await anext(events)
        for call in far.wait, lambda: far.publish(Note()):
            with trio.fail_after(7), pytest.raises(RunUnavailableError, match="no plane that is running it"):
                await call()
        far.cancel()
        await trio.sleep(7)
        assert ("could not cancel" in caplog.text, owner.statistics().subscribers) == (True, 0)
        other.transport.cut = None
        await far.publish(Done())


async def test_a_dead_transport_is_not_taken_for_a_dead_owner_and_a_wait_finds_the_end_in_history(autojump_clock):
    async def end_unheard():
        await trio.sleep(1)
        other.transport.cut = b""
        await runs[0].publish(Done(3))

    async with planes() as (owner, other), trio.open_nursery() as nursery:
        runs = [await owner.start(Start()) for _ in range(2)]
        ending, going = [await other.attach(**ids(run)) for run in runs]
        async with going.events(after=(await stored(owner, going))[0]) as events:
            nursery.start_soon(end_unheard)
            assert (await ending.wait()).result(Done) == Done(3)
            for call in lambda: anext(events), lambda: going.publish(Note()):
                with pytest.raises(TransportError, match="out of reach"):
                    await call()
        await trio.sleep(10)


async def test_far_readers_share_one_copy_of_each_event_whenever_they_join(autojump_clock):
    async def read(delay):
        await trio.sleep(delay)
        async with (await other.attach(**ids(run))).events() as events:
            assert names(await collect(events)) == ["start", *["bag"] * 10, "done", COMPLETED]

    async with planes() as (owner, other), trio.open_nursery() as nursery:
        run = await owner.start(Start())
        for n in range(30):
            nursery.start_soon(read, n * 0.0005)
        for payload in *[Bag("x" * 100_000)] * 10, Done():
            await run.publish(payload)
    assert other.transport.sent < 1_100_000


async def test_a_far_reader_keeps_a_bridges_run_from_being_cancelled(autojump_clock):
    async with planes(performing()) as (owner, other):
        near, far = (plane.bridge("client", trigger_events=[Work], reconnect_window=2) for plane in (owner, other))
        async with near.start(Work()) as feed:
            run = feed.run
        async with far.follow(await other.attach(**ids(run))):
            await trio.sleep(20)
            assert run.outcome is None
        assert ((await run.wait()).reason, round(trio.current_time())) == ("client-abort", 22)


async def test_a_far_reader_gets_the_end_of_a_cancelled_plane_and_an_error_when_its_own_closes(autojump_clock):
    network, shared = network_of(answerer), {"store": WaitingStore(), "transport": MemoryTransport()}

    async def own(task_status):
        with trio.move_on_after(10):
            async with network.run(**shared) as owner:
                task_status.started(await owner.start(Start()))

    async def wait(far):
        with pytest.raises(PlaneClosedError):
            await far.wait()

    async with trio.open_nursery() as nursery:
        run = await nursery.start(own)
        async with network.run(**shared) as brief:
            nursery.start_soon(wait, await brief.attach(**ids(run)))
            await quiet()
        async with network.run(**shared) as other, (await other.attach(**ids(run))).events() as events:
            assert names(await collect(events)) == ["start", CANCELLED]
