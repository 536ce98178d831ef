import pytest
import trio

from m4trix_trio import ArgumentError, Principal
from m4trix_trio.stores import StoreKey
from m4trix_trio.stores.sql import deleting, writes
from m4trix_trio.testing.contract import new_event
from tests.kit import open_db
from tests.test_examples import run

ADA, BOB = Principal("ada"), Principal("bob")
OWN = StoreKey("m4trix:http", "secret")


async def fill(db, monkeypatch):
    async with open_db(db) as store:
        with monkeypatch.context() as patch:
            patch.setattr(writes, "now_ms", lambda: 0)
            for key in OWN, *(StoreKey.of(id, who) for id in ("old", "used again") for who in (None, ADA, BOB)):
                await store.append(key, [new_event()])
        for who in None, ADA, BOB:
            await store.append(StoreKey.of("used again", who), [new_event()])


async def test_contexts_are_deleted_by_age_and_by_principal(db, monkeypatch):
    monkeypatch.setattr(deleting, "CONTEXTS_AT_ONCE", 1)
    await fill(db, monkeypatch)
    async with open_db(db) as store:
        with pytest.raises(ArgumentError, match="which contexts"):
            await store.delete_contexts()
        assert await store.delete_contexts(older_than=float("inf")) == 0
        assert await store.delete_contexts(older_than=3600, principal=BOB) == 1
        assert await store.delete_contexts(principal=ADA) == 2
        assert await store.delete_contexts(older_than=3600) == 1
        assert await store.list_contexts() == [StoreKey.of("used again"), OWN, StoreKey.of("used again", BOB)]
        assert await store._threads.read(lambda db: db.execute("SELECT count(*) FROM events")) == [(5,)]


def test_a_libpq_string_is_not_taken_for_a_path_and_is_never_shown(postgres):
    given = f"host=127.0.0.1 port={postgres.port} user=m4trix password=swordfish"
    result = run("-m", "m4trix_trio.cli", "sessions", "--db", given)
    assert ("authentication failed" in result.stderr, "swordfish" in result.stderr) == (True, False)


def test_the_command_prunes_and_keeps_sessions_in_either_store(db, monkeypatch):
    def m4trix(*arguments):
        result = run("-m", "m4trix_trio.cli", *arguments, "--db", db)
        assert "hunter2" not in result.stderr
        return result.returncode, result.stdout

    assert m4trix("prune", "--older-than", "1d")[0] == 1  # there is no store yet
    trio.run(fill, db, monkeypatch)
    assert m4trix("start", "Hello", "--script", "examples/script.json")[0] == 0
    assert [m4trix("prune")[0], m4trix("prune", "--older-than", "30")[0], m4trix("inspect", "old?")[0]] == [2, 2, 1]
    assert m4trix("prune", "--older-than", "1.5h") == (0, "Deleted 3 sessions.\n")
    assert m4trix("prune", "--principal", "ada") == (0, "Deleted 1 session.\n")
    assert m4trix("sessions")[1].count("\n") == 2
