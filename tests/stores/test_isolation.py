"""On both databases, trouble in one place stays there."""

import threading

import pytest
import trio

from m4trix_trio import ArgumentError, StoredEvent, StoreFormatError
from m4trix_trio.stores import StoreKey
from m4trix_trio.testing.contract import new_event
from tests.kit import open_db
from tests.stores.test_ledger import open_run


async def test_a_lease_waits_for_no_reader(db):
    finish = threading.Event()
    async with open_db(db) as store, trio.open_nursery() as nursery:
        for _ in range(400):
            nursery.start_soon(store._threads.read, lambda _: finish.wait())
        await trio.testing.wait_all_tasks_blocked()
        try:
            with trio.fail_after(30):
                assert [await store.ledger.renew("plane", "net", 60, False) for _ in range(2)] == [False, True]
                assert await store.ledger.owned("plane", "net") == set()
        finally:
            finish.set()


async def test_a_body_that_is_not_utf8_does_not_keep_other_runs_from_being_recovered(db):
    value = "?" if "://" in db else "CAST(? AS TEXT)"
    async with open_db(db) as store:
        for token in "damaged", "sound":
            await open_run(store.ledger, token)
        update = f"UPDATE events SET body = {value} WHERE run_id = ?"
        await store._threads.write(lambda db: db.execute(update, b"\xff", "damaged"))
        logs = await store.ledger.logs(["damaged", "sound"])
    assert [StoredEvent.from_json(body).name for body in logs["sound"].events] == ["note"]
    with pytest.raises(ArgumentError):
        StoredEvent.from_json(*logs["damaged"].events)


@pytest.mark.parametrize("body", [b"{not json", b"\xff"])
async def test_a_damaged_row_affects_only_its_own_context_which_can_be_deleted(db, body):
    damaged, sound = StoreKey.of("damaged"), StoreKey.of("sound")
    async with open_db(db) as store:
        await store.append(damaged, [new_event()])
        await store._threads.write(lambda db: db.execute("UPDATE events SET body = ?", body))
        with pytest.raises(StoreFormatError, match="damaged row"):
            await store.read_context(damaged)
        await store.append(sound, [new_event(payload=1)])
        assert [event.payload for event in (await store.read_context(sound)).events] == [1]
        await store.delete_context(damaged)
        assert await store.list_contexts() == [sound]
