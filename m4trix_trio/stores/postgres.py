"""History in a schema of a PostgreSQL database, which any number of servers can share.

Its text columns are `bytea`, since `text` refuses NUL. No error holds the connection string.
"""

import itertools
import re
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import trio

from ..core.errors import ArgumentError, StoreError, StoreFormatError
from ..extras import needs_extra
from .sql import FORMAT_VERSION, Connection, DisconnectedError, Select, Wanted, migrations_from, newer_format

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import Format
    from psycopg.sql import Identifier

OPEN_SECONDS = 30
_TYPES = {"serial": "bigint GENERATED ALWAYS AS IDENTITY", "integer": "bigint", "text": "bytea", "blob": "bytea"}
_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "30000", "fallback_application_name": "m4trix"}
_SETTINGS = {
    # A frozen server must not keep its locks.
    "idle_in_transaction_session_timeout": "5s",
    "default_transaction_isolation": "read committed",
    # Every statement has its index, however small the tables were when they were last analysed.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
_SCHEMA_LOCK = int.from_bytes(b"m4trix")


class _Patient(psycopg.Connection[Any]):
    """Waits for the server only while the answer is wanted. A server that is frozen would not heed a cancel request."""

    wanted: Wanted = staticmethod(lambda: True)

    def wait(self, gen: Generator[Any, Any, Any], *arguments: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *arguments, **options)

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        try:
            state = next(steps)
            while (ready := (yield state)) or self.wanted():  # psycopg sends nothing ready ten times a second
                state = steps.send(ready)
        except StopIteration as end:
            return end.value
        raise psycopg.OperationalError("it did not answer")


class _Connection(Connection):
    for_update = " FOR UPDATE"

    def __init__(self, parameters: dict[str, Any], schema: str) -> None:
        self.raw = raw = _Patient.connect(autocommit=True, cursor_factory=psycopg.RawCursor, **parameters)
        self._cursor = raw.cursor(binary=True)
        adapters = self._cursor.adapters
        adapters.register_loader("bytea", adapters.get_loader(adapters.types["text"].oid, Format.BINARY))  # type: ignore[arg-type]
        self._settings: dict[str, str] | None = {**_SETTINGS, "search_path": Identifier(schema).as_string(raw)}

    def begin_use(self, wanted: Wanted) -> None:
        self.raw.wanted = wanted
        if self._settings is not None:
            self.raw.execute(
                "SELECT set_config(name, value, false) FROM unnest($1::text[], $2::text[]) AS given (name, value)"
                " UNION ALL SELECT set_config('synchronous_commit', 'on', false)"
                " WHERE current_setting('synchronous_commit') = 'off'",
                (list(self._settings), list(self._settings.values())),
            )
            self._settings = None

    def select_named(
        self, context: int, value: str, low: int, high: int, order: str, count: int, column: str = "name"
    ) -> Select:
        """With `name = ?`, the planner may walk the positions instead, in the hope that the name is common."""
        text = (
            f"SELECT * FROM (SELECT position, body FROM events WHERE context = ? AND {column} BETWEEN ? AND ?"
            f" AND ({column}, position) >= (?, ?) AND ({column}, position) < (?, ?)"
            f" ORDER BY {column} {order}, position {order} LIMIT ?) AS arm"
        )
        return text, (context, value, value, value, low, value, high, count)

    def now(self) -> int:
        return int(self.execute("SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint")[0][0])

    def execute(self, statement: str, *parameters: object) -> list[Any]:
        values = [each.encode() if isinstance(each, str) else each for each in parameters]
        result = self._cursor.execute(_numbered(statement), values).pgresult
        return self._cursor.fetchall() if result and result.nfields else []


@lru_cache(maxsize=256)
def _numbered(statement: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()


class Postgres:
    writes_in_parallel = True

    def __init__(self, dsn: str, schema: str, read_only: bool) -> None:
        self._parameters = {**_DEFAULTS, **_parsed(dsn), "client_encoding": "UTF8"}
        self._schema = schema
        self._read_only = read_only
        self._idle: deque[_Connection] = deque()
        deadline = time.monotonic() + OPEN_SECONDS

        def wanted() -> bool:
            trio.from_thread.check_cancelled()
            return time.monotonic() < deadline

        try:
            with self._using(wanted) as db:
                db.execute("BEGIN")
                self._prepare(db)
                db.execute("COMMIT")
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        place = "/".join(str(self._parameters[part]) for part in ("host", "dbname") if part in self._parameters)
        return f'PostgreSQL\'s schema "{self._schema}"' + (place and f" at {place}")

    @contextmanager
    def reading(self, wanted: Wanted) -> Iterator[Connection]:
        """It needs no transaction: a read goes no further than the size that it found first."""
        with self._using(wanted) as db:
            yield db

    @contextmanager
    def writing(self, wanted: Wanted) -> Iterator[Connection]:
        if self._read_only:
            raise StoreError(f"{self} was opened with read_only=True.")
        with self._using(wanted) as db:
            db.execute("BEGIN")
            yield db
            db.execute("COMMIT")

    def erase_deleted(self) -> None:
        """That is for the server's own vacuum."""

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().raw.close()

    def _take(self) -> _Connection:
        with suppress(IndexError):
            return self._idle.pop()
        return _Connection(self._parameters, self._schema)

    @contextmanager
    def _using(self, wanted: Wanted) -> Iterator[_Connection]:
        """A connection that met any trouble is closed, which also rolls its transaction back."""
        try:
            db = self._take()
            try:
                db.begin_use(wanted)
                yield db
            except BaseException:
                db.raw.close()
                raise
            self._idle.append(db)
        except psycopg.Error as error:
            # The classes of connection failures, conflicts between transactions, ended sessions and shutdowns.
            passing = (error.sqlstate or "08").startswith(("08", "40", "25P03", "57P"))
            kind = DisconnectedError if passing and not isinstance(error, psycopg.ProgrammingError) else StoreError
            raise kind(f"{self} failed: {str(error).partition(chr(10))[0]}") from None
        except (ArgumentError, UnicodeError) as error:  # from reading an event
            raise StoreFormatError(f"{self} is damaged: an event cannot be read. Restore it.") from error

    def _prepare(self, db: _Connection) -> None:
        db.execute("SELECT pg_advisory_xact_lock(?)", _SCHEMA_LOCK)  # servers that start together take turns
        schema = db.raw.execute("SELECT oid FROM pg_namespace WHERE nspname = $1", [self._schema]).fetchone()
        if schema and not db.raw.execute("SELECT has_schema_privilege($1::oid, 'USAGE')", schema).fetchall()[0][0]:
            raise StoreError(f"This role may not use {self}. Grant it USAGE there, and CREATE if the schema is empty.")
        query = "SELECT relname FROM pg_class WHERE relnamespace = $1"
        tables = {name for (name,) in db.raw.execute(query, schema)} if schema else set()
        version = self._version(db, tables) if tables else 0
        if self._read_only and not version:
            raise StoreFormatError(f"{self} is empty: nothing has been stored in it yet.")
        if version < FORMAT_VERSION and not self._read_only:
            if not schema:
                db.raw.execute(f"CREATE SCHEMA {Identifier(self._schema).as_string(db.raw)}")
            if not version:
                db.execute("CREATE TABLE m4trix_format AS SELECT 0 AS version")
            for statement in migrations_from(version, _TYPES):
                db.execute(statement)
            db.execute("UPDATE m4trix_format SET version = ?", FORMAT_VERSION)

    def _version(self, db: _Connection, tables: set[str]) -> int:
        if "m4trix_format" not in tables:
            raise StoreFormatError(f"{self} has another program's tables. Choose another schema.")
        version: int = db.execute("SELECT coalesce(max(version), 0) FROM m4trix_format")[0][0]
        if version > FORMAT_VERSION:
            raise newer_format(self, version)
        if version < 1 or not {"contexts", "events"} <= tables:
            raise StoreFormatError(f"{self} is damaged: its tables are missing. Restore it.")
        return version


def _parsed(dsn: str) -> dict[str, Any]:
    """libpq's complaints quote the string, and a password with a bare "@" or "/" spills into the other parts."""
    with suppress(psycopg.Error, UnicodeError):
        parameters = conninfo_to_dict(dsn)
        spilled = "://" in dsn and "@" in f"{parameters.get('host')}{parameters.get('dbname')}"
        if not spilled and re.fullmatch("[0-9,]*", str(parameters.get("port", ""))):
            return parameters
    raise ArgumentError(
        "That is no PostgreSQL connection string. Write postgresql://user:password@host:port/database, "
        'with any "@", "/", "%" or space in the password percent-encoded.'
    )
