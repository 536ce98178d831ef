"""The caller of a bulk append gives way to a short append that waited behind it."""

import threading

import pytest
import trio
import trio.testing

from m4trix_trio.stores import StoreKey, open_sqlite_store
from m4trix_trio.stores.sql import threads, write_queue
from m4trix_trio.testing.contract import new_event

BULK = write_queue.SHORT_EVENTS + 1


@pytest.mark.parametrize(
    ("sizes", "patience", "returned_before_the_second_commit"),
    [((BULK, 1), 60, []), ((BULK, 1), 0.001, [0]), ((BULK, BULK), 60, [0]), ((1, 1), 60, [0])],
    ids=["to a short one", "not for long", "not to another bulk", "a short one does not"],
)
async def test_a_bulk_append_gives_way(tmp_path, monkeypatch, sizes, patience, returned_before_the_second_commit):
    append_all, began, may_commit, returned = threads.append_all, threading.Semaphore(0), threading.Semaphore(0), []

    def gated(db, appends):
        began.release()
        may_commit.acquire(timeout=10)
        return append_all(db, appends)

    async def append(number):
        await store.append(StoreKey.of(str(number)), [new_event() for _ in range(sizes[number])])
        returned.append(number)

    monkeypatch.setattr(threads, "append_all", gated)
    monkeypatch.setattr(threads, "GIVE_WAY_SECONDS", patience)
    async with open_sqlite_store(tmp_path / "store.db") as store, trio.open_nursery() as nursery:
        nursery.start_soon(append, 0)
        await trio.to_thread.run_sync(began.acquire)
        nursery.start_soon(append, 1)
        await trio.testing.wait_all_tasks_blocked()
        may_commit.release()
        await trio.to_thread.run_sync(began.acquire)
        await trio.testing.wait_all_tasks_blocked(0.02)
        assert returned == returned_before_the_second_commit
        may_commit.release()
    assert returned == ([0, 1] if returned_before_the_second_commit else [1, 0])
