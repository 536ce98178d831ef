import msgspec
import pytest
import trio

from m4trix_trio import ArgumentError, StoredEvent
from m4trix_trio.testing import check_history
from tests.kit import Answer, Ask, Done, Start, Token, Work, network_of, on


@on(Start, emits=[Ask, Token])
async def asker(ctx):
    await ctx.emit_and_await(Ask(), Answer)
    ctx.emit(Token())


@on(Ask, emits=[Answer])
async def server(ctx):
    ctx.emit(Answer())


@on(Token, emits=[Work, Done])
async def closer(ctx):
    ctx.emit(Work())
    ctx.emit(Done())


network = network_of(asker, server, closer)


@pytest.fixture(scope="module")
def two_runs():
    async def play():
        async with network.run() as plane:
            for _ in range(2):
                await plane.execute(Start(), context_id="chat")
            return await plane.history("chat").context()

    return trio.run(play)


def changed(event, name=None, payload=None, channels=None, **meta):
    meta = msgspec.structs.replace(event.meta, **meta)
    return StoredEvent.of(name or event.name, meta, payload or event.payload, channels or event.channels)


def cancelled(end):
    return changed(end, name="m4trix:run.cancelled", payload={"reason": "late"})


def test_sound_runs_have_no_violations_even_unfinished(two_runs):
    assert check_history(two_runs) == check_history(two_runs, network=network) == []
    assert all(check_history(two_runs.events[:length], network=network) == [] for length in range(12))


# The run is: start, ask, answer, work, done, and its end.
@pytest.mark.parametrize(
    ("tamper", "guarantee", "needs_network"),
    [
        (lambda e: [e[0], e[2], e[1], *e[3:]], "G1", False),
        (lambda e: [*e[:2], e[1], *e[2:]], "G4", False),
        (lambda e: [*e, changed(e[5], event_id="another")], "G13", False),
        (lambda e: [*e[:5], changed(e[3], event_id="late"), e[5]], "G13", False),
        (lambda e: [e[0], changed(e[1], depth=5)], "G12", False),
        (lambda e: [*e[:2], changed(e[2], correlation_id=None)], "G11", False),
        (lambda e: [e[0], changed(e[1], principal_id="eve")], "G18", False),
        (lambda e: [*e[:5], changed(e[5], payload={"reason": 1})], "G13", False),
        (lambda e: [*e, changed(e[3], name="m4trix:fold.checkpoint:f@1", event_id="late")], "G13", False),
        (lambda e: [e[0], changed(e[1], channels=["side"])], "G2", True),
        (lambda e: e[1:], "G4", True),
        (lambda e: [*e[:4], e[5]], "G13", True),
        (lambda e: [*e[:4], changed(e[4], agent_id=None, depth=0), cancelled(e[5])], "G13", True),
        (lambda e: [*e[:5], changed(e[5], channels=["main"])], "G13", True),
        (lambda e: [e[0], changed(e[1], name="token")], "G8", True),
        (lambda e: [e[0], changed(e[1], name="work")], "G17", True),
        (lambda e: [e[0], changed(e[2], causation_id=e[0].meta.event_id, depth=1)], "G2", True),
        (lambda e: [changed(e[0], payload={"n": "one"})], "G19", True),
    ],
)
def test_a_tampered_history_shows_the_broken_guarantee(two_runs, tamper, guarantee, needs_network):
    events = tamper(two_runs.events[:6])
    assert guarantee in [each.guarantee for each in check_history(events, network=network)]
    assert (guarantee in [each.guarantee for each in check_history(events)]) != needs_network


@pytest.mark.parametrize("limit", [{"max_events": 4}, {"max_depth": 1}])
def test_a_runs_own_limits_can_be_given(two_runs, limit):
    violation = check_history(two_runs, network=network, **limit)[0]
    assert (violation.guarantee, next(iter(limit)) in str(violation)) == ("G12", True)


async def test_one_run_id_in_two_contexts_is_two_runs():
    async with network.run() as plane:
        for context_id in "xy":
            await plane.execute(Start(), context_id=context_id, run_id="same")
        assert check_history([event for id in "xy" for event in (await plane.history(id).context()).events]) == []


@pytest.mark.parametrize("options", [{"netwrok": network}, {"max_events": 1}, {"network": "mine"}])
def test_an_option_that_would_do_nothing_is_refused(options):
    with pytest.raises(ArgumentError):
        check_history([], **options)
