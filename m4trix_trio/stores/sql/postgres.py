"""History in a schema of a PostgreSQL database, which any number of servers can share.

A pooler may give each transaction another session, and lend that session to another program afterwards. So every
transaction brings its own settings, in the round trip of its first statement, and they end with it.

A commit that is sent whole could be held up on the way, and land after the writes that followed it. So the server
refuses one that is late, and once the answer to one is lost, nothing is written until it would be late.

Its text columns are `bytea`, since `text` refuses NUL. No error holds the connection string.
"""

import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import trio

from ...core.errors import ArgumentError, StoreError, StoreFormatError
from ...extras import needs_extra
from .database import Connection, DisconnectedError, Select, StillWanted, damaged_row, with_values
from .migration import check_no_old_plane, migrate
from .pipeline import CLOCK, InterruptibleConnection, Now, Pipeline, Rows, array_of
from .schema import FORMAT_VERSION, newer_format, older_format
from .views import VIEWS

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import TransactionStatus
    from psycopg.sql import SQL, Identifier

T = TypeVar("T")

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
#: A commit that is sent whole must have done its work this soon. Otherwise it is made again, step by step.
LATE_SECONDS = 0.5
#: A larger one might well be late, so its COMMIT waits for the answers to its statements.
_WHOLE_COMMIT_BYTES = 1024 * 1024
#: A connection that knows the server's clock less well than this asks for it.
_CLOCK_ERROR_MS = 200
#: A connection that has prepared more statements than this is replaced.
_MAX_PREPARED = 300
#: Fails if the query finds a row. Plain SQL cannot raise, so it casts a text that explains itself in the server's log.
_ASSERT_NONE = "SELECT concat('m4trix will repeat this commit step by step: ', found)::int FROM ({}) AS found"
_ASSERT_IN_TIME = _ASSERT_NONE.format(f"SELECT 'late' WHERE {CLOCK} > ?")


class _Connection(Connection):
    for_update = " FOR UPDATE"
    skip_locked = " FOR UPDATE SKIP LOCKED"

    def __init__(self, parameters: dict[str, Any], schema: str, read_only: bool) -> None:
        self.raw = raw = InterruptibleConnection.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **parameters
        )
        self.pipeline = Pipeline(raw)
        self._read_only = read_only
        self._in_transaction = self._puts_off = False
        #: The answer to the settings, until it has been checked.
        self._session: Rows | None = None
        #: The checks that the server is to assert. None while they are asked as queries.
        self._assertions: list[Rows] | None = None
        #: How many milliseconds the server's clock is ahead of `time.monotonic`, at least and at most.
        self._clock_ahead = -math.inf, math.inf
        self.idle_since = math.inf
        #: Until when a commit that has had no answer can still take effect.
        self.in_doubt_until = 0.0
        # Unless it is named last, a temporary table that another program left in the session hides one of ours.
        settings = {**_SETTINGS, "search_path": f"{Identifier(schema).as_string(raw)}, pg_temp"}
        self._configure = (
            SQL(
                "SELECT {}, pg_is_in_recovery(), pg_backend_pid(), concat({}, CASE"
                " current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true)"
                " END) IS NULL"
            )
            .format(
                SQL(CLOCK), SQL(", ").join(SQL("set_config({}, {}, true)").format(*each) for each in settings.items())
            )
            .as_string(raw)
        )

    def begin_use(self, wanted: StillWanted) -> None:
        now = time.monotonic()
        self.raw.wanted = wanted
        if now - self.idle_since >= IDLE_SECONDS:
            self.raw.first_answer_deadline = now + FIRST_ANSWER_SECONDS

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """After an error the transaction is still open, and the caller must close the connection."""
        self._begin()
        yield
        if self._in_transaction:
            self._commit()

    def _begin(self) -> None:
        """It is sent with the first statement."""
        self.pipeline.queue("BEGIN ISOLATION LEVEL READ COMMITTED")
        self._session = self.pipeline.queue(self._configure)
        self._in_transaction = True

    def _commit(self) -> None:
        self._queue("COMMIT")
        self._exchange()
        self._in_transaction = False

    def at_once(self, work: Callable[[], T]) -> T:
        def attempt() -> T:
            self._queue("SET LOCAL enable_sort = off")  # so that a check's ORDER BY decides which index it reads
            return work()

        assertions = self._assertions = list[Rows]()
        self._puts_off = True
        try:
            self.now()  # if it has to ask, that is before any lock is taken
            result = attempt()
            if self.pipeline.queued_bytes > _WHOLE_COMMIT_BYTES:
                self._exchange()
            else:
                assertions.append(self._queue(_ASSERT_IN_TIME, [self.now() + int(LATE_SECONDS * 1000)]))
                self.in_doubt_until = time.monotonic() + LATE_SECONDS
                self._commit()
        except psycopg.errors.InvalidTextRepresentation as error:
            if not any(error is each.error for each in assertions):
                raise
            self._assertions, self.in_doubt_until = None, 0
            if self.raw.pgconn.transaction_status != TransactionStatus.IDLE:
                self.execute("ROLLBACK")
            self._begin()
            result = attempt()
            self._exchange()
        finally:
            self._assertions, self._puts_off = None, False
        self.in_doubt_until = 0
        return result

    def check(self, columns: str, rows: Sequence[Sequence[object]], query: str) -> Sequence[Any]:
        if self._assertions is None or not rows:
            return self.with_rows(columns, rows, query)
        self._assertions.append(self._queue(*_given(columns, rows, _ASSERT_NONE.format(query))))
        return ()

    def with_rows(
        self, columns: str, rows: Sequence[Sequence[object]], statement: str, *parameters: object
    ) -> Sequence[Any]:
        if not rows:
            return []
        text, values = _given(columns, rows, statement)
        values = [*values, *parameters]
        return self._queue(text, values) if self._puts_off else self.execute(text, *values)

    def execute(self, statement: str, *parameters: object) -> list[Any]:
        return self._wait_for(statement, parameters).wait()

    def in_index_order(self, query: str, *parameters: object) -> list[Any]:
        self._queue("SELECT set_config('enable_sort', 'off', true) IS NULL")
        return self.execute(query, *parameters)

    def _wait_for(self, statement: str, parameters: Sequence[object] = ()) -> Rows:
        if not self._in_transaction:  # one round trip is one implicit transaction
            self._session = self.pipeline.queue(self._configure)
        rows = self._queue(statement, parameters)
        self._exchange()
        return rows

    def now(self) -> int:
        """Every transaction brings a reading of the server's clock, so only a new connection has to ask."""
        if self._clock_ahead[1] - self._clock_ahead[0] > _CLOCK_ERROR_MS:
            self._note_clock(self._wait_for(f"SELECT {CLOCK}"))
        return Now(time.monotonic() * 1000 + self._clock_ahead[0])

    def _queue(self, statement: str, parameters: Sequence[object] = ()) -> Rows:
        return self.pipeline.queue(statement, parameters, in_transaction=self._in_transaction)

    def _exchange(self) -> None:
        try:
            self.pipeline.exchange()
        finally:
            session, self._session = self._session, None
            if session is not None and session.received:
                self._note_session(session)

    def _note_session(self, session: Rows) -> None:
        _, is_standby, process_id, _ = session[0]
        if is_standby and not self._read_only:  # its reads, too, could lack what this store has written
            raise psycopg.OperationalError("it is a standby. Connect to the primary, or pass read_only=True")
        # A pooler greets a client with a made-up process id, so the real one shows that the session is ours alone.
        self.pipeline.prepares = process_id == self.raw.pgconn.backend_pid
        self._note_clock(session)

    def _note_clock(self, rows: Rows) -> None:
        """The clock was read during their round trip. If earlier readings disagree, one of the clocks has moved."""
        least, most = rows[0][0] - 1 - rows.came_at * 1000, rows[0][0] + 1 - rows.sent_at * 1000
        agreed = max(least, self._clock_ahead[0]), min(most, self._clock_ahead[1])
        self._clock_ahead = agreed if agreed[0] <= agreed[1] else (least, most)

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


def _given(columns: str, rows: Sequence[Sequence[object]], statement: str) -> tuple[str, Sequence[object]]:
    """Many rows go as an array for each column, so that one prepared statement serves any number of them.

    The planner takes a LIMIT that it does not know to leave one row, and so looks each row up through an index.
    """
    if len(rows) == 1:
        return with_values(columns, 1, statement), rows[0]
    arrays = [array_of(column) for column in zip(*rows, strict=True)]
    source = f"SELECT {', '.join(['unnest(?)'] * len(arrays))} LIMIT ?"
    return f"WITH given ({columns}) AS ({source}) {statement}", [*arrays, len(rows)]


class Postgres:
    commits_at_once = 2

    def __init__(self, dsn: str, schema: str, read_only: bool) -> None:
        self._parameters = {**_DEFAULTS, **_parsed(dsn), "client_encoding": "UTF8"}
        if "," in self._parameters.get("host", "") and not read_only:  # else libpq takes the first, even a standby
            self._parameters.setdefault("target_session_attrs", "read-write")
        self._schema = schema
        self.is_read_only = read_only
        self._idle: deque[_Connection] = deque()
        self._format = FORMAT_VERSION
        self._in_doubt_until = 0.0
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
        if (doubt := self._in_doubt_until - time.monotonic()) > 0:
            time.sleep(doubt)
            if not wanted():
                raise DisconnectedError(f"{self} failed: it did not answer")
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
                self._in_doubt_until = max(self._in_doubt_until, db.in_doubt_until)
                db.raw.close()
                raise
            if len(db.pipeline.prepared) > _MAX_PREPARED:
                db.raw.close()
            else:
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
