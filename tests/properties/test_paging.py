"""A store's paging, against a plain list."""

import trio
from hypothesis import given
from hypothesis import strategies as st

from m4trix_trio.stores import START, MemoryStore, StoreKey, open_sqlite_store
from m4trix_trio.testing.contract import new_event

from .budget import cases

KEY = StoreKey.of("context")
append = st.tuples(st.just("append"), st.text("abc", min_size=1, max_size=4))
read = st.tuples(
    st.sampled_from(["newest", "before", "after"]),
    st.none() | st.integers(1, 4),
    st.none() | st.lists(st.sampled_from("abz"), min_size=1, max_size=3),
    st.integers(0, 20),
)


async def follow(store, steps):
    log, generation = [], 0
    # Each cursor that the store has given out, with the history and the position that it stands for.
    cursors = [(START, None, -1), ("foreign", -1, 0)]
    for kind, *arguments in steps:
        if kind == "delete":
            await store.delete_context(KEY)
            log, generation = [], generation + 1
        elif kind == "append":
            log += (batch := [new_event(name) for name in arguments[0]])
            cursors.append((await store.append(KEY, batch), generation, len(log) - 1))
        else:
            limit, names, choice = arguments
            cursor, history, position = cursors[-1 - choice % len(cursors)]
            stale = kind != "newest" and history not in (None, generation)
            found = [at for at, event in enumerate(log) if names is None or event.name in names]
            if kind == "after":
                found = [at for at in found if stale or at > position]
                wanted = found[:limit]
            else:
                found = [at for at in found if kind == "newest" or (at < position and not stale)]
                wanted = found[-limit:] if limit else found

            page = await store.read_context(KEY, limit=limit, names=names, **{} if kind == "newest" else {kind: cursor})

            assert (page.events, page.reset) == ([log[at] for at in wanted], stale)
            assert (page.head is not None, page.cursor is not None) == (
                bool(wanted),
                kind != "after" and found != wanted,
            )
            cursors += [
                (cursor, generation, wanted[end]) for cursor, end in [(page.cursor, 0), (page.head, -1)] if cursor
            ]


@cases(0.15)
@given(steps=st.lists(st.one_of(append, append, read, read, read, st.just(("delete",))), min_size=6, max_size=25))
def test_each_store_pages_as_a_list_would(tmp_path_factory, steps):
    async def on_sqlite():
        async with open_sqlite_store(tmp_path_factory.getbasetemp() / "paging.db") as store:
            await store.delete_context(KEY)
            await follow(store, steps)

    trio.run(follow, MemoryStore(), steps)
    trio.run(on_sqlite)
