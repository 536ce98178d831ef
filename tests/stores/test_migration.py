"""Opening what earlier releases stored. `format_2/make.py` says where the fixtures come from."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
import trio

from m4trix_trio import Principal, StoreError, StoreFormatError
from m4trix_trio.core.envelope import now_ms
from m4trix_trio.stores import StoreKey
from m4trix_trio.stores.sql import migration, postgres, sqlite
from tests.kit import open_db
from tests.stores.format_2.networks import World, helpdesk, shop

FIXTURES = Path(__file__).with_name("format_2")
UNFINISHED = "emits", "asks", "calls", "slow", "waiting parent", "delegates"


def sql(db, statement):
    """Text comes as bytes from both databases."""
    if "://" in db:
        with psycopg.connect(db, autocommit=True, options="-c search_path=m4trix") as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.text_factory = bytes
        return connection.execute(statement).fetchall()


def load(db):
    if "://" in db:
        sql(db, (FIXTURES / "store.sql").read_text())
    else:
        shutil.copyfile(FIXTURES / "store.db", db)
    sql(db, "UPDATE planes SET expires = 0")  # whatever this machine's clock says, their server died long ago
    return db


@pytest.fixture
def old(db):
    return load(db)


def version(db):
    return sql(db, "SELECT version FROM m4trix_format" if "://" in db else "PRAGMA user_version")[0][0]


def events(db):
    return sql(db, "SELECT * FROM events ORDER BY context, position")


def rows(db):
    """Each run's id, its parent's, its status and kind, and the tokens that it used in all and by itself."""
    found = sql(db, "SELECT run_id, parent_id, status, kind, usage, own_usage FROM runs ORDER BY started, context")
    return [
        (*(text and text.decode() for text in row[:4]), *(each and json.loads(each)["totalTokens"] for each in row[4:]))
        for row in found
    ]


def tree(db, parent=None):
    """A run that no agent started is known by its id. Children come in order of size."""
    found = [(id, (*rest, *tree(db, id))) for id, its_parent, *rest in rows(db) if its_parent == parent]
    return dict(found) if parent is None else sorted((row for _, row in found), key=lambda row: row[2] or 0)


QUICK = "completed", None, 1, 1
MIGRATED = {
    "grandparent": ("completed", None, 203, 100, QUICK, ("completed", None, 102, 100, QUICK, QUICK)),
    "fails": ("failed", "agent-error", None, None),
    "cancelled": ("cancelled", None, None, None),
    "abandoned": ("failed", "abandoned", None, None),
    "emits": ("running", None, None, None),
    "asks": ("running", None, None, None),
    "calls": ("running", None, None, None),
    "slow": ("running", None, 10, 10),
    "waiting parent": ("running", None, 111, 100, QUICK, ("running", None, 10, 10)),
    "delegates": ("running", None, 101, 100, QUICK),
    "chat": ("running", None, 5, 5),
}


async def reopen(db):
    async with open_db(db):
        pass


@pytest.mark.parametrize("page", [1, 500])
async def test_every_run_gets_its_row_and_no_event_changes(old, page, monkeypatch):
    monkeypatch.setattr(migration, "ROWS_AT_ONCE", page)
    before = events(old)
    await reopen(old)
    assert (tree(old), events(old), version(old)) == (MIGRATED, before, 3)
    for id, namespace, started, ended in sql(old, "SELECT run_id, namespace, started, ended FROM runs"):
        times = [json.loads(row[5])["meta"]["ts"] * 1000 for row in before if row[3] == id]
        assert (started, ended or times[-1]) == (times[0], times[-1])
        assert namespace == b"principal:ada" or id not in (b"fails", b"grandparent")
    assert sql(old, "SELECT count(*) FROM runs WHERE (ended IS NULL) <> (status = 'running')") == [(0,)]


async def test_the_usage_of_a_child_whose_start_was_transient_counts_once(old):
    """Such a child is stored as any other, but for its start event. This one has two children of its own."""
    (start,) = [json.loads(row[5]) for row in events(old) if b'"kind":"parent"' in row[5]]
    sql(old, f"DELETE FROM events WHERE event_id = '{start['meta']['eventId']}'")
    await reopen(old)
    uncounted = "completed", None, 1, None
    assert tree(old)["grandparent"] == ("completed", None, 203, 202, QUICK)
    assert tree(old)[start["meta"]["runId"]] == ("completed", None, 102, None, uncounted, uncounted)


async def test_a_run_with_a_transient_start_and_no_parent_keeps_its_usage(old):
    sql(old, "DELETE FROM events WHERE run_id = 'grandparent' AND name = 'job'")
    await reopen(old)
    assert tree(old) == MIGRATED


async def test_format_1_gets_rows_too(old):
    """Format 1 is format 2 without its last two tables."""
    for statement in "DROP TABLE runs", "DROP TABLE planes":
        sql(old, statement)
    sql(old, "UPDATE m4trix_format SET version = 1" if "://" in old else "PRAGMA user_version = 1")
    await reopen(old)
    assert tree(old)["grandparent"] == MIGRATED["grandparent"]
    assert {tree(old)[id][:2] for id in UNFINISHED} == {("failed", "abandoned")}


async def test_a_file_that_format_1_wrote_gets_rows(tmp_path):
    await reopen(path := shutil.copy(FIXTURES.with_name("version_1.db"), tmp_path))
    assert Counter(row[2] for row in rows(path)) == {"completed": 2, "failed": 1}


async def finish(store, world):
    async with (
        shop(world).run(store=store, recover=True) as plane,
        helpdesk(world).run(store=store, recover=True) as assistant,
    ):
        for id in *UNFINISHED, "chat":
            await (await (assistant if id == "chat" else plane).attach(id, context_id=id)).wait()


async def test_unfinished_runs_are_finished_and_repeat_only_what_was_under_way(old):
    before, world = events(old), World(stalls=False)
    async with open_db(old) as store:
        await finish(store, world)
        histories = {id: await store.read_run(StoreKey.of(id), id) for id in (*UNFINISHED, "chat")}
    assert Counter(world.effects) == {
        **dict.fromkeys(["emits 2", "emitted", "asks 2", "calls 2", "packed", "waiting parent 2"], 1),
        **dict.fromkeys(["slow 2", "spent", "judged"], 2),  # each is in two of the runs
        **dict.fromkeys(["look up slowly=True", "looked up", "model"], 1),
    }
    end = "done", "m4trix:run.completed"
    assert {id: [each.payload.get("text") or each.name for each in run] for id, run in histories.items()} == {
        "emits": ["job", "one \0 \\u0000", "two", "three", *end],
        "asks": ["job", "question", "yes", "yes", *end],
        "calls": ["job", "packing", "parcel", *end],
        "slow": ["job", "reported", *end],
        "waiting parent": ["job", "first child", *end],
        "delegates": ["job", "question", *end],
        "chat": ["Look up both.", "tool-calls", "found", "found", "tools-done", "Both found.", end[1]],
    }
    assert tree(old) == MIGRATED | dict.fromkeys(["emits", "asks", "calls"], ("completed", None, None, None)) | {
        "slow": ("completed", None, 30, 30),
        "waiting parent": ("completed", None, 131, 100, QUICK, ("completed", None, 30, 30)),
        "delegates": ("completed", None, 101, 100, QUICK),
        "chat": ("completed", None, 10, 10),
    }
    assert (set(before) <= set(events(old)), sql(old, "SELECT count(*) FROM claims")) == (True, [(0,)])


@pytest.mark.parametrize("damage", [b"\xff\x00", b"[]", b'{"meta": 1}'])
async def test_damaged_events_and_records_do_not_stop_it(old, damage):
    value = f"'\\x{damage.hex()}'" if "://" in old else f"CAST(x'{damage.hex()}' AS TEXT)"
    sql(old, f"UPDATE events SET body = {value} WHERE run_id IN ('fails', 'abandoned', 'emits')")
    sql(old, f"UPDATE runs SET progress = {value} WHERE run_id = 'asks'")
    await reopen(old)
    assert tree(old) == MIGRATED | {"fails": ("failed", None, None, None)}


KILLED = """
import os, signal, sys, trio
from m4trix_trio.stores.sql import postgres, sqlite
from tests.stores.test_migration import reopen

def dying(execute):
    def wrapper(*arguments):
        global left
        result = execute(*arguments)
        if not (left := left - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    return wrapper

sqlite.WRITER_CACHE_KIB = 1  # so that pages reach the disk before the commit
for module in postgres, sqlite:
    module._Connection.execute = dying(module._Connection.execute)
for line in sys.stdin:
    if not (child := os.fork()):
        left = int(line)
        trio.run(reopen, sys.argv[1])
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kill_9_after_any_statement_leaves_the_old_store_or_the_new(old):
    def everything():
        return events(old), sorted(sql(old, "SELECT * FROM runs")), sorted(sql(old, "SELECT * FROM contexts"))

    before, kills = everything(), 0
    with subprocess.Popen([sys.executable, "-c", KILLED, old], stdin=-1, stdout=-1, text=True) as opener:
        while version(old) == 2:
            assert everything() == before
            print(kills := kills + 1, file=opener.stdin, flush=True)
            assert int(opener.stdout.readline()) == -signal.SIGKILL or version(old) == 3
    assert (kills > 30, tree(old), events(old)) == (True, MIGRATED, before[0])


async def test_it_waits_for_no_time_limit_and_neither_does_a_second_server(old, monkeypatch):
    def slowly(db):
        calls.append(db)
        if "://" in old:
            db.execute("SELECT pg_sleep(1.5)")
        time.sleep(1.5)
        list_runs(db)

    calls, list_runs = [], migration._list_runs
    monkeypatch.setattr(migration, "_list_runs", slowly)
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 1)
    monkeypatch.setattr(postgres, "OPEN_SECONDS", 1)
    monkeypatch.setitem(postgres._SETTINGS, "idle_in_transaction_session_timeout", "1s")
    monkeypatch.setitem(postgres._SETTINGS, "statement_timeout", "1s")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(reopen, old)
        nursery.start_soon(reopen, old)
    assert (len(calls), tree(old)) == (1, MIGRATED)


async def test_read_only_gives_the_history_and_says_how_to_get_the_rest(old):
    async with open_db(old, read_only=True) as store:
        assert len(await store.read_run(StoreKey.of("past", Principal("ada")), "fails")) == 2
        assert StoreKey.of("chat") in await store.list_contexts()
        with pytest.raises(StoreFormatError, match=r"older format version 2.*once without read_only"):
            await store.ledger.standing(StoreKey.of("chat"), "chat")
    assert version(old) == 2


async def test_it_is_refused_while_an_earlier_release_has_a_lease(old):
    sql(old, f"UPDATE planes SET expires = {now_ms() + 600_000}")
    with pytest.raises(StoreError, match="Stop every such server"):
        await reopen(old)
    assert version(old) == 2


async def test_an_earlier_release_can_append_nothing_afterwards(old):
    """Each of its appends begins with such a statement."""
    insert = "INSERT INTO contexts (namespace, context_id, size, generation, updated) VALUES ('a', '{}', 1, 'g', 0)"
    sql(old, insert.format("before"))
    await reopen(old)
    with pytest.raises((sqlite3.Error, psycopg.Error), match="updated"):
        sql(old, insert.format("after"))


async def test_pruning_leaves_unfinished_runs_and_their_finished_children(old):
    world = World(stalls=False)
    async with open_db(old) as store:
        sql(old, "UPDATE contexts SET written = 0")
        assert await store.delete_contexts(older_than=3600) == 7
        assert tree(old) == {id: row for id, row in MIGRATED.items() if row[0] == "running"}
        await finish(store, world)
        assert "quick 1" not in world.effects
        sql(old, "UPDATE contexts SET written = 0")
        assert (await store.delete_contexts(older_than=3600), rows(old)) == (10, [])


async def test_the_views_give_text_times_and_json_whatever_a_row_holds(dsn):
    await reopen(load(dsn))
    sql(dsn, r"UPDATE contexts SET context_id = '\x700010004100' WHERE context_id = 'past'")
    sql(dsn, r"UPDATE events SET body = '\xff', name = '\xff' WHERE run_id = 'abandoned'")
    query = "SELECT principal, context_id, status, own_usage -> 'totalTokens', ended >= started FROM runs_view"
    assert sql(dsn, f"{query} WHERE run_id = 'grandparent'") == [
        ("ada", "p\ufffd\x10\ufffdA\ufffd", "completed", 100, True)
    ]
    assert sql(dsn, "SELECT payload ->> 'text' FROM events_view WHERE run_id = 'emits' AND position = 1") == [
        ("one \ufffd \\u0000",)
    ]
    assert sql(dsn, "SELECT DISTINCT name, payload FROM events_view WHERE run_id = 'abandoned'") == [("\\377", None)]
    assert len(sql(dsn, "SELECT * FROM events_view")) == len(events(dsn)) - 1  # without the runtime's own secret
    starts = "SELECT time, started FROM runs_view JOIN events_view USING (run_id) WHERE run_id = 'chat'"
    ((stamped, started),) = sql(dsn, f"{starts} AND position = 0")
    assert round(stamped.timestamp() * 1e6) == sql(dsn, "SELECT started FROM runs WHERE run_id = 'chat'")[0][0]
    assert stamped == started


async def test_the_queries_in_the_manual_find_rows(dsn):
    await reopen(load(dsn))
    sql(dsn, f"UPDATE runs SET started = {now_ms() * 1000}")
    sql(dsn, "UPDATE contexts SET namespace = 'principal:ada' WHERE context_id = 'chat'")
    manual = (Path(__file__).parents[2] / "docs" / "storage.md").read_text()
    queries = manual.partition("```sql")[2].partition("```")[0].split(";")[:-1]
    assert [len(sql(dsn, query)) for query in queries] == [2, 2, 3]
