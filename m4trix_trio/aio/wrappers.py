"""A plane, and what it hands out, for asyncio callers.

Each class has the methods of the class that it wraps, takes their signatures from there, and only carries the call.
"""

import functools
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, cast

import m4trix_trio as m

from .to_trio import TrioCall, enter_trio

Inner = TypeVar("Inner")
Inner_co = TypeVar("Inner_co", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
Ready = TypeVar("Ready")
F = TypeVar("F", bound="m.Feed | m.ContextFeed")


class _Wrapper(Generic[Inner_co]):
    def __init__(self, inner: Inner_co) -> None:
        #: The object itself, for code that runs on Trio.
        self.trio = inner
        self._thread = threading.get_ident()

    def _method(self, name: str) -> Any:
        if threading.get_ident() != self._thread:
            raise m.InvocationError(
                f"{type(self).__name__}.{name} was called outside the thread of its asyncio loop. Call it from "
                "an `async def` on that loop, or through asyncio.run_coroutine_threadsafe."
            )
        return getattr(self.trio, name)

    def __repr__(self) -> str:
        return f"<aio {self.trio!r}>"


def _same(value: Any) -> Any:
    return value


def _plain(
    method: Callable[Concatenate[Inner, P], T], wrap: Callable[[T], U]
) -> Callable[Concatenate[_Wrapper[Inner], P], U]:
    @functools.wraps(method)
    def carry(self: _Wrapper[Inner], /, *args: P.args, **options: P.kwargs) -> U:
        return wrap(self._method(method.__name__)(*args, **options))

    return carry


def _direct(method: Callable[Concatenate[Inner, P], T]) -> Callable[Concatenate[_Wrapper[Inner], P], T]:
    return _plain(method, _same)


def _wrapping(
    method: Callable[Concatenate[Inner, P], Awaitable[T]],
    wrap: Callable[[T], U],
    if_unwanted: Callable[[T], object] | None = None,
) -> Callable[Concatenate[_Wrapper[Inner], P], Coroutine[Any, Any, U]]:
    @functools.wraps(method)
    async def carry(self: _Wrapper[Inner], /, *args: P.args, **options: P.kwargs) -> U:
        call = functools.partial(self._method(method.__name__), *args, **options)
        return wrap(await TrioCall(call).result(if_unwanted))

    return carry


def _awaited(
    method: Callable[Concatenate[Inner, P], Awaitable[T]],
) -> Callable[Concatenate[_Wrapper[Inner], P], Coroutine[Any, Any, T]]:
    return _wrapping(method, _same)


def _entered(
    method: Callable[Concatenate[Inner, P], AbstractAsyncContextManager[T]], wrap: Callable[[T], U]
) -> Callable[Concatenate[_Wrapper[Inner], P], AbstractAsyncContextManager[U]]:
    return _plain(method, lambda manager: _enter(manager, wrap))


@asynccontextmanager
async def _enter(manager: AbstractAsyncContextManager[T], wrap: Callable[[T], U]) -> AsyncIterator[U]:
    async with enter_trio(manager) as value:
        yield wrap(value)


class _Iterator(_Wrapper[Inner_co], Generic[Inner_co, T, Ready]):
    """If a step is cancelled, it has taken nothing: what came too late for that step is kept for the next."""

    def __init__(self, inner: Inner_co) -> None:
        super().__init__(inner)
        self._kept: list[T] = []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return cast(T, self.ready()) or await self._step("__anext__")

    def ready(self) -> Ready:
        """Take what is ready without waiting, which may be nothing."""
        return cast(Ready, self._kept.pop() if self._kept else self._method("ready")())

    async def _step(self, method: str, *args: object) -> T:
        return await TrioCall[T](self._method(method), *args).result(self._keep)

    def _keep(self, item: T) -> None:
        if item:
            self._kept.append(item)


class EventReader(_Iterator[m.EventReader, m.Envelope[Any], m.Envelope[Any] | None]):
    """A `m4trix_trio.EventReader` for asyncio: an async iterator of envelopes."""


class Listing(_Iterator[m.stores.Listing[T], T, T | None]):
    """A `m4trix_trio.stores.Listing` for asyncio: an async iterator of runs or questions."""


class Run(_Wrapper[m.Run]):
    """A `m4trix_trio.Run` for asyncio, with the same methods."""

    cancel = _direct(m.Run.cancel)
    wait = _awaited(m.Run.wait)
    publish = _awaited(m.Run.publish)
    publish_and_await = _awaited(m.Run.publish_and_await)
    reply = _awaited(m.Run.reply)
    events = _entered(m.Run.events, EventReader)

    @property
    def id(self) -> str:
        """The run's id."""
        return self.trio.id

    @property
    def context_id(self) -> str:
        """The id of its conversation."""
        return self.trio.context_id

    @property
    def outcome(self) -> m.Outcome | None:
        """How the run ended; None until its end is written."""
        return self.trio.outcome


class EventStream(EventReader):
    """A `m4trix_trio.EventStream` for asyncio: an async iterator of the envelopes of its `run`."""

    def __init__(self, inner: m.EventStream) -> None:
        super().__init__(inner)
        self.run = Run(inner.run)


class History(_Wrapper[m.History]):
    """A `m4trix_trio.History` for asyncio, with the same methods."""

    run = _awaited(m.History.run)
    context = _awaited(m.History.context)
    latest = _awaited(m.History.latest)


class Session(_Wrapper[m.Session]):
    """A `m4trix_trio.Session` for asyncio, with the same methods."""

    execute = _awaited(m.Session.execute)
    stream = _entered(m.Session.stream, EventStream)

    @property
    def context_id(self) -> str:
        """The id of its conversation."""
        return self.trio.context_id


class Store(_Wrapper[Any]):
    """A plane's store for asyncio. It has those methods of `SqlStore` that the store itself has."""

    append = _awaited(m.stores.SqlStore.append)
    read_run = _awaited(m.stores.SqlStore.read_run)
    read_context = _awaited(m.stores.SqlStore.read_context)
    read_latest = _awaited(m.stores.SqlStore.read_latest)
    list_contexts = _awaited(m.stores.SqlStore.list_contexts)
    list_runs = _awaited(m.stores.SqlStore.list_runs)
    fork_context = _awaited(m.stores.SqlStore.fork_context)
    delete_context = _awaited(m.stores.SqlStore.delete_context)
    delete_contexts = _awaited(m.stores.SqlStore.delete_contexts)


class _Batches(_Iterator[F, list[m.WireEvent], list[m.WireEvent]]):
    async def __anext__(self) -> list[m.WireEvent]:
        return self._kept.pop() if self._kept else await self._step("__anext__")

    async def next_within(self, seconds: float) -> list[m.WireEvent]:
        """The next list, or an empty one if no live event comes in that time."""
        return self._kept.pop() if self._kept else await self._step("next_within", seconds)


class Feed(_Batches[m.Feed]):
    """A `m4trix_trio.Feed` for asyncio, with the same methods."""

    def __init__(self, inner: m.Feed) -> None:
        super().__init__(inner)
        self.run = Run(inner.run)
        self.start_id = inner.start_id


class ContextFeed(_Batches[m.ContextFeed]):
    """A `m4trix_trio.ContextFeed` for asyncio, with the same methods."""

    def __init__(self, inner: m.ContextFeed) -> None:
        super().__init__(inner)
        self.start_id = inner.start_id


class Bridge(_Wrapper[m.Bridge]):
    """A `m4trix_trio.Bridge` for asyncio, with the same methods."""

    decode_trigger = _direct(m.Bridge.decode_trigger)
    start = _entered(m.Bridge.start, Feed)
    start_once = _entered(m.Bridge.start_once, Feed)
    history = _awaited(m.Bridge.history)
    follow_context = _entered(m.Bridge.follow_context, ContextFeed)
    cancel_by_id = _awaited(m.Bridge.cancel_by_id)
    questions = _awaited(m.Bridge.questions)
    answer = _awaited(m.Bridge.answer)

    def follow(
        self, run: Run, *, after: str | None = None, client: str | None = None
    ) -> AbstractAsyncContextManager[Feed]:
        """Read a run's stored events on the channel, then its live ones."""
        return _enter(self._method("follow")(run.trio, after=after, client=client), Feed)

    async def cancel(self, run: Run, reason: str) -> None:
        """Cancel a run, and return once its plane has that."""
        await TrioCall(self._method("cancel"), run.trio, reason).result()

    async def publish(self, run: Run, data: object) -> None:
        """Publish one of the inbound events into a run."""
        await TrioCall(self._method("publish"), run.trio, data).result()


def _cancel_unwanted(run: m.Run) -> None:
    """`start` promises that if it is cancelled, so is its run."""
    with suppress(m.RunHandedOverError):
        run.cancel("caller-cancelled")


class Plane(_Wrapper[m.Plane]):
    """What `aio.open` gives: a `m4trix_trio.Plane` for asyncio, with the same methods."""

    execute = _awaited(m.Plane.execute)
    start = _wrapping(m.Plane.start, Run, _cancel_unwanted)
    stream = _entered(m.Plane.stream, EventStream)
    attach = _wrapping(m.Plane.attach, Run)
    subscribe = _entered(m.Plane.subscribe, EventReader)
    publish = _awaited(m.Plane.publish)
    publish_and_await = _awaited(m.Plane.publish_and_await)
    cancel = _awaited(m.Plane.cancel)
    runs = _plain(m.Plane.runs, Listing[m.RunInfo])
    questions = _plain(m.Plane.questions, Listing[m.QuestionInfo])
    answer = _awaited(m.Plane.answer)
    answer_raw = _awaited(m.Plane.answer_raw)
    fork = _awaited(m.Plane.fork)
    history = _plain(m.Plane.history, History)
    open_session = _entered(m.Plane.open_session, Session)
    bridge = _plain(m.Plane.bridge, Bridge)
    drain = _awaited(m.Plane.drain)
    statistics = _direct(m.Plane.statistics)

    @property
    def store(self) -> Store:
        """Where this plane keeps history."""
        return Store(self.trio.store)

    @property
    def run_limits(self) -> m.Limits:
        """The limits of a run that overrides none."""
        return self.trio.run_limits


def open(network: m.AgentNetwork, **options: Unpack[m.PlaneOptions]) -> AbstractAsyncContextManager[Plane]:
    """Open a plane in an asyncio program, with the options of `network.run`.

    Leaving the block waits for its runs; an exception or a cancellation cancels them.
    """
    return _enter(network.run(**options), Plane)
