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
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import trio

from ...core.envelope import now_ms
from ...core.errors import ArgumentError, StoreError, StoreFormatError
from .database import Connection, Select, StillWanted, damaged_row
from .migration import check_no_old_plane, migrate
from .schema import FORMAT_VERSION, newer_format, older_format

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"m4tx")
_TYPES = {"serial": "INTEGER", "integer": "INTEGER", "text": "TEXT", "blob": "BLOB", "hex": "hex({})"}

#: The first with `RETURNING`.
OLDEST_SQLITE = (3, 35)
#: How long to wait for another process, when opening or reading. A write waits for as long as its caller does.
BUSY_SECONDS = 30
#: Each run writes to pages of its own in five indexes, and the default cache holds those of a few hundred runs.
WRITER_CACHE_KIB = 32 * 1024
#: The commit that fills the log this far copies it into the file, while other writes wait. The default is 1,000.
CHECKPOINT_PAGES = 250
_JITTER = random.Random()


class _Connection(Connection):
    def __init__(self, raw: sqlite3.Connection) -> None:
        self._raw = raw
        raw.text_factory = bytes.decode  # so that bad UTF-8 counts as damage, and no error quotes it

    def select_named(
        self, context: int, value: str, low: int, high: int, order: str, count: int, column: str = "name"
    ) -> Select:
        """Left to choose, newer versions of SQLite walk all the positions of the context instead."""
        index = "events_by_name" if column == "name" else "events_by_run"
        text = (
            f"SELECT position, body FROM events INDEXED BY {index}"
            f" WHERE context = ? AND {column} = ? AND position >= ? AND position < ?"
        )
        return text, (context, value, low, high)

    def now(self) -> int:
        """All processes of a machine share this clock, and setting the time does not move it."""
        return time.monotonic_ns() // 1_000_000

    def execute(self, statement: str, *parameters: object) -> list[Any]:
        return self._raw.execute(statement, parameters).fetchall()


class SqliteFile:
    commits_at_once = 1

    def __init__(self, path: Path, read_only: bool) -> None:
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise StoreError(
                f"The SQLite store needs SQLite {'.'.join(map(str, OLDEST_SQLITE))} or later, and this Python has "
                f"{sqlite3.sqlite_version}. Use a Python with a newer SQLite, or the PostgreSQL store."
            )
        self._path = path
        self.is_read_only = read_only
        self._readers: deque[sqlite3.Connection] = deque()
        self._writer: sqlite3.Connection | None = None
        self._damage: str | None = None
        self._version = FORMAT_VERSION
        with self._translating_errors():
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
                version = _retry_while_busy(partial(self._inspect, probe))
                page_size = _retry_while_busy(partial(probe.execute, "PRAGMA page_size")).fetchone()[0]
            if not has_log and path.stat().st_size % page_size:
                raise self._damaged("it does not end at the end of a page")
            if read_only and not version:
                raise StoreFormatError(f"{path} is empty: nothing has been stored in it yet.")
            if read_only:
                self._version = version
            else:
                self._writer = self._connect("rw")
                try:
                    # Another process may be migrating the file, which takes as long as the file is large.
                    wanted = _until_cancelled if 0 < version < FORMAT_VERSION else None
                    _retry_while_busy(partial(self._prepare, self._writer, version), wanted)
                except BaseException:
                    self._writer.close()
                    raise

    @contextmanager
    def reading(self, wanted: StillWanted) -> Iterator[Connection]:
        with self._translating_errors():
            try:
                db = self._readers.pop()
            except IndexError:
                db = self._connect(self._reading_mode, timeout=BUSY_SECONDS)
                db.execute("PRAGMA query_only = ON")
            try:
                with _transaction(db, "BEGIN"):
                    yield _Connection(db)
            finally:
                self._readers.append(db)

    @contextmanager
    def writing(self, wanted: StillWanted) -> Iterator[Connection]:
        if (db := self._writer) is None:
            raise StoreError(f"{self._path} was opened with read_only=True.")
        if self._damage is not None:
            raise self._damaged(self._damage)
        with self._translating_errors():
            _retry_while_busy(partial(db.execute, "BEGIN IMMEDIATE"), wanted)
            with _transaction(db, None):
                yield _Connection(db)

    def erase_deleted(self) -> None:
        """Before SQLite 3.51.3, a checkpoint beside another connection's write can corrupt the file."""
        assert self._writer is not None
        with self._translating_errors():
            self._writer.execute("PRAGMA busy_timeout = 1000")  # for reads that still use the log
            try:
                self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            finally:
                self._writer.execute("PRAGMA busy_timeout = 0")

    def close(self) -> None:
        for db in filter(None, (*self._readers, self._writer)):
            db.close()

    def _create(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(os.path.realpath(self._path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))

    def _connect(self, mode: str, timeout: float = 0) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode={mode}"
        db = sqlite3.connect(uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)
        # On macOS a plain fsync stops at the drive's cache. Readers need it too: the last to close merges the log.
        db.execute("PRAGMA fullfsync = ON")
        return db

    def _check_owner_before_recovery(self) -> None:
        """Any ordinary read would roll a crashed writer's journal back. A file that is being made may not parse."""
        with suppress(sqlite3.DatabaseError), closing(self._connect("ro&immutable=1")) as db:
            (application,), (pages,) = (
                db.execute(f"PRAGMA {name}").fetchone() for name in ("application_id", "page_count")
            )
            if pages and application != APPLICATION_ID:
                raise self._foreign()

    def _inspect(self, db: sqlite3.Connection) -> int:
        """Return the file's format version, 0 if it is empty, or refuse it."""
        application, version, tables = db.execute(
            "SELECT application_id, user_version, (SELECT group_concat(name, ' ') FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or tables):
            return 0
        if application != APPLICATION_ID:
            raise self._foreign()
        if version > FORMAT_VERSION:
            raise newer_format(self._path, version)
        if version < 1 or not {"contexts", "events"} <= set((tables or "").split()):
            raise self._damaged("its tables are missing")
        return int(version)

    def _prepare(self, db: sqlite3.Connection, version: int) -> None:
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")
        db.execute(f"PRAGMA cache_size = -{WRITER_CACHE_KIB}")
        db.execute(f"PRAGMA wal_autocheckpoint = {CHECKPOINT_PAGES}")
        if not version:
            with suppress(PermissionError):  # another user's file stays as they made it
                self._path.chmod(0o600)
        if version < FORMAT_VERSION:
            with _transaction(db, "BEGIN IMMEDIATE"):
                version = self._inspect(db)  # another process may have come first
                check_no_old_plane(_Connection(db), version, self._path, now_ms())
                migrate(_Connection(db), version, _TYPES)
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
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
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self._damaged(error) from error
            if self._version < FORMAT_VERSION and str(error).startswith(("no such table", "no such column")):
                raise older_format(self._path, self._version) from error
            raise StoreError(
                f"The SQLite store {self._path} failed: {getattr(error, 'strerror', None) or error}."
            ) from error
        except (
            ArgumentError,
            UnicodeError,
        ) as error:  # from reading an event; the file itself is sound, so writes go on
            raise damaged_row(self._path) from error


@contextmanager
def _transaction(db: sqlite3.Connection, begin: str | None) -> Iterator[None]:
    if begin:
        db.execute(begin)
    try:
        yield
        db.commit()
    finally:
        db.rollback()


def _until_cancelled() -> bool:
    trio.from_thread.check_cancelled()
    return True


def _code(error: Exception) -> int:
    code: int = getattr(error, "sqlite_errorcode", 0)
    return code & 0xFF


def _retry_while_busy(attempt: Callable[[], T], wanted: StillWanted | None = None) -> T:
    """Try until no other process is in the way. SQLite's own wait backs off so far that a busy one starves others."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or not (wanted() if wanted else time.monotonic() < deadline):
                raise
        time.sleep(_JITTER.uniform(0.0005, 0.003))
