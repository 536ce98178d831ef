import collections
import dataclasses

import attrs
import msgspec
import pytest
import trio

from m4trix_trio import (
    AgentFactory,
    AgentNetwork,
    ArgumentError,
    ContextFold,
    ContextFoldDefinitionError,
    ContextView,
    FoldCacheOptions,
    FoldDecodeError,
    FoldReadError,
    NetworkWiringError,
    Principal,
    RunCompleted,
    RunFailedError,
    event,
)
from m4trix_trio.stores import MemoryStore, StoreKey
from tests.kit import Done, Note, Start, Token, Work, on

from .kit import notes_fold, noting, scripted


async def test_reads_are_lazy_incremental_and_include_the_invocations_own_emits(autojump_clock, store):
    fold = notes_fold(calls=(calls := []))

    async def only_emit(ctx):
        ctx.emit(Note(1))

    async with scripted(fold, store=store) as turn:
        await turn(only_emit)
        assert calls == []
        assert await turn(noting(fold, 2)) == (1, 2)
        assert await turn(noting(fold, 3)) == (1, 2, 3)
        assert await turn(noting(fold, 4), context_id="another") == (4,)
        assert await turn(noting(fold, 5), principal=Principal("ada")) == (5,)
    assert calls == [1, 2, 3, 4, 5]


async def test_concurrent_reads_fold_each_event_once(autojump_clock, store):
    fold = notes_fold(calls=(calls := []))
    async with scripted(fold, store=store, fold_cache=FoldCacheOptions(max_entries=1)) as turn:
        async with trio.open_nursery() as nursery:
            for n in range(20):
                nursery.start_soon(turn, noting(fold, n))
        assert list(await turn(noting(fold))) == calls
    assert sorted(calls) == list(range(20))


async def test_a_run_scoped_fold_sees_only_its_run(autojump_clock, store):
    fold, results = notes_fold(scope="run", calls=(calls := [])), []

    async def twice(ctx):
        n = ctx.payload.n
        await noting(fold, n)(ctx)
        await trio.sleep(1)
        results.append((n, await noting(fold, n + 10)(ctx)))

    async with scripted(fold, store=store) as turn, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(turn, twice)
    assert (sorted(results), len(calls)) == ([(n, (n, n + 10)) for n in range(3)], 6)


async def test_a_long_history_is_read_in_pages(autojump_clock, store):
    fold = ContextFold("sum", initial=int)
    fold.on(Note)(lambda total, envelope: total + envelope.payload.n)
    async with scripted(fold, store=store, max_events=5000) as turn:
        assert await turn(noting(fold, *range(3000))) == sum(range(3000))


@pytest.mark.parametrize("scope", ["context", "run"])
async def test_a_deleted_history_is_rebuilt_and_never_continued(autojump_clock, scope):
    fold = notes_fold(scope=scope)

    async def across_a_deletion(ctx):
        before = await noting(fold, 1)(ctx)
        await turn.plane.store.delete_context(StoreKey.of("chat"))
        return before, await noting(fold, 2, 3)(ctx)

    async with scripted(fold) as turn:
        assert await turn(across_a_deletion) == ((1,), (2, 3))


async def test_the_cache_is_bounded_in_size_and_time(autojump_clock):
    fold = notes_fold(calls=(calls := []))
    async with scripted(fold, fold_cache=FoldCacheOptions(max_entries=2, ttl=10)) as turn:
        for n, context_id in enumerate("abc"):
            await turn(noting(fold, n), context_id=context_id)
        for pause, context_id in (9, "b"), (0, "a"), (9, "b"), (11, "b"):
            await trio.sleep(pause)
            await turn(noting(fold), context_id=context_id)
    assert calls == [0, 1, 2, 0, 1]
    with pytest.raises(ArgumentError, match="max_entries"):
        FoldCacheOptions(max_entries=0)


async def test_an_immutable_state_is_shared(autojump_clock):
    fold = notes_fold()
    async with scripted(fold) as turn:
        assert await turn(noting(fold, 1)) is await turn(noting(fold))


class Row(msgspec.Struct):
    cells: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    rows: list


@dataclasses.dataclass
class Open:
    def __eq__(self, other):
        return vars(self) == vars(other)


def with_an_attribute():
    (value := Open()).extra = [1]
    return value


@pytest.mark.parametrize(
    ("make", "spoil"),
    [
        (lambda: [1], lambda state: state.clear()),
        (lambda: [{"a": 1}], lambda state: state[0].clear()),
        (lambda: [{"a": [1]}], lambda state: state[0]["a"].clear()),
        (lambda: [Row(1)], lambda state: setattr(state[0], "cells", 2)),
        (lambda: ([Row({1})], 2), lambda state: state[0][0].cells.clear()),
        (lambda: {"a": Frozen([1])}, lambda state: state["a"].rows.clear()),
        (with_an_attribute, lambda state: state.extra.clear()),
        (lambda: collections.defaultdict(list, a=[1]), lambda state: state["a"].clear()),
    ],
)
async def test_no_reader_can_change_what_another_sees(autojump_clock, make, spoil):
    shared_initial = make()
    fold = ContextFold("mutable", initial=lambda: shared_initial)
    fold.on(Note)(lambda state, envelope: (spoil(state), state)[1])
    async with scripted(fold) as turn:
        spoil(await turn(noting(fold)))
        await turn(noting(fold, 1), context_id="another")
        assert await turn(noting(fold)) == shared_initial == make()


async def test_a_handler_that_raises_leaves_no_half_folded_state(autojump_clock, store):
    fold, failures = ContextFold("list", initial=list, state=list[int]), [ValueError()]

    @fold.on(Note)
    def add(state, envelope):
        state.append(envelope.payload.n)
        if envelope.payload.n == 3 and failures:
            raise failures.pop()
        return state

    async with scripted(fold, store=store) as turn:
        await turn(noting(fold, 1))
        with pytest.raises(RunFailedError) as raised:
            await turn(noting(fold, 2, 3))
        assert await turn(noting(fold)) == [1, 2, 3]
    assert 'fold "list"' in raised.value.__cause__.__notes__[0]


def renamed_note(**options):
    return event("note", **options)(msgspec.defstruct("NewNote", [("number", int)]))


async def test_an_event_that_no_longer_decodes_is_upgraded_refused_or_skipped(autojump_clock, store, caplog):
    async def read_as(event_type, **options):
        fold = ContextFold("numbers", initial=tuple, **options)
        fold.on(event_type)(lambda state, envelope: (*state, envelope.payload.number))
        async with scripted(fold, store=store, fold_cache=FoldCacheOptions(ttl=1)) as turn:
            await turn(noting(fold))
            await trio.sleep(2)
            return await turn(noting(fold))

    async with scripted(old := notes_fold(), store=store) as turn:
        await turn(noting(old, 1, 2))
    assert await read_as(renamed_note(upgrade=lambda old: {"number": old["n"]})) == (1, 2)
    with pytest.raises(RunFailedError, match=r'"note".*upgrade=') as raised:
        await read_as(renamed_note())
    assert (type(raised.value.__cause__), raised.value.__cause__.event.payload) == (FoldDecodeError, {"n": 1})
    assert await read_as(renamed_note(), on_undecodable="skip") == ()
    assert ["no longer decodes" in record.message for record in caplog.records] == [True, True]


async def test_a_store_that_always_resets_fails_the_read(autojump_clock):
    class Confused(MemoryStore):
        async def read_context(self, key, **options):
            return attrs.evolve(await super().read_context(key, **options), reset=True)

    async with scripted(fold := notes_fold(), store=Confused()) as turn:
        with pytest.raises(RunFailedError, match="100 times") as raised:
            await turn(noting(fold))
    assert type(raised.value.__cause__) is FoldReadError


async def test_lifecycle_events_can_be_folded(autojump_clock):
    fold = ContextFold("turns", initial=int)
    fold.on(RunCompleted)(lambda turns, envelope: turns + 1)
    async with scripted(fold) as turn:
        assert [await turn(noting(fold)) for _ in range(3)] == [0, 1, 2]


async def test_apply_all_takes_payloads_envelopes_and_stored_events(autojump_clock):
    async with scripted(fold := notes_fold()) as turn, turn.plane.subscribe("main") as events:
        await turn(noting(fold, 1))
        envelopes = [await anext(events) for _ in range(2)]
        history = (await turn.plane.history("chat").context()).events
    assert fold.apply_all([Note(0), Work(), *envelopes, *history]) == (0, 1, 1)


async def test_under_invoke_a_fold_reads_the_given_history():
    fold, undeclared = notes_fold(), notes_fold("other")

    @on(Start, folds=[fold])
    async def summer(ctx):
        ctx.emit(Done(sum(await ctx.read(undeclared if ctx.payload.n else fold))))

    assert await summer.invoke(Start()) + await summer.invoke(Start(), history=[Note(1), Note(2)]) == [Done(0), Done(3)]
    with pytest.raises(ContextFoldDefinitionError, match=r'has not declared.*"other"'):
        await summer.invoke(Start(1))


def forgetful():
    fold = ContextFold("forgetful", initial=list)
    fold.on(Note)(lambda state, envelope: state.append(1))
    fold.apply_all([Note()])


def late_handler():
    AgentFactory().folds(fold := notes_fold())
    fold.on(Work)(max)


@pytest.mark.parametrize(
    ("define", "says"),
    [
        (lambda: AgentFactory().folds(ContextFold("empty", initial=int)), "no handler"),
        (lambda: AgentFactory().folds(ContextView(notes_fold())), "not a fold"),
        (lambda: AgentFactory().folds(notes_fold()).folds(notes_fold()), "two folds named"),
        (lambda: notes_fold().on(Note)(max), "two handlers"),
        (lambda: notes_fold(initial=[]), "initial"),
        (lambda: notes_fold(scope="plane"), "scope"),
        (lambda: notes_fold(version=0), "version"),
        (lambda: notes_fold(state=[int]), "a type"),
        (forgetful, "returned None"),
        (late_handler, "before that"),
    ],
)
def test_a_bad_fold_says_what_is_wrong(define, says):
    with pytest.raises(ArgumentError, match=says):
        define()


def warnings_with(*folds, emits=(Note,)):
    async def logic(ctx): ...

    def wire(net):
        for number, fold in enumerate(folds):
            binding = net.register_agent(on(Start, emits=emits, folds=[fold], id=str(number))(logic))
            binding.subscribe(net.main_channel.events(Start)).publish_to(net.create_channel(f"out{number}"))

    return [(issue.code, issue.event) for issue in AgentNetwork.setup(wire).validate().warnings]


def test_the_wiring_check_knows_folds():
    assert warnings_with(shared := notes_fold(), shared) == []
    assert warnings_with(notes_fold(), emits=()) == [("fold-event-unpublished", "note")]
    for other in notes_fold(version=2), notes_fold(state=None), notes_fold(scope="run"):
        assert warnings_with(notes_fold(), other) == [("fold-name-shared", None)]
    with pytest.raises(NetworkWiringError, match="fold-checkpoint-shared"):
        warnings_with(notes_fold(), notes_fold())
    tokens = ContextFold("tokens", initial=int)
    tokens.on(Token)(max)
    assert warnings_with(tokens, emits=[Token]) == [("unconsumed-event", "token"), ("fold-event-unpublished", "token")]


def test_a_copied_state_keeps_what_it_shares_with_itself():
    def initial():
        current, row = [], {"a": 1}
        return {"turns": [current], "current": current, "rows": [row, row], "others": [row]}

    fold = ContextFold("aliased", initial=initial)
    fold.on(Note)(lambda state, envelope: state["current"].append(envelope.payload.n) or state)
    state = fold.apply_all([Note(1), Note(2)])
    assert (state["turns"], state["rows"][0] is state["rows"][1] is state["others"][0]) == ([[1, 2]], True)


def test_two_folds_of_one_unpublished_event_give_their_agent_one_warning():
    @on(Start, emits=(), folds=[notes_fold("first"), notes_fold("second")])
    async def reader(ctx): ...

    network = AgentNetwork.setup(lambda net: net.register_agent(reader).subscribe(net.main_channel.events(Start)))
    (warning,) = network.validate().warnings
    assert warning.message == 'Agent "reader" folds "note" (in "first", "second"), which nothing publishes.'
