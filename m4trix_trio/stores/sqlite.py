"""History in one SQLite file, which several processes can share.

Nothing is written to a file until it is known to be ours or empty. Python never opens an existing file itself:
closing that descriptor would drop every lock that SQLite holds on it in this process.
"""

import os
import random
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..core import checks
from ..core.errors import ArgumentError, StoreError, StoreFormatError
from .interface import Store
from .sql_store import open_sql_store

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"m4tx")
FORMAT_VERSION = 1
SCHEMA = (
    """CREATE TABLE contexts (
        id INTEGER PRIMARY KEY,
        namespace TEXT NOT NULL,
        context_id TEXT NOT NULL,
        generation TEXT NOT NULL,
        size INTEGER NOT NULL,
        updated INTEGER NOT NULL
    )""",
    """CREATE TABLE events (
        context INTEGER NOT NULL REFERENCES contexts,
        position INTEGER NOT NULL,
        event_id TEXT NOT NULL,
        run_id TEXT NOT NULL,
        name TEXT NOT NULL,
        body BLOB NOT NULL
    )""",
    "CREATE UNIQUE INDEX contexts_by_key ON contexts (namespace, context_id)",
    "CREATE UNIQUE INDEX events_by_position ON events (context, position)",
    "CREATE UNIQUE INDEX events_by_id ON events (context, event_id)",
    "CREATE INDEX events_by_run ON events (context, run_id, position)",
    "CREATE INDEX events_by_name ON events (context, name, position)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

#: How long to wait for another process, when opening or reading. A write waits for as long as its caller does.
PATIENCE_SECONDS = 30
_JITTER = random.Random()


def open_sqlite_store(path: str | os.PathLike[str], *, read_only: bool = False) -> AbstractAsyncContextManager[Store]:
    """Open the store in a SQLite file, and make the file, private to its owner, if there is none.

    A file that is of a newer version, another program's or damaged raises `StoreFormatError`, and is left untouched.
    """
    if not isinstance(path, str | os.PathLike):
        raise checks.refuse("path", "a path", path)
    if os.fspath(path) in ("", ":memory:"):
        raise ArgumentError("The SQLite store needs the path of a file. For history in memory, use MemoryStore().")
    return open_sql_store(partial(_File, Path(path).expanduser().absolute(), read_only))


class _File:
    def __init__(self, path: Path, read_only: bool) -> None:
        self._path = path
        self._readers: deque[sqlite3.Connection] = deque()
        self._writer: sqlite3.Connection | None = None
        self._damage: str | None = None
        with self._explained():
            if not read_only:
                self._create()
            elif not path.exists():
                raise StoreError(f"There is no file {path}.")
            if os.path.exists(f"{os.path.realpath(path)}-journal"):
                self._check_owner_before_recovery()
            # A log would be merged into its file when a connection that can write is closed.
            has_log = os.path.exists(f"{os.path.realpath(path)}-wal")
            self._reading_mode = "ro" if has_log and read_only else "rw"
            with closing(self._connect("ro" if has_log else "rw")) as probe:
                is_empty = _patiently(partial(self._inspect, probe))
                page_size = _patiently(partial(probe.execute, "PRAGMA page_size")).fetchone()[0]
            if not has_log and path.stat().st_size % page_size:
                raise self._damaged("it does not end at the end of a page")
            if read_only and is_empty:
                raise StoreFormatError(f"{path} is empty: nothing has been stored in it yet.")
            if not read_only:
                self._writer = self._connect("rw")
                try:
                    _patiently(partial(self._prepare, self._writer, is_empty))
                except BaseException:
                    self._writer.close()
                    raise

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._explained():
            try:
                db = self._readers.pop()
            except IndexError:
                db = self._connect(self._reading_mode, timeout=PATIENCE_SECONDS)
                db.execute("PRAGMA query_only = ON")
            try:
                with _transaction(db, "BEGIN"):
                    yield db
            finally:
                self._readers.append(db)

    @contextmanager
    def writing(self, wanted: Callable[[], bool]) -> Iterator[sqlite3.Connection]:
        if (db := self._writer) is None:
            raise StoreError(f"{self._path} was opened with read_only=True.")
        if self._damage is not None:
            raise self._damaged(self._damage)
        with self._explained():
            _patiently(partial(db.execute, "BEGIN IMMEDIATE"), wanted)
            with _transaction(db, None):
                yield db

    def erase_deleted(self) -> None:
        with self._explained(), closing(self._connect("rw", timeout=1)) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        for db in filter(None, (*self._readers, self._writer)):
            db.close()

    def _create(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(os.path.realpath(self._path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))

    def _connect(self, mode: str, timeout: float = 0) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode={mode}"
        return sqlite3.connect(uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)

    def _check_owner_before_recovery(self) -> None:
        """Any ordinary read would roll a crashed writer's journal back. A file that is being made may not parse."""
        with suppress(sqlite3.DatabaseError), closing(self._connect("ro&immutable=1")) as db:
            (application,), (pages,) = (
                db.execute(f"PRAGMA {name}").fetchone() for name in ("application_id", "page_count")
            )
            if pages and application != APPLICATION_ID:
                raise self._foreign()

    def _inspect(self, db: sqlite3.Connection) -> bool:
        """Return whether the file is empty, or refuse it."""
        application, version, tables = db.execute(
            "SELECT application_id, user_version, (SELECT group_concat(name, ' ') FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or tables):
            return True
        if application != APPLICATION_ID:
            raise self._foreign()
        if version > FORMAT_VERSION:
            raise StoreFormatError(
                f"{self._path} has the newer format version {version}, and this m4trix_trio reads up to "
                f"{FORMAT_VERSION}. Upgrade m4trix_trio."
            )
        if version < 1 or not {"contexts", "events"} <= set((tables or "").split()):
            raise self._damaged("its tables are missing")
        return False

    def _prepare(self, db: sqlite3.Connection, was_empty: bool) -> None:
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")
        if was_empty:
            with suppress(PermissionError):  # another user's file stays as they made it
                self._path.chmod(0o600)
            with _transaction(db, "BEGIN IMMEDIATE"):
                for statement in SCHEMA if self._inspect(db) else ():  # another process may have come first
                    db.execute(statement)
        if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise StoreError(f"{self._path} is on a file system with no write-ahead log. Use a local disk.")

    def _foreign(self) -> StoreFormatError:
        return StoreFormatError(f"{self._path} is another program's database. Choose another file.")

    def _damaged(self, how: object) -> StoreFormatError:
        """From here on, nothing more is written."""
        self._damage = str(how)
        return StoreFormatError(
            f"{self._path} is damaged, or is no SQLite database ({how}). Restore it, or choose another file."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self._damaged(error) from error
            raise StoreError(
                f"The SQLite store {self._path} failed: {getattr(error, 'strerror', None) or error}."
            ) from error
        except ArgumentError as error:  # from `StoredEvent.from_json`
            raise self._damaged("an event cannot be read") from error


@contextmanager
def _transaction(db: sqlite3.Connection, begin: str | None) -> Iterator[None]:
    if begin:
        db.execute(begin)
    try:
        yield
        db.commit()
    finally:
        db.rollback()


def _code(error: Exception) -> int:
    code: int = getattr(error, "sqlite_errorcode", 0)
    return code & 0xFF


def _patiently(attempt: Callable[[], T], wanted: Callable[[], bool] | None = None) -> T:
    """Try until no other process is in the way. SQLite's own wait backs off so far that a busy one starves others."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or not (wanted() if wanted else time.monotonic() < deadline):
                raise
        time.sleep(_JITTER.uniform(0.0005, 0.003))
