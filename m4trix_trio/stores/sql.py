"""What the SQL stores ask of a database, and the tables that they keep in it. `docs/storage.md` describes those."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, Protocol

from ..core.envelope import now_ms
from ..core.errors import StoreError, StoreFormatError

#: Whether anyone still waits for the answer.
Wanted = Callable[[], bool]
#: A statement, and its parameters.
Select = tuple[str, tuple[object, ...]]

#: SQLite takes 32,766 parameters in a statement.
_ROWS_AT_ONCE = 2000

HISTORY_TABLES = (
    """CREATE TABLE contexts (
        id {serial} PRIMARY KEY,
        namespace {text} NOT NULL,
        context_id {text} NOT NULL,
        generation {text} NOT NULL,
        size {integer} NOT NULL,
        updated {integer} NOT NULL
    )""",
    """CREATE TABLE events (
        context {integer} NOT NULL,
        position {integer} NOT NULL,
        event_id {text} NOT NULL,
        run_id {text} NOT NULL,
        name {text} NOT NULL,
        body {blob} NOT NULL
    )""",
    "CREATE UNIQUE INDEX contexts_by_key ON contexts (namespace, context_id)",
    "CREATE UNIQUE INDEX events_by_position ON events (context, position)",
    "CREATE UNIQUE INDEX events_by_id ON events (context, event_id)",
    "CREATE INDEX events_by_run ON events (context, run_id, position)",
    "CREATE INDEX events_by_name ON events (context, name, position)",
)

RECOVERY_TABLES = (
    """CREATE TABLE runs (
        token {text} PRIMARY KEY,
        context {integer} NOT NULL,
        run_id {text} NOT NULL,
        network {text} NOT NULL,
        family {text} NOT NULL,
        owner {text} NOT NULL,
        fence {integer} NOT NULL,
        deaths {integer} NOT NULL,
        charter {blob} NOT NULL,
        progress {blob} NOT NULL
    )""",
    "CREATE TABLE planes (id {text} PRIMARY KEY, network {text} NOT NULL, expires {integer} NOT NULL)",
    "CREATE INDEX runs_by_owner ON runs (network, owner)",
    "CREATE INDEX runs_by_family ON runs (family)",
)

#: What makes each format version from the one before. Both stores number them alike.
MIGRATIONS = HISTORY_TABLES, RECOVERY_TABLES
FORMAT_VERSION = len(MIGRATIONS)


def migrations_from(version: int, types: dict[str, str]) -> list[str]:
    return [statement.format(**types) for step in MIGRATIONS[version:] for statement in step]


class Connection(ABC):
    """Statements are in the SQL that both databases speak, with `?` for each parameter."""

    #: Ends a select whose rows must not change before the commit.
    for_update = ""

    @abstractmethod
    def execute(self, statement: str, *parameters: object) -> list[Any]:
        """Return all its rows."""

    @abstractmethod
    def select_named(
        self, context: int, value: str, low: int, high: int, order: str, count: int, column: str = "name"
    ) -> Select:
        """One arm of a union: the position and body of the events of one `name` or `run_id`, through its index."""

    def now(self) -> int:
        """The database's time, in milliseconds since the epoch."""
        return now_ms()

    def over(self, columns: str, rows: Sequence[Sequence[object]], statement: str, *parameters: object) -> list[Any]:
        """Execute a statement that reads these rows as the table `given`. A round trip costs more than many rows."""
        result = []
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[first : first + _ROWS_AT_ONCE]
            values = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            result += self.execute(
                f"WITH given ({columns}) AS (VALUES {values}) {statement}", *chain(*some, parameters)
            )
        return result


class Database(Protocol):
    """Blocking access, from worker threads. Every failure is a `StoreError`."""

    #: Whether a transaction can get past another that is waiting.
    writes_in_parallel: bool

    def reading(self, wanted: Wanted) -> AbstractContextManager[Connection]: ...

    def writing(self, wanted: Wanted) -> AbstractContextManager[Connection]:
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


def newer_format(store: object, version: int) -> StoreFormatError:
    return StoreFormatError(
        f"{store} has the newer format version {version}, and this m4trix_trio reads up to {FORMAT_VERSION}. "
        "Upgrade m4trix_trio."
    )
