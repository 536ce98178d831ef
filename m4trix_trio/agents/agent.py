"""A finished agent."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import attrs

from ..core.events import EventSpec
from ..core.principal import Principal
from ..folds.fold import Fold
from .context import Context
from .invoke import SoloRun
from .resources import ResourceOptions

Logic = Callable[[Context[Any, Any, Any]], Awaitable[object]]


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Agent:
    """What `@agent` and `AgentFactory.produce` make. It keeps no state, so any network can register it."""

    id: str
    logic: Logic
    params: Any
    #: By name. Empty for a catch-all agent.
    listens_to: Mapping[str, EventSpec]
    trigger_types: frozenset[type]
    #: By class, with the replies.
    emits: Mapping[type, EventSpec]
    replies: frozenset[type]
    folds: tuple[Fold[Any], ...]
    concurrency: float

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

        `history` is the payloads that its history holds. `reply`, plain or async, gets each request's
        payload and returns the reply's. `complete()` and usage do nothing; `fail(error)` and an
        invalid emit make this raise.
        """
        return await SoloRun(self, principal, resources, reply).invoke(payload, history)

    def __repr__(self) -> str:
        return f'<Agent "{self.id}">'
