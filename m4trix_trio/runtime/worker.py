"""One agent in one run: the task that serves its mailbox, and the host of its contexts.

The task invokes the agent for the mailbox's current event, once that event is stored and the agent's
cap has a permit. The run's end closes the worker in the same call, and a closed worker starts nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import trio

from ..agents.agent import Agent, Logic
from ..agents.context import Context
from ..agents.host import Expectation, Memo
from ..agents.resources import Resources
from ..core.codec import Draft
from ..core.envelope import Envelope, Meta, StoredEvent
from ..core.errors import EmitValidationError, RunEndedError
from ..core.hosting import explain_asyncio_error
from ..core.lifecycle import AgentError
from ..core.principal import Principal
from ..core.scheduling import Alarm, Pacer
from ..core.usage import Usage, read_report
from ..folds.fold import Fold
from ..stores import History
from ..wiring.routes import Route
from ..wiring.setup import Binding
from . import endings
from .children import Child, cap_deadlock, charge_callers
from .mailbox import Mailbox
from .replies import Request

if TYPE_CHECKING:
    from ..observe.observer import RunTrace
    from .holder import HeldRun
    from .live import LiveRun


class Worker(Mailbox):
    __slots__ = (
        "_alarm",
        "_asking",
        "_has_task",
        "_ignored_emit",
        "_invalid_emit",
        "_stamp",
        "_trigger",
        "active",
        "agent",
        "binding",
        "closed",
        "max_event_bytes",
        "memo",
        "outlets",
        "run",
        "scope",
        "thread",
    )

    _trigger: Envelope[Any]

    def __init__(self, run: LiveRun, binding: Binding) -> None:
        services = run.services
        super().__init__(services.capacity)
        self.run = cast("HeldRun", run)
        self.binding = binding
        self.agent = binding.agent
        self.thread = services.thread
        self.max_event_bytes = services.options.max_event_bytes
        self.active: Context[Any, Any, Any] | None = None
        self.closed = False
        self.scope = trio.CancelScope()
        self.outlets: Mapping[type, Any] = services.routes.own[binding]
        self.memo: Memo | None = None
        #: What this invocation's emits share, made for the first of them.
        self._stamp: Meta | None = None
        #: The correlation id of the request that is being emitted.
        self._asking: str | None = None
        self._alarm = Alarm()
        self._has_task = False
        #: The name of a durable event that was emitted after the run's end, and so will never be stored.
        self._ignored_emit: str | None = None
        self._invalid_emit: EmitValidationError | None = None

    def hand(self, envelope: Envelope[Any]) -> None:
        """Give an idle agent its next event."""
        self.current = envelope
        (run := self.run).busy += 1
        if run.writer is None or envelope.seq <= run.writer.released:
            self.wake()

    def wake(self) -> None:
        """Its current event is stored."""
        if self._has_task:
            self._alarm.ring()
        else:
            self._has_task = True
            self.run.spawn(self.serve, self.binding.task_name)

    def close(self, *, spare: bool, cancel: bool) -> None:
        """The run has ended. A spared invocation goes on, whatever is cancelled around the run."""
        self.closed = True
        self.clear()
        if spare:
            self.scope.shield = True
        elif self._alarm.sleeper:
            self._alarm.ring()
        elif cancel:
            self.scope.cancel()

    @property
    def is_spared(self) -> bool:
        return self.run.spared is self

    @property
    def logic(self) -> Logic:
        return self.agent.logic

    async def serve(self) -> None:
        run, logic, listens_to = self.run, self.logic, self.agent.listens_to
        cap, writer = run.services.caps.get(self.binding), run.writer
        own_classes = self.agent.trigger_types
        pacer = Pacer(run.services.pacing_clock)
        with self.scope:
            while (envelope := self.current) is not None:
                if writer is not None and envelope.seq > writer.released:
                    await writer.wait(envelope.seq)
                if cap is not None:
                    if cap.full and not self.closed and (deadlock := cap_deadlock(self)):
                        run.end(endings.failed_by(self.agent.id, deadlock))
                        return
                    await cap.acquire()
                try:
                    if self.closed:
                        return
                    self._trigger, self._stamp = envelope, None
                    # The agent gets its own class, even if the sender used another for that name.
                    if envelope.copier is not None or (own_classes and type(envelope.payload) not in own_classes):
                        envelope = envelope.copy(listens_to.get(envelope.name))
                    self.active = Context(envelope, envelope.payload, self)
                    await logic(self.active)
                except Exception as error:
                    self._failed(error)
                except BaseExceptionGroup as group:  # a cancellation must not hide an error beside it
                    errors, rest = group.split(Exception)
                    if errors is not None:
                        self._failed(errors)
                    raise rest or group from None
                finally:
                    self.active = None
                    if self._invalid_emit is not None:
                        self._failed(self._invalid_emit)
                    if cap is not None:
                        cap.release()
                if self.advance() is not None:
                    if run.door is not None:
                        run.door.made_room(self.binding)
                    if pacer.due():
                        await pacer.pause()
                elif not self.closed:
                    envelope = None
                    run.rest()
                    await self._alarm.wait()
                    pacer.restart()
        if self.scope.cancelled_caught and self.is_spared:
            run.log(f'agent "{self.agent.id}" completed the run, and was cut off after end_grace')

    def _failed(self, error: Exception) -> None:
        run, agent_id, error = self.run, self.agent.id, explain_asyncio_error(error)
        invalid_emit, self._invalid_emit = self._invalid_emit, None
        if invalid_emit is not None and invalid_emit is not error:
            self._failed(invalid_emit)
            if not _comes_from(error, invalid_emit):
                run.log(f'agent "{agent_id}" failed after its invalid emit', error)
        elif self.closed:
            if not _comes_from(error, run.error):
                run.log(f'agent "{agent_id}" failed after the run had ended', error)
        elif run.services.options.on_agent_error == "fail":
            run.end(endings.agent_error(error, agent_id))
        else:
            trigger = self._trigger
            run.log(f'agent "{agent_id}" failed on "{trigger.name}", and the run goes on', error)
            route, draft = run.services.lifecycle(AgentError(agent_id, trigger.name, endings.public_info(error)))
            run.admit(route, draft, self.new_stamp(trigger.stamp.correlation_id, hops=0), self)

    def new_stamp(self, correlation_id: str | None, hops: int = 1) -> Meta:
        cause = self._trigger.stamp
        cause_id = f"{cause.event_id}-{self._trigger.seq}"
        return self.run.stamp(correlation_id, cause.depth + hops, cause_id, self.agent.id)

    # What follows is the `Host` protocol.

    @property
    def attempt(self) -> int:
        return 1

    @property
    def principal(self) -> Principal | None:
        return self.run.principal

    @property
    def resources(self) -> Resources:
        return self.run.services.resources

    @property
    def history(self) -> History:
        return History(self.run.services.store, self.run.key, self.run.id, self.run.settle)

    @property
    def speaker(self) -> str:
        return f'Agent "{self.agent.id}"'

    @property
    def tool_outlets(self) -> Mapping[type, Any]:
        return self.run.services.routes.emitted[self.binding]

    @property
    def trace(self) -> RunTrace | None:
        return self.run.trace

    def publish(self, route: Route, draft: Draft) -> None:
        if self._stamp is None:
            stamp = self.new_stamp(self._asking or self._trigger.stamp.correlation_id)
            if breach := self.run.rules.check_depth(route.name, stamp.depth, self.agent.id):
                raise self.run.breach(breach)
            self._stamp = stamp
        self.run.admit(route, draft, self._stamp, self)

    def ignore_emit(self, event_type: object) -> None:
        route = self.tool_outlets.get(event_type) if isinstance(event_type, type) else None
        if route is not None and route.durable:
            self._ignored_emit = route.name

    async def request(self, emit: Callable[[], None], route: Route, expectation: Expectation) -> Envelope[Any]:
        with Request(self.run, route, expectation, self.binding) as request:
            self._asking, self._stamp = request.id, None
            try:
                emit()
            finally:
                self._asking = self._stamp = None
            await request.wait()
        if self.closed:  # the end came with the reply
            await trio.lowlevel.checkpoint_if_cancelled()
        return await request.reply()

    def refuse(self, error: EmitValidationError) -> None:
        if self.run.services.options.on_agent_error == "fail":
            self.run.end(endings.invalid_emit(error))
        elif self._invalid_emit is None:
            self._invalid_emit = error

    async def flush(self) -> None:
        await self.run.settle()
        if self.run.stream is not None:
            await self.run.stream.caught_up()

    @property
    def cannot_compact(self) -> str | None:
        return None if self.agent.may_compact else "an aggregator only reads its folds"

    async def read_fold(self, fold: Fold[Any]) -> tuple[Any, str]:
        run, cache = self.run, self.run.services.folds
        await run.settle()
        if self._ignored_emit is not None:
            raise RunEndedError(
                f'{self.speaker} emitted "{self._ignored_emit}" after the run had ended, so fold "{fold.name}" can '
                "never include it. Emit before you complete the run."
            )
        if fold.scope == "run":
            run.folds = run.folds or {}
            if fold not in run.folds:
                run.folds[fold] = cache.new_reader(fold, run.key, run.id)
            return await run.folds[fold].read()
        reader = cache.borrow(fold, run.key)
        try:
            return await reader.read()
        finally:
            cache.give_back(fold, run.key)

    def store_checkpoint(self, name: str, data: bytes) -> None:
        """It is no emit, so the agent that completed the run may still compact."""
        if self.closed and not self.is_spared:
            raise self.run.ended_error()
        self.run.admit(
            self.run.services.routes.checkpoint(name), (None, data, None), self.new_stamp(None, hops=0), self
        )

    def complete(self) -> None:
        self.run.end(endings.completed_by(self.agent.id), by=self)

    def fail(self, error: Exception) -> None:
        if not self.run.end(endings.failed_by(self.agent.id, error)):
            self.run.log(f'agent "{self.agent.id}" called ctx.fail after the run had ended', error)

    def report_usage(self, figures: Mapping[str, Any], model: str | None) -> None:
        report, model, dropped = read_report(figures, model)
        for figure in dropped:
            self.run.log(f'agent "{self.agent.id}" reported {figure}, which is no amount and was dropped')
        if self.trace is not None:
            self.trace.usage(self.agent.id, report, model)
        self.spend(Usage.of(report, model))

    def spend(self, usage: Usage) -> None:
        self.run.spend(usage, self.agent.id)
        charge_callers(self.run.caller, usage)

    def charge_for_child(self, usage: Usage) -> Usage:
        """Return how much of it is new to the run."""
        self.run.spend(usage, self.agent.id)
        return usage

    def plan_child(self, payload: object, context_id: str | None, limits: Mapping[str, Any]) -> Child:
        return Child(self, payload, context_id, limits)

    @property
    def peers(self) -> list[Agent]:
        return [binding.agent for binding in self.run.services.routes.own]

    def hears(self, event: StoredEvent) -> bool:
        return self.agent.hears(event.name) and any(each.name in event.channels for each in self.binding.subscribed_to)

    def log(self, what: str, error: BaseException | None = None) -> None:
        self.run.log(what, error)


def _comes_from(error: BaseException, origin: BaseException | None) -> bool:
    """Whether an error is one that is reported already, perhaps wrapped by a nursery."""
    if isinstance(error, BaseExceptionGroup) and error is not origin:
        return all(_comes_from(inner, origin) for inner in error.exceptions)
    return error is origin
