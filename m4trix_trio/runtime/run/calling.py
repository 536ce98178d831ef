"""The child runs of one agent's invocations. Each is an effect: in a rerun, one that has ended gives its outcome."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec
import trio
from trio.lowlevel import Task

from ...agents.host import PlannedChild
from ...agents.scopes import Effect, Scope, digest
from ...core import checks
from ...core.codec import canonical_json, to_json
from ...core.envelope import Meta, StoredEvent
from ...core.lifecycle import RunCancelled
from ...core.limits import Limits
from ...core.outcome import Outcome
from ...core.usage import Usage
from ...wiring.routes import Route
from ...wiring.setup import MAIN, Binding
from .children import Caller
from .deadlocks import AgentNode
from .environment import Prepared, RunSpec
from .hooks import InvocationHooks
from .parts import ChildRun, RunParts
from .waiting import Wait


class Invoker(NamedTuple):
    """What the calls need of the agent's host."""

    check_may_go_on: Callable[[], None]
    new_stamp: Callable[[str | None, Route], Meta]
    charge: Callable[[Usage], None]
    is_waiting: Callable[[Binding], bool]


class _Start(msgspec.Struct, rename="camel"):
    """With the name of its start event, this tells a child from others."""

    context_id: str | None
    payload: msgspec.Raw


class _Ended(msgspec.Struct):
    end: msgspec.Raw
    terminal: msgspec.Raw


class ChildCalls:
    def __init__(self, parts: RunParts, hooks: InvocationHooks | None) -> None:
        self._parts, self._hooks = parts, hooks
        #: Each child that is running, with the task that it holds up and how many nurseries that had open before.
        self._running: dict[ChildRun, tuple[Task, int]] = {}

    def agents(self) -> list[AgentNode]:
        return [agent for child in list(self._running) for agent in child.agents()]

    def waits(self) -> dict[Task, Wait]:
        return {task: Wait(depth, child=child.waiting) for child, (task, depth) in self._running.items()}

    async def plan(
        self,
        invoker: Invoker,
        scope: Scope,
        payloads: Iterable[object],
        context_id: str | None,
        limits: Mapping[str, Any],
    ) -> list[PlannedChild]:
        context_id = None if context_id is None else checks.identifier("context_id", context_id)
        child_limits = self._parts.spec.limits.override(limits, beside="context_id")
        starts = [self._parts.env.prepare(payload, MAIN) for payload in payloads]
        await trio.lowlevel.checkpoint_if_cancelled()
        planned: list[PlannedChild] = []
        for start in starts:
            effect = None if scope.log is None else await self._begin(scope, start, context_id, len(starts) == 1)
            planned.append(partial(self._execute, invoker, scope, effect, start, context_id, child_limits))
        return planned

    async def _begin(self, scope: Scope, start: Prepared, context_id: str | None, is_alone: bool) -> Effect:
        route, (payload, data, _) = start

        def normalize(stored: bytes) -> bytes:
            known = msgspec.json.decode(stored, type=_Start)
            data = bytes(known.payload)
            return to_json(_Start(known.context_id, msgspec.Raw(canonical_json(route.spec.decode(data), data))))

        written = canonical_json(payload, data)
        input = to_json(_Start(context_id, msgspec.Raw(written if route.durable else to_json(digest(written)))))
        number = await scope.number_in_start_order("child", route.name, input) if is_alone else None
        effect = scope.effect("child", route.name, input, normalize if route.durable else None, number)
        effect.record()
        return effect

    async def _execute(
        self,
        invoker: Invoker,
        scope: Scope,
        effect: Effect | None,
        start: Prepared,
        context_id: str | None,
        limits: Limits,
        log_failure: bool,
    ) -> Outcome:
        await trio.lowlevel.checkpoint_if_cancelled()
        parts, own = self._parts, self._parts.spec
        if effect is not None and scope.log is not None:
            if (stored := await effect.stored_outcome()) is not None:
                await trio.lowlevel.checkpoint()
                return self._decode(stored.value)
            await scope.log.stored()
        invoker.check_may_go_on()
        cause = invoker.new_stamp(None, start[0])
        caller = Caller(
            own.caller, own.id, parts.state, parts.trace, invoker.charge, invoker.is_waiting, parts.questions
        )

        def new_spec(context_id: str | None, run_id: str | None) -> RunSpec:
            inherited = own.principal, limits, own.fence, cause.causation_id, cause.depth, caller
            return RunSpec.new(parts.env.store, context_id, run_id, *inherited)

        if effect is None or self._hooks is None:
            child: ChildRun | Outcome = parts.new_child(new_spec(context_id, None), start)
        else:
            child = await self._hooks.plan_child(effect, start, context_id)(caller, new_spec)
        if isinstance(child, Outcome):
            self._note_end(effect, child)
            if effect is not None:
                await effect.in_order()
            return child
        self._running[child] = (task := scope.waiting_task), len(task.child_nurseries)
        try:
            await child.run_as_child()
        finally:
            del self._running[child]
            parts.rouse()
            self._note_end(effect, child.outcome)
        await parts.awake()
        if effect is not None:
            await effect.in_order()
        if log_failure:
            child.log_failure()
        return child.result()

    def _note_end(self, effect: Effect | None, outcome: Outcome | None) -> None:
        """A rerun replaces a child that its caller gave up on, or whose result is transient."""
        if outcome is not None and outcome.end.usage is not None and self._parts.claim is not None:
            self._parts.claim.note_usage(outcome.end.usage, is_own=False)
        if effect is None:
            return
        terminal = None if outcome is None else outcome.event
        spec = None if terminal is None else self._parts.env.routes.specs.get(terminal.name)
        if outcome is None or outcome.end_event is None or was_given_up(outcome.end) or (spec and spec.transient):
            effect.end("cancelled")
        else:
            events = outcome.end_event.to_json(), b"null" if terminal is None else terminal.to_stored(()).to_json()
            effect.end("succeeded", to_json(_Ended(*map(msgspec.Raw, events))))

    def _decode(self, value: bytes) -> Outcome:
        ended = msgspec.json.decode(value, type=_Ended)
        terminal = None if bytes(ended.terminal) == b"null" else StoredEvent.from_json(bytes(ended.terminal))
        return self._parts.env.routes.outcome(StoredEvent.from_json(bytes(ended.end)), terminal)


def was_given_up(end: object) -> bool:
    return isinstance(end, RunCancelled) and end.reason == "caller-cancelled"
