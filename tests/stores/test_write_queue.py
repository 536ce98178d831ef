"""Which writes share a commit, and which commits are under way together."""

import psycopg
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from m4trix_trio.stores import ANY, StoreKey, open_postgres_store
from m4trix_trio.stores.ledger import Entry, Opening
from m4trix_trio.stores.sql.write_queue import SHORT_BYTES, SHORT_EVENTS, Call, WriteQueue
from m4trix_trio.stores.sql.writes import Append
from m4trix_trio.testing.contract import new_event

BULK = SHORT_EVENTS + 1


def append(context, events=1, parent=None, payload=""):
    """With `parent`, it is the first write of a child of a run in that context."""
    opening = Opening("net", "root", "plane", ("root", 0), True, b"{}", parent_key=StoreKey.of(str(parent)))
    entry = None if parent is None else Entry(("child", 0), "child", b"{}", opening)
    return Call(Append(StoreKey.of(str(context)), [new_event(payload=payload)] * events, ANY, False, entry))


def queue_of(calls, commits_at_once):
    queue = WriteQueue(commits_at_once)
    for call in calls:
        queue.add(call, first=False)
    return queue


def touched(call):
    return {call.work.key, call.work.entry.opening.parent_key if call.work.entry else call.work.key}


def conflict(one, other):
    return callable(one.work) or callable(other.work) or bool(touched(one) & touched(other))


CONTEXTS = st.integers(0, 5)
CALLS = st.builds(append, CONTEXTS, st.sampled_from([1, BULK]), st.none() | CONTEXTS) | st.builds(Call, st.just(len))


@given(st.lists(CALLS | st.integers(0, 1), max_size=60), st.integers(1, 2))
def test_every_write_lands_once_and_those_that_conflict_land_in_order(steps, commits_at_once):
    queue, asked, under_way, landed = WriteQueue(commits_at_once), [], [], []
    for step in [*steps, *[0] * (len(steps) + 1)]:
        if isinstance(step, Call):
            asked.append(step)
            queue.add(step, first=False)
            continue
        if under_way:
            queue.end(group := under_way.pop(step % len(under_way)))
            landed += group
        while group := queue.begin():
            assert not any(conflict(new, old) for new in group for other in under_way for old in other)
            assert len({call.is_bulk for call in group}) == 1
            under_way.append(group)
        assert len(under_way) <= commits_at_once
        assert sum(group[0].is_bulk for group in under_way) <= 1
    assert (queue.is_empty, sorted(landed, key=asked.index)) == (True, asked)
    for index, call in enumerate(landed):
        assert not any(conflict(call, later) and asked.index(later) < asked.index(call) for later in landed[index:])


@pytest.mark.parametrize(("events", "size"), [(BULK, 1), (1, SHORT_BYTES)], ids=["many events", "a large one"])
def test_short_appends_on_both_sides_of_a_bulk_one_share_a_commit_without_it(events, size):
    first, bulk, last = calls = append(1), append(2, events, payload="x" * size), append(3)
    queue = queue_of(calls, 1)
    group = queue.begin()
    assert (group, queue.begin()) == ([first, last], [])
    queue.end(group)
    assert queue.begin() == [bulk]


def test_many_appends_are_split_between_the_commits_and_a_few_are_not():
    for count, sizes in (100, [50, 50]), (10, [10, 0]):
        queue = queue_of(map(append, range(count)), 2)
        assert [len(queue.begin()), len(queue.begin())] == sizes


async def test_on_postgresql_a_short_append_does_not_wait_for_bulk_ones(dsn):
    floods, short = [StoreKey.of("one"), StoreKey.of("two")], StoreKey.of("short")
    async with open_postgres_store(dsn) as store:
        for key in floods:
            await store.append(key, [new_event()])
        async with trio.open_nursery() as nursery:
            with psycopg.connect(dsn) as other, trio.fail_after(30):
                other.execute("SELECT 1 FROM m4trix.contexts FOR UPDATE")
                for key in floods:
                    nursery.start_soon(store.append, key, [new_event() for _ in range(BULK)])
                await trio.testing.wait_all_tasks_blocked()
                await store.append(short, [new_event()])
        assert [len((await store.read_context(key)).events) for key in (*floods, short)] == [BULK + 1, BULK + 1, 1]
