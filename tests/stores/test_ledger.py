"""Every statement of the ledger, on both databases."""

import pytest
import trio

from m4trix_trio import ContextBusyError, ContextExpiredError, Meta, StoredEvent
from m4trix_trio.stores import StoreKey
from m4trix_trio.stores.ledger import CancelledInStoreError, ClaimLostError, Entry, Opening
from m4trix_trio.stores.run_info import RunSummary
from tests.kit import open_db

KEY = StoreKey.of("chat\0")


def event(token, place):
    return [StoredEvent.of("note", Meta(token, KEY.context_id, f"{token}-{place}", 0, 0), None)]


def entry(token, fence=0, progress=b"{}", opening=None, **rest):
    return Entry((token, fence), token, progress, opening, **rest)


async def open_run(ledger, token, parent=None):
    opening = Opening("net", "root", "old", parent, True, b"{}")
    await ledger.append(KEY, event(token, 1), entry(token, opening=opening, summary=RunSummary("running")))


async def take_abandoned(ledger, plane):
    await ledger.release_dead(plane, "net", True)
    return await ledger.take(plane, await ledger.available(plane, "net", True, 10, 0))


async def test_a_family_is_taken_whole_once_its_lease_is_out_and_its_old_owner_is_fenced(db):
    async with open_db(db) as store:
        ledger = store.ledger
        assert [await ledger.renew("old", "net", 60, True) for _ in range(2)] == [False, True]
        await ledger.renew("new", "net", 60, True)
        for token, parent in ("root", None), ("root", None), ("child", ("root", 0)):
            await open_run(ledger, token, parent)
        assert (await take_abandoned(ledger, "new"), await ledger.take("new", ["root"])) == ([], [])
        assert (await ledger.standing(KEY, "child")).lease_left > 0
        await ledger.renew("old", "net", 0.001, True)
        await trio.sleep(0.02)
        await ledger.release_dead("new", "other", True)
        await ledger.release_dead("new", "net", False)
        assert await ledger.available("new", "net", True, 10, 0) == []
        assert sorted((each.claim, each.deaths, each.key) for each in await take_abandoned(ledger, "new")) == [
            (("child", 1), 1, KEY),
            (("root", 1), 1, KEY),
        ]
        assert len((await ledger.logs(["root"]))["root"].events) == 1

        for stale in entry("root"), entry("root", progress=None):
            with pytest.raises(ClaimLostError):
                await ledger.append(KEY, event("root", 2), stale)
        with pytest.raises(ClaimLostError):
            await open_run(ledger, "late", ("root", 0))

        await ledger.release("new", [("root", 0)])
        await ledger.hand_over("new", "net", ["root"])
        assert await ledger.owned("new", "net") == {("root", 1), ("child", 1)}
        for _ in range(2):
            await ledger.append(KEY, event("child", 2), entry("child", 1, None, summary=RunSummary("completed")))
        await ledger.hand_over("new", "net", [])
        assert [each.deaths for each in await take_abandoned(ledger, "new")] == [1]
        await ledger.refuse("new", "root", "it does not fit")
        assert [await ledger.available(plane, "net", True, 10, 0) for plane in ("new", "next")] == [[], ["root"]]
        await ledger.leave("new", "net")
        assert ((await ledger.standing(KEY, "root")).lease_left, await ledger.standing(KEY, "child")) == (0, None)
        assert len((await store.read_context(KEY)).events) == 3

        await store.delete_context(KEY)
        with pytest.raises(ContextExpiredError):
            await ledger.append(KEY, event("root", 2), entry("root", 2))
        assert await store.list_contexts() == []


async def test_a_line_goes_by_arrival_and_a_stored_cancellation_refuses_another_ending(db):
    def join(token, on_busy):
        return ledger.join_line(KEY, entry(token, opening=Opening("net", token, "plane", None, False, b"{}", on_busy)))

    async with open_db(db) as store:
        ledger = store.ledger
        assert [await join(token, "queue") for token in "aabc"] == [True, True, False, False]
        assert await store.list_contexts() == []
        with pytest.raises(ContextBusyError):
            await join("d", "reject")
        await ledger.append(KEY, [], entry("a", progress=None))
        assert (await ledger.firsts_in_line([KEY, StoreKey.of("other")]))[KEY].token == "b"
        await ledger.cancel(KEY, "b", "enough")
        assert not await join("e", "interrupt")
        assert sorted(await ledger.cancellations("plane")) == [
            (KEY, "b", "b", "enough"),
            (KEY, "c", "c", "interrupted"),
        ]
        with pytest.raises(CancelledInStoreError, match="enough"):
            await ledger.append(KEY, event("b", 1), entry("b", is_decided=True, unless_cancelled=True))
        await ledger.append(KEY, event("e", 1), entry("e", is_decided=True, unless_cancelled=True))
        assert not (await ledger.cancel(KEY, "e", "too late")).is_cancelled
