import msgspec
import pytest

from m4trix_trio import ArgumentError, ContextView, RunFailedError, Segment, SegmentedFold, SegmentedState, strategies
from tests.kit import Answer, Ask, Done, Note, Work

from .kit import notes_fold, noting, scripted


class Said(msgspec.Struct, frozen=True, tag="said"):
    size: int


class Step(msgspec.Struct, frozen=True, tag="step"):
    size: int


def conversation(**options):
    fold = SegmentedFold("conversation", data=Said | Step, **{"summary": str, **options})
    fold.open(Note)(lambda envelope: Said(envelope.payload.n) if envelope.payload.n else None)
    fold.open(Ask)(lambda envelope: Segment(str(envelope.payload.n), Step(1)))
    fold.attach(Answer, to=lambda envelope: str(envelope.payload.n))(lambda step, envelope: Step(step.size + 10))
    fold.attach(Work, to=lambda envelope: "none", on_missing="ignore")(max)
    fold.on(Done)(lambda state, envelope: SegmentedState("cut", state.segments[envelope.payload.n :]))
    return fold


def data(state):
    return [segment.data for segment in state.segments]


def size(value):
    return len(value) if isinstance(value, str) else value.size


def test_open_adds_attach_updates_the_newest_with_the_id_and_on_gets_it_all(caplog):
    fold = conversation()
    assert data(fold.apply_all([Ask(1), Note(0), Note(5), Ask(1), Answer(1), Work()])) == [Step(1), Said(5), Step(11)]
    assert caplog.records == []
    state = fold.apply_all([Ask(1), Ask(2), Done(1), Answer(1), Answer(2)])
    assert state == SegmentedState("cut", (Segment("2", Step(11)),))
    assert ["no segment has the id" in record.message for record in caplog.records] == [True]


def test_attach_finds_segments_that_were_opened_or_moved_since_the_last_attach():
    events = [Ask(1), Answer(1), Ask(2), Ask(1), Answer(1), Answer(2), Done(1), Ask(3), Answer(2)]
    assert data(conversation().apply_all(events)) == [Step(21), Step(11), Step(1)]


async def test_mutable_data_is_copied_for_each_reader(autojump_clock):
    fold = SegmentedFold("lists", data=list[int])
    fold.open(Note)(lambda envelope: [envelope.payload.n])
    async with scripted(fold) as turn:
        (await turn(noting(fold, 1))).segments[0].data.clear()
        assert data(await turn(noting(fold))) == [[1]]


STATE = SegmentedState(
    "s", tuple(Segment(str(n), each) for n, each in enumerate([Said(5), Step(20), Said(5), Step(20)]))
)
ELIDE = strategies.elide(1, lambda step: Step(2), where=lambda each: isinstance(each, Step))


@pytest.mark.parametrize(
    ("chosen", "budget", "sizes", "flags"),
    [
        ([ELIDE, strategies.drop_oldest()], 51, [5, 20, 5, 20], (0, False, True)),
        ([ELIDE, strategies.drop_oldest()], 50, [5, 2, 5, 20], (0, False, True)),
        ([ELIDE, strategies.drop_oldest()], 28, [2, 5, 20], (1, False, False)),
        ([strategies.drop_oldest()], 0, [20], (3, True, False)),
        ([strategies.drop_oldest(strategies.newest(0))], 1, [], (4, False, False)),
        ([strategies.drop_oldest(keep_from=strategies.from_newest(Said))], 0, [5, 20], (2, True, False)),
        ([strategies.from_newest("said")], 50, [5, 20], (2, False, False)),
        ([strategies.from_newest(lambda each: each.size > 99)], 50, [5, 20, 5, 20], (0, True, False)),
        ([strategies.newest(3)], 50, [20, 5, 20], (1, False, False)),
        ([lambda state, budget: SegmentedState(None, state.segments)], 50, [5, 20, 5, 20], (0, False, True)),
    ],
)
def test_strategies_run_in_order_and_only_while_over_budget(chosen, budget, sizes, flags):
    counted = []
    view = ContextView(conversation(), strategies=chosen, count=lambda each: counted.append(each) or size(each))
    result = view(STATE, budget=budget)
    assert ([each.size for each in data(result.state)], (result.dropped, result.over_budget, result.fits)) == (
        sizes,
        flags,
    )
    assert (result.tokens, result.budget) == (sum(sizes) + len(result.state.summary or ""), budget)
    assert len(counted) == len(set(map(id, counted)))


def test_the_default_count_is_a_quarter_of_the_json_length():
    assert ContextView(conversation())(SegmentedState("x" * 6, (Segment("id", Said(10)),)), 99).tokens == 2 + 7


def test_a_view_of_a_plain_fold_measures_the_whole_state():
    view = ContextView(notes_fold(), measure=len, strategies=[lambda state, budget: state[-budget.limit :]])
    assert (view((1, 2, 3), 2).state, view((1, 2, 3), 2).tokens) == ((2, 3), 2)


@pytest.mark.parametrize(
    ("misuse", "says"),
    [
        (lambda: ContextView(notes_fold(), count=len), "measure="),
        (lambda: ContextView(conversation())(STATE, -1), "budget"),
        (lambda: ContextView(conversation())([], 1), "fold's state"),
        (lambda: ContextView(conversation(), count=str)(STATE, 1), "count"),
        (lambda: ContextView(conversation(), strategies=[lambda *_: None])(STATE, 1), "strategies return"),
        (lambda: ContextView(notes_fold(), strategies=[strategies.newest(1)])((1,), 0), "SegmentedFold"),
    ],
)
def test_misuse_of_a_view_is_named(misuse, says):
    with pytest.raises(ArgumentError, match=says):
        misuse()


async def test_a_policy_compacts_only_when_the_view_does_not_fit_and_something_is_older(autojump_clock, store):
    fold, asked = conversation(), []
    view = ContextView(fold, strategies=[strategies.drop_oldest()], count=size)

    async def summarize(earlier, older):
        asked.append((earlier, [segment.data.size for segment in older]))
        return "s" * len(asked)

    def after(*payloads, **policy):
        async def script(ctx):
            for payload in payloads:
                ctx.emit(payload)
            result = await ctx.compact(fold, view=view, budget=20, keep_tokens=9, summarize=summarize, **policy)
            return result.compacted, result.summarized, result.state.summary, list(map(size, data(result.state)))

        return script

    async with scripted(fold, store=store) as turn:
        assert await turn(after(Note(30))) == (False, 0, None, [30])
        assert await turn(after(Note(3), Note(4), Note(5))) == (True, 2, "s", [4, 5])
        assert await turn(after(Note(10))) == (False, 0, "s", [4, 5, 10])
        assert await turn(after(Ask(1), Answer(1), keep_from=strategies.from_newest(Said))) == (True, 2, "ss", [10, 11])
    assert asked == [(None, [30, 3]), ("s", [4, 5])]


@pytest.mark.parametrize(
    ("policy", "says"),
    [
        ({}, "needs summarize="),
        ({"summarize": lambda *_: None}, "returned None"),
        ({"summarise": max}, "takes a function"),
    ],
)
async def test_a_policy_that_would_lose_the_older_segments_is_refused(autojump_clock, policy, says):
    async def script(ctx):
        await noting(fold, 5, 5)(ctx)
        await ctx.compact(fold, view=ContextView(fold), budget=1, **policy)

    async with scripted(fold := conversation()) as turn:
        with pytest.raises(RunFailedError, match=says):
            await turn(script)


def test_an_elide_that_edits_in_place_leaves_the_state_alone():
    fold = SegmentedFold("dicts", data=dict[str, str])
    state = SegmentedState(None, (Segment("a", {"out": "long " * 50}),))
    result = ContextView(fold, strategies=[strategies.elide(0, lambda each: each.update(out="-") or each)])(state, 10)
    assert (result.fits, data(state)) == (True, [{"out": "long " * 50}])
