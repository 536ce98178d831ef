"""An invocation's flushes and fold reads, which first wait for what the run has admitted (G5, G7)."""

from functools import partial
from typing import Any

import trio

from ...folds.fold import Fold
from .parts import RunParts


async def wait_until_stored(run: RunParts) -> None:
    state, writer, seq = run.state, run.writer, run.state.seq
    await trio.lowlevel.checkpoint()
    if writer is not None and not await writer.wait(seq):
        raise state.stopped_error(run.spec.id) from state.error


async def flush(run: RunParts) -> None:
    """An outside publish that waits for room may be the reader's own, and then nobody waits for the reader."""
    await wait_until_stored(run)
    reader, capacity = run.readers.pacing, run.env.capacity
    while reader and run.state.is_open and reader.is_behind(capacity) and not run.line.has_outsiders:
        await reader.wait_until_within(capacity)


async def read_fold(run: RunParts, fold: Fold[Any]) -> tuple[Any, str]:
    """The fold's state as the store has it now, with its cursor."""
    spec, cache = run.spec, run.env.folds
    if fold.scope == "run":
        return await run.readers.of_fold(fold, partial(cache.new_reader, fold, spec.key, spec.id)).read()
    reader = cache.borrow(fold, spec.key)
    try:
        return await reader.read()
    finally:
        cache.give_back(fold, spec.key)
