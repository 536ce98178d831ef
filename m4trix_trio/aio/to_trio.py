"""Calls from asyncio to Trio.

What must stay true: a call runs with a copy of its caller's context variables, its caller's cancellation reaches it,
and the caller goes on only when the call has finished, cleanup included.
"""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeVar, TypeVarTuple, overload

import trio

from m4trix_trio import InvocationError, explain_asyncio_error

from .links import check_function, link_to_trio

T = TypeVar("T")
Args = TypeVarTuple("Args")


def _shield_from_anyio() -> AbstractContextManager[object]:
    """A cancelled anyio scope, such as Starlette's, cancels its task again at every turn, so waiting would spin."""
    anyio = sys.modules.get("anyio")
    return nullcontext() if anyio is None else anyio.CancelScope(shield=True)


class TrioCall(Generic[T]):
    """A Trio task, and the asyncio task that waits for it."""

    __slots__ = ("_link", "_scope", "_wakeup", "done", "error", "on_done", "results")

    def __init__(self, fn: Callable[..., Awaitable[T] | T], *args: object) -> None:
        self._link = link_to_trio()
        self._scope = trio.CancelScope()
        self._wakeup: asyncio.Future[None] | None = None
        self.done = False
        self.on_done: Callable[[], object] = self.wake
        #: It has the result if there is one, and is empty if the call failed or was cancelled.
        self.results: list[T] = []
        self.error: BaseException | None = None
        self._link.spawn(partial(self._run, fn, args), copy_context(), self._finish)

    async def result(self, if_unwanted: Callable[[T], object] | None = None) -> T:
        """`if_unwanted` gets a result that was ready when the caller was cancelled, and so cannot be returned."""
        if (cancellation := await self.wait()) is not None:
            if self.results and if_unwanted is not None:
                if_unwanted(self.results[0])
            if isinstance(self.error, Exception):
                self._report()
            elif self.error is not None:
                raise self.error
            raise cancellation
        self.raise_error()
        return self.results[0]

    async def wait(self, until: Callable[[], object] = bool) -> asyncio.CancelledError | None:
        """Wait for the end, or until the condition holds. Cancelled, it cancels the call and waits for the end."""
        cancellation = None
        while not self.done and (cancellation is not None or not until()):
            self._wakeup = self._link.loop.create_future()
            try:
                with nullcontext() if cancellation is None else _shield_from_anyio():
                    await self._wakeup
            except asyncio.CancelledError as error:
                cancellation = error
                self.cancel()
        return cancellation

    def cancel(self) -> None:
        self._link.on_trio_thread(self._scope.cancel)

    def wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    def raise_error(self) -> None:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None

    async def _run(self, fn: Callable[..., Any], args: tuple[object, ...]) -> None:
        try:
            with self._scope:
                result = fn(*args)
                self.results.append(await result if inspect.isawaitable(result) else result)
        except trio.Cancelled:
            self.error = asyncio.CancelledError("The Trio program is ending.")
        except BaseException as error:
            self.error = explain_asyncio_error(error) if isinstance(error, Exception) else error

    def _finish(self) -> None:
        self.done = True
        self.on_done()

    def _report(self) -> None:
        """The caller must see its cancellation, so an error beside it goes to the loop's log."""
        if not isinstance(self.error, StopAsyncIteration):
            message = "A call into Trio failed while its asyncio caller was being cancelled."
            self._link.loop.call_exception_handler({"message": message, "exception": self.error})


@overload
async def call_trio(fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T: ...


@overload
async def call_trio(fn: Callable[[*Args], T], *args: *Args) -> T: ...


async def call_trio(fn: Callable[[*Args], Any], *args: *Args) -> Any:
    """In asyncio code, call a function on Trio, such as `agent.invoke`. It may be plain or async.

    Under `aio.call` it goes back to the Trio run that the call came from, so it can take `ctx.emit` and its like.
    Cancelling this cancels the function, and waits for its cleanup.
    """
    check_function("aio.call_trio", fn)
    return await TrioCall(fn, *args).result()


@asynccontextmanager
async def enter_trio(manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    """In asyncio code, enter a context manager on Trio, such as a model or `mcp_tools(...)`.

    One Trio task stays inside it for the whole block. The block's exception or cancellation reaches the manager, and
    if the manager fails meanwhile, the block is cancelled, as in a task group.
    """
    link, host, leave = link_to_trio(), asyncio.current_task(), trio.Event()
    values: list[T] = []
    failure: BaseException | None = None

    async def hold() -> None:
        async with manager as value:
            values.append(value)
            link.on_asyncio_thread(lambda: holder.wake())
            await leave.wait()
            if failure is not None:
                raise failure

    holder: TrioCall[None] = TrioCall(hold)
    cancellation = await holder.wait(until=values.__len__)
    if holder.done:
        holder.raise_error()
        raise cancellation or InvocationError("The context manager was cancelled before the block could begin.")
    assert host is not None
    holder.on_done = host.cancel
    try:
        yield values[0]
    except BaseException as error:
        failure = error
    holder.on_done = holder.wake
    if holder.done:  # it ended first, and the cancellation that it caused is not the block's own
        await _take_back_cancellation(host)
        holder.raise_error()
        if failure is not None and (host.cancelling() or not isinstance(failure, asyncio.CancelledError)):
            raise failure
        return
    if failure is None or isinstance(failure, Exception):
        link.on_trio_thread(leave.set)
    else:
        holder.cancel()
    cancellation = await holder.wait()
    holder.raise_error()
    if (unhandled := cancellation or (None if isinstance(failure, Exception) else failure)) is not None:
        raise unhandled


async def _take_back_cancellation(task: asyncio.Task[Any]) -> None:
    """Before Python 3.13, `uncancel` leaves a cancellation that has not been delivered yet, so it is delivered here."""
    try:
        await asyncio.sleep(0)
    except asyncio.CancelledError:
        if task.uncancel():
            raise
    else:
        task.uncancel()
