"""Opening the SQL stores. Their code and their drivers are imported only when one is opened."""

from __future__ import annotations

import os
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..core import checks
from ..core.errors import ArgumentError

if TYPE_CHECKING:
    from .sql.store import SqlStore


def open_sqlite_store(
    path: str | os.PathLike[str], *, read_only: bool = False
) -> AbstractAsyncContextManager[SqlStore]:
    """Open the store in a SQLite file, and make the file, private to its owner, if there is none.

    A file that is of a newer version, another program's or damaged raises `StoreFormatError`, and is left untouched.
    """
    from .sql.sqlite import SqliteFile
    from .sql.store import open_sql_store

    if not isinstance(path, str | os.PathLike):
        raise checks.refuse("path", "a path", path)
    if os.fspath(path) in ("", ":memory:"):
        raise ArgumentError("The SQLite store needs the path of a file. For history in memory, use MemoryStore().")
    if "://" in str(path):
        raise ArgumentError("The SQLite store takes a path, not a URL. For PostgreSQL, use open_postgres_store.")
    return open_sql_store(partial(SqliteFile, Path(path).expanduser().absolute(), read_only))


def open_postgres_store(
    dsn: str, *, schema: str = "m4trix", read_only: bool = False
) -> AbstractAsyncContextManager[SqlStore]:
    """Open the store in a schema of a PostgreSQL database, and make the schema and its tables if there are none.

    `dsn` is a URL or a libpq connection string. A schema that is of a newer version or another program's raises
    `StoreFormatError`, and is left untouched. It needs the `postgres` extra.
    """
    from .sql.postgres import Postgres
    from .sql.store import open_sql_store

    if not isinstance(dsn, str):
        raise checks.refuse("dsn", "a string", type(dsn))
    if len(checks.label("schema", schema).encode()) > 63:
        raise checks.refuse("schema", "at most 63 bytes long", schema)
    return open_sql_store(partial(Postgres, dsn, schema, read_only))
