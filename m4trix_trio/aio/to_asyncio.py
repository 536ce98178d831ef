"""Calls from Trio to asyncio.

What must stay true: a call runs with a copy of its caller's context variables, its caller's cancellation reaches it,
and the caller goes on only when the call has finished, cleanup included.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import TypeVar, TypeVarTuple

import trio

from m4trix_trio import InvocationError

from .links import check_function, link_to_asyncio

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def call(fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """In an agent, a tool or a hook, await an asyncio function: on the host's loop, or under Trio on a loop of ours.

    Cancelling this cancels the function, and waits for its cleanup.
    """
    link = link_to_asyncio()
    check_function("aio.call", fn)
    await trio.lowlevel.checkpoint_if_cancelled()
    caller, context = trio.lowlevel.current_task(), copy_context()
    task: asyncio.Task[None]
    results: list[T] = []
    errors: list[BaseException] = []
    cancellations: list[Callable[[], object]] = []

    async def run() -> None:
        try:
            results.append(await fn(*args))
        except BaseException as error:  # even SystemExit, which would stop the loop under everyone else
            errors.append(error)

    def start() -> None:
        nonlocal task
        task = link.loop.create_task(run(), context=context)
        task.add_done_callback(lambda _: link.on_trio_thread(partial(trio.lowlevel.reschedule, caller)))

    def abort(raise_cancelled: Callable[[], object]) -> trio.lowlevel.Abort:
        cancellations.append(raise_cancelled)
        link.schedule(lambda: task.cancel())
        return trio.lowlevel.Abort.FAILED

    link.schedule(start)
    await trio.lowlevel.wait_task_rescheduled(abort)
    if results:
        if cancellations:
            _keep_interrupt(cancellations[-1])
        return results[0]
    if errors and not isinstance(errors[0], asyncio.CancelledError):
        raise _explained(errors.pop())
    if cancellations:
        cancellations[-1]()
    raise InvocationError("Something on the asyncio side cancelled the function that aio.call was awaiting.")


@asynccontextmanager
async def enter(fn: Callable[[*Args], AbstractAsyncContextManager[T]], *args: *Args) -> AsyncIterator[T]:
    """On Trio, enter the asyncio context manager that `fn` returns, such as a pool, a client or a transaction.

    One asyncio task stays inside it for the whole block. The block's exception or cancellation reaches the manager,
    and if the manager fails meanwhile, the block is cancelled.
    """
    link, entered, leave, holding = link_to_asyncio(), trio.Event(), asyncio.Event(), trio.CancelScope(shield=True)
    values: list[T] = []
    failures: list[Exception] = []

    async def hold() -> None:
        async with fn(*args) as value:
            values.append(value)
            link.on_trio_thread(entered.set)
            await leave.wait()
            if failures:
                raise failures.pop()

    async def supervise() -> None:
        try:
            with holding:
                await call(hold)
        except Exception as error:
            failures[:] = [error]
        nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervise)
            try:
                await entered.wait()
                yield values[0]
            except Exception as error:
                failures.append(error)
            except BaseException:
                holding.cancel()
                raise
            link.schedule(leave.set)
    finally:
        if failures:
            raise failures.pop()


def _keep_interrupt(raise_cancelled: Callable[[], object]) -> None:
    """A cancellation comes again at the next checkpoint, so the result can be returned. Ctrl-C comes only once."""
    with suppress(trio.Cancelled):
        raise_cancelled()


def _explained(error: BaseException) -> BaseException:
    """A Trio function on asyncio finds no Trio task, or hands asyncio something that only Trio can wait for."""
    signs = "must be called from async context", "Task got bad yield", "can only be called from async context"
    if type(error) is not RuntimeError or not any(sign in str(error) for sign in signs):
        return error
    clearer = InvocationError("A function under aio.call awaited the Trio API. Await it through aio.call_trio.")
    clearer.__cause__ = error
    return clearer
