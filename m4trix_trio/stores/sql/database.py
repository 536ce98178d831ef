"""What the SQL store asks of a database. `sqlite.py` and `postgres.py` each supply it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import chain
from typing import Any, Protocol, TypeVar

from ...core.errors import StoreError, StoreFormatError

T = TypeVar("T")

#: Whether anyone still waits for the answer.
StillWanted = Callable[[], bool]
#: A statement, and its parameters.
Select = tuple[str, tuple[object, ...]]

#: SQLite takes 32,766 parameters in a statement.
_ROWS_AT_ONCE = 2000


class Connection(ABC):
    """Statements are in the SQL that both databases speak, with `?` for each parameter."""

    #: Ends a select whose rows must not change before the commit.
    for_update = ""
    #: The same, but it leaves out the rows that another transaction has locked.
    skip_locked = ""

    @abstractmethod
    def execute(self, statement: str, *parameters: object) -> list[Any]:
        """Return all its rows."""

    @abstractmethod
    def select_named(
        self, context: int, value: str, low: int, high: int, order: str, count: int, column: str = "name"
    ) -> Select:
        """One arm of a union: the position and body of the events of one `name` or `run_id`, through its index."""

    @abstractmethod
    def now(self) -> int:
        """Milliseconds, by a clock that all who use the database share. It times leases.

        Pass it to a statement as it is, and the database may read its clock afresh. In a sum it may be an estimate.
        """

    def with_rows(
        self, columns: str, rows: Sequence[Sequence[object]], statement: str, *parameters: object
    ) -> Sequence[Any]:
        """Execute a statement that reads these rows as the table `given`. A round trip costs more than many rows."""
        result = []
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[first : first + _ROWS_AT_ONCE]
            result += self.execute(with_values(columns, len(some), statement), *chain(*some, parameters))
        return result

    def in_index_order(self, query: str, *parameters: object) -> list[Any]:
        """`execute`, for a query that must read the index of its ORDER BY, however few rows the planner expects."""
        return self.execute(query, *parameters)

    def at_once(self, work: Callable[[], T]) -> T:
        """Do all the work of a transaction, in one round trip if it can. The work may be done twice.

        Meanwhile `with_rows` may put its statement off until its rows are looked at, so look at them afterwards.
        """
        return work()

    def check(self, columns: str, rows: Sequence[Sequence[object]], query: str) -> Sequence[Any]:
        """`with_rows`, for a query that hardly ever finds a row.

        `at_once` may take it that none is found. If that proves wrong, it undoes the work and does it step by step.
        """
        return self.with_rows(columns, rows, query)


@lru_cache(maxsize=256)
def with_values(columns: str, count: int, statement: str) -> str:
    row = f"({','.join('?' * (columns.count(',') + 1))})"
    return f"WITH given ({columns}) AS (VALUES {','.join([row] * count)}) {statement}"


class Database(Protocol):
    """Blocking access, from worker threads. Every failure is a `StoreError`."""

    #: How many commits a store may have under way. With more than one, a transaction can get past one that waits.
    commits_at_once: int
    is_read_only: bool

    def reading(self, wanted: StillWanted) -> AbstractContextManager[Connection]: ...

    def writing(self, wanted: StillWanted) -> AbstractContextManager[Connection]:
        """A transaction. It waits for other writers for as long as it is wanted."""

    def erase_deleted(self) -> None:
        """Remove the copies of deleted rows that a log still holds. It is called between the writer's transactions."""

    def close(self) -> None: ...


class DisconnectedError(StoreError):
    """No fault of the statement, so it is worth another try. A commit may or may not have happened."""


def damaged_row(store: object) -> StoreFormatError:
    return StoreFormatError(
        f"{store} has a damaged row: an event cannot be read. Restore the store, or delete the event's context."
    )
