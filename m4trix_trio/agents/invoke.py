"""The host of an agent that runs outside any network."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import attrs
import trio

from ..core import checks
from ..core.calls import called
from ..core.codec import MAX_EVENT_BYTES, Draft
from ..core.envelope import Envelope, StoredEvent, lone_envelope, new_id
from ..core.errors import DivergedError, EmitValidationError, EventValidationError, InvocationError, ReplyTimeoutError
from ..core.events import EventSpec, find_spec, listed, outside_spec
from ..core.hosting import explain_asyncio_error, require_trio
from ..core.lifecycle import ErrorInfo, RunCompleted, RunFailed
from ..core.limits import Limits
from ..core.outcome import Outcome
from ..core.principal import Principal
from ..core.sequence import EventSequence
from ..folds.cache import FoldCache, FoldCacheOptions
from ..folds.fold import Fold
from ..observe.log import DEFAULT_LOGGER, Log
from ..stores import History, MemoryStore, StoreKey
from .context import Context
from .host import Expectation, Memo, PlannedChild
from .question import Question
from .resources import ResourceOptions, Resources
from .scopes import Scope, invocation_key

if TYPE_CHECKING:
    from .agent import Agent


class SoloRun:
    cannot_compact = "outside a network there is no store for its checkpoint"
    trace = None
    attempt = 1
    peers = ()
    limits = Limits()
    will_resume = False

    def __init__(
        self,
        agent: Agent,
        principal: Principal | None,
        resources: ResourceOptions,
        reply: Callable[[Any], object] | None,
    ) -> None:
        self.agent = agent
        self.outlets: Mapping[type, Any] = agent.emits
        self.tool_outlets = agent.all_emits
        self.speaker = f'Agent "{agent.id}"'
        self.memo: Memo | None = None
        self.principal = principal
        self.resources = Resources(resources)
        self.active: object = None
        self.thread = threading.get_ident()
        self.max_event_bytes: float = MAX_EVENT_BYTES
        self.closed = False
        self._reply = reply and checks.function("reply", reply)
        folded = {name for fold in agent.folds for name in fold.specs}
        self._sequence = EventSequence(folded, principal.id if isinstance(principal, Principal) else None)
        self._store, self._run_id = MemoryStore(), self._sequence.run_id
        self._key = StoreKey.of(self._sequence.context_id, principal)
        self.history = self.repeatable_history = History(self._store, self._key, self._run_id, self.flush)
        self._unstored: list[StoredEvent] = []
        self._storing = trio.StrictFIFOLock()
        self._trigger: Envelope[Any] | None = None
        self._last_emit: Envelope[Any] | None = None
        self._emitted: list[Any] = []
        self._error: Exception | None = None

    async def invoke(self, payload: object, history: Iterable[object]) -> list[Any]:
        require_trio()
        for item in history:
            if isinstance(item, Envelope | StoredEvent):
                self._sequence.note(item)
                if isinstance(item, StoredEvent):
                    self._unstored.append(item)
                elif not ((spec := find_spec(type(item.payload))) and spec.transient):
                    self._unstored.append(item.to_stored(()))
            elif not outside_spec(item).transient:
                self._record_outside(item)
        trigger = self._record_outside(payload)
        if not self.agent.hears(trigger.name):
            raise EventValidationError(
                f'Agent "{self.agent.id}" does not listen to "{trigger.name}". '
                f"Invoke it with {listed(self.agent.listens_to.values())}.",
                event_name=trigger.name,
                reason="undeclared",
            )
        self._trigger = trigger = trigger.copy(self.agent.listens_to.get(trigger.name))
        await self.flush()
        self._scope = Scope(invocation_key(trigger, self.agent.id), trio.lowlevel.current_task(), None)
        self.active = context = Context(trigger, trigger.payload, self)
        try:
            await self.agent.logic(context)
        except Exception as error:
            if self._error is None or self._error is error:
                if (clearer := explain_asyncio_error(error)) is not error:
                    raise clearer from error
                raise
            raise self._error  # noqa: B904  The later error becomes its context.
        finally:
            self.active = None
        if self._error is not None:
            raise self._error
        return self._emitted

    def emit(self, spec: EventSpec, draft: Draft) -> None:
        self._emitted.append(draft[0])
        self._last_emit = self._record(spec, draft, self._trigger, self.agent.id)

    def send(self, spec: EventSpec, draft: Draft) -> Awaitable[None]:
        """There is no mailbox to wait for."""
        self.emit(spec, draft)
        return trio.lowlevel.cancel_shielded_checkpoint()  # noqa: ASYNC105

    async def request(self, spec: EventSpec, draft: Draft, expectation: Expectation) -> Envelope[Any]:
        self.emit(spec, draft)
        assert self._last_emit is not None
        return await self._reply_to(self._last_emit, expectation)

    def ask(self, spec: EventSpec, draft: Draft, answers: dict[str, EventSpec], of: str | None) -> Question[Any]:
        """Each wait asks `reply` again, until that gives an answer. If it gives None, the wait has timed out."""
        self.emit(spec, draft)
        asked, reply_type, answer = self._last_emit, reduce(or_, (each.type for each in answers.values())), None

        async def wait(timeout: float) -> Envelope[Any]:
            nonlocal answer
            assert asked is not None
            await trio.lowlevel.checkpoint()
            answer = answer or await self._reply_to(asked, Expectation(reply_type, None, timeout))
            return answer

        return Question(new_id(), wait)

    async def sleep(self, seconds: float) -> None:
        await trio.lowlevel.checkpoint()

    def current_scope(self) -> Scope:
        return self._scope.innermost()

    def check_may_work(self) -> None:
        """There is no other plane."""

    def diverge(self, how: str) -> DivergedError:
        raise AssertionError("there is no earlier attempt")

    async def _reply_to(self, asked: Envelope[Any], expectation: Expectation) -> Envelope[Any]:
        await trio.lowlevel.checkpoint()
        answer = None
        if self._reply is not None:
            with trio.move_on_after(expectation.timeout):
                answer = await called(self._reply, asked.copy().payload)
        if answer is not None and (reply := expectation.accept(self._record_outside(answer, asked))):
            return reply
        raise ReplyTimeoutError(
            f'The request "{asked.name}" got no reply. Give invoke() a reply= function that returns '
            f"{listed(expectation.specs.values())}{' and passes where=' if expectation.where else ''}.",
            expectation.timeout,
        )

    def emit_at_end(self, spec: EventSpec, draft: Draft) -> None:
        """There is no run to end."""

    def ignore_emit(self, event_type: object) -> None:
        """There is no run to end, so no emit is ignored."""

    def refuse(self, error: EmitValidationError) -> None:
        self.fail(error)

    async def flush(self) -> None:
        async with self._storing:
            if events := self._unstored[:]:
                await self._store.append(self._key, events)
                del self._unstored[: len(events)]

    def complete(self) -> None:
        """There is no run to end."""

    def fail(self, error: Exception) -> None:
        self._error = self._error or error

    def report_usage(self, figures: Mapping[str, Any], model: str | None) -> None:
        """There is no run to charge."""

    def hears(self, event: StoredEvent) -> bool:
        return self.agent.hears(event.name)

    def log(self, what: str, error: BaseException | None = None) -> None:
        Log(DEFAULT_LOGGER).report(f"Under invoke, {what}.", error)

    async def plan_children(
        self, payloads: Iterable[object], context_id: str | None, limits: Mapping[str, Any]
    ) -> list[PlannedChild]:
        return [self._plan_child(payload, context_id, limits) for payload in payloads]

    def _plan_child(self, payload: object, context_id: str | None, limits: Mapping[str, Any]) -> _ScriptedChild:
        Limits().override(limits, beside="context_id")
        if self._reply is None:
            raise InvocationError(
                f"{self.speaker} starts a child run. Give invoke() a reply= function to stand in for it."
            )
        return _ScriptedChild(self, self._reply, self.wrap(payload).payload, context_id or new_id())

    async def read_fold(self, fold: Fold[Any]) -> tuple[Any, str]:
        await self.flush()
        cache = FoldCache(self._store, FoldCacheOptions(), Log(DEFAULT_LOGGER))
        return await cache.new_reader(fold, self._key, self._run_id).read()

    async def store_checkpoint(self, name: str, make: Callable[[], Awaitable[bytes]]) -> None:
        raise AssertionError(self.cannot_compact)

    def _record(
        self, spec: EventSpec, draft: Draft, cause: Envelope[Any] | None, agent_id: str | None = None
    ) -> Envelope[Any]:
        """Add an event to the run, and to its history unless it is transient."""
        envelope = self._sequence.add(spec.name, draft, cause=cause, agent_id=agent_id)
        if not spec.transient:
            self._unstored.append(envelope.to_stored(()))
        return envelope

    def _record_outside(self, payload: object, cause: Envelope[Any] | None = None) -> Envelope[Any]:
        spec = outside_spec(payload)
        return self._record(spec, spec.codec.encode(payload, MAX_EVENT_BYTES), cause)

    def wrap(self, payload: object) -> Envelope[Any]:
        principal_id = self.principal.id if self.principal else None
        return lone_envelope(outside_spec(payload), payload, self._run_id, self._key.context_id, principal_id)


@attrs.frozen
class _ScriptedChild:
    """A child run that ends with what `reply` returns, or fails with what it raises."""

    solo: SoloRun
    reply: Callable[[Any], object]
    payload: object
    context_id: str

    async def __call__(self, log_failure: bool) -> Outcome:
        await trio.lowlevel.checkpoint()
        try:
            answer = await called(self.reply, self.payload)
        except Exception as error:
            failed = RunFailed(ErrorInfo(type(error).__name__, "The reply function raised.", "agent-error"))
            return Outcome(new_id(), self.context_id, failed, error)
        if answer is None:
            return Outcome(new_id(), self.context_id, RunCompleted("agent"))
        event = self.solo.wrap(answer)
        return Outcome(new_id(), self.context_id, RunCompleted("terminal-event", event.name), None, event)
