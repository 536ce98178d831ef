"""History in a schema of a PostgreSQL database, which any number of servers can share.

A pooler may give each transaction another session, and lend that session to another program afterwards. So every
transaction brings its own settings, in the round trip of its first statement, and they end with it.

Its text columns are `bytea`, since `text` refuses NUL. No error holds the connection string.
"""

import itertools
import math
import re
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import trio

from ...core.errors import ArgumentError, StoreError, StoreFormatError
from ...extras import needs_extra
from .database import Connection, DisconnectedError, Select, StillWanted, damaged_row
from .migration import check_no_old_plane, migrate
from .schema import FORMAT_VERSION, newer_format, older_format
from .views import VIEWS

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import Format
    from psycopg.sql import SQL, Identifier

OPEN_SECONDS = 30
_TYPES = {
    "serial": "bigint GENERATED ALWAYS AS IDENTITY",
    "integer": "bigint",
    "text": "bytea",
    "blob": "bytea",
    "hex": "encode({}, 'hex')",
}
_DEFAULTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "30000",
    "keepalives_idle": "30",  # so that a firewall does not forget an idle connection
    "fallback_application_name": "m4trix",
}
_SETTINGS = {
    # A frozen server must not keep its locks.
    "idle_in_transaction_session_timeout": "5s",
    # Every statement has its index, however small the tables were when they were last analysed.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
#: Whatever limits the role has, a migration takes as long as the store is large. Its pauses are those of one page.
_MIGRATION_SETTINGS = {
    "statement_timeout": "0",
    "lock_timeout": "0",
    "transaction_timeout": "0",
    "idle_in_transaction_session_timeout": "10min",
}
_SCHEMA_LOCK = int.from_bytes(b"m4trix")
#: The SQLSTATEs worth another try on a new connection: a failed connection, a conflict between transactions, a server
#: that is read-only during a failover, an ended session, and a shutdown.
_TRANSIENT_STATES = ("08", "40", "25006", "25P03", "57P")
#: A connection that was idle for `IDLE_SECONDS` may have been dropped on the way with no notice. It counts as dead
#: unless its first answer comes within `FIRST_ANSWER_SECONDS`.
IDLE_SECONDS = 1
FIRST_ANSWER_SECONDS = 2


class _InterruptibleConnection(psycopg.Connection[Any]):
    """Waits for the server only while the answer is wanted. A server that is frozen would not heed a cancel request."""

    wanted: StillWanted = staticmethod(lambda: True)
    first_answer_deadline = math.inf

    def wait(self, gen: Generator[Any, Any, Any], *arguments: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *arguments, **options)

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        try:
            state = next(steps)
            while (ready := (yield state)) or self._keeps_waiting():  # psycopg wakes it ten times a second
                state = steps.send(ready)
        except StopIteration as end:
            return end.value
        raise psycopg.OperationalError("it did not answer")

    def _keeps_waiting(self) -> bool:
        return self.wanted() and time.monotonic() < self.first_answer_deadline


class _Connection(Connection):
    for_update = " FOR UPDATE"
    skip_locked = " FOR UPDATE SKIP LOCKED"

    def __init__(self, parameters: dict[str, Any], schema: str, read_only: bool) -> None:
        self.raw = raw = _InterruptibleConnection.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **parameters
        )
        self._cursor = raw.cursor(binary=True)
        adapters = self._cursor.adapters
        adapters.register_loader("bytea", adapters.get_loader(adapters.types["text"].oid, Format.BINARY))  # type: ignore[arg-type]
        self._read_only = read_only
        self._in_transaction = False
        self.idle_since = math.inf
        # Unless it is named last, a temporary table that another program left in the session hides one of ours.
        settings = {**_SETTINGS, "search_path": f"{Identifier(schema).as_string(raw)}, pg_temp"}
        self._configure = (
            SQL(
                "SELECT pg_is_in_recovery(), pg_backend_pid(), concat({}, CASE current_setting('synchronous_commit')"
                " WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END) IS NULL"
            )
            .format(SQL(", ").join(SQL("set_config({}, {}, true)").format(*each) for each in settings.items()))
            .as_bytes(raw)
        )

    def begin_use(self, wanted: StillWanted) -> None:
        now = time.monotonic()
        self.raw.wanted = wanted
        if now - self.idle_since >= IDLE_SECONDS:
            self.raw.first_answer_deadline = now + FIRST_ANSWER_SECONDS

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """After an error the transaction is still open, and the caller must close the connection."""
        begun = self.raw.execute(b"BEGIN ISOLATION LEVEL READ COMMITTED; " + self._configure, prepare=False)
        self._check_session(begun.set_result(-1))
        self._in_transaction = True
        yield
        self.execute("COMMIT")
        self._in_transaction = False

    def _check_session(self, configured: psycopg.Cursor[Any]) -> None:
        is_standby, process_id, _ = configured.fetchall()[0]
        self.raw.first_answer_deadline = math.inf
        if is_standby and not self._read_only:  # its reads, too, could lack what this store has written
            raise psycopg.OperationalError("it is a standby. Connect to the primary, or pass read_only=True")
        # A prepared statement saves planning, but lives in its session. A pooler greets a client with a made-up
        # process id, so the real one shows that the session is ours alone.
        if process_id == self.raw.info.backend_pid:
            self.raw.prepare_threshold = 5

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
        if self._in_transaction:
            self._cursor.execute(_numbered(statement), values)
        else:
            with self.raw.pipeline():  # one round trip, and one implicit transaction
                configured = self.raw.execute(self._configure)
                self._cursor.execute(_numbered(statement), values)
            self._check_session(configured)
        result = self._cursor.pgresult
        return self._cursor.fetchall() if result and result.nfields else []


@lru_cache(maxsize=256)
def _numbered(statement: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()


class Postgres:
    writes_in_parallel = True

    def __init__(self, dsn: str, schema: str, read_only: bool) -> None:
        self._parameters = {**_DEFAULTS, **_parsed(dsn), "client_encoding": "UTF8"}
        if "," in self._parameters.get("host", "") and not read_only:  # else libpq takes the first, even a standby
            self._parameters.setdefault("target_session_attrs", "read-write")
        self._schema = schema
        self.is_read_only = read_only
        self._idle: deque[_Connection] = deque()
        self._format = FORMAT_VERSION
        try:
            with self._using(_opening_deadline(OPEN_SECONDS)) as db, db.transaction():
                self._prepare(db)
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        place = "/".join(str(self._parameters[part]) for part in ("host", "dbname") if part in self._parameters)
        return f'PostgreSQL\'s schema "{self._schema}"' + (place and f" at {place}")

    @contextmanager
    def reading(self, wanted: StillWanted) -> Iterator[Connection]:
        """It needs no transaction: a read goes no further than the size that it found first."""
        with self._using(wanted) as db:
            yield db

    @contextmanager
    def writing(self, wanted: StillWanted) -> Iterator[Connection]:
        if self.is_read_only:
            raise StoreError(f"{self} was opened with read_only=True.")
        with self._using(wanted) as db, db.transaction():
            yield db

    def erase_deleted(self) -> None:
        """That is for the server's own vacuum."""

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().raw.close()

    def _take(self) -> _Connection:
        with suppress(IndexError):
            return self._idle.pop()
        return _Connection(self._parameters, self._schema, self.is_read_only)

    @contextmanager
    def _using(self, wanted: StillWanted) -> Iterator[_Connection]:
        """A connection that met any trouble is closed, which also rolls its transaction back."""
        try:
            db = self._take()
            try:
                db.begin_use(wanted)
                yield db
            except BaseException:
                db.raw.close()
                raise
            db.idle_since = time.monotonic()
            self._idle.append(db)
        except psycopg.Error as error:
            if self._format < FORMAT_VERSION and error.sqlstate in ("42P01", "42703"):  # no such table, or column
                raise older_format(self, self._format) from None
            message = f"{self} failed: {str(error).partition(chr(10))[0]}"
            if isinstance(error, psycopg.ProgrammingError) or not (error.sqlstate or "08").startswith(
                _TRANSIENT_STATES
            ):
                raise StoreError(message) from None
            self.close()  # whatever broke this connection has probably broken the idle ones too
            raise DisconnectedError(message) from None
        except (ArgumentError, UnicodeError) as error:  # from reading an event
            raise damaged_row(self) from error

    def _prepare(self, db: _Connection) -> None:
        # Servers that start together take turns. The first may be migrating, so the wait has no limit of its own.
        while not db.execute("SELECT pg_try_advisory_xact_lock(?)", _SCHEMA_LOCK)[0][0]:
            db.raw.wanted = _opening_deadline(OPEN_SECONDS)
            trio.from_thread.check_cancelled()
            time.sleep(0.02)
        schema = db.raw.execute("SELECT oid FROM pg_namespace WHERE nspname = $1", [self._schema]).fetchone()
        if schema and not db.raw.execute("SELECT has_schema_privilege($1::oid, 'USAGE')", schema).fetchall()[0][0]:
            raise StoreError(f"This role may not use {self}. Grant it USAGE there, and CREATE if the schema is empty.")
        query = "SELECT relname FROM pg_class WHERE relnamespace = $1"
        tables = {name for (name,) in db.raw.execute(query, schema)} if schema else set()
        version = self._version(db, tables) if tables else 0
        if self.is_read_only and not version:
            raise StoreFormatError(f"{self} is empty: nothing has been stored in it yet.")
        if self.is_read_only:
            self._format = version
        elif version < FORMAT_VERSION:
            if not schema:
                db.raw.execute(f"CREATE SCHEMA {Identifier(self._schema).as_string(db.raw)}")
            if not version:
                db.execute("CREATE TABLE m4trix_format AS SELECT 0 AS version")
            else:
                self._prepare_to_migrate(db, version)
            migrate(db, version, _TYPES)
            for statement in VIEWS:
                db.execute(statement)
            db.execute("UPDATE m4trix_format SET version = ?", FORMAT_VERSION)

    def _prepare_to_migrate(self, db: _Connection, version: int) -> None:
        """Lift the time limits, and keep other servers out until the commit."""
        db.raw.wanted = _opening_deadline(math.inf)
        for name, value in _MIGRATION_SETTINGS.items():  # not every version of PostgreSQL has them all
            db.raw.execute("SELECT set_config(name, $1, true) FROM pg_settings WHERE name = $2", [value, name])
        check_no_old_plane(db, version, self, db.now())  # first without the lock, which would hold a live plane up
        db.execute("LOCK TABLE contexts, events" + ", runs, planes" * (version > 1))
        check_no_old_plane(db, version, self, db.now())

    def _version(self, db: _Connection, tables: set[str]) -> int:
        if "m4trix_format" not in tables:
            raise StoreFormatError(f"{self} has another program's tables. Choose another schema.")
        version: int = db.execute("SELECT coalesce(max(version), 0) FROM m4trix_format")[0][0]
        if version > FORMAT_VERSION:
            raise newer_format(self, version)
        if version < 1 or not {"contexts", "events"} <= tables:
            raise StoreFormatError(f"{self} is damaged: its tables are missing. Restore it.")
        return version


def _opening_deadline(seconds: float) -> StillWanted:
    deadline = time.monotonic() + seconds

    def wanted() -> bool:
        trio.from_thread.check_cancelled()
        return time.monotonic() < deadline

    return wanted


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
