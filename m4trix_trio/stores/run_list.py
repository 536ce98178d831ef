"""Going through a store's runs."""

from collections import deque
from typing import Self

from ..core.hosting import checkpoint
from .interface import Store, optional_method
from .run_info import RunInfo, RunQuery


class RunList:
    """An async iterator of `RunInfo`. It holds one page and nothing else, so it can be left at any point.

    A step that is cancelled, or that fails, has taken nothing.
    """

    def __init__(self, store: Store, query: RunQuery) -> None:
        self._read = optional_method(store, "list_runs")
        self._query = query
        self._page: deque[RunInfo] = deque()
        self._cursor: str | None = None
        self._has_more = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RunInfo:
        await checkpoint()
        while not self._page:
            if not self._has_more:
                raise StopAsyncIteration
            page = await self._read(self._query, before=self._cursor)
            self._page.extend(page.runs)
            self._cursor, self._has_more = page.cursor, page.cursor is not None
        return self._page.popleft()

    def ready(self) -> RunInfo | None:
        """Take the next run if it has been read already."""
        return self._page.popleft() if self._page else None
