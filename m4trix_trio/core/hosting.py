"""Errors for code that mixes Trio and asyncio without `m4trix_trio.aio`. Their own errors name no remedy."""

import trio

from .errors import InvocationError

#: How an asyncio library fails on Trio: it finds no loop or no task, or Trio is handed one of its futures.
_ASYNCIO_ON_TRIO = (
    "no running event loop",
    "There is no current event loop",
    "inside a task",
    "cannot determine the parent task",
    "unrecognized yield message",
)


def require_trio() -> None:
    """Refuse a call of the Trio API from asyncio. Entry points begin with this."""
    if not trio.lowlevel.in_trio_task():
        raise InvocationError(
            "This part of m4trix_trio runs on Trio, and was awaited outside it. In asyncio code, use m4trix_trio.aio: "
            "aio.open(network, store=...) for a plane, and aio.call_trio or aio.enter_trio for anything else."
        )


async def checkpoint() -> None:
    """Trio's checkpoint, for an entry point."""
    require_trio()
    await trio.lowlevel.checkpoint()


def explain_asyncio_error(error: Exception) -> Exception:
    """Return the error, or one that names `aio.call` if it comes from awaiting an asyncio library on Trio."""
    if isinstance(error, InvocationError) or not _is_asyncio_on_trio(error, set()):
        return error
    clearer = InvocationError(
        "An asyncio library was awaited on Trio, where agents, tools and hooks run. "
        "Await it through m4trix_trio.aio instead: await aio.call(function, *arguments)."
    )
    clearer.__cause__ = error
    return clearer


def _is_asyncio_on_trio(error: BaseException | None, seen: set[int]) -> bool:
    if error is None or id(error) in seen or isinstance(error, InvocationError):
        return False
    seen.add(id(error))
    if type(error) in (RuntimeError, TypeError) and any(sign in str(error) for sign in _ASYNCIO_ON_TRIO):
        return True
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else (error.__cause__,)
    return any(_is_asyncio_on_trio(each, seen) for each in inner)
