"""Every statement of the ledger, on both databases."""

import pytest
import trio

from m4trix_trio import ContextExpiredError, FencedError, Meta, StoredEvent
from m4trix_trio.stores import StoreKey
from m4trix_trio.stores.ledger import Entry, Opening
from tests.kit import open_db

KEY = StoreKey.of("chat\0")


def event(token, place):
    return [StoredEvent.of("note", Meta(token, KEY.context_id, f"{token}-{place}", 0, 0), None)]


async def open_run(ledger, token, parent=None):
    await ledger.append(KEY, event(token, 1), Entry((token, 0), b"{}", Opening("net", "root", "old", parent, b"{}")))


async def test_a_family_is_taken_whole_once_its_lease_is_out_and_its_old_owner_is_fenced(db):
    async with open_db(db) as store:
        ledger = store.ledger
        assert [await ledger.renew("old", "net", 60) for _ in range(2)] == [False, True]
        await ledger.renew("new", "net", 60)
        for token, parent in ("root", None), ("root", None), ("child", ("root", 0)):
            await open_run(ledger, token, parent)
        assert (await ledger.abandoned("new", "net"), await ledger.take("new", ["root"])) == ([], [])
        assert (await ledger.prospect("net", "child"))[1] > 0
        await ledger.renew("old", "net", 0.001)
        await trio.sleep(0.02)
        assert [await ledger.abandoned("new", name) for name in ("net", "other")] == [["root"], []]
        taken = await ledger.take("new", ["root"])
        assert sorted((each.claim, each.deaths, each.key) for each in taken) == [
            (("child", 1), 1, KEY),
            (("root", 1), 1, KEY),
        ]
        assert len((await ledger.histories(["root"]))["root"]) == 1

        for stale in Entry(("root", 0), b"{}"), Entry(("root", 0), None):
            with pytest.raises(FencedError):
                await ledger.append(KEY, event("root", 2), stale)
        with pytest.raises(FencedError):
            await open_run(ledger, "late", ("root", 0))

        await ledger.release("new", "net", [("root", 0)])
        assert await ledger.owned("new", "net") == {("root", 1), ("child", 1)}
        for _ in range(2):
            await ledger.append(KEY, event("child", 2), Entry(("child", 1), None))
        await ledger.release("new", "net", [("root", 1)])
        assert [each.deaths for each in await ledger.take("new", await ledger.abandoned("new", "net"))] == [1]
        await ledger.release("new", "net", None)
        assert [await ledger.prospect("net", token) for token in ("root", "child")] == [("root", 0), None]
        assert len((await store.read_context(KEY)).events) == 3

        await store.delete_context(KEY)
        with pytest.raises(ContextExpiredError):
            await ledger.append(KEY, event("root", 2), Entry(("root", 2), b"{}"))
        assert await store.list_contexts() == []
