"""`Bridge`: how a proxy's code reads a channel in wire form, and lets wire data in.

Nothing in the data is trusted but an event's name, its payload and a correlation id. The principal and the
ids always come from the proxy's own code.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Unpack

import attrs
import msgspec
import trio

from ..core import checks
from ..core.bad_fields import parse_listing_issues
from ..core.codec import Codec
from ..core.errors import (
    ArgumentError,
    ChannelError,
    ContextBusyError,
    DuplicateRunError,
    EventValidationError,
    Issue,
    RefusalReason,
    RunHandedOverError,
    TooManyRunsError,
    UnknownQuestionError,
    UnknownRunError,
)
from ..core.events import listed, outside_spec, own_spec
from ..core.limits import LimitOptions, Limits
from ..core.principal import Principal
from ..stores import StoreKey
from ..stores.interface import check_read
from ..wiring.routes import Route, Routes
from ..wiring.setup import MAIN, Channel
from .arrival import Starter, WhileQueued, calling, raise_why_not_started
from .handles.channel_history import ChannelHistory, HistoryPage
from .handles.context_feed import ContextFeed, follow_context
from .handles.feed import Feed
from .handles.follower import Follower, follow
from .handles.locator import Locator, known_here
from .handles.run import Run, attach, cancel_and_confirm, handle_of, locator_of
from .lookout import NOTE_SECONDS
from .options import RunOptions
from .questions import PAGE_QUESTIONS, QuestionPage
from .quota import Quota
from .run.idle import IdleTimer
from .run.readers import PacingReader
from .run.run import LiveRun

#: `ctx.flush` stops waiting for a feed that has taken nothing for this many seconds.
STALL_SECONDS = 30.0
ABORT = "client-abort"


class _Inbound(msgspec.Struct, rename="camel"):
    name: Any = None
    payload: Any = {}
    correlation_id: str | None = None


class _Answer(msgspec.Struct):
    id: str
    name: str | None = None
    payload: Any = {}


class _Verbatim(msgspec.Struct):
    payload: msgspec.Raw = msgspec.Raw(b"{}")


_INBOUND = Codec(_Inbound, "the message")
_ANSWER = Codec(_Answer, "the answer")
_VERBATIM = msgspec.json.Decoder(_Verbatim)
_JSON = str | bytes | bytearray | memoryview


def _invalid(path: str, message: str, reason: RefusalReason = "invalid-payload") -> EventValidationError:
    issue = Issue(path, message)
    return EventValidationError(f"The message is not valid at {issue}.", reason=reason, issues=[issue])


def _payload_of(data: object, decoded: object) -> object:
    """From JSON, the payload's own bytes, since a number that has been through a float may have lost digits."""
    if isinstance(decoded, _JSON):  # a codec would read it as JSON a second time
        raise _invalid("$", "Expected `object`, got `str`")
    return bytes(_VERBATIM.decode(data).payload) if isinstance(data, _JSON) else decoded


@contextmanager
def _issues_under_payload() -> Iterator[None]:
    """An event of the wrong name is a fault of the message around the payload, and keeps its path."""
    try:
        yield
    except EventValidationError as error:
        if error.reason != "undeclared":
            error.issues = [msgspec.structs.replace(issue, path=f"$.payload{issue.path[1:]}") for issue in error.issues]
        raise


def _user(principal: Principal | None, client: str | None, context_id: str | None) -> Hashable:
    return (StoreKey.namespace_of(principal),) if principal is not None else client or context_id


def _check_same_cause(run_id: str, first: str | None, repeat: str) -> None:
    if first not in (None, repeat):
        raise DuplicateRunError(f"Run {run_id!r} was started by a different request. Give this one another run id.")


class BridgeOptions(LimitOptions, total=False):
    """The keywords of `plane.bridge`, beside the limits of the runs that it starts."""

    #: The events that may start a run.
    trigger_events: Iterable[type]
    #: The events that `publish` lets in. By default, those that the channel declares, if it has an inbound proxy.
    inbound_events: Iterable[type]
    #: A run that it started is cancelled with "client-abort" after this long with no reader. By default 30 s.
    reconnect_window: float
    #: Past this many of its runs, live or in line, `start` raises `TooManyRunsError`. So do `follow` and
    #: `follow_context`, each past this many feeds of its own.
    max_runs: float
    #: The same for each user: a principal, or else a `client`, or else an anonymous context.
    max_runs_per_user: float
    #: Whether `history` and `follow_context` also give the trigger event that each run began with. By default not.
    show_start_events: bool


class BridgePlan:
    """A bridge's options, checked against the network."""

    def __init__(
        self,
        routes: Routes,
        channel: Channel,
        *,
        trigger_events: Iterable[type] = (),
        inbound_events: Iterable[type] | None = None,
        reconnect_window: float = 30.0,
        max_runs: float = math.inf,
        max_runs_per_user: float = math.inf,
        show_start_events: bool = False,
        **limits: Unpack[LimitOptions],
    ) -> None:
        if not channel.proxies:
            raise ChannelError(f'Channel "{channel.name}" has no proxy. Declare one with .proxy() to bridge it.')
        self.channel = channel.name
        self.sends = any(proxy.direction != "inbound" for proxy in channel.proxies)
        receives = any(proxy.direction != "outbound" for proxy in channel.proxies)
        if inbound_events is None:
            inbound_events = channel.event_types if receives else ()
        self.triggers = {spec.name: routes.outside(spec, MAIN) for spec in map(own_spec, trigger_events)}
        self.inbound = {
            spec.name: routes.outside(spec, channel if receives else routes.first_accepting(spec.name))
            for spec in map(own_spec, inbound_events)
        }
        for name, route in self.triggers.items():
            if not route.durable:
                raise ArgumentError(f'"{name}" is transient, so a run that it starts could not be resumed.')
        self.window = checks.amount("reconnect_window", reconnect_window, zero=True)
        self.max_runs = checks.count("max_runs", max_runs)
        self.max_runs_per_user = checks.count("max_runs_per_user", max_runs_per_user)
        self.start_names = set(self.triggers if checks.instance("show_start_events", show_start_events, bool) else ())
        Limits().override(
            limits, beside="trigger_events, inbound_events, reconnect_window, max_runs, max_runs_per_user"
        )
        self.limits = limits


@attrs.frozen
class _ReconnectWindow:
    """The owner of the timer that runs while a run has no client."""

    nursery: trio.Nursery
    on_idle_timeout: Callable[[], None]

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None:
        self.nursery.start_soon(function, name=name)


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
        return self._decode(data, self._plan.triggers)[0]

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
        self._time_clients(live)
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

    def cancel_queued(self, run_id: str, reason: str, *, context_id: str, principal: Principal | None = None) -> bool:
        """Cancel a run that is waiting for its turn in this plane, and return whether there was one."""
        waiting = self._services.table.find_waiting(StoreKey.of(context_id, principal), run_id)
        if waiting is not None:
            waiting.cancel(checks.encodable(reason))
        return waiting is not None

    async def cancel(self, run: Run, reason: str) -> None:
        """`Run.cancel`, but it returns once a SQL store has it, or else the run's plane. It raises if neither does."""
        await cancel_and_confirm(run, checks.encodable(reason))

    async def cancel_by_id(
        self, run_id: str, reason: str, *, context_id: str, principal: Principal | None = None
    ) -> None:
        """`cancel`, by the run's ids. On a SQL store it also reaches a run that is queued in any plane."""
        await trio.lowlevel.checkpoint()
        key, run_id = StoreKey.of(context_id, principal), checks.identifier("run_id", run_id)
        if not self.cancel_queued(run_id, reason, context_id=context_id, principal=principal):
            where = Locator(self._services, key, run_id, known_here(self._services.table, key, run_id))
            await where.cancel(checks.encodable(reason))

    async def publish(self, run: Run, data: object) -> None:
        """Publish `{name, payload, correlationId?}` into a run, if it is one of the inbound events.

        It goes on the channel if that has an inbound proxy, and otherwise where `Run.reply` would put it.
        """
        payload, route, correlation_id = self._decode(data, self._plan.inbound)
        if correlation_id is not None:
            try:
                checks.identifier("correlationId", correlation_id)
            except ArgumentError:
                raise _invalid("$.correlationId", "Expected the correlationId of the request") from None
        with _issues_under_payload():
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
        data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
        message = parse_listing_issues(_ANSWER, data, self._env.max_event_bytes)
        try:
            checks.identifier("id", message.id)
        except ArgumentError:
            raise UnknownQuestionError("No question has such an id. Take it from the list of questions.") from None
        question = await desk.find(message.id, wanted, even_if_closed=key is not None)
        with _issues_under_payload():
            await desk.answer_found(question, _payload_of(data, message.payload), message.name, principal, key)

    def _history_of(self, context_id: str, principal: Principal | None) -> ChannelHistory:
        self._check_sends()
        return ChannelHistory(
            self._env.store, StoreKey.of(context_id, principal), self._plan.channel, self._plan.start_names
        )

    def _decode(self, data: object, allowed: dict[str, Route]) -> tuple[Any, Route, str | None]:
        data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
        message = _INBOUND.parse(data, self._env.max_event_bytes)
        if not isinstance(message.name, str) or (route := allowed.get(message.name)) is None:
            names = listed(each.spec for each in allowed.values()) or "none, since no event may come in"
            raise _invalid("$.name", f"Expected one of: {names}", "undeclared")
        with _issues_under_payload():
            return parse_listing_issues(route.codec, _payload_of(data, message.payload)), route, message.correlation_id

    def _time_clients(self, live: LiveRun) -> None:
        """Cancel the run once it has had no client for the reconnect window, here or through the store."""
        lookout, window, ref = self._services.lookout, self._plan.window, self._services.table.ref(live)
        token = live.spec.token

        async def abort_unless_read_elsewhere() -> None:
            assert lookout is not None
            if await lookout.has_client_elsewhere(token, window):
                await trio.sleep(max(NOTE_SECONDS - window, 0))
                timer.restart()
            elif ref.run is not None and not timer.work:
                ref.run.cancel(ABORT)

        on_timeout: Callable[[], None] = partial(live.cancel, ABORT)
        if lookout is not None:
            on_timeout = partial(lookout.start_soon, abort_unless_read_elsewhere, "m4trix reconnect window")
        timer = IdleTimer(window, self._env.clock, _ReconnectWindow(self._starter.nursery, on_timeout))
        live.readers.time_clients(timer)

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
