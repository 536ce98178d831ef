"""Agents that wait for several events: `@join` and `@gather`.

An agent gets each durable event of its run once and in order, so which sets are complete follows from its
triggers alone. Its first invocation in a run reads those that history already has, and each later one adds its
own. A set fires in the invocation of the event that completes it, and each event costs constant time.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any

from ..core import checks
from ..core.envelope import Envelope, place_of
from ..core.errors import AgentDefinitionError
from ..core.events import members, own_spec
from .agent import Agent
from .annotations import name_of
from .context import Context
from .decorator import agent

Key = Callable[[Any], Hashable]
Function = Callable[..., Awaitable[object]]


class _Sets(ABC):
    """What one agent has collected in one run."""

    def __init__(self, agent_id: str, key: Key | None) -> None:
        self.agent_id = agent_id
        self.key: Key = key or (lambda payload: None)

    @abstractmethod
    def add(self, envelope: Envelope[Any]) -> Sequence[object] | None:
        """Return the function's arguments, if this event completes a set."""

    @abstractmethod
    def missing(self) -> Counter[str]:
        """How many more of each event its open sets need. Keys are payload values, so they are left out."""

    def lacking(self) -> str:
        parts = " and ".join(f"{number} of {what}" for what, number in self.missing().items() if number > 0)
        return parts and f'"{self.agent_id}" still lacks {parts}.'


class _JoinSets(_Sets):
    def __init__(self, agent_id: str, key: Key | None, names: list[str]) -> None:
        super().__init__(agent_id, key)
        self._names = names
        self._needed = Counter(names)
        self._waiting: dict[Hashable, dict[str, deque[object]]] = {}

    def add(self, envelope: Envelope[Any]) -> Sequence[object] | None:
        key = self.key(envelope.payload)
        queues = self._waiting.get(key) or self._waiting.setdefault(key, {name: deque() for name in self._needed})
        queues[envelope.name].append(envelope.payload)
        if any(len(queues[name]) < needed for name, needed in self._needed.items()):
            return None
        parts = [queues[name].popleft() for name in self._names]
        if not any(queues.values()):
            del self._waiting[key]
        return parts

    def missing(self) -> Counter[str]:
        missing: Counter[str] = Counter()
        for queues in self._waiting.values():
            rounds = max(-(-len(queues[name]) // needed) for name, needed in self._needed.items())
            missing.update({f'"{name}"': rounds * needed - len(queues[name]) for name, needed in self._needed.items()})
        return missing


class _GatherSets(_Sets):
    def __init__(
        self, agent_id: str, key: Key | None, plan: str, parts: list[str], count: Callable[[Any], int]
    ) -> None:
        super().__init__(agent_id, key)
        self._plan_name, self._part_names, self._count = plan, parts, count
        #: For each key, the plans that lack parts, by event id: the payload, the number needed, and the parts so far.
        self._plans: dict[Hashable, OrderedDict[str, tuple[object, int, list[object]]]] = {}
        #: The parts that have no plan yet, by key and, if a plan that has fired triggered them, by that plan's id.
        self._early: dict[tuple[Hashable, str | None], deque[object]] = {}
        self._seen: set[tuple[Hashable, str | None]] = set()
        #: For each key and trigger, the last plan that was emitted for it.
        self._siblings: dict[tuple[Hashable, str | None], str] = {}

    def add(self, envelope: Envelope[Any]) -> Sequence[object] | None:
        key, meta = self.key(envelope.payload), envelope.meta
        plans, cause = self._plans.setdefault(key, OrderedDict()), meta.causation_id
        if envelope.name == self._plan_name:
            self._seen.add((key, plan_id := meta.event_id))
            if type(needed := self._count(envelope.payload)) is not int or needed < 0:
                raise checks.refuse(f'The count= of "{self.agent_id}"', "a whole number from 0", needed)
            self._siblings[key, cause] = plan_id
            parts: list[object] = []
            for early in self._early.get((key, cause)), self._early.get((key, None)):
                while early and len(parts) < needed:
                    parts.append(early.popleft())
            plans[plan_id] = envelope.payload, needed, parts
        else:
            # Of a plan's parts, any beyond its count must not go to the next plan.
            surplus = (key, cause) in self._seen
            choices = [self._siblings.get((key, cause)), cause] if surplus else [next(iter(plans), None)]
            if (plan_id := next((each for each in choices if each and each in plans), "")) == "":
                self._early.setdefault((key, cause if surplus else None), deque()).append(envelope.payload)
                return None
            plans[plan_id][2].append(envelope.payload)
        plan, needed, parts = plans[plan_id]
        if len(parts) < needed:
            return None
        del plans[plan_id]
        return plan, parts

    def missing(self) -> Counter[str]:
        parts = sum(needed - len(got) for plans in self._plans.values() for _, needed, got in plans.values())
        any_part = " or ".join(f'"{name}"' for name in self._part_names)
        return Counter(
            {
                f'"{self._plan_name}"': sum(bool(early) and not cause for (_, cause), early in self._early.items()),
                any_part: parts,
            }
        )


def join(*event_types: type, key: Key | None = None, **options: Any) -> Callable[[Function], Agent]:
    """Make an agent of `async def f(ctx, first, second, ...)`, called once for each complete set of these payloads.

    Events with the same `key(payload)` go together, and among those the nth of each type. The other options are
    those of `@agent`.
    """
    if len(event_types) < 2:
        raise AgentDefinitionError("@join needs at least two event types, as in @join(Finding, Critique).")
    names = _names(event_types)
    return _decorator(event_types, len(names), key, options, lambda agent_id: _JoinSets(agent_id, key, names))


def gather(
    plan_type: type, part_type: object, *, count: Callable[[Any], int], key: Key | None = None, **options: Any
) -> Callable[[Function], Agent]:
    """Make an agent of `async def f(ctx, plan, parts)`, called once a plan has its `count(plan)` parts.

    `part_type` may be a union, and `parts` is in order of arrival. Events with the same `key(payload)` go together.
    Among those a part belongs to the plan that triggered it, or else to the oldest that lacks one.
    """
    checks.plain_function("count", count)
    event_types = (plan_type, *members(part_type))
    plan, *parts = _names(event_types)
    if plan in parts:
        raise AgentDefinitionError(f'"{plan}" cannot be both the plan and a part of @gather.')
    return _decorator(event_types, 2, key, options, lambda agent_id: _GatherSets(agent_id, key, plan, parts, count))


def _names(event_types: Iterable[type]) -> list[str]:
    specs = list(map(own_spec, event_types))
    for spec in specs:
        if spec.transient:
            raise AgentDefinitionError(f'"{spec.name}" is transient and may be dropped, so no set can wait for it.')
    return [spec.name for spec in specs]


def _decorator(
    event_types: Iterable[type],
    arguments: int,
    key: Key | None,
    options: dict[str, Any],
    new_sets: Callable[[str], _Sets],
) -> Callable[[Function], Agent]:
    if odd := options.keys() - {"emits", "replies", "folds", "tools", "params", "concurrency", "id"}:
        raise AgentDefinitionError(f"There is no option {min(odd)} here. Use those of @agent, but for listens_to.")
    if key is not None:
        checks.plain_function("key", key)

    def decorate(function: Function) -> Agent:
        try:
            inspect.signature(function).bind(*range(1 + arguments))
            fits = inspect.iscoroutinefunction(function)
        except TypeError:
            fits = False
        if not fits:
            raise AgentDefinitionError(f"{name_of(function)} must be an `async def` of a context and {arguments} more.")

        @functools.wraps(function)
        async def logic(ctx: Context[Any, Any, Any]) -> None:
            host = ctx.live_host("join")
            if not isinstance(sets := host.memo, _Sets):
                sets = new_sets(host.agent.id)
                for event in await ctx.history.run():
                    if place_of(event.event_id) >= ctx.trigger.seq > 0:
                        break
                    if host.hears(event):
                        sets.add(event.to_envelope(host.agent.listens_to[event.name]))
                host.memo = sets
            if (complete := sets.add(ctx.trigger)) is not None:
                await function(ctx, *complete)

        return agent(listens_to=event_types, **options)(logic)

    return decorate
