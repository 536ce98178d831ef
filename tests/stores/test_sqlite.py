"""These run in real time: a virtual clock would jump while the store's threads work."""

import re
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
import trio

from m4trix_trio import (
    ArgumentError,
    DuplicateRunError,
    FencedError,
    Meta,
    Principal,
    RunFailedError,
    StoredEvent,
    StoreError,
    StoreFormatError,
)
from m4trix_trio.assistant import Answer, Prompt, ScriptedModel, assistant_network
from m4trix_trio.stores import START, StoreKey, open_sqlite_store
from m4trix_trio.stores.sql import sqlite
from m4trix_trio.testing import check_history, run_store_contract
from m4trix_trio.testing.contract import AWKWARD_PAYLOAD, new_event
from tests.kit import CANCELLED, COMPLETED, Start, finisher, names, network_of, sleeper
from tests.test_examples import ENVIRONMENT, ROOT, run

KEY = StoreKey.of("chat")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "store #1?.db"


@pytest.fixture
def statements(monkeypatch):
    """Every statement that the store's connections run."""
    seen, connect = [], sqlite.SqliteFile._connect

    def traced(*arguments, **options):
        (db := connect(*arguments, **options)).set_trace_callback(seen.append)
        return db

    monkeypatch.setattr(sqlite.SqliteFile, "_connect", traced)
    return seen


async def history(path, context_id="chat"):
    async with open_sqlite_store(path, read_only=True) as store:
        return (await store.read_context(StoreKey.of(context_id))).events


async def one_event(path):
    async with open_sqlite_store(path) as store:
        return await store.append(KEY, [new_event(payload="x" * 50_000)])


def test_it_keeps_the_contract(path):
    run_store_contract(lambda: open_sqlite_store(path))


async def test_a_new_file_is_private_and_fully_synchronous_and_its_cursors_survive(path, statements):
    head = await one_event(path)
    async with open_sqlite_store(path) as store:
        await store.append(KEY, [new_event(payload=1)], expected_head=head)
        assert [event.payload for event in (await store.read_context(KEY, after=head)).events] == [1]
        assert [stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()] == [0o600] * 3
    assert {"PRAGMA synchronous = FULL", "PRAGMA journal_mode = WAL"} <= set(statements)
    with pytest.raises(StoreError, match="closed"):
        await store.read_run(KEY, "run")


async def test_ready_writes_share_a_commit_and_a_refused_one_fails_alone(path, statements):
    results = []

    async def append(events, **conditions):
        try:
            results.append(type(await store.append(KEY, events, **conditions)))
        except Exception as error:
            results.append(type(error))

    async with open_sqlite_store(path) as store:
        await store.append(KEY, [first := new_event()])
        statements.clear()
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(append, [new_event()])
            nursery.start_soon(lambda: append([new_event()], expected_head=None))
            nursery.start_soon(lambda: append([new_event()], new_run=True))
        assert statements.count("COMMIT") <= 2
        async with trio.open_nursery() as nursery:
            for batch in [new_event()], [first, new_event()], [new_event()]:
                nursery.start_soon(append, batch)
    assert [results.count(kind) for kind in (str, FencedError, DuplicateRunError, ArgumentError)] == [52, 1, 1, 1]
    assert len(await history(path)) == 53


async def test_every_read_uses_an_index(path, statements):
    head = await one_event(path)
    async with open_sqlite_store(path) as store:
        await store.append(KEY, [new_event("a", "other"), new_event("b", "other")], new_run=True)
        for options in (
            {},
            {"after": START},
            {"after": head, "names": "ab"},
            {"limit": 1, "names": "ab"},
            {"names": "a"},
        ):
            await store.read_context(KEY, **options)
        await store.read_run(KEY, "run")
        await store.list_contexts("anonymous")
        await store.delete_context(KEY)
    queries = {query for query in statements if query.startswith(("SELECT", "WITH")) and "pragma" not in query}
    with closing(sqlite3.connect(path)) as db:
        steps = [row[3] for query in queries for row in db.execute(f"EXPLAIN QUERY PLAN {query}")]
    assert len(queries) > 10
    assert [step for step in steps if re.match("SCAN (events|contexts)|.*TEMP", step)] == []
    assert sum("events_by_name" in step for step in steps) == 5


async def test_a_loop_that_is_never_idle_does_not_starve_the_stores_threads(path):
    async def spin():
        while True:
            sum(range(20_000))
            await trio.lowlevel.checkpoint()

    async with open_sqlite_store(path) as store, trio.open_nursery() as nursery:
        nursery.start_soon(spin)
        with trio.fail_after(60):
            await store.append(KEY, [new_event() for _ in range(5000)])
            assert len(await store.read_run(KEY, "run")) == 5000
        nursery.cancel_scope.cancel()


async def test_a_locked_file_does_not_block_trio_and_a_write_given_up_on_is_never_made(path):
    async with open_sqlite_store(path) as store:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            for _ in range(2):
                with trio.move_on_after(0.05) as waiting:
                    await store.append(KEY, [new_event(payload="given up")])
            assert (waiting.cancelled_caught, await store.read_run(KEY, "run")) == (True, [])
            await trio.sleep(0.05)
        await store.append(KEY, [new_event(payload="made")])
    assert [event.payload for event in await history(path)] == ["made"]


async def test_a_cancelled_plane_still_stores_its_run_ends(path):
    with trio.CancelScope() as scope:
        async with open_sqlite_store(path) as store, network_of(sleeper, store=store).run() as plane:
            await plane.start(Start(99), context_id="chat")
            scope.cancel()
    assert names(await history(path)) == ["start", CANCELLED]


def sql(script):
    def spoil(path):
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)

    return spoil


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (sql("PRAGMA user_version = 99"), "newer format version 99"),
        (sql("PRAGMA application_id = 0"), "another program's"),
        (sql("PRAGMA application_id = 7; PRAGMA journal_mode = DELETE"), "another program's"),
        (sql("DROP TABLE events"), "damaged"),
        (lambda path: path.write_text("my notes\n" * 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "damaged"),
    ],
)
async def test_a_file_that_is_not_ours_to_use_is_refused_by_name_and_left_untouched(path, spoil, says, read_only):
    await one_event(path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreFormatError, match=says) as raised:
        await open_sqlite_store(path, read_only=read_only).__aenter__()
    assert (str(path) in str(raised.value), path.read_bytes(), list(path.parent.iterdir())) == (True, before, [path])


async def test_a_file_that_is_cut_inside_a_page_is_not_written_to(path):
    await one_event(path)
    for content in path.read_bytes()[:-1000], b"x":
        path.write_bytes(content)
        with pytest.raises(StoreFormatError, match="damaged"):
            await one_event(path)
        assert path.read_bytes() == content


async def test_another_programs_crashed_write_is_not_rolled_back(path):
    crash = (
        "import os, sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute('CREATE TABLE t (x)');"
        "db.execute('PRAGMA cache_size = 1'); db.executemany('INSERT INTO t VALUES (?)', [('x' * 4000,)] * 200);"
        "os._exit(0)"
    )
    path.parent.mkdir()
    await trio.run_process([sys.executable, "-c", crash, path])
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    with pytest.raises(StoreFormatError, match="another program"):
        await history(path)
    assert len(before) == 2
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before


async def test_deleted_text_is_in_no_file_while_the_store_is_still_open(path):
    key = StoreKey.of("chat")
    async with open_sqlite_store(path) as store:
        await store.append(key, [StoredEvent.of("said", Meta("run", "chat", "event", 0, 0), "SECRETWORD")])
        await store.delete_context(key)
        assert (await trio.run_process(["grep", "-r", "SECRETWORD", path.parent], check=False)).returncode == 1


async def test_erasing_is_done_on_the_writers_connection_and_every_connection_flushes_fully(path, monkeypatch):
    seen, connect = {}, sqlite.SqliteFile._connect

    def traced(*arguments, **options):
        (db := connect(*arguments, **options)).set_trace_callback(seen.setdefault(db, []).append)
        assert db.execute("PRAGMA fullfsync").fetchall() == [(1,)]
        return db

    monkeypatch.setattr(sqlite.SqliteFile, "_connect", traced)
    async with open_sqlite_store(path) as store:
        await store.append(KEY, [new_event()])
        await store.read_context(KEY)
        await store.delete_context(KEY)
        await store.delete_contexts(older_than=0)
    (writer,) = [each for each in seen.values() if "BEGIN IMMEDIATE" in each]
    assert [each for each in seen.values() if "wal_checkpoint" in str(each)] == [writer]


async def test_a_sqlite_that_is_too_old_is_refused_before_a_file_is_made(path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(StoreError, match=r"needs SQLite 3\.35 or later, and this Python has 3\.34\.1"):
        await one_event(path)
    assert not path.parent.exists()


async def test_read_only_makes_and_writes_nothing(path):
    with pytest.raises(StoreError, match="no file"):
        await history(path)
    await one_event(path)
    async with open_sqlite_store(path, read_only=True) as store:
        with pytest.raises(StoreError, match="read_only"):
            await store.delete_context(KEY)


async def test_a_file_of_format_version_1_opens_whole_and_goes_on(tmp_path):
    """The fixture is never made again: every later version must open this very file."""
    path = shutil.copy(Path(__file__).with_name("version_1.db"), tmp_path)
    requests = []

    class Model(ScriptedModel):
        async def respond(self, request):
            requests.append([turn.text for turn in request.turns])
            return await super().respond(request)

    async with open_sqlite_store(path) as store:
        (awkward,) = (await store.read_context(StoreKey.of("awkward\0", Principal("ada")))).events
        network = assistant_network(Model([{"type": "text", "text": "Bye."}]), store=store)
        async with network.run() as plane, plane.open_session("chat", mode="resume") as session:
            assert (await session.execute(Prompt("Thanks."))).result(Answer).text == "Bye."
    events = await history(path)
    assert (awkward.payload, len(events), check_history(events, network=network)) == (AWKWARD_PAYLOAD, 13, [])
    assert requests == [["A summary of our conversation so far:\nWe counted.\n\nAnd then?", "That is all.", "Thanks."]]


# Real processes


@contextmanager
def ready(*commands):
    """Processes that are each waiting for a line on their standard input."""
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT, "env": ENVIRONMENT}
        commands = [[sys.executable, "-m", "tests.stores.writers", *map(str, command)] for command in commands]
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(processes)
        yield processes


def go(processes):
    for process in processes:
        process.stdin.close()
    return [(process.stdout.read().strip(), process.wait()) for process in processes]


async def test_four_processes_open_one_new_file_and_append_at_once(path):
    with ready(*[("runs", path, 50)] * 4) as processes:
        assert go(processes) == [("", 0)] * 4
    events = await history(path, "shared")
    assert (names(events).count(COMPLETED), len(events), check_history(events)) == (200, 600, [])


async def test_a_second_process_fences_the_first_which_stays_fenced(path):
    async with open_sqlite_store(path) as store, network_of(finisher, store=store).run() as plane:
        async with plane.open_session("chat", mode="create") as session:
            await session.execute(Start(1))
            with ready(("turn", path, 2)) as second:
                assert go(second) == [("completed", 0)]
            for _ in range(2):
                with pytest.raises(RunFailedError, match="store-error") as raised:
                    await session.execute(Start(3))
                assert isinstance(raised.value.__cause__, FencedError)
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT position FROM events").fetchall() == [(n,) for n in range(6)]
    assert [event.payload.get("n") for event in await history(path)] == [1, 1, None, 2, 2, None]


async def test_of_eight_processes_that_race_from_one_end_exactly_one_wins(path):
    await one_event(path)
    with ready(*[("turn", path, n) for n in range(8)]) as processes:
        assert sorted(go(processes)) == [("FencedError", 0)] * 7 + [("completed", 0)]
    assert names(await history(path))[1:] == ["start", "done", COMPLETED]


async def test_a_full_disk_fails_the_run_and_loses_nothing_acknowledged(path):
    *seen, kind = run("-m", "tests.stores.writers", "until_full", path).stdout.split()
    stored = [event.meta.event_id for event in await history(path, "full")]
    assert (kind, len(seen) > 2, stored[: len(seen)]) == ("store-error", True, seen)


async def test_after_200_kills_the_file_holds_every_event_that_anyone_saw(path):
    result = run("-m", "tests.stores.writers", "kill_repeatedly", path, 200)
    seen = {tuple(line.split()) for line in result.stdout.splitlines()}
    async with open_sqlite_store(path) as store:
        events = [event for key in await store.list_contexts() for event in (await store.read_context(key)).events]
    assert (result.returncode, result.stderr, len(seen) > 50) == (0, "", True)
    assert (seen - {(event.meta.context_id, event.meta.event_id) for event in events}, check_history(events)) == (
        set(),
        [],
    )
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
