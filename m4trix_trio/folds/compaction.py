"""Replacing a fold's state with a smaller one, for good.

No lock is held while the new state is made, which may take a model call. The checkpoint names the cursor that
it was made from, so whatever is published meanwhile is folded on top of it.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import attrs

from ..core import checks
from ..core.calls import called
from ..core.errors import ArgumentError, FoldCompactionError
from .checkpoints import checkpoint_name, encode_checkpoint
from .fold import Fold
from .segments import Segment, SegmentedFold, SegmentedState
from .strategies import droppable
from .views import ContextView, Strategy

S = TypeVar("S")

Summarize = Callable[[Any, Sequence[Segment[Any]]], Any]


class FoldSource(Protocol):
    """The run that a fold is read and compacted in."""

    @property
    def cannot_compact(self) -> str | None:
        """Why no checkpoint can be stored here, if none can."""

    async def read_fold(self, fold: Fold[Any]) -> tuple[Any, str]:
        """Return the state, with everything emitted so far, and its cursor."""

    async def store_checkpoint(self, name: str, make: Callable[[], Awaitable[bytes]]) -> None:
        """Store what `make` gives. A rerun that has stored it already does not call `make`."""


@attrs.frozen
class Compaction(Generic[S]):
    """Whether a compaction was needed, the state after it, and how many segments it took away."""

    compacted: bool
    state: S
    summarized: int


async def compact(source: FoldSource, fold: Fold[S], function: Callable[[S], S | Awaitable[S]]) -> S:
    checks.function("The function for compact", function)
    _check_supported(source, fold)
    state, cursor = await source.read_fold(fold)
    return await _replace(source, fold, cursor, lambda: called(function, state))


async def compact_to_fit(
    source: FoldSource,
    fold: Fold[Any],
    view: ContextView[Any],
    budget: float,
    keep_tokens: float | None = None,
    keep_from: Strategy | None = None,
    summarize: Summarize | None = None,
) -> Compaction[Any]:
    _check_supported(source, fold)
    if not isinstance(view, ContextView) or view.fold is not fold:
        raise checks.refuse("view", f'a ContextView of fold "{fold.name}"', view)
    if not isinstance(fold, SegmentedFold):
        raise _unsupported(fold, "only a SegmentedFold compacts to fit a view. Give compact a function")
    if summarize is not None and not fold.has_summary:
        raise _unsupported(fold, "it has no type for a summary. Give it summary=")
    if summarize is None and fold.has_summary:
        raise ArgumentError(f'Fold "{fold.name}" keeps a summary, so compact needs summarize= to make it.')
    if keep_from is not None:
        checks.plain_function("keep_from", keep_from)
    if summarize is not None:
        checks.function("summarize", summarize)
    counter = view.new_budget(checks.amount("budget", budget, unit="tokens"))
    room = budget / 2 if keep_tokens is None else checks.amount("keep_tokens", keep_tokens, unit="tokens", zero=True)

    state, cursor = await source.read_fold(fold)
    if view.fit(state, counter).fits:
        return Compaction(False, state, 0)
    segments, cut = state.segments, len(state.segments)
    while cut and (room := room - counter.count(segments[cut - 1])) >= 0:
        cut -= 1
    if not (cut := min(cut, droppable(state, counter, keep_from))):
        return Compaction(False, state, 0)

    async def shorten() -> SegmentedState[Any, Any]:
        summary = None if summarize is None else await called(summarize, state.summary, segments[:cut])
        if summarize is not None and summary is None:
            message = f'summarize returned None for fold "{fold.name}", which would lose the older segments.'
            raise FoldCompactionError(message, fold=fold.name, reason="invalid-state")
        return SegmentedState(summary, segments[cut:])

    return Compaction(True, await _replace(source, fold, cursor, shorten), cut)


async def _replace(source: FoldSource, fold: Fold[S], through: str, new_state: Callable[[], Awaitable[S]]) -> S:
    async def make() -> bytes:
        return encode_checkpoint(fold, through, await new_state())

    await source.store_checkpoint(checkpoint_name(fold), make)
    current: S = (await source.read_fold(fold))[0]
    return current


def _check_supported(source: FoldSource, fold: Fold[Any]) -> None:
    if source.cannot_compact:
        raise _unsupported(fold, source.cannot_compact)
    if not fold.can_compact:
        raise _unsupported(fold, 'it needs scope="context" and a state= type')
    try:
        fold.codec  # noqa: B018
    except (NameError, TypeError) as error:
        raise _unsupported(fold, f"its state type has no JSON form: {error}") from error


def _unsupported(fold: Fold[Any], why: str) -> FoldCompactionError:
    return FoldCompactionError(f'Fold "{fold.name}" cannot compact: {why}.', fold=fold.name, reason="unsupported")
