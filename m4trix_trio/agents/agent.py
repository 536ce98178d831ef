"""A finished agent."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import attrs

from ..core.events import EventSpec
from ..core.principal import Principal
from ..folds.fold import Fold
from .context import Context
from .resources import ResourceOptions
from .tools.tool import Tool

Logic = Callable[[Context[Any, Any, Any]], Awaitable[object]]


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Agent:
    """What `@agent` and `AgentFactory.produce` make. It keeps no state, so any network can register it."""

    id: str
    logic: Logic
    params: Any
    #: By name. Empty for a catch-all agent.
    listens_to: Mapping[str, EventSpec]
    #: By class, with the replies.
    emits: Mapping[type, EventSpec]
    replies: frozenset[type]
    folds: tuple[Fold[Any], ...]
    tools: Mapping[str, Tool]
    concurrency: float
    may_compact: bool = True
    #: Whether `@join` or `@gather` made it.
    is_join: bool = False
    #: The name of its plan, if `@gather` made it.
    plan_name: str | None = None

    @property
    def all_emits(self) -> dict[type, EventSpec]:
        """Its own emits, and those of its tools."""
        return {cls: spec for each in self._emitters for cls, spec in each.emits.items()}

    def only_replies_with(self, cls: type) -> bool:
        """Whether the agent and its tools emit this event only to answer requests."""
        return all(cls in each.replies for each in self._emitters if cls in each.emits)

    @property
    def _emitters(self) -> "tuple[Agent | Tool, ...]":
        return (self, *self.tools.values())

    def hears(self, name: str) -> bool:
        """Whether an event of this name triggers the agent."""
        return not self.listens_to or name in self.listens_to

    async def invoke(
        self,
        payload: object,
        *,
        history: Iterable[object] = (),
        principal: Principal | None = None,
        resources: ResourceOptions = (),
        reply: Callable[[Any], object] | None = None,
    ) -> list[Any]:
        """Run the agent once, outside any network, and return the payloads that it emitted, in order.

        `history` is what came before the trigger: payloads, envelopes or stored events. `reply`, plain or async, gets
        the payload of each request, question or child run, and returns that of its reply or terminal event. Steps
        are run. `sleep`, `complete()` and usage do nothing; `fail(error)` and an invalid emit make this raise.
        """
        from .invoke import SoloRun  # mostly tests need it, and it costs import time

        return await SoloRun(self, principal, resources, reply).invoke(payload, history)

    def __repr__(self) -> str:
        return f'<Agent "{self.id}">'
