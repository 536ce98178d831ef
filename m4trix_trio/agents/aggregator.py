"""`EventAggregator`: an agent made of a condition and a mapping."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from ..core import checks
from ..core.calls import called
from ..folds.fold import Fold
from .agent import Agent
from .annotations import name_of
from .context import Context
from .factory import AgentFactory

Callback = Callable[[Context[Any, Any, None]], object]


@attrs.frozen
class EventAggregator:
    """An immutable builder, like `AgentFactory`. Its callbacks, plain or async, get the invocation's `Context`.

    They can read history and folds, but not compact one.
    """

    _factory: Any = attrs.field(default=AgentFactory(), alias="_factory")
    _when: Callback | None = attrs.field(default=None, alias="_when")

    def listens_to(self, *events: type) -> EventAggregator:
        """Add events that it looks at."""
        return attrs.evolve(self, _factory=self._factory.listens_to(*events))

    def emits(self, *events: type, reply: bool = False) -> EventAggregator:
        """Add events that it may emit."""
        return attrs.evolve(self, _factory=self._factory.emits(*events, reply=reply))

    def folds(self, *folds: Fold[Any]) -> EventAggregator:
        """Add folds that its callbacks read."""
        return attrs.evolve(self, _factory=self._factory.folds(*folds))

    def emit_when(self, condition: Callback) -> EventAggregator:
        """Map only the events for which this returns true. With no condition, it maps every one."""
        return attrs.evolve(self, _when=checks.function("emit_when", condition))

    def map_to_emit(self, mapping: Callback, *, id: str | None = None) -> Agent:
        """Finish it with the function that returns the payload to emit, or calls `ctx.emit` itself."""
        checks.function("map_to_emit", mapping)

        async def logic(ctx: Context[Any, Any, None]) -> None:
            wanted = self._when is None or await called(self._when, ctx)
            if wanted and (payload := await called(mapping, ctx)) is not None:
                ctx.emit(payload)

        name = name_of(mapping).replace("<lambda>", "aggregator")
        produced: Agent = self._factory.logic(logic).produce(id=name if id is None else id)
        return attrs.evolve(produced, may_compact=False)
