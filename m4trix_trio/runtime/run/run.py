"""A run: its nursery, the one path of every event, and its run-end event.

What must stay true:

- Admitting an event and stopping the run are synchronous, so the run has one order whatever the schedule (G1, G13).
- An event enters its mailboxes as it is admitted, which is how it takes its room (G6). With a store that waits, no
  agent, reader or waiter sees it until the writer has stored it (G4).
- The run-end event is written after the nursery has closed, so it follows every agent's `finally` (G14).
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from time import time
from typing import Any

import msgspec
import trio
from trio.lowlevel import enable_ki_protection

from ...agents.host import Expectation
from ...core.codec import Draft
from ...core.envelope import Envelope, Meta, StoredEvent
from ...core.errors import ContextBusyError
from ...core.lifecycle import RunCancelled, RunEnd
from ...core.outcome import Outcome
from ...core.scheduling import Alarm, ungrouped
from ...observe.observer import RunTrace
from ...stores.interface import duplicate_run
from ...stores.questions import Answer
from ...stores.run_info import RunSummary
from ...stores.run_pages import read_run_page
from ...wiring.routes import Route
from ...wiring.setup import Binding
from . import endings, publishing
from .backpressure import Line
from .children import ancestors
from .deadlocks import AgentNode
from .endings import Ending
from .environment import Prepared, RunEnvironment, RunSpec
from .hooks import Restored, RunClaim
from .idle import IdleTimer
from .invocation import InvocationHost
from .logs import OverruledError, PlainLog
from .mailbox import Mailbox
from .questions import Questions
from .readers import RunReaders
from .replies import Replies
from .resting import Resting
from .state import Phase, RunState, Signal
from .summary import describe_cause, note_run, summary_of_end
from .waiting import Waiting
from .writer import Writer


class LiveRun:
    """Once it is made, call `run_to_end`, or stop it and call `finish`. Either releases its pin on its context.

    Its mailboxes, invocations and hooks know it only as `RunParts`, and its idle timer as `TimerOwner`.
    """

    __slots__ = ("_alarm", "_append_now", "_context_variables", "_if_cancelled", "_is_being_cancelled", "_mailboxes",
                 "_may_be_handed_over", "_milestone", "_nursery", "_questions", "_refusal", "_start", "claim", "env",
                 "idle", "line", "outcome", "readers", "replies", "spec", "state", "trace", "writer")  # fmt: skip

    _nursery: trio.Nursery

    def __init__(
        self, env: RunEnvironment, spec: RunSpec, start: Prepared | Restored, claim: RunClaim | None = None
    ) -> None:
        self.spec = spec
        self.state = state = RunState(spec.limits)
        self.readers = RunReaders()
        self.claim = claim
        #: Set when the run has finished.
        self.outcome: Outcome | None = None
        self.env = env
        self._start: Prepared | Restored | None = start
        self._mailboxes: dict[Binding, Mailbox] = {}
        self.trace: RunTrace | None = None
        self._questions: Questions | None = None
        self._context_variables = contextvars.copy_context()
        self._may_be_handed_over = self._is_being_cancelled = False
        #: What callers get in place of an outcome, if the store refused the run or it has left this plane.
        self._refusal: Exception | None = None
        #: Wakes the task that is in `run_to_end`.
        self._alarm = Alarm()
        #: Wakes the tasks that wait for the run's turn, its start or its finish.
        self._milestone: trio.Event | None = None
        if isinstance(start, Restored):
            state.restore(start.seq, start.last_name, start.events, start.usage, start.own_usage)
        self.idle = IdleTimer(spec.limits.idle_timeout, env.clock, self)

        # The in-memory store takes an event at once. Any other needs a writer.
        self._append_now: Callable[[StoredEvent], None] | None = None
        self.writer: Writer | None = None
        if spec.pin is not None and env.store_never_waits and (spec.fence is None or spec.own_fence is None):
            self._append_now = spec.pin.append_nowait
        else:
            log = claim or PlainLog(env.store, spec.key, spec.own_fence)
            self.writer = Writer(log, env, state, self.idle, self.spawn, self._on_stored, self._on_store_failure)
            if claim is not None:
                claim.attach(state, self.writer, self.hand_over_or_cancel, self.on_takeover)
        requests = start.requests if isinstance(start, Restored) else None
        self.replies = Replies(spec, state, env, self.writer, self._mailboxes, requests)
        self.line = Line(state, env, self.replies, self._mailboxes)

    # The run's life

    @enable_ki_protection
    async def run_to_end(self, if_cancelled: str) -> None:
        """Take the run from its start to its end, in the calling task. Cancelling that task cancels the run.

        The task sleeps while the run is open. Trio calls `_on_cancellation` inside the very call that cancels it, so a
        cancellation takes its place in the run's order at once, before any agent runs again.
        """
        self._if_cancelled, has_returned = if_cancelled, False
        try:
            if self.spec.id is not self.spec.token:  # the caller chose the id
                self._refuse_used_id()
            if self.state.is_open:
                with ungrouped:
                    async with trio.open_nursery() as self._nursery:
                        try:
                            self._begin()
                            if self.state.is_open:
                                await self._alarm.wait(self._on_cancellation)
                            self._allow_for_cleanup()
                            if self.writer is not None:
                                await self.writer.wait(self.state.seq)
                        except BaseException:
                            self.hand_over_or_cancel(if_cancelled)
                            raise
            has_returned = True
        finally:
            await self.finish()
            if not has_returned:  # the caller gets another exception, and will never look at the outcome
                self.log_failure()

    def _begin(self) -> None:
        env, spec, state, writer = self.env, self.spec, self.state, self.writer
        start, self._start = self._start, None
        assert start is not None
        seconds = start.time_left if isinstance(start, Restored) else spec.limits.max_duration
        if seconds < math.inf:
            self._nursery.cancel_scope.relative_deadline = seconds
        state.start(self._nursery.cancel_scope.deadline)
        if env.observer is not None:
            name = start.name if isinstance(start, Restored) else start[0].name
            principal_id = None if spec.principal is None else spec.principal.id
            parent = None if spec.caller is None else spec.caller.trace
            stored = start.traceparent if isinstance(start, Restored) else None
            self.trace = env.observer.start_run(spec.id, spec.key.context_id, principal_id, name, parent, stored)
            if self.claim is not None and self.claim.can_recover:
                self.claim.note_traceparent(self.trace.run.traceparent)
            self._append_now = self._append_now and self.trace.timed(self._append_now)
            if writer is not None:
                writer.report_to(self.trace)
        env.runs.announce(self)
        if isinstance(start, Restored):
            for binding, envelopes in start.queues.items():
                mailbox = self._open_mailbox(binding)
                for envelope in envelopes:
                    mailbox.put(envelope)
            self.idle.restart()
            if start.questions is not None:
                self.questions().restore(start.questions)
        else:
            if spec.caller is not None and self.claim is None:
                note_run(env, spec, RunSummary("running", parent_id=spec.caller.run_id))
            publishing.admit_from_outside(self, *start, spec.stamp(None, spec.depth, spec.cause))
        self._reach_milestone()

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None:
        """Start a task of the run. It sees the context variables of the run's caller (G16)."""
        self._context_variables.run(self._nursery.start_soon, function, name=name)  # type: ignore[arg-type]

    def questions(self) -> Questions:
        if self._questions is None:
            env, spec, state, claim, writer = self.env, self.spec, self.state, self.claim, self.writer
            parent: Questions | None = None if spec.caller is None else spec.caller.questions()
            unload = partial(self.hand_over_or_cancel, "plane-closed") if self.can_be_unloaded else None
            resting = Resting(env, spec, state, self._nursery.cancel_scope, claim, unload)
            parts = self._mailboxes, self.replies, writer, self.spawn, None if parent is None else parent.waiting
            waiting, keeper = Waiting(env, state, *parts, resting), claim or env.questions
            root, on_question = None if parent is None else parent.root, self.readers.stop_timing_clients
            self._questions = Questions(env, spec, state, writer, self.admit, keeper, waiting, root, on_question)
            self.idle.report_less_work(waiting.look_again)
            if parent is not None:
                parent.waiting.look_again()
        return self._questions

    def rouse(self) -> None:
        if self.state.phase is Phase.WAITING:
            self.questions().waiting.rouse()

    async def awake(self) -> None:
        if self.state.phase is Phase.WAITING:
            await self.questions().waiting.awake()

    def waiting(self) -> Waiting | None:
        return None if self._questions is None else self._questions.waiting

    def accept_answer(self, answer: Answer) -> None:
        if self.state.has_started and self.state.is_open:
            self.questions().accept(answer)

    # The path of an event

    @enable_ki_protection
    def admit(self, route: Route, draft: Draft, stamp: Meta, by: Binding | None, was_sent: bool = False) -> int:
        """Give an event its place in the open run, and return that. One that `was_sent` is never dropped (G8)."""
        state, name = self.state, route.name
        if not (seq := state.take_place(name, route.counted)):
            ending = endings.limit_exceeded("events", state.limits.max_events, stamp.agent_id, name)
            self.end(ending)
            raise ending.error  # type: ignore[misc]
        payload, data, copier = draft
        envelope = Envelope(name, payload, data, copier, stamp, seq, now := time())
        if (append_now := self._append_now) is None:
            self.writer.submit(route, envelope)  # type: ignore[union-attr]  # which calls `_on_stored` later
        else:
            if route.durable:
                append_now(StoredEvent(name, data, route.channels, stamp, seq, now))
            if self.readers.audience is not None or self.env.subscribers.wanted:
                self._deliver_to_readers(route, envelope)
        if stamp.correlation_id is not None:
            self.replies.offer(route, envelope)
        if not route.has_consumers or not state.is_open:  # a reader's `where` may have cancelled the run
            return seq
        if route.terminals and (terminal := state.check_terminal(envelope, route.terminals)):
            self.end(terminal, by)
            return seq
        mailboxes, droppable = self._mailboxes, not (route.durable or was_sent)
        for binding in route.listeners:
            (mailboxes.get(binding) or self._open_mailbox(binding)).put(envelope, droppable)
        if self.trace is not None:
            for binding in route.listeners:
                mailboxes[binding].report_depth(self.trace)
        if self.env.waits.senders:  # a fuller mailbox, or a request that has travelled on, may close a cycle
            self.line.admit_waiters()
            if request := self.replies.requests.get(stamp.correlation_id):
                self.env.waits.check(request.asker)
        return seq

    def _on_stored(self, route: Route, envelope: Envelope[Any]) -> None:
        self._deliver_to_readers(route, envelope)
        for binding in route.listeners:
            if (mailbox := self._mailboxes.get(binding)) is not None and mailbox.current is envelope:
                mailbox.wake()

    def _deliver_to_readers(self, route: Route, envelope: Envelope[Any], to_subscribers: bool = True) -> None:
        if (audience := self.readers.audience) is not None:
            for reader in audience.of[route]:
                reader.push(envelope)
        if self.env.subscribers.wanted and to_subscribers:
            self.env.subscribers.broadcast(route, envelope, self.trace)

    def _open_mailbox(self, binding: Binding) -> Mailbox:
        hooks = None if self.claim is None else self.claim.hooks_for(binding, self)
        mailbox = self._mailboxes[binding] = Mailbox(InvocationHost(binding, self, hooks), self)
        return mailbox

    # For handles, once it has started

    def publish(self, route: Route, draft: Draft, correlation_id: str | None) -> Awaitable[None]:
        if self.outcome is not None:
            return publishing.refuse(self.state.stopped_error(self.spec.id))
        return publishing.publish(self, route, draft, correlation_id)

    def request(self, route: Route, draft: Draft, expectation: Expectation) -> Awaitable[Envelope[Any]]:
        if self.outcome is not None:
            return publishing.refuse(self.state.stopped_error(self.spec.id))
        return publishing.request(self, route, draft, expectation)

    @property
    def delivered(self) -> int:
        """The place of the last event that readers were given. A new reader gets every event after it."""
        return self.state.seq if self.writer is None else self.writer.released

    # Stopping. These start no task and call no user code, since Trio's cancellation may be calling them.

    def end(self, ending: Ending, by: Binding | None = None) -> bool:
        """Return whether this ending is the first. The agent that completes a run, `by`, may finish its invocation."""
        if ending.is_urgent and self.writer is not None:
            self.writer.share_one_timeout()
        return self._signal(Signal.END, ending, spared=by if ending.completes else None)

    def cancel(self, reason: str) -> None:
        self.end(endings.cancelled(reason))

    def hand_over_or_cancel(self, reason: str) -> None:
        """The run's caller or its plane is going. Hand the run over if it can go on without them, or else cancel it.

        A child goes wherever its ancestors go.
        """
        may_go_on = self._may_be_handed_over or any(each.state.is_leaving for each in ancestors(self.spec.caller))
        if self.claim is not None and self.claim.can_recover and may_go_on:
            self._signal(Signal.HAND_OVER)
        self.cancel(reason)  # if it is leaving, this only limits the time for its writes

    def on_takeover(self, loss: Exception | None) -> None:
        """The store says that another plane has taken the run: to go on with it, or else to end it as `loss` says."""
        if isinstance(loss, OverruledError):
            self._signal(Signal.OVERRULE, loss.ending)
        elif self._signal(Signal.TAKEOVER) and not self.env.runs.is_closing:
            self.log("another plane has taken it over, so it stops here")
        self.cancel("plane-closed")  # as above

    def _on_cancellation(self) -> None:
        """The nursery is being cancelled, from outside or by its own deadline, which is `max_duration`."""
        self._is_being_cancelled = True
        if self.env.clock() < self.state.deadline:
            self.hand_over_or_cancel(self._if_cancelled)
        else:
            self.end(endings.max_duration(self.spec.limits.max_duration))

    def on_idle_timeout(self) -> None:
        memos = (mailbox.host.memo for mailbox in self._mailboxes.values())
        lacks = [lack for memo in memos if memo and (lack := memo.lacking())]
        self.end(endings.idle_timeout(self.spec.limits.idle_timeout, self.state.last_name, lacks))

    def _on_store_failure(self, error: Exception) -> None:
        has_stored = self.writer is not None and self.writer.log.has_stored
        if isinstance(error, endings.REFUSED_STARTS) and not has_stored:
            self._refusal = error
            self._signal(Signal.REFUSAL, endings.store_error(error))
            return
        if isinstance(error, OverruledError):
            self._signal(Signal.OVERRULE, error.ending)
            return
        if self.state.error is not None:
            self.log("it was failing when its store failed too", self.state.error)
        self._signal(Signal.STORE_FAILURE, endings.store_error(error))

    @enable_ki_protection
    def _signal(self, signal: Signal, ending: Ending | None = None, spared: Binding | None = None) -> bool:
        """If the signal changes the phase, stop every part of the run in this very call (G13)."""
        if not self.state.move(signal, ending):
            return False
        for binding, mailbox in self._mailboxes.items():
            # Cancelling again what Trio is already cancelling would recurse through every generation of child runs.
            mailbox.close(spare=binding is spared, cancel=not self._is_being_cancelled)
        if self.replies.requests:
            self.replies.close()
        if self.line.length:
            self.line.admit_waiters()
        if self._questions is not None:
            self._questions.close()
        if self._milestone is not None:  # it may be waiting for its turn
            self._reach_milestone()
        self.idle.close()
        self.readers.stop_waiting()
        self._alarm.ring()
        return True

    def _allow_for_cleanup(self) -> None:
        """The run has stopped, and some of its invocations may still be running."""
        if self.state.deadline < math.inf:  # it can no longer time out, which would hurry its writes (G4)
            self._nursery.cancel_scope.deadline = math.inf
        for mailbox in self._mailboxes.values():
            if mailbox.host.active is not None:
                mailbox.limit_grace(self.env.end_grace)
                if self.claim is not None and not self.state.is_leaving:
                    self.claim.mark_progress()  # so that a crash in its cleanup cannot undo the ending

    # The end

    @enable_ki_protection
    async def finish(self) -> None:
        """Every task of the run has exited: write the run-end event, and give it to the readers."""
        state, writer = self.state, self.writer
        if state.is_leaving and writer is not None and not writer.log.has_stored:
            ending = endings.store_error(writer.error) if writer.error else endings.cancelled("plane-closed")
            state.move(Signal.NOTHING_STORED, ending)
        if state.phase in (Phase.LEAVING, Phase.WITHDRAWING):
            try:
                if state.phase is Phase.WITHDRAWING and self.claim is not None and writer is not None:
                    await writer.write_now(self.claim.withdraw)
            finally:
                self._clean_up(None)
            return
        route, envelope, event = self._new_end_event()
        try:
            if self.claim is None and (state.error is not None or state.usage or self.spec.caller):
                parent_id = None if self.spec.caller is None else self.spec.caller.run_id
                summary = summary_of_end(envelope.payload, parent_id, state.own_usage, describe_cause(state.error))
                note_run(self.env, self.spec, summary)
            if self._append_now is not None:
                self._append_now(event)
            elif writer is not None:
                error = await writer.write_now(partial(writer.log.write_end, event, writer.error is not None))
                if isinstance(error, OverruledError):
                    state.move(Signal.OVERRULE, error.ending)
                    route, envelope, event = self._new_end_event()
                    error = await writer.write_now(partial(writer.log.write_end, event, False))
                if error is not None and not state.is_leaving:
                    self.log("its end could not be stored", error)
        finally:
            if state.is_leaving:  # the write found that another plane has it
                self._clean_up(None)
            else:
                # With a claim, an end that is not stored may yet be replaced, so subscribers get only the stored one.
                self._deliver_to_readers(route, envelope, self.claim is None or self.claim.has_stored_end)
                self._clean_up(event)

    def _new_end_event(self) -> tuple[Route, Envelope[Any], StoredEvent]:
        route, (payload, data, copier) = self.env.prepare_lifecycle(self._end_payload())
        envelope = Envelope(route.name, payload, data, copier, self.spec.stamp(None), self.state.seq + 1, time())
        return route, envelope, envelope.to_stored(route.channels)

    def _end_payload(self) -> RunEnd:
        """A run that leaves has no ending, and tracers are told of it as cancelled."""
        payload = RunCancelled("handed-over") if self.state.ending is None else self.state.ending.payload
        return payload if self.state.usage is None else msgspec.structs.replace(payload, usage=self.state.usage)

    def _clean_up(self, end_event: StoredEvent | None) -> None:
        """Set the outcome, and let go of all else. With no cycle left, nothing waits for the garbage collector."""
        spec, state = self.spec, self.state
        state.move(Signal.FINISH)
        if state.is_leaving:
            self._refusal = endings.left_error(spec.id)
        terminal, error = None if state.ending is None else state.ending.event, self._refusal or state.error
        end, stored_nothing = self._end_payload(), self.writer is not None and not self.writer.log.has_stored
        self.outcome = Outcome(spec.id, spec.key.context_id, end, error, terminal, end_event, stored_nothing)
        self._mailboxes.clear()
        if self.writer is not None:
            self.writer.close()
        if self.claim is not None:
            self.claim.close()
        if spec.pin is not None:
            spec.pin.release()
        self.env.runs.remove(self)
        self.readers.finish(self._refusal)
        if self.trace is not None:
            self.trace.end(self.outcome, state.events)
        self._start = self._append_now = self.trace = self._questions = None
        self._reach_milestone()

    def result(self) -> Outcome:
        """The outcome of a finished run. For one that was refused, or has left this plane, it raises that."""
        if self._refusal is not None:
            raise self._refusal
        assert self.outcome is not None
        return self.outcome

    def log_failure(self) -> None:
        """For a failure that no caller is raising (G17)."""
        if self.outcome is not None and self.outcome.error is not None and self._refusal is None:
            self.log(f"it failed with {self.outcome.kind}", self.outcome.error)

    def log(self, what: str, error: BaseException | None = None) -> None:
        self.env.log.report(self.spec.describe(what), error)

    # Other ways to run it

    def start_in(self, nursery: trio.Nursery, then: Callable[[], None] | None = None) -> None:
        """Run it in a task of its plane, for no caller."""
        self._may_be_handed_over = True
        nursery.start_soon(self._run_in_plane, then, name="m4trix run")

    async def _run_in_plane(self, then: Callable[[], None] | None) -> None:
        """A recoverable run is shielded, since a cancelled plane hands its runs over itself, parents first."""
        try:
            with trio.CancelScope(shield=True) if self.claim and self.claim.can_recover else nullcontext():
                await self.run_to_end("plane-closed")
        finally:
            if then is not None:
                then()
        self.log_failure()

    def new_child(self, spec: RunSpec, start: Prepared) -> LiveRun:
        return LiveRun(self.env, spec, start, self.claim and self.claim.for_child(spec))

    async def run_as_child(self) -> None:
        """It takes no turn and passes a closing plane, since its parent is already in."""
        self.env.runs.add(self)
        start = self._start
        if isinstance(start, tuple) and (too_deep := self.state.check_depth(start[0].name, self.spec.depth, None)):
            self.end(too_deep)
            await trio.lowlevel.cancel_shielded_checkpoint()
        await self.run_to_end("caller-cancelled")

    # Before it starts, and waiting for it from other tasks

    async def check_id_is_unused(self, *, ask_store: bool) -> None:
        """Stop the run if its context has used its id. A store that waits would otherwise say so at the first write."""

        async def look() -> None:
            if await read_run_page(self.env.store, self.spec.key, self.spec.id, limit=1):
                raise duplicate_run(self.spec.key, self.spec.id)

        self._refuse_used_id()
        must_ask = ask_store and self.state.is_open and self.spec.pin is None
        if must_ask and self.writer is not None and (error := await self.writer.retry(look, shield=False)):
            self._on_store_failure(error)

    def _refuse_used_id(self) -> None:
        spec = self.spec
        if spec.pin is not None and spec.pin.has_run(spec.id):
            self._on_store_failure(duplicate_run(spec.key, spec.id))

    async def join_line(self, on_busy: str) -> Exception | None:
        """Take a place in the store's line for the context. Return the error if the context is busy and it may not."""
        assert self.claim is not None
        assert self.writer is not None
        if self.state.has_started:  # it gave up its turn while it waited
            error = await self.claim.rejoin_line(partial(self.writer.retry, shield=False))
        else:
            error = await self.writer.write_now(partial(self.claim.join_line, on_busy))
        if error is not None and not isinstance(error, ContextBusyError):
            self._on_store_failure(error)
            return None
        return error

    async def wait_for_turn(self) -> None:
        """Sleep until `give_turn` is called, or the run is stopped."""
        await self._next_milestone()

    def give_turn(self) -> None:
        self._reach_milestone()

    async def started(self) -> bool:
        """Return True once the start event is stored, or False once the run has finished without that."""
        while not self.state.has_started and self.outcome is None:
            await self._next_milestone()
        if self.state.has_started and (self.writer is None or await self.writer.wait(1)):
            return True
        await self.finished()
        return False

    async def finished(self) -> Outcome:
        """Not a checkpoint if the run has finished."""
        while self.outcome is None:
            await self._next_milestone()
        return self.outcome

    def _reach_milestone(self) -> None:
        if self._milestone is not None:
            self._milestone.set()
            self._milestone = None

    async def _next_milestone(self) -> None:
        if self._milestone is None:
            self._milestone = trio.Event()
        await self._milestone.wait()

    @property
    def can_be_unloaded(self) -> bool:
        """Whether it can be recovered, and no caller or parent holds it."""
        return self._may_be_handed_over and self.claim is not None and self.claim.can_recover

    @property
    def can_leave_at_once(self) -> bool:
        """Whether the store has all of it, and it would be handed over."""
        may_go_on = self._may_be_handed_over or self.spec.caller is not None
        return (
            may_go_on
            and self.state.is_open
            and self.state.has_started
            and self.writer is not None
            and self.writer.is_idle
        )

    async def flushed(self) -> None:
        if (writer := self.writer) is not None:
            await writer.wait_until(lambda: writer.is_idle)

    def agents(self) -> list[AgentNode]:
        return [mailbox.host for mailbox in list(self._mailboxes.values())]

    def count(self) -> tuple[int, int, int, int]:
        """How many mailboxes, queued events, readers and waiters it has."""
        queued = sum(mailbox.queued for mailbox in self._mailboxes.values())
        waiters = len(self.replies.requests) + self.line.length
        return len(self._mailboxes), queued, len(self.readers.everyone()), waiters
