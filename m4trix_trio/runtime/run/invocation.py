"""One agent's invocations in one run, one at a time. An agent's `Context` checks a call, and then passes it here."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

import msgspec
import trio
from trio.lowlevel import Task

from ...agents.agent import Agent, Logic
from ...agents.context import Context
from ...agents.host import Expectation, Memo, PlannedChild
from ...agents.question import Question
from ...agents.resources import Resources
from ...agents.scopes import Effect, Scope, invocation_key
from ...core.codec import Draft, canonical_json, to_json
from ...core.envelope import Envelope, Meta, StoredEvent
from ...core.errors import DivergedError, EmitValidationError, RunEndedError, RunHandedOverError
from ...core.events import EventSpec
from ...core.hosting import explain_asyncio_error
from ...core.lifecycle import AgentError
from ...core.limits import Limits
from ...core.principal import Principal
from ...core.usage import Usage, read_report
from ...folds.fold import Fold
from ...observe.observer import RunTrace
from ...stores import History
from ...stores.questions import is_childs_question
from ...wiring.routes import Route
from ...wiring.setup import Binding
from . import asking, endings, reading
from .calling import ChildCalls, Invoker
from .children import cap_deadlock, charge_ancestors
from .deadlocks import AgentNode
from .hooks import InvocationHooks
from .parts import RunParts
from .state import Phase
from .waiting import Work


class InvocationHost:
    __slots__ = ("_children", "_has_raised", "_hooks", "_ignored_emit", "_invalid_emit", "_logic",
                 "_may_get_namesake", "_needs_cleanup", "_parts", "_scope", "_stamp", "_task", "_trigger", "active",
                 "agent", "binding", "closed", "is_spared", "max_event_bytes", "memo", "outlets",
                 "thread")  # fmt: skip

    _trigger: Envelope[Any]
    _task: Task

    def __init__(self, binding: Binding, parts: RunParts, hooks: InvocationHooks | None) -> None:
        env = parts.env
        self.binding = binding
        self.agent = binding.agent
        self.outlets: Mapping[type, Any] = env.routes.own[binding]
        self.thread = env.thread
        self.max_event_bytes = env.max_event_bytes
        #: The context of the invocation in progress.
        self.active: Context[Any, Any, Any] | None = None
        #: Whether the run has stopped, and whether this agent completed it and so may finish.
        self.closed = self.is_spared = False
        self.memo: Memo | None = None
        self._parts = parts
        self._hooks = hooks
        #: What this invocation's emits share, made for the first of them.
        self._stamp: Meta | None = None
        self._invalid_emit: EmitValidationError | None = None
        #: The name of a durable event that was emitted after the run's end, and so will never be stored.
        self._ignored_emit: str | None = None
        self._children: ChildCalls | None = None
        #: That of the invocation in progress, once something has needed it.
        self._scope: Scope | None = None
        self._has_raised = False
        #: False for as long as it has had no hooks, no scope and no invalid emit, as is so for most agents.
        self._needs_cleanup = hooks is not None
        self._may_get_namesake = env.routes.has_namesakes
        # Tracing, recovery and a cap each wrap the agent's function, so an agent with none of them pays nothing.
        logic = self.agent.logic if parts.trace is None else self._traced
        logic = logic if hooks is None else hooks.wrap(logic)
        self._logic: Logic = partial(self._with_permit, logic) if binding in env.caps else logic

    # What the mailbox calls

    def serve_in(self, task: Task) -> None:
        self._task = task

    def invoke(self, envelope: Envelope[Any]) -> Awaitable[object]:
        self._trigger = envelope
        self._stamp = None
        # The agent gets a copy that it may change (G19), of its own class even if the sender used another.
        if envelope.copier is not None or self._may_get_namesake:
            envelope = envelope.copy(self.agent.listens_to.get(envelope.name))
        logic = self._logic
        self.active = context = Context(envelope, envelope.payload, self)
        return logic(context)

    def handle_error(self, error: BaseException) -> None:
        """An `Exception` is the agent's failure (G17). Anything else, such as a cancellation, is raised again."""
        self._has_raised = self._hooks is not None or self._scope is not None
        try:
            if isinstance(error, Exception):
                self._report(error)
            elif isinstance(error, BaseExceptionGroup) and (own := error.subgroup(Exception)) is not None:
                self._report(own)  # a cancellation must not hide an error beside it
                raise error.split(Exception)[1] or error from None
            else:
                raise error
        finally:
            del error  # its traceback has this frame, and that cycle would keep an unloaded run in memory

    def end_invocation(self) -> None:
        if not self._needs_cleanup:
            self.active = None
            return
        self._close_scope()
        self.active = None
        if self._invalid_emit is not None:
            self._report(self._invalid_emit)
        # An invocation that the run's end overtook has not finished, since its last emits were ignored.
        if self._hooks is not None and not self.closed:
            self._hooks.on_finished(self._trigger)

    def close(self, spare: bool) -> None:
        self.closed, self.is_spared = True, spare

    def _close_scope(self) -> None:
        """A rerun that has had no effect may still have to answer for those of an earlier attempt."""
        if self._scope is not None or self.attempt > 1:
            with suppress(DivergedError):  # which has failed the run
                self._own_scope().close(has_returned=not self._has_raised)
        self._scope, self._has_raised = None, False

    def _report(self, error: Exception) -> None:
        parts, agent_id, error = self._parts, self.agent.id, explain_asyncio_error(error)
        invalid_emit, self._invalid_emit = self._invalid_emit, None
        if invalid_emit is not None and invalid_emit is not error:
            self._report(invalid_emit)
            if not _comes_from(error, invalid_emit):
                self.log(f'agent "{agent_id}" failed after its invalid emit', error)
        elif self.closed:
            # A wait that the run's stop cuts short may raise one of these before its cancellation arrives.
            stops = RunHandedOverError if self.is_spared else (RunHandedOverError, RunEndedError)
            if not _comes_from(error, parts.state.error) and ExceptionGroup("", [error]).split(stops)[1]:
                self.log(f'agent "{agent_id}" failed after the run had ended', error)
        elif not parts.env.continues_after_errors:
            parts.end(endings.agent_error(error, agent_id), None)
        else:
            name, correlation_id = self._trigger.name, self._trigger.stamp.correlation_id
            self.log(f'agent "{agent_id}" failed on "{name}", and the run goes on', error)
            route, draft = parts.env.prepare_lifecycle(AgentError(agent_id, name, endings.public_info(error)))
            self._parts.admit(route, draft, self.new_stamp(correlation_id), self.binding)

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
        if (stamp := self._stamp) is None:
            stamp = self._stamp = self.new_stamp(self._trigger.stamp.correlation_id, route)
        if self._hooks is None or not self._emit_as_effect(route, draft, stamp, False):
            self._parts.admit(route, draft, stamp, self.binding)

    def send(self, route: Route, draft: Draft) -> Awaitable[object] | None:
        """Publish if there is room. Return what the caller must await, which is usually nothing."""
        parts = self._parts
        if (stamp := self._stamp) is None:
            stamp = self._stamp = self.new_stamp(self._trigger.stamp.correlation_id, route)
        if not parts.line.has_room(route) and not parts.line.may_pass(route, draft, stamp):
            return self._send_when_room(route, draft, stamp)
        if self._hooks is None or not self._emit_as_effect(route, draft, stamp, True):
            parts.admit(route, draft, stamp, self.binding, True)
        return pacer.pause_shielded() if (pacer := parts.env.pacer).due() else None  # G10

    async def _send_when_room(self, route: Route, draft: Draft, stamp: Meta) -> None:
        """The line admits it in whichever task made the room, so a send that is an effect is told apart beforehand."""
        effect = None if self._hooks is None else self._emit_effect(route, draft)

        def admit() -> None:
            if self.closed:
                self.ignore_emit(route.spec.type)
            elif effect is None:
                self._parts.admit(route, draft, stamp, self.binding, True)
            else:
                self._publish_once(effect, route, draft, stamp, True)

        await self._parts.line.wait(route, admit, self)
        self._parts.env.pacer.restart()

    def _emit_as_effect(self, route: Route, draft: Draft, stamp: Meta, was_sent: bool) -> bool:
        if (effect := self._emit_effect(route, draft)) is not None:
            self._publish_once(effect, route, draft, stamp, was_sent)
        return effect is not None

    def _emit_effect(self, route: Route, draft: Draft) -> Effect | None:
        """None if history says all that a rerun needs to know of this emit, and there is nothing to compare it with."""
        is_rerun = self.attempt > 1
        if not route.durable or (self._scope is None and not is_rerun):
            return None
        if (scope := self.current_scope()).log is None or not (scope.id or is_rerun):
            return None
        return scope.effect("emit", route.name, canonical_json(*draft[:2]) if is_rerun else b"null")

    def _publish_once(self, effect: Effect, route: Route, draft: Draft, stamp: Meta, was_sent: bool) -> None:
        def publish() -> None:
            if not self.closed:
                effect.record(event=self._parts.state.seq + 1)
                self._parts.admit(route, draft, stamp, self.binding, was_sent)

        if effect.past is None and effect.scope.log is not None:
            effect.scope.log.when_sure(effect.scope, publish)

    # Waiting

    def request(self, route: Route, draft: Draft, expectation: Expectation) -> Awaitable[Envelope[Any]]:
        return asking.request(self._parts, self, self._hooks, route, draft, expectation)

    def ask(self, route: Route, draft: Draft, answers: dict[str, EventSpec], of: str | None) -> Question[Any]:
        context = self.active
        assert context is not None
        return asking.ask(
            self._parts, self, lambda: context.live_host("ask").current_scope(), route, draft, answers, of
        )

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asking.sleep(self._parts, self.current_scope(), seconds)

    # Scopes

    def current_scope(self) -> Scope:
        return self._own_scope().innermost()

    def _own_scope(self) -> Scope:
        if self._scope is None:
            log = None if self._hooks is None else self._hooks.new_effect_log(self.diverge)
            self._scope = Scope(invocation_key(self._trigger, self.agent.id), self._task, log)
            self._needs_cleanup = True
        return self._scope

    def check_may_work(self) -> None:
        if self._parts.state.is_leaving:
            raise self._parts.state.stopped_error(self._parts.spec.id)

    # Invalid and late emits

    def refuse(self, error: EmitValidationError) -> None:
        if not self._parts.env.continues_after_errors:
            self._parts.end(endings.invalid_emit(error), None)
        elif self._invalid_emit is None:
            self._invalid_emit, self._needs_cleanup = error, True

    def emit_at_end(self, route: Route, draft: Draft) -> None:
        state = self._parts.state
        has_room = state.events < state.limits.max_events
        if state.phase is Phase.ENDING and state.ending is not None and not state.ending.completes and has_room:
            stamp = self.new_stamp(self._trigger.stamp.correlation_id)
            self._parts.admit(route, draft, msgspec.structs.replace(stamp, depth=stamp.depth + 1), self.binding)

    def ignore_emit(self, event_type: object) -> None:
        route = self.tool_outlets.get(event_type) if isinstance(event_type, type) else None
        if route is not None and route.durable:
            self._ignored_emit = route.name

    def new_stamp(self, correlation_id: str | None, emitted: Route | None = None) -> Meta:
        """For an event that the trigger causes. An emit is one hop deeper, and past `max_depth` this raises (G12)."""
        parts, cause = self._parts, self._trigger.stamp
        depth = cause.depth if emitted is None else cause.depth + 1
        if emitted is not None and (too_deep := parts.state.check_depth(emitted.name, depth, self.agent.id)):
            parts.end(too_deep, None)
            raise too_deep.error  # type: ignore[misc]
        return parts.spec.stamp(correlation_id, depth, f"{cause.event_id}-{self._trigger.seq}", self.agent.id)

    # Reading

    def flush(self) -> Awaitable[None]:
        return reading.flush(self._parts)

    async def read_fold(self, fold: Fold[Any]) -> tuple[Any, str]:
        if self._hooks is None:
            return await self._read_fold_now(fold)
        return await self._hooks.read_fold(self.current_scope(), fold, partial(self._read_fold_now, fold))

    async def _read_fold_now(self, fold: Fold[Any]) -> tuple[Any, str]:
        await reading.wait_until_stored(self._parts)
        if self._ignored_emit is not None:
            raise RunEndedError(
                f'{self.speaker} emitted "{self._ignored_emit}" after the run had ended, so fold "{fold.name}" can '
                "never include it. Emit before you complete the run."
            )
        return await reading.read_fold(self._parts, fold)

    async def store_checkpoint(self, name: str, make: Callable[[], Awaitable[bytes]]) -> None:
        """A checkpoint is no emit, so the agent that completed the run may still compact."""
        effect = (scope := self.current_scope()).effect("compaction", name)
        if await effect.stored_outcome() is None:
            effect.record()
            with (
                effect.ending_if_cancelled(),
                Scope(effect.key, trio.lowlevel.current_task(), scope.log, effect).entered(),
            ):
                data = await make()
            self.check_may_go_on()
            self._parts.admit(
                self._parts.env.routes.checkpoint(name), (None, data, None), self.new_stamp(None), self.binding
            )
            effect.end("succeeded")

    def check_may_go_on(self) -> None:
        if self.closed and not self.is_spared:
            raise self._parts.state.stopped_error(self._parts.spec.id)

    # Ending, and usage

    def complete(self) -> None:
        complete = partial(self._parts.end, endings.completed_by(self.agent.id), self.binding)
        if self.attempt > 1 and not self.closed and (scope := self.current_scope()).log is not None:
            scope.log.when_sure(scope, complete)
        else:
            complete()

    def diverge(self, how: str) -> DivergedError:
        self._parts.end(ending := endings.diverged(self.agent.id, how), None)
        return cast(DivergedError, ending.error)

    def fail(self, error: Exception) -> None:
        if not self._parts.end(endings.failed_by(self.agent.id, error), None):
            self.log(f'agent "{self.agent.id}" called ctx.fail after the run had ended', error)

    def report_usage(self, figures: Mapping[str, Any], model: str | None) -> None:
        report, model, dropped = read_report(figures, model)
        for figure in dropped:
            self.log(f'agent "{self.agent.id}" reported {figure}, which is no amount and was dropped')
        usage = Usage.of(report, model)
        if self._hooks is not None:
            if (effect := self.current_scope().effect("usage", model or "", to_json(report))).past is not None:
                return
            effect.record()
        if self.trace is not None:
            self.trace.usage(self.agent.id, report, model)
        if self._parts.claim is not None:
            self._parts.claim.note_usage(usage, is_own=True)
        self._spend(usage, is_own=True)
        charge_ancestors(self._parts.spec.caller, usage)

    def _spend(self, usage: Usage, *, is_own: bool = False) -> None:
        if over_budget := self._parts.state.spend(usage, self.agent.id, is_own=is_own):
            self._parts.end(over_budget, None)

    # Child runs

    def plan_children(
        self, payloads: Iterable[object], context_id: str | None, limits: Mapping[str, Any]
    ) -> Awaitable[list[PlannedChild]]:
        self._children = self._children or ChildCalls(self._parts, self._hooks)
        invoker = Invoker(self.check_may_go_on, self.new_stamp, self._spend, self._is_waiting_here)
        return self._children.plan(invoker, self.current_scope(), payloads, context_id, limits)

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
        if self._children is not None:
            found += self._children.agents()
        return found

    def work(self) -> Work:
        children = {} if self._children is None else self._children.waits()
        can_run_again = self._hooks is not None and self.active is not None and self._hooks.can_run_again(self._trigger)
        return Work(None if self.active is None else self._task, children, can_run_again)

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
    def limits(self) -> Limits:
        return self._parts.spec.limits

    @property
    def resources(self) -> Resources:
        return self._parts.env.resources

    @property
    def history(self) -> History:
        parts = self._parts
        return History(parts.env.store, parts.spec.key, parts.spec.id, partial(reading.wait_until_stored, parts))

    @property
    def repeatable_history(self) -> History:
        is_logged = self._hooks is not None and self.active is not None
        return self._hooks.repeatable(self.history, self.current_scope) if is_logged and self._hooks else self.history

    @property
    def will_resume(self) -> bool:
        return self._parts.state.is_leaving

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
        is_on_its_channels = any(each.name in event.channels for each in self.binding.subscribed_to)
        return is_on_its_channels and self.agent.hears(event.name) and not is_childs_question(event)

    def log(self, what: str, error: BaseException | None = None) -> None:
        self._parts.env.log.report(self._parts.spec.describe(what), error)


def _comes_from(error: BaseException, origin: BaseException | None) -> bool:
    """Whether an error is one that is reported already, perhaps wrapped by a nursery."""
    if isinstance(error, BaseExceptionGroup) and error is not origin:
        return all(_comes_from(inner, origin) for inner in error.exceptions)
    return error is origin
