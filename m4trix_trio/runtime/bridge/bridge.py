"""`Bridge`: how a proxy's code reads a channel in wire form, and lets wire data in.

Nothing in the data is trusted but an event's name, its payload and a correlation id. The principal and the
ids always come from the proxy's own code.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Hashable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Unpack

import attrs
import trio

from ...core import checks
from ...core.bad_fields import parse_listing_issues
from ...core.errors import (
    ArgumentError,
    ChannelError,
    ContextBusyError,
    DuplicateRunError,
    RunHandedOverError,
    TooManyRunsError,
    UnknownRunError,
)
from ...core.events import outside_spec
from ...core.principal import Principal
from ...stores import StoreKey
from ...stores.interface import check_read
from ..arrival import Starter, WhileQueued, calling, raise_why_not_started
from ..handles.channel_history import ChannelHistory, HistoryPage
from ..handles.context_feed import ContextFeed, follow_context
from ..handles.feed import Feed
from ..handles.follower import Follower, follow
from ..handles.locator import Locator, known_here
from ..handles.run import Run, attach, cancel_and_confirm, handle_of, locator_of
from ..options import RunOptions
from ..questions import PAGE_QUESTIONS, QuestionPage
from ..quota import Quota
from ..run.readers import PacingReader
from ..run.run import LiveRun
from .inbound import decode_answer, decode_event, invalid, issues_under_payload
from .plan import BridgePlan
from .reconnect import ABORT, time_clients

#: `ctx.flush` stops waiting for a feed that has taken nothing for this many seconds.
STALL_SECONDS = 30.0


def _user(principal: Principal | None, client: str | None, context_id: str | None) -> Hashable:
    return (StoreKey.namespace_of(principal),) if principal is not None else client or context_id


def _check_same_cause(run_id: str, first: str | None, repeat: str) -> None:
    if first not in (None, repeat):
        raise DuplicateRunError(f"Run {run_id!r} was started by a different request. Give this one another run id.")


class Bridge:
    """What `plane.bridge` gives. Data is JSON text, JSON bytes or plain values."""

    def __init__(self, starter: Starter, plan: BridgePlan) -> None:
        self._starter = attrs.evolve(starter, limits=starter.limits.override(plan.limits))
        self._services = starter.services
        self._env = starter.services.env
        self._plan = plan
        self._runs = Quota("live runs", plan.max_runs, plan.max_runs_per_user)
        # Counted apart from the runs, so that a client can come back to its run when no more may start.
        self._followers = Quota("resumed streams", plan.max_runs, plan.max_runs_per_user)
        self._context_followers = Quota("streams that follow a context", plan.max_runs, plan.max_runs_per_user)

    def decode_trigger(self, data: object) -> Any:
        """Return the start event in the data: the payload if there is one trigger event, and else `{name, payload}`."""
        if len(self._plan.triggers) == 1:
            (route,) = self._plan.triggers.values()
            return parse_listing_issues(route.codec, data, self._env.max_event_bytes)
        return decode_event(data, self._plan.triggers, self._env.max_event_bytes)[0]

    @asynccontextmanager
    async def start(
        self,
        payload: object,
        *,
        client: str | None = None,
        while_queued: WhileQueued | None = None,
        cause: str | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncIterator[Feed]:
        """Start a run in the plane, and read its events on the channel from the very first. `ctx.flush` waits for it.

        Leaving the block does not cancel the run, unless nobody `follow`s it within the reconnect window.
        `client` says who an anonymous user is. `while_queued(context_id, run_id)` runs while the run waits for its
        turn, if it has to. `cause` becomes the causation id of the start event.
        """
        self._check_sends()
        if outside_spec(payload).name not in self._plan.triggers:
            raise ArgumentError(f"A {type(payload).__name__} is not among this bridge's trigger_events.")
        if cause is not None:
            checks.identifier("cause", cause)
        self._runs.acquire(user := _user(options.get("principal"), client, options.get("context_id")))
        try:
            live = await self._starter.arrive(payload, options, while_queued, cause)
        except BaseException:
            self._runs.release(user)
            raise
        run = handle_of(self._services, live)
        reader = PacingReader(self._env.pacing_clock, self._plan.channel, STALL_SECONDS)
        time_clients(self._starter, live, self._plan.window)
        live.start_in(self._starter.nursery, partial(self._runs.release, user))
        async with Follower(locator_of(run), self._plan.channel, None, is_client=True) as follower:
            follower.begin_with(reader, live.readers.including(reader, is_client=True))
            try:
                if not await live.started():
                    await raise_why_not_started(live)
            except BaseException:
                if options.get("run_id") is None:  # its client has no event to resume after
                    live.cancel(ABORT)
                raise
            start_id = f"{live.spec.token}-1"
            del live  # the feed may outlast the run's stay in this plane
            yield Feed(run, follower, self._env.routes, start_id)

    @asynccontextmanager
    async def start_once(
        self,
        payload: object,
        *,
        cause: str,
        client: str | None = None,
        while_queued: WhileQueued | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncIterator[Feed]:
        """`start`, but if the context has used `run_id`, follow that run from its beginning.

        `cause` identifies the request. Raises `DuplicateRunError` if the first run was started with another.
        """
        principal, context_id, run_id = options.get("principal"), options.get("context_id"), options.get("run_id")
        if context_id is None or run_id is None:
            raise ArgumentError("start_once needs context_id= and run_id=, since those identify a repeat.")
        key, user, feed = StoreKey.of(context_id, principal), _user(principal, client, context_id), None
        async with AsyncExitStack() as stack:
            while feed is None:
                try:
                    starting = self.start(payload, client=client, while_queued=while_queued, cause=cause, **options)
                    feed = await stack.enter_async_context(starting)
                except (DuplicateRunError, TooManyRunsError, ContextBusyError) as refusal:
                    if first := self._services.table.find_waiting(key, run_id):
                        _check_same_cause(run_id, first.spec.cause, cause)
                        await self._wait_with(first, user, while_queued)
                    elif run := await self._first_run(key, run_id, cause):
                        feed = await stack.enter_async_context(self.follow(run, client=client))
                    elif isinstance(refusal, DuplicateRunError):
                        await self._wait_with_other_plane(key, run_id, user, while_queued)
                        await trio.sleep(0.05)  # the first request is between two steps of starting, or giving up
                    else:
                        raise
            yield feed

    @asynccontextmanager
    async def follow(self, run: Run, *, after: str | None = None, client: str | None = None) -> AsyncIterator[Feed]:
        """Read a run's stored events on the channel, then its live ones. `after` is a `WireEvent.id`, or a `start_id`.

        Raises `UnknownRunError` if the run has no such stored event.
        """
        self._check_sends()
        namespace = locator_of(run).key.namespace
        user = _user(None, client, run.context_id) if namespace == StoreKey.namespace_of(None) else (namespace,)
        with self._followers.held_by(user):
            async with follow(locator_of(run), self._plan.channel, after, is_client=True) as reader:
                if after is None and reader.start_id is None:
                    raise UnknownRunError(f"Run {run.id!r} has no stored event.")
                yield Feed(run, reader, self._env.routes, reader.start_id)

    async def history(
        self,
        context_id: str,
        *,
        principal: Principal | None = None,
        before: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> HistoryPage:
        """A page of the context's stored events on the channel: the newest, or those before or after a cursor.

        It has at most 1,000. Raises `EventValidationError` for a cursor that is not one.
        """
        check_read(limit, before, after)
        return await self._history_of(context_id, principal).page(before, after, limit)

    @asynccontextmanager
    async def follow_context(
        self,
        context_id: str,
        *,
        principal: Principal | None = None,
        after: str | None = None,
        client: str | None = None,
    ) -> AsyncIterator[ContextFeed]:
        """Read the events on the channel of all the context's runs, from its beginning or a cursor, and then live.

        It has the transient events of the runs that it can reach, and counts as a reader for the reconnect window.
        """
        await trio.lowlevel.checkpoint()
        check_read(None, None, after)
        log = self._history_of(context_id, principal)
        with self._context_followers.held_by(_user(principal, client, context_id)):
            async with follow_context(self._services, log, after) as feed:
                yield feed

    async def cancel(self, run: Run, reason: str) -> None:
        """`Run.cancel`, but it returns once a SQL store has it, or else the run's plane. It raises if neither does."""
        await cancel_and_confirm(run, checks.encodable(reason))

    async def cancel_by_id(
        self, run_id: str, reason: str, *, context_id: str, principal: Principal | None = None
    ) -> None:
        """`cancel`, by the run's ids. It also reaches a run that is queued here, or on a SQL store in any plane."""
        await trio.lowlevel.checkpoint()
        key, run_id = StoreKey.of(context_id, principal), checks.identifier("run_id", run_id)
        if (waiting := self._services.table.find_waiting(key, run_id)) is not None:
            waiting.cancel(checks.encodable(reason))
        else:
            where = Locator(self._services, key, run_id, known_here(self._services.table, key, run_id))
            await where.cancel(checks.encodable(reason))

    async def publish(self, run: Run, data: object) -> None:
        """Publish `{name, payload, correlationId?}` into a run, if it is one of the inbound events.

        It goes on the channel if that has an inbound proxy, and otherwise where `Run.reply` would put it.
        """
        payload, route, correlation_id = decode_event(data, self._plan.inbound, self._env.max_event_bytes)
        if correlation_id is not None:
            try:
                checks.identifier("correlationId", correlation_id)
            except ArgumentError:
                raise invalid("$.correlationId", "Expected the correlationId of the request") from None
        with issues_under_payload():
            await run.publish(payload, channel=route.channels, correlation_id=correlation_id)

    async def questions(
        self, *, principal: Principal | None, context_id: str | None = None, after: str | None = None, limit: int = 50
    ) -> QuestionPage:
        """A page of the open questions that a client may answer, of at most 200.

        With no principal the client is anonymous, and has only the questions without a role in its `context_id`.
        """
        desk, limit = self._services.questions, int(min(checks.count("limit", limit), PAGE_QUESTIONS))
        return await desk.page(desk.filter_for_client(principal, context_id), after, limit)

    async def answer(
        self, data: object, *, principal: Principal | None, context_id: str | None = None, key: str | None = None
    ) -> None:
        """Answer one of the client's `questions` with `{id, payload}`, and `name` if several events could answer it.

        A repeat of the accepted answer succeeds if it has the same idempotency `key` and principal.
        Raises `UnknownQuestionError`, `QuestionClosedError`, or `EventValidationError` with all its `issues`.
        """
        desk = self._services.questions
        wanted = desk.filter_for_client(principal, context_id)
        id, name, payload = decode_answer(data, self._env.max_event_bytes)
        question = await desk.find(id, wanted, even_if_closed=key is not None)
        with issues_under_payload():
            await desk.answer_found(question, payload, name, principal, key)

    def _history_of(self, context_id: str, principal: Principal | None) -> ChannelHistory:
        self._check_sends()
        return ChannelHistory(
            self._env.store, StoreKey.of(context_id, principal), self._plan.channel, self._plan.start_names
        )

    def _check_sends(self) -> None:
        if not self._plan.sends:
            raise ChannelError(f'Channel "{self._plan.channel}" has only inbound proxies, so nothing may read it.')

    async def _wait_with(self, first: LiveRun, user: Hashable, while_queued: WhileQueued | None) -> None:
        """Wait until a queued run starts, or its own caller gives up. If it is cancelled otherwise, raise that."""
        with self._followers.held_by(user):
            async with (
                calling(while_queued, first.spec.key.context_id, first.spec.id) if while_queued else nullcontext()
            ):
                if await first.started():
                    return
        outcome = await first.finished()
        if outcome.status == "cancelled" and outcome.reason != "caller-cancelled":
            outcome.raise_for_status()

    async def _wait_with_other_plane(
        self, key: StoreKey, run_id: str, user: Hashable, while_queued: WhileQueued | None
    ) -> None:
        """If the run is queued in another plane, wait until it starts or leaves the line."""
        if (lookout := self._services.lookout) is None or not await lookout.glance([(key, run_id)]):
            return
        with self._followers.held_by(user), suppress(UnknownRunError, RunHandedOverError):
            async with calling(while_queued, key.context_id, run_id) if while_queued else nullcontext():
                await Locator(self._services, key, run_id, None).watch(0)

    async def _first_run(self, key: StoreKey, run_id: str, cause: str) -> Run | None:
        try:
            run = await attach(self._services, key, run_id)
        except UnknownRunError:
            return None
        if page := await locator_of(run).read_page(limit=1):
            _check_same_cause(run_id, page[0].stamp.causation_id, cause)
        return run
