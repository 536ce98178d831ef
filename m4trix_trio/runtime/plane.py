"""`Plane`: a running network. A `Session` is a plane that is fixed to one context."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from datetime import datetime, timedelta
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

import attrs
import trio
from typing_extensions import TypeForm

from ..agents.host import REPLY_TIMEOUT
from ..core import checks
from ..core.envelope import Envelope
from ..core.errors import ArgumentError, SessionClosedError, SessionExistsError, UnknownRunError, UnknownSessionError
from ..core.hosting import require_trio
from ..core.limits import LimitOptions, Limits
from ..core.outcome import Outcome
from ..core.principal import Principal
from ..core.scheduling import ungrouped
from ..stores import History, Listing, RunQuery, Store, StoreKey, list_runs
from ..stores.interface import hold_context, optional_method
from ..stores.run_info import STATUSES, RunInfo, RunStatus
from ..wiring.routes import Channels
from ..wiring.setup import MAIN, Channel
from .arrival import Starter, raise_why_not_started
from .handles.locator import Locator, known_here
from .handles.run import EventStream, Run, RunStream, attach, cancel_and_confirm, handle_of
from .options import RunOptions
from .questions import QuestionInfo
from .run.logs import Fence
from .run.readers import EventReader
from .subscriptions import Subscriptions

if TYPE_CHECKING:
    from .bridge import Bridge, BridgeOptions

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class PlaneStatistics:
    """What a plane holds at one moment."""

    active_runs: int
    mailboxes: int
    #: Events queued in mailboxes, not counting those being handled.
    pending_events: int
    #: Subscriptions, and readers of live runs.
    subscribers: int
    #: Those who wait for a reply, for room in a mailbox, or for their context's turn.
    waiters: int
    remembered_runs: int
    #: Transient events that gave way in a full mailbox, since the plane opened.
    dropped_events: int


class Plane:
    """Starts runs and talks to them. `async with network.run()` opens one."""

    def __init__(self, starter: Starter, subscriptions: Subscriptions) -> None:
        self._starter = starter
        self._subscriptions = subscriptions
        self._services = starter.services
        self._routes = starter.services.env.routes

    @property
    def store(self) -> Store:
        """Where this plane keeps history."""
        return self._services.env.store

    @property
    def run_limits(self) -> Limits:
        """The limits of a run that overrides none."""
        return self._starter.limits

    async def execute(self, payload: object, **options: Unpack[RunOptions]) -> Outcome:
        """Run in the calling task, and return the outcome if the run completes.

        Otherwise raises `RunFailedError` or `RunCancelledError`. Cancelling the call cancels the run.
        """
        live = await self._starter.arrive(payload, options)
        await live.run_to_end("caller-cancelled")
        outcome = live.result()
        outcome.raise_for_status()
        return outcome

    async def start(self, payload: object, **options: Unpack[RunOptions]) -> Run:
        """Put a run in the plane, and return once its start event is stored.

        Cancelled before it returns, it cancels that run. If the start event cannot be stored, it raises
        `RunFailedError`.
        """
        live = await self._starter.arrive(payload, options)
        live.start_in(self._starter.nursery)
        try:
            has_started = await live.started()
        except BaseException:
            live.cancel("caller-cancelled")
            raise
        if not has_started:
            await raise_why_not_started(live)
        return handle_of(self._services, live)

    @asynccontextmanager
    async def stream(
        self, payload: object, *, channel: Channel | str | None = None, **options: Unpack[RunOptions]
    ) -> AsyncIterator[EventStream]:
        """Run inside the block, and read the run's envelopes on one channel, or on all.

        The run-end event is the last. If the run failed, the step after it raises `RunFailedError`.
        Leaving the block cancels a run that has not ended.
        """
        name = self._routes.channel_name(channel)
        live = await self._starter.arrive(payload, options)
        events = RunStream(handle_of(self._services, live), name)
        try:
            with ungrouped:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(live.run_to_end, "caller-cancelled", name="m4trix run")
                    with live.readers.including(events):
                        try:
                            # If only the store failed, the reader learns that from the run-end event.
                            if not await live.started() and live.result().end_event is None:
                                await raise_why_not_started(live)
                            yield events
                        finally:
                            live.cancel("stream-closed")
        finally:
            if not events.has_raised:
                live.log_failure()

    async def attach(self, run_id: str, *, context_id: str, principal: Principal | None = None) -> Run:
        """Return a live or stored run of this principal, or raise `UnknownRunError`."""
        return await attach(self._services, StoreKey.of(context_id, principal), run_id)

    def subscribe(
        self, channel: Channel | str, *, where: Callable[[Envelope[Any]], object] | None = None
    ) -> AbstractAsyncContextManager[EventReader]:
        """Read every run's envelopes on a channel from now on, across principals, until the plane closes."""
        name = self._routes.channel_name(channel)
        if name is None:
            raise checks.refuse("A channel", "a Channel or its name", channel)
        return self._subscriptions.subscribe(name, where and checks.plain_function("where", where))

    async def publish(
        self,
        payload: object,
        *,
        run_id: str,
        context_id: str,
        channel: Channels = MAIN,
        principal: Principal | None = None,
        correlation_id: str | None = None,
    ) -> None:
        """`Run.publish`, by the run's ids. It never starts a run."""
        run = self._handle(run_id, context_id, principal)
        await run.publish(payload, channel=channel, correlation_id=correlation_id)

    async def publish_and_await(
        self,
        payload: object,
        reply_type: TypeForm[T],
        *,
        run_id: str,
        context_id: str,
        channel: Channels = MAIN,
        principal: Principal | None = None,
        where: Callable[[Envelope[T]], object] | None = None,
        timeout: float = REPLY_TIMEOUT,
    ) -> Envelope[T]:
        """`Run.publish_and_await`, by the run's ids."""
        run = self._handle(run_id, context_id, principal)
        return await run.publish_and_await(payload, reply_type, channel=channel, where=where, timeout=timeout)

    async def cancel(
        self, run_id: str, *, context_id: str, principal: Principal | None = None, reason: str = "cancelled"
    ) -> None:
        """`Run.cancel`, by the run's ids. It returns once the cancellation is stored, or the run's plane has it."""
        reason = checks.encodable(checks.instance("reason", reason, str))
        await cancel_and_confirm(self._handle(run_id, context_id, principal), reason)

    def runs(
        self,
        *,
        status: RunStatus | Collection[RunStatus] | None = None,
        principal: Principal | EllipsisType | None = ...,
        context_id: str | None = None,
        since: datetime | timedelta | None = None,
        children: bool = False,
    ) -> Listing[RunInfo]:
        """Iterate over a `RunInfo` for each run in the store, newest first. A filter that is left out takes all.

        `principal=None` takes the runs that have no principal. `since` is the earliest start, or how long ago that is.
        """
        query = RunQuery(
            statuses=STATUSES if status is None else status,
            namespace=None if principal is ... else StoreKey.namespace_of(principal),
            context_id=context_id,
            since=since,
            children=checks.instance("children", children, bool),
        )
        return list_runs(self.store, query)

    async def fork(self, context_id: str, *, before: str | None = None, principal: Principal | None = None) -> str:
        """Return the id of a new context of this principal, with a copy of the history before a run, or of all of it.

        Raises `UnknownRunError` if there is no such run, or with no `before`, `UnknownSessionError` if it has no event.
        """
        key = StoreKey.of(context_id, principal)
        before = None if before is None else checks.identifier("before", before)
        fork: StoreKey | None = await optional_method(self.store, "fork_context")(key, before)
        if fork is not None:
            return fork.context_id
        if before is None:
            raise UnknownSessionError(f"Context {context_id!r} has no events to fork. Check the id and principal=.")
        raise UnknownRunError(f"There is no run {before!r} in context {context_id!r}. Check the ids and principal=.")

    def questions(self, by: Principal | None = None, context_id: str | None = None) -> Listing[QuestionInfo]:
        """The open questions, oldest first, read a page at a time. With `by`, those that this principal may answer."""
        return self._services.questions.list(by, context_id)

    async def answer(self, id: str, payload: object, by: Principal | None = None) -> None:
        """Answer a question, and return once the answer is stored. The first wins.

        `by` must have the question's role in `claims["roles"]`, or be the run's principal if it has none. With no `by`,
        the caller is trusted. Raises `UnknownQuestionError`, `QuestionClosedError` or `EventValidationError`.
        """
        await self._services.questions.answer(id, payload, by)

    async def answer_raw(self, id: str, data: object, by: Principal | None = None, *, name: str | None = None) -> None:
        """`answer`, from JSON text, JSON bytes or plain values. Give the event's `name` if several could answer."""
        await self._services.questions.answer_raw(id, data, name, by)

    def history(self, context_id: str, *, run_id: str | None = None, principal: Principal | None = None) -> History:
        """The stored events of a principal's context. With `run_id`, its `run()` reads that run."""
        run_id = None if run_id is None else checks.identifier("run_id", run_id)
        return History(self.store, StoreKey.of(context_id, principal), run_id)

    @asynccontextmanager
    async def open_session(
        self, context_id: str, *, mode: Literal["create", "resume"], principal: Principal | None = None
    ) -> AsyncIterator[Session]:
        """Become the one writer of a context, from where it ends now. This does not read its history.

        "create" refuses a context that has events, and "resume" one that has none.
        """
        checks.choice("mode", mode, ("create", "resume"))
        checks.identifier("context_id", context_id)
        await trio.lowlevel.checkpoint()
        key, pin = hold_context(self.store, context_id, principal)
        try:
            head = (await self.store.read_context(key, limit=1)).head
            if mode == "create" and head is not None:
                raise SessionExistsError(f'Context {context_id!r} has events already. Open it with mode="resume".')
            if mode == "resume" and head is None:
                raise UnknownSessionError(f'Context {context_id!r} has no events. Check the id, or use mode="create".')
            fenced = Plane(attrs.evolve(self._starter, fence=Fence(self.store, key, head)), self._subscriptions)
            with Session(fenced, context_id, principal)._opened() as session:
                yield session
        finally:
            if pin is not None:
                pin.release()

    def bridge(self, channel: Channel | str, **options: Unpack[BridgeOptions]) -> Bridge:
        """For the code of a channel's proxy: start runs, read them and publish into them, all in wire form."""
        from .bridge import Bridge, BridgePlan  # only a server needs them, and they cost import time

        return Bridge(self._starter, BridgePlan(self._routes, self._routes.channel(channel), **options))

    async def drain(self, timeout: float) -> None:
        """Refuse new runs, wait up to `timeout` seconds for live ones, cancel the rest, and end subscriptions.

        A recovering plane hands over the runs that no caller holds, instead of cancelling them.
        """
        checks.amount("timeout", timeout, zero=True)
        require_trio()
        await trio.lowlevel.checkpoint_if_cancelled()
        await self._services.table.close(timeout, "drained")
        self._subscriptions.close()
        if self._services.ownership is not None:
            await self._services.ownership.close()
        await trio.lowlevel.cancel_shielded_checkpoint()

    def statistics(self) -> PlaneStatistics:
        """Count what the plane holds. It takes time in proportion to the live runs."""
        table = self._services.table
        runs = table.live_runs()
        mailboxes, queued, readers, waiters = map(sum, zip((0, 0, 0, 0), *(run.count() for run in runs), strict=True))
        return PlaneStatistics(
            active_runs=len(runs),
            mailboxes=mailboxes,
            pending_events=queued,
            subscribers=self._subscriptions.subscribers + readers,
            waiters=waiters + len(table.waiting_runs()),
            remembered_runs=len(table.remembered),
            dropped_events=table.dropped_events,
        )

    def _handle(self, run_id: str, context_id: str, principal: Principal | None) -> Run:
        """The run as far as this plane knows it, without asking the store."""
        key, run_id = StoreKey.of(context_id, principal), checks.identifier("run_id", run_id)
        return Run(Locator(self._services, key, run_id, known_here(self._services.table, key, run_id)))


class SessionRunOptions(LimitOptions, total=False):
    run_id: str | None


class Session:
    """Runs in one context, which take turns, and fail with `FencedError` once anyone else has written to it."""

    def __init__(self, plane: Plane, context_id: str, principal: Principal | None) -> None:
        self._plane: Plane | None = plane
        self._fixed = {"context_id": context_id, "principal": principal, "on_busy": "queue"}
        self.context_id = context_id

    async def execute(self, payload: object, **options: Unpack[SessionRunOptions]) -> Outcome:
        """`Plane.execute`, in this session."""
        return await self._fenced_plane().execute(payload, **self._with_fixed(options))

    def stream(
        self, payload: object, *, channel: Channel | str | None = None, **options: Unpack[SessionRunOptions]
    ) -> AbstractAsyncContextManager[EventStream]:
        """`Plane.stream`, in this session."""
        return self._fenced_plane().stream(payload, channel=channel, **self._with_fixed(options))

    @contextmanager
    def _opened(self) -> Iterator[Session]:
        try:
            yield self
        finally:
            self._plane = None

    def _fenced_plane(self) -> Plane:
        if self._plane is None:
            raise SessionClosedError('The session is closed. Open it again with mode="resume".')
        return self._plane

    def _with_fixed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if given := options.keys() & self._fixed.keys():
            raise ArgumentError(f"A session's runs take no {min(given)}=, since the session decides that.")
        return {**options, **self._fixed}
