"""Makes `store.db` and `store.sql` with the code of the last commit that wrote format version 2.

Run `python -m tests.stores.format_2.make` in a clone that has its git history.
"""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.servers import Postgres

COMMIT = "bb084b8"
HERE = Path(__file__).parent


def main():
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
        archive = subprocess.check_output(["git", "archive", COMMIT, "m4trix_trio"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for db in f"{folder}/store.db", postgres.url:
            filled = subprocess.run([sys.executable, HERE / "fill.py", db], env=os.environ | {"PYTHONPATH": folder})
            assert filled.returncode == -signal.SIGKILL
        with closing(sqlite3.connect(f"{folder}/store.db")) as db:  # closing it merges the log into the file
            assert db.execute("PRAGMA user_version").fetchone() == (2,)
        shutil.copyfile(f"{folder}/store.db", HERE / "store.db")
        pg_dump = Path(postgres.find()).resolve().with_name("pg_dump")
        dump = subprocess.check_output([pg_dump, "--inserts", "--no-owner", postgres.url], text=True)
        statements = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\"))]
        (HERE / "store.sql").write_text("\n".join(statements) + "\n")


if __name__ == "__main__":
    main()
