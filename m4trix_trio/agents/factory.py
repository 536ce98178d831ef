"""The builder of agents."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Never

import attrs
from typing_extensions import TypeForm, TypeVar

from ..core import checks
from ..core.errors import AgentDefinitionError, AgentParamsError, ContextFoldDefinitionError, Issue, ToolDefinitionError
from ..core.events import EventSpec, own_spec
from ..folds.fold import Fold
from .agent import Agent, Logic
from .annotations import name_of, signature_of
from .context import Context
from .tools.tool import Tool

Trigger = TypeVar("Trigger", default=Never)
Emits = TypeVar("Emits", default=Never)
Params = TypeVar("Params", default=None)
P = TypeVar("P")
A = TypeVar("A")
B = TypeVar("B", default=Never)
C = TypeVar("C", default=Never)
D = TypeVar("D", default=Never)
E = TypeVar("E", default=Never)
F = TypeVar("F", default=Never)


@attrs.frozen
class AgentFactory(Generic[Trigger, Emits, Params]):
    """An immutable builder: each method returns a new factory, and `produce` makes an `Agent`."""

    _listens_to: tuple[EventSpec, ...] = attrs.field(default=(), alias="_listens_to")
    _emits: tuple[EventSpec, ...] = attrs.field(default=(), alias="_emits")
    _replies: tuple[EventSpec, ...] = attrs.field(default=(), alias="_replies")
    _folds: tuple[Fold[Any], ...] = attrs.field(default=(), alias="_folds")
    _tools: tuple[Tool, ...] = attrs.field(default=(), alias="_tools")
    _params: Any = attrs.field(default=None, alias="_params")
    _concurrency: float = attrs.field(default=math.inf, alias="_concurrency")
    _logic: Logic | None = attrs.field(default=None, alias="_logic")

    # A checker would infer `*events: type[T]` as the events' common base, which lets any emit through.
    # So it sees one type variable for each position. For more than six events, call the method again.
    if TYPE_CHECKING:

        def listens_to(
            self,
            a: type[A],
            b: type[B] = ...,
            c: type[C] = ...,
            d: type[D] = ...,
            e: type[E] = ...,
            f: type[F] = ...,
            /,
        ) -> AgentFactory[Trigger | A | B | C | D | E | F, Emits, Params]: ...

        def emits(
            self,
            a: type[A],
            b: type[B] = ...,
            c: type[C] = ...,
            d: type[D] = ...,
            e: type[E] = ...,
            f: type[F] = ...,
            /,
            *,
            reply: bool = False,
        ) -> AgentFactory[Trigger, Emits | A | B | C | D | E | F, Params]: ...

    else:

        def listens_to(self, *events):
            """Add events that trigger the agent. With none, every event on its channels does."""
            return self._with(_listens_to=(*self._listens_to, *map(own_spec, events)))

        def emits(self, *events, reply=False):
            """Add events that the agent may emit. `reply=True` says that they only answer requests."""
            specs = tuple(map(own_spec, events))
            return self._with(_replies=self._replies + specs) if reply else self._with(_emits=self._emits + specs)

    def params(self, params_type: TypeForm[P]) -> AgentFactory[Trigger, Emits, P]:
        """Set the type that `produce` checks its params against."""
        return self._with(_params=params_type)

    def folds(self, *folds: Fold[Any]) -> AgentFactory[Trigger, Emits, Params]:
        """Add folds that the agent reads."""
        every = (*self._folds, *folds)
        for fold in folds:
            if not isinstance(fold, Fold):
                raise ContextFoldDefinitionError(
                    f"A {type(fold).__name__} is not a fold. For a view, declare its fold."
                )
        for fold in folds:
            if sum(other.name == fold.name for other in every) > 1:
                raise ContextFoldDefinitionError(f'An agent has two folds named "{fold.name}". Declare each once.')
            fold.put_in_use()
        return self._with(_folds=every)

    def tools(self, *tools: Tool) -> AgentFactory[Trigger, Emits, Params]:
        """Add tools that the agent may call. It need not declare their events."""
        names = Counter(
            checks.instance("Each of tools, made by @tool,", each, Tool).name for each in (*self._tools, *tools)
        )
        if repeated := [name for name, uses in names.items() if uses > 1]:
            raise ToolDefinitionError(f'An agent has two tools named "{repeated[0]}". Give one another name=.')
        return self._with(_tools=(*self._tools, *tools))

    def concurrency(self, limit: float) -> AgentFactory[Trigger, Emits, Params]:
        """Cap the agent's invocations at once, over all runs of a network."""
        return self._with(_concurrency=checks.count("concurrency", limit))

    def logic(
        self, function: Callable[[Context[Trigger, Emits, Params]], Awaitable[object]]
    ) -> AgentFactory[Trigger, Emits, Params]:
        """Set the async function that handles each event."""
        return self._with(_logic=checked_logic(function))

    def produce(self, params: object = None, *, id: str | None = None) -> Agent:
        """Make the agent, from a dict of params or an instance of their type. `id` defaults to the logic's name."""
        if self._logic is None:
            raise AgentDefinitionError("This factory has no logic. Call .logic(an_async_function) before .produce().")
        agent_id = checks.label("An agent's id", name_of(self._logic) if id is None else id)
        listens_to = {spec.name: spec for spec in self._listens_to}
        if len(listens_to) < len(set(self._listens_to)):
            raise AgentDefinitionError(f'Agent "{agent_id}" listens to two classes with one event name. Keep one.')
        return Agent(
            id=agent_id,
            logic=self._logic,
            params=self._checked_params(agent_id, params),
            listens_to=MappingProxyType(listens_to),
            emits={spec.type: spec for spec in self._emits + self._replies},
            replies=frozenset(spec.type for spec in self._replies if spec not in self._emits),
            folds=self._folds,
            tools=MappingProxyType({each.name: each for each in self._tools}),
            concurrency=self._concurrency,
        )

    def _checked_params(self, agent_id: str, params: object) -> Any:
        if self._params is not None:
            from .params import structure_params  # cattrs is slow to import, and many programs have no params

            return structure_params(agent_id, self._params, params)
        if params not in (None, {}):
            message = f'Agent "{agent_id}" was given params, but has no type for them. Call .params(Type) first.'
            raise AgentParamsError(message, [Issue("$", "no params are declared")])
        return None

    def _with(self, **changes: Any) -> AgentFactory[Any, Any, Any]:
        return attrs.evolve(self, **changes)


def checked_logic(function: Logic) -> Logic:
    name = name_of(checks.function("An agent's logic", function))
    inner = inspect.unwrap(function, stop=inspect.iscoroutinefunction)
    # A lambda or a callable object may well return a coroutine. A plain `def` is nearly always a slip.
    if inspect.isfunction(inner) and not inspect.iscoroutinefunction(inner) and name != "<lambda>":
        raise AgentDefinitionError(f"The logic {name} must be an `async def` that calls ctx.emit and does not yield.")
    try:
        signature_of(function, follow_wrapped=False).bind(None)
    except TypeError:
        raise AgentDefinitionError(f"The logic {name} must take one argument, its Context.") from None
    return function
