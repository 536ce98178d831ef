"""Under concurrent runs, compactions, evictions and deletions, a warm read equals a cold rebuild."""

from itertools import count

import trio
from hypothesis import given
from hypothesis import strategies as st

from m4trix_trio import ContextFold, FoldCacheOptions, Segment, SegmentedFold, SegmentedState, is_fold_checkpoint
from m4trix_trio.folds import reader
from m4trix_trio.stores import MemoryStore, StoreKey
from m4trix_trio.testing import FaultyStore, explore
from tests.folds.kit import scripted
from tests.kit import Note

from .budget import cases
from .lockstep.common import pause
from .scenarios import Choices

plain = ContextFold("plain", initial=list, state=list[int])
plain.on(Note)(lambda state, envelope: state.append(envelope.payload.n) or state)
segmented = SegmentedFold("segmented", data=int)
segmented.open(Note)(lambda envelope: envelope.payload.n)
per_run = ContextFold("per-run", initial=tuple, scope="run")
per_run.on(Note)(lambda state, envelope: (*state, envelope.payload.n))


def numbers(state):
    if isinstance(state, dict):
        return [segment["data"] for segment in state["segments"]]
    return [segment.data for segment in state.segments] if isinstance(state, SegmentedState) else list(state)


class Recording(MemoryStore):
    """Keeps every version that a context's history has had, to rebuild from with no code of the folds'."""

    def __init__(self):
        super().__init__()
        self.versions = {context_id: [[]] for context_id in "xy"}

    def record(self, key):
        log = self._log(key)
        self.versions[key.context_id].append([(f"{log.generation}:{at}", event) for at, event in enumerate(log.events)])

    async def append(self, key, events, **conditions):
        cursor = await super().append(key, events, **conditions)
        self.record(key)
        return cursor

    async def delete_context(self, key):
        await super().delete_context(key)
        self.record(key)


def rebuilt(fold, history, run_id):
    cursors, state, first = ["start", *(cursor for cursor, _ in history)], [], 0
    for _, event in history:
        if is_fold_checkpoint(event) and event.payload["fold"] == fold.name and event.payload["through"] in cursors:
            state, first = numbers(event.payload["state"]), cursors.index(event.payload["through"])
    notes = [event for _, event in history[first:] if event.name == "note"]
    return state + [event.payload["n"] for event in notes if fold.scope == "context" or event.meta.run_id == run_id]


def step(c):
    kind = c.pick("note", "note", "note", "read", "read", "read", "compact", "compact", "impatient", "delete", "pause")
    return kind, c.pick(plain, segmented) if kind == "compact" else c.pick(plain, segmented, per_run), c.pause()


async def play(data):
    c, values, recording = Choices(data), count(1), Recording()
    store = FaultyStore(recording, latency=c.pick(0, 0.5, (0, 1)))
    options = {"store": store, "fold_cache": FoldCacheOptions(max_entries=c.pick(9, 1), ttl=c.pick(99, 2))}

    async def run(turn, context_id, delay, steps):
        async def read(ctx, fold):
            versions, began = recording.versions[context_id], len(recording.versions[context_id]) - 1
            state = numbers(await ctx.read(fold))
            assert state in [rebuilt(fold, history, ctx.trigger.meta.run_id) for history in versions[began:]]

        async def script(ctx):
            for kind, fold, wait in steps:

                async def shrink(state, fold=fold, wait=wait):
                    await pause(*wait)
                    total = -next(values) * 1000 - len(numbers(state))
                    return [total] if fold is plain else SegmentedState(None, (Segment("all", total),))

                if kind == "note":
                    ctx.emit(Note(next(values)))
                elif kind == "read":
                    await read(ctx, fold)
                elif kind == "compact":
                    await ctx.compact(fold, shrink)
                elif kind == "impatient":
                    with trio.move_on_after(0.7):
                        await read(ctx, fold)
                elif kind == "delete":
                    await store.delete_context(StoreKey.of(context_id))
                else:
                    await pause(*wait)
            for fold in plain, segmented, per_run:
                await read(ctx, fold)

        await pause(*delay)
        await turn(script, context_id=context_id)

    async with (
        scripted(plain, segmented, per_run, **options) as first,
        scripted(plain, segmented, per_run, **options) as second,
        trio.open_nursery() as nursery,
    ):
        for _ in range(c.pick(2, 3, 4)):
            nursery.start_soon(
                run, c.pick(first, first, second), c.pick(*"xxxy"), c.pause(), c.several(step, 9, least=3)
            )


@cases(0.25)
@given(st.binary(min_size=160, max_size=160), st.integers(0, 255), st.sampled_from([1000, 2]))
def test_a_warm_read_equals_a_cold_rebuild(data, seed, page_events):
    usual, reader.PAGE_EVENTS = reader.PAGE_EVENTS, page_events
    try:
        explore(lambda: play(data), seed=seed)
    finally:
        reader.PAGE_EVENTS = usual
