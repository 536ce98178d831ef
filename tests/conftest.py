import logging
import secrets
import signal

import psycopg
import pytest

from benchmarks.servers import Postgres, Redis
from m4trix_trio.stores import MemoryStore
from tests.kit import WaitingStore, needs_server

pytest.register_assert_rewrite("tests.properties.lockstep")

# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=[MemoryStore, WaitingStore], ids=["memory", "waiting"])
def store(request):
    """Runs a test with the in-memory store, and again with one that really waits."""
    return request.param()


@pytest.fixture(scope="session")
def postgres():
    with needs_server(Postgres)() as server:
        yield server


@pytest.fixture
def dsn(postgres):
    """The URL of a new database."""
    with psycopg.connect(postgres.url, autocommit=True) as db:
        db.execute(f"CREATE DATABASE {(name := f'test_{secrets.token_hex(4)}')}")
    return postgres.url.removesuffix("postgres") + name


@pytest.fixture
def redis():
    with needs_server(Redis)(persistent=True) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    """What `--db` takes, for each of the SQL stores."""
    return str(tmp_path / "store.db") if request.param == "sqlite" else request.getfixturevalue("dsn")


@pytest.fixture(autouse=True)
def _logger_level():
    """The command quiets the package's logger, and some tests call it in this process."""
    yield
    logging.getLogger("m4trix_trio").setLevel(logging.NOTSET)
