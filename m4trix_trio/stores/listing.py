"""Going through a long list, such as a store's runs, a page at a time."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, Self, TypeVar

from ..core.hosting import checkpoint
from .interface import Store, optional_method
from .run_info import RunInfo, RunQuery

T = TypeVar("T")


class Listing(Generic[T]):
    """An async iterator that holds one page and nothing else, so it can be left at any point.

    A step that is cancelled, or that fails, has taken nothing.
    """

    def __init__(self, read: Callable[[Any], Awaitable[tuple[Iterable[T], object]]]) -> None:
        """`read` takes a cursor, or at first None, and returns a page and the next cursor, or None after the last."""
        self._read = read
        self._page: deque[T] = deque()
        self._cursor: object = None
        self._has_more = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        await checkpoint()
        while not self._page:
            if not self._has_more:
                raise StopAsyncIteration
            page, self._cursor = await self._read(self._cursor)
            self._page.extend(page)
            self._has_more = self._cursor is not None
        return self._page.popleft()

    def ready(self) -> T | None:
        """Take the next item if it has been read already."""
        return self._page.popleft() if self._page else None


def list_runs(store: Store, query: RunQuery) -> Listing[RunInfo]:
    """The runs of a store that match a query, newest first."""
    list_page = optional_method(store, "list_runs")

    async def read(cursor: str | None) -> tuple[list[RunInfo], str | None]:
        page = await list_page(query, before=cursor)
        return page.runs, page.cursor

    return Listing(read)
