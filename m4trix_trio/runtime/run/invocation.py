"""One agent's invocations in one run, one at a time. An agent's `Context` checks a call, and then passes it here."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from functools import partial
from typing import Any

import trio

from ...agents.agent import Agent, Logic
from ...agents.context import Context
from ...agents.host import Expectation, Memo, PlannedChild
from ...agents.resources import Resources
from ...core import checks
from ...core.codec import Draft
from ...core.envelope import Envelope, Meta, StoredEvent
from ...core.errors import EmitValidationError, RunEndedError
from ...core.hosting import explain_asyncio_error
from ...core.lifecycle import AgentError
from ...core.limits import Limits
from ...core.outcome import Outcome
from ...core.principal import Principal
from ...core.scheduling import Pacer
from ...core.usage import Usage, read_report
from ...folds.fold import Fold
from ...observe.observer import RunTrace
from ...stores import History
from ...wiring.routes import Route
from ...wiring.setup import MAIN, Binding
from . import endings
from .children import Caller, cap_deadlock, charge_ancestors
from .deadlocks import AgentNode
from .environment import Prepared, RunSpec
from .hooks import FindChild, InvocationHooks
from .parts import ChildRun, RunParts


class InvocationHost:
    __slots__ = ("_admit", "_children", "_hooks", "_ignored_emit", "_invalid_emit", "_logic", "_parts", "_stamp",
                 "_trigger", "active", "agent", "binding", "closed", "is_spared", "max_event_bytes", "memo", "outlets",
                 "pacer", "thread")  # fmt: skip

    _trigger: Envelope[Any]

    def __init__(self, binding: Binding, parts: RunParts, hooks: InvocationHooks | None) -> None:
        env = parts.env
        self.binding = binding
        self.agent = binding.agent
        self.outlets: Mapping[type, Any] = env.routes.own[binding]
        self.thread = env.thread
        self.max_event_bytes = env.max_event_bytes
        self.pacer = Pacer(env.pacing_clock)
        #: The context of the invocation in progress.
        self.active: Context[Any, Any, Any] | None = None
        #: Whether the run has stopped, and whether this agent completed it and so may finish.
        self.closed = self.is_spared = False
        self.memo: Memo | None = None
        self._parts = parts
        self._admit = parts.admit
        self._hooks = hooks
        #: What this invocation's emits share, made for the first of them.
        self._stamp: Meta | None = None
        self._invalid_emit: EmitValidationError | None = None
        #: The name of a durable event that was emitted after the run's end, and so will never be stored.
        self._ignored_emit: str | None = None
        self._children: dict[ChildRun, None] | None = None
        # Tracing, recovery and a cap each wrap the agent's function, so an agent with none of them pays nothing.
        logic = self.agent.logic if parts.trace is None else self._traced
        logic = logic if hooks is None else hooks.wrap(logic)
        self._logic: Logic = partial(self._with_permit, logic) if binding in env.caps else logic

    # What the mailbox calls

    def invoke(self, envelope: Envelope[Any]) -> Awaitable[object]:
        self._trigger, self._stamp, own = envelope, None, self.agent.trigger_types
        # The agent gets a copy that it may change (G19), of its own class even if the sender used another.
        if envelope.copier is not None or (type(envelope.payload) not in own and own):
            envelope = envelope.copy(self.agent.listens_to.get(envelope.name))
        self.active = context = Context(envelope, envelope.payload, self)
        return self._logic(context)

    def handle_error(self, error: BaseException) -> None:
        """An `Exception` is the agent's failure (G17). Anything else, such as a cancellation, is raised again."""
        if isinstance(error, Exception):
            self._report(error)
        elif isinstance(error, BaseExceptionGroup) and (parts := error.split(Exception))[0] is not None:
            self._report(parts[0])  # a cancellation must not hide an error beside it
            raise parts[1] or error from None
        else:
            raise error

    def end_invocation(self) -> None:
        self.active = None
        if self._invalid_emit is not None:
            self._report(self._invalid_emit)
        # An invocation that the run's end overtook has not finished, since its last emits were ignored.
        if self._hooks is not None and not self.closed:
            self._hooks.on_finished(self._trigger)

    def close(self, spare: bool) -> None:
        self.closed, self.is_spared = True, spare

    def _report(self, error: Exception) -> None:
        parts, agent_id, error = self._parts, self.agent.id, explain_asyncio_error(error)
        invalid_emit, self._invalid_emit = self._invalid_emit, None
        if invalid_emit is not None and invalid_emit is not error:
            self._report(invalid_emit)
            if not _comes_from(error, invalid_emit):
                self.log(f'agent "{agent_id}" failed after its invalid emit', error)
        elif self.closed:
            if not _comes_from(error, parts.state.error):
                self.log(f'agent "{agent_id}" failed after the run had ended', error)
        elif not parts.env.continues_after_errors:
            parts.end(endings.agent_error(error, agent_id), None)
        else:
            name, correlation_id = self._trigger.name, self._trigger.stamp.correlation_id
            self.log(f'agent "{agent_id}" failed on "{name}", and the run goes on', error)
            route, draft = parts.env.prepare_lifecycle(AgentError(agent_id, name, endings.public_info(error)))
            self._admit(route, draft, self._new_stamp(correlation_id), self.binding)

    async def _with_permit(self, logic: Logic, context: Context[Any, Any, Any]) -> None:
        env = self._parts.env
        cap = env.caps[self.binding]
        if cap.is_full and (deadlock := cap_deadlock(self.binding, self._parts.spec.caller)):
            self._parts.end(endings.failed_by(self.agent.id, deadlock), None)
            return
        await cap.acquire(self, env.waits.check)
        try:
            if not self.closed:
                await logic(context)
        finally:
            cap.release(self)

    async def _traced(self, context: Context[Any, Any, Any]) -> None:
        assert self.trace is not None
        state = self._parts.state
        with self.trace.invocation(self.agent.id, context.trigger) as invocation:
            await self.agent.logic(context)
            # Neither a caught invalid emit nor ctx.fail raises, yet each is this invocation's error.
            failed_the_run = state.ending and getattr(state.ending.payload, "agent_id", None) == self.agent.id
            invocation.error = self._invalid_emit or (state.error if failed_the_run else None)

    # Emitting

    def emit(self, route: Route, draft: Draft) -> None:
        if self._stamp is None:
            self._stamp = self._new_stamp(self._trigger.stamp.correlation_id, route)
        if self._hooks is None or not self._hooks.is_repeated_emit(route, draft, None):
            self._admit(route, draft, self._stamp, self.binding)

    def send(self, route: Route, draft: Draft) -> Awaitable[object] | None:
        """Publish if there is room. Return what the caller must await, which is usually nothing."""
        if (stamp := self._stamp) is None:
            stamp = self._stamp = self._new_stamp(self._trigger.stamp.correlation_id, route)
        if not (line := self._parts.line).has_room(route) and not line.may_pass(route, draft, stamp):
            return line.wait(route, partial(self._admit_sent, route, draft, stamp), self)
        if self._hooks is None or not self._hooks.is_repeated_emit(route, draft, None):
            self._admit(route, draft, stamp, self.binding, True)
        return self.pacer.pause_shielded() if self.pacer.due() else None  # G10

    def _admit_sent(self, route: Route, draft: Draft, stamp: Meta) -> None:
        """Like an emit, it is ignored once the run has stopped. Unlike one, it is never dropped."""
        self.pacer.restart()  # the sender has waited
        if self.closed:
            self.ignore_emit(route.spec.type)
        elif self._hooks is None or not self._hooks.is_repeated_emit(route, draft, None):
            self._admit(route, draft, stamp, self.binding, True)

    async def request(self, route: Route, draft: Draft, expectation: Expectation) -> Envelope[Any]:
        parts = self._parts
        with parts.replies.new_request(route, expectation, self) as request:
            if self._hooks is not None and self._hooks.is_repeated_emit(route, draft, request):
                parts.env.waits.check(self)
            else:
                self._admit(route, draft, self._new_stamp(request.id, route), self.binding)
            await request.wait()
        if self.closed:  # the end came with the reply
            await trio.lowlevel.checkpoint_if_cancelled()
        return await request.reply()

    def refuse(self, error: EmitValidationError) -> None:
        if not self._parts.env.continues_after_errors:
            self._parts.end(endings.invalid_emit(error), None)
        elif self._invalid_emit is None:
            self._invalid_emit = error

    def ignore_emit(self, event_type: object) -> None:
        route = self.tool_outlets.get(event_type) if isinstance(event_type, type) else None
        if route is not None and route.durable:
            self._ignored_emit = route.name

    def _new_stamp(self, correlation_id: str | None, emitted: Route | None = None) -> Meta:
        """For an event that the trigger causes. An emit is one hop deeper, and past `max_depth` this raises (G12)."""
        parts, cause = self._parts, self._trigger.stamp
        depth = cause.depth if emitted is None else cause.depth + 1
        if emitted is not None and (too_deep := parts.state.check_depth(emitted.name, depth, self.agent.id)):
            parts.end(too_deep, None)
            raise too_deep.error  # type: ignore[misc]
        return parts.spec.stamp(correlation_id, depth, f"{cause.event_id}-{self._trigger.seq}", self.agent.id)

    # Reading

    async def flush(self) -> None:
        """An outside publish that waits for room may be the reader's own, and then nobody waits for the reader (G7)."""
        await self._wait_until_stored()
        parts, reader, capacity = self._parts, self._parts.readers.pacing, self._parts.env.capacity
        while reader and parts.state.is_open and reader.is_behind(capacity) and not parts.line.has_outsiders:
            await reader.wait_until_within(capacity)

    async def read_fold(self, fold: Fold[Any]) -> tuple[Any, str]:
        spec, cache = self._parts.spec, self._parts.env.folds
        await self._wait_until_stored()
        if self._ignored_emit is not None:
            raise RunEndedError(
                f'{self.speaker} emitted "{self._ignored_emit}" after the run had ended, so fold "{fold.name}" can '
                "never include it. Emit before you complete the run."
            )
        if fold.scope == "run":
            return await self._parts.readers.of_fold(fold, partial(cache.new_reader, fold, spec.key, spec.id)).read()
        reader = cache.borrow(fold, spec.key)
        try:
            return await reader.read()
        finally:
            cache.give_back(fold, spec.key)

    def store_checkpoint(self, name: str, data: bytes) -> None:
        """A checkpoint is no emit, so the agent that completed the run may still compact."""
        self._check_may_go_on()
        if self._hooks is None or not self._hooks.is_repeated_checkpoint(name):
            route = self._parts.env.routes.checkpoint(name)
            self._admit(route, (None, data, None), self._new_stamp(None), self.binding)

    async def _wait_until_stored(self) -> None:
        """Wait for everything that the run has admitted so far (G5)."""
        state, writer, seq = self._parts.state, self._parts.writer, self._parts.state.seq
        await trio.lowlevel.checkpoint()
        if writer is not None and not await writer.wait(seq):
            raise state.stopped_error(self._parts.spec.id) from state.error

    def _check_may_go_on(self) -> None:
        if self.closed and not self.is_spared:
            raise self._parts.state.stopped_error(self._parts.spec.id)

    # Ending, and usage

    def complete(self) -> None:
        self._parts.end(endings.completed_by(self.agent.id), self.binding)

    def fail(self, error: Exception) -> None:
        if not self._parts.end(endings.failed_by(self.agent.id, error), None):
            self.log(f'agent "{self.agent.id}" called ctx.fail after the run had ended', error)

    def report_usage(self, figures: Mapping[str, Any], model: str | None) -> None:
        report, model, dropped = read_report(figures, model)
        for figure in dropped:
            self.log(f'agent "{self.agent.id}" reported {figure}, which is no amount and was dropped')
        if self.trace is not None:
            self.trace.usage(self.agent.id, report, model)
        usage = Usage.of(report, model)
        if self._hooks is None or not self._hooks.is_repeated_usage(usage):
            self._spend(usage, is_own=True)
            charge_ancestors(self._parts.spec.caller, usage)

    def _charge_for_child(self, usage: Usage) -> Usage:
        usage = usage if self._hooks is None else self._hooks.new_part_of_child_usage(usage)
        self._spend(usage, is_own=False)
        return usage

    def _spend(self, usage: Usage, *, is_own: bool) -> None:
        if over_budget := self._parts.state.spend(usage, self.agent.id, is_own=is_own):
            self._parts.end(over_budget, None)

    # Child runs

    def plan_child(self, payload: object, context_id: str | None, limits: Mapping[str, Any]) -> PlannedChild:
        context_id = None if context_id is None else checks.identifier("context_id", context_id)
        child_limits = self._parts.spec.limits.override(limits, beside="context_id")
        start = self._parts.env.prepare(payload, MAIN)
        find = None if self._hooks is None else self._hooks.plan_child(start, context_id)
        return partial(self._execute_child, start, context_id, child_limits, find)

    async def _execute_child(
        self, start: Prepared, context_id: str | None, limits: Limits, find: FindChild | None, log_failure: bool
    ) -> Outcome:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_may_go_on()
        parts, own, cause = self._parts, self._parts.spec, self._new_stamp(None, start[0])
        caller = Caller(own.caller, own.id, parts.state, parts.trace, self._charge_for_child, self._is_waiting_here)

        def new_spec(context_id: str | None, run_id: str | None) -> RunSpec:
            inherited = own.principal, limits, own.fence, cause.causation_id, cause.depth, caller
            return RunSpec.new(parts.env.store, context_id, run_id, *inherited)

        child = await find(caller, new_spec) if find else parts.new_child(new_spec(context_id, None), start)
        if isinstance(child, Outcome):
            return child
        self._children = children = self._children or {}
        children[child] = None
        try:
            await child.run_as_child()
        finally:
            del children[child]
        if log_failure:
            child.log_failure()
        return child.result()

    def _is_waiting_here(self, binding: Binding) -> bool:
        askers = (request.asker for request in self._parts.replies.requests.values())
        return binding is self.binding or any(
            isinstance(each, InvocationHost) and each.binding is binding for each in askers
        )

    # Its node in the wait graph

    def blockers(self) -> list[AgentNode]:
        parts = self._parts
        found: list[AgentNode] = []
        if parts.line.length:
            found += parts.line.blockers_of(self)
        if parts.replies.requests:
            found += parts.replies.blockers_of(self)
        if self.binding in parts.env.caps:
            found += parts.env.caps[self.binding].blockers_of(self)
        for child in list(self._children or ()):
            found += child.agents()
        return found

    def review_sends(self) -> None:
        self._parts.line.review()

    # What a `Context` reads

    @property
    def attempt(self) -> int:
        return 1 if self._hooks is None else self._hooks.attempt

    @property
    def principal(self) -> Principal | None:
        return self._parts.spec.principal

    @property
    def resources(self) -> Resources:
        return self._parts.env.resources

    @property
    def history(self) -> History:
        return History(self._parts.env.store, self._parts.spec.key, self._parts.spec.id, self._wait_until_stored)

    @property
    def speaker(self) -> str:
        return f'Agent "{self.agent.id}"'

    @property
    def tool_outlets(self) -> Mapping[type, Any]:
        return self._parts.env.routes.emitted[self.binding]

    @property
    def trace(self) -> RunTrace | None:
        return self._parts.trace

    @property
    def cannot_compact(self) -> str | None:
        return None if self.agent.may_compact else "an aggregator only reads its folds"

    @property
    def peers(self) -> list[Agent]:
        return [binding.agent for binding in self._parts.env.routes.own]

    def hears(self, event: StoredEvent) -> bool:
        return self.agent.hears(event.name) and any(each.name in event.channels for each in self.binding.subscribed_to)

    def log(self, what: str, error: BaseException | None = None) -> None:
        self._parts.env.log.report(self._parts.spec.describe(what), error)


def _comes_from(error: BaseException, origin: BaseException | None) -> bool:
    """Whether an error is one that is reported already, perhaps wrapped by a nursery."""
    if isinstance(error, BaseExceptionGroup) and error is not origin:
        return all(_comes_from(inner, origin) for inner in error.exceptions)
    return error is origin
