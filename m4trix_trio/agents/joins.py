"""Agents that wait for several events: `@join` and `@gather`.

An agent gets each durable event of its run once and in order, so which sets are complete follows from the
run's history up to its trigger. Its first invocation in a run replays the triggers that came before, and each
later one adds its own. A set fires in the invocation of the event that completes it, in constant time.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import attrs

from ..core import checks
from ..core.envelope import place_of
from ..core.errors import AgentDefinitionError
from ..core.events import members, own_spec
from .agent import Agent
from .annotations import name_of, signature_of
from .context import Context
from .decorator import agent
from .host import Host
from .rounds import GatherRounds, JoinRounds
from .sets import Key, KeyedGather, KeyedJoin, Sets

Function = Callable[..., Awaitable[object]]


def join(*event_types: type, key: Key | None = None, **options: Any) -> Callable[[Function], Agent]:
    """Make an agent of `async def f(ctx, first, second, ...)`, called once for each complete set of these payloads.

    Events of one round go together, as their causes show; where they do not show it, the agent raises. With `key`,
    events with the same `key(payload)` go together instead, the nth of each type. Other options are those of `@agent`.
    """
    if len(event_types) < 2:
        raise AgentDefinitionError("@join needs at least two event types, as in @join(Finding, Critique).")
    names = _names(event_types)

    def new_sets(host: Host) -> Sets:
        return JoinRounds(host, names) if key is None else KeyedJoin(host.agent.id, key, names)

    return _decorator(event_types, len(names), key, options, new_sets)


def gather(
    plan_type: type, part_type: object, *, count: Callable[[Any], int], key: Key | None = None, **options: Any
) -> Callable[[Function], Agent]:
    """Make an agent of `async def f(ctx, plan, parts)`, called once a plan has its `count(plan)` parts.

    `part_type` may be a union, and `parts` is in order of arrival. A part belongs to the plan of its round, as its
    causes show; where they do not show it, the agent raises. With `key`, events with the same `key(payload)` go
    together instead. Among those a part belongs to the plan that triggered it, or else to the oldest that lacks one.
    """
    checks.plain_function("count", count)
    event_types = (plan_type, *members(part_type))
    plan, *parts = _names(event_types)
    if plan in parts:
        raise AgentDefinitionError(f'"{plan}" cannot be both the plan and a part of @gather.')

    def new_sets(host: Host) -> Sets:
        def checked_count(payload: object) -> int:
            if type(needed := count(payload)) is not int or needed < 0:
                raise checks.refuse(f'The count= of "{host.agent.id}"', "a whole number from 0", needed)
            return needed

        if key is None:
            return GatherRounds(host, plan, parts, checked_count)
        return KeyedGather(host.agent.id, key, plan, parts, checked_count)

    return _decorator(event_types, 2, key, options, new_sets, plan)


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
    new_sets: Callable[[Host], Sets],
    plan_name: str | None = None,
) -> Callable[[Function], Agent]:
    if odd := options.keys() - {"emits", "replies", "folds", "tools", "params", "concurrency", "id"}:
        raise AgentDefinitionError(f"There is no option {min(odd)} here. Use those of @agent, but for listens_to.")
    if key is not None:
        checks.plain_function("key", key)

    def decorate(function: Function) -> Agent:
        try:
            signature_of(function).bind(*range(1 + arguments))
            fits = inspect.iscoroutinefunction(function)
        except TypeError:
            fits = False
        if not fits:
            raise AgentDefinitionError(f"{name_of(function)} must be an `async def` of a context and {arguments} more.")

        @functools.wraps(function)
        async def logic(ctx: Context[Any, Any, Any]) -> None:
            host = ctx.live_host("join")
            if not isinstance(sets := host.memo, Sets):
                host.memo = sets = await _replay(new_sets(host), ctx, host)
            elif sets.causes is not None:
                await sets.causes.catch_up(host.history, ctx.trigger)
            if (complete := sets.add(ctx.trigger)) is not None:
                await function(ctx, *complete)

        return attrs.evolve(agent(listens_to=event_types, **options)(logic), is_join=True, plan_name=plan_name)

    return decorate


async def _replay(sets: Sets, ctx: Context[Any, Any, Any], host: Host) -> Sets:
    """Add the agent's earlier triggers in this run, which it has only after a recovery or under `invoke`."""
    for event in await (host.history.run() if sets.causes is None else sets.causes.read_all(host.history)):
        if event.event_id == ctx.trigger.event_id or place_of(event.event_id) >= ctx.trigger.seq > 0:
            break
        if host.hears(event):
            # An event that raises here did so in its own invocation too, and was reported then.
            with suppress(Exception):
                sets.add(event.to_envelope(host.agent.listens_to[event.name]))
    return sets
