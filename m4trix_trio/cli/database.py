"""What `--db` names: a SQLite file, or a PostgreSQL database."""

import os
import re
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import click

from m4trix_trio.stores import SqlStore, open_postgres_store, open_sqlite_store


class Database:
    """A URL may hold a password, so it is never shown."""

    def __init__(self, given: str) -> None:
        self._given = given
        is_postgres = re.search(r"^postgres(ql)?://|(^|\s)(host|hostaddr|dbname|user|password|service)\s*=", given)
        self.path = None if is_postgres else Path(os.path.expanduser(given))
        if not is_postgres and re.search(r"://|^postgres(ql)?:", given):
            raise click.ClickException("--db takes the path of a SQLite file, or a postgresql:// URL.")
        if self.path is not None and self.path.is_dir():
            raise click.ClickException(f"--db takes a file, and {self.path} is a folder.")

    def __str__(self) -> str:
        return str(self.path or "that PostgreSQL database")

    @property
    def is_missing(self) -> bool:
        return self.path is not None and not self.path.exists()

    def open(self, *, read_only: bool = False) -> AbstractAsyncContextManager[SqlStore]:
        if self.path is None:
            return open_postgres_store(self._given, read_only=read_only)
        return open_sqlite_store(self.path, read_only=read_only)

    def is_kept_in(self, file: Path) -> bool:
        suffixes = ("", "-wal", "-shm", "-journal")
        return self.path is not None and os.path.realpath(file) in [os.path.realpath(self.path) + s for s in suffixes]
