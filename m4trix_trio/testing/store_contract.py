"""The store contract. Each case uses fresh keys, so one database can serve them all."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import wraps
from typing import Any

import trio

from ..core.envelope import Meta, StoredEvent, new_id
from ..core.errors import DuplicateRunError, FencedError
from ..core.usage import Usage
from ..stores import START, EventPage, History, RunInfo, RunQuery, RunSummary, Store, StoreKey
from ..stores.forks import CHECKPOINT_PREFIX
from ..stores.interface import optional_method
from ..stores.ledger import Entry, Opening
from ..stores.run_pages import read_run_page
from .contract import AWKWARD_PAYLOAD, Case, Opener, expect, expect_error, new_event, run_contract

#: The cases of the store contract, each an async function of a store.
STORE_CONTRACT: list[Case[Store]] = []


def run_store_contract(open_store: Opener[Store]) -> None:
    """Run every case, each in its own `trio.run`, and raise one `AssertionError` that lists the failures.

    `open_store` returns a store, or an async context manager that gives one.
    """
    run_contract(STORE_CONTRACT, open_store)


def _case(case: Case[Store]) -> Case[Store]:
    STORE_CONTRACT.append(case)
    return case


def _optional_case(case: Case[Store]) -> Case[Store]:
    """A store that lacks the method passes."""

    @wraps(case)
    async def if_implemented(store: Store) -> None:
        with suppress(NotImplementedError):
            await case(store)

    return _case(if_implemented)


def _key() -> StoreKey:
    return StoreKey("anonymous", new_id())


async def _filled(store: Store, names: str) -> StoreKey:
    """A context with an event for each letter, whose payload is its position."""
    key = _key()
    for position, name in enumerate(names):
        await store.append(key, [new_event(name, payload=position)])
    return key


def _payloads(events: EventPage | Sequence[StoredEvent]) -> list[object]:
    return [event.payload for event in (events.events if isinstance(events, EventPage) else events)]


async def _deleted(store: Store, key: StoreKey) -> bool:
    with suppress(NotImplementedError):
        if hasattr(store, "delete_context"):
            await store.delete_context(key)
            return True
    return False


@_case
async def an_unknown_context_is_empty(store: Store) -> None:
    expect(list(await store.read_run(_key(), "run")), [], "its run")
    for after in None, START:
        page = await store.read_context(_key(), after=after)
        expect((_payloads(page), page.cursor, page.head, page.reset), ([], None, None, False), "its page")


@_case
async def events_come_back_as_they_were_appended(store: Store) -> None:
    key = StoreKey("principal:\x00é", new_id() + "\x00/'%")
    meta = Meta("run\x00", key.context_id, new_id(), 1_800_000_000_123, 3, "cause", "corr\x00", "\x00é", "agent")
    events = [
        StoredEvent.of("full", meta, AWKWARD_PAYLOAD, ["b", "a"]),
        new_event("bare", "run\x00", {}, channels=()),
        new_event("big", "run\x00", "x" * 1_000_000),
    ]
    await store.append(key, events)
    for read in await store.read_run(key, "run\x00"), (await store.read_context(key)).events:
        for got, sent in zip(read, events, strict=True):
            expect((got.name, got.meta, got.channels), (sent.name, sent.meta, sent.channels), "an event")
            expect(got.payload, sent.payload, "its payload")
            expect(b"\n" in got.to_json(), False, "a line break in its JSON")


@_case
async def a_run_is_its_own_events_in_order(store: Store) -> None:
    key = _key()
    for position, run_id in enumerate("abab"):
        await store.append(key, [new_event(run_id=run_id, payload=position)])
    expect(_payloads(await store.read_run(key, "a")), [0, 2], "run a")
    expect(_payloads(await store.read_run(key, "c")), [], "an unknown run")
    expect(_payloads(await store.read_context(key)), [0, 1, 2, 3], "the context")


@_case
async def a_run_can_be_read_in_pages_in_both_directions(store: Store) -> None:
    key, events = _key(), [new_event(run_id=run_id, payload=position) for position, run_id in enumerate("abaabaa")]
    for event in events:
        await store.append(key, [event])
    for backward in False, True:
        read: list[StoredEvent] = []
        while len(read) < len(events) and (
            page := await read_run_page(
                store, key, "a", after=read[-1].event_id if read else None, limit=2, backward=backward
            )
        ):
            read += page
        expect(_payloads(read), sorted([0, 2, 3, 5, 6], reverse=backward), "the pages of run a")
    expect(await read_run_page(store, key, "a", after=events[-1].event_id), [], "the page after the last event")
    expect(await read_run_page(store, key, "c"), [], "a page of an unknown run")
    for after in events[1].event_id, "unknown":
        expect(await read_run_page(store, key, "a", after=after), None, "the page after an event of no such run")


@_case
async def keys_do_not_collide(store: Store) -> None:
    unique = new_id()
    parts = [("a", "b:c"), ("a:b", "c"), ("a", "c"), ("A", "c"), ("a", "c "), ("a\x00", "c"), ("a", "\x00c")]
    keys = [StoreKey(unique + namespace, context_id) for namespace, context_id in parts]
    for position, key in enumerate(keys):
        await store.append(key, [new_event(payload=position)], new_run=True)
    for position, key in enumerate(keys):
        expect(_payloads(await store.read_context(key)), [position], f"the context {key}")
        expect(_payloads(await store.read_run(key, "run")), [position], f"the run in {key}")


@_case
async def pages_go_backward_while_events_are_appended(store: Store) -> None:
    key = await _filled(store, "aaaaa")
    newest = await store.read_context(key, limit=2)
    await store.append(key, [new_event(payload=5)])
    middle = await store.read_context(key, limit=2, before=newest.cursor)
    oldest = await store.read_context(key, limit=2, before=middle.cursor)
    expect(list(map(_payloads, (newest, middle, oldest))), [[3, 4], [1, 2], [0]], "the pages")
    expect(oldest.cursor, None, "the oldest page's cursor")
    expect((await store.read_context(key, limit=6)).cursor, None, "the cursor of a page that just holds all")
    expect(_payloads(await store.read_context(key, after=middle.head)), [3, 4, 5], "what follows a middle page")


@_case
async def pages_go_forward_from_head_to_head(store: Store) -> None:
    key = await _filled(store, "aaa")
    first = await store.read_context(key, limit=2, after=START)
    appended = await store.append(key, [new_event(payload=3), new_event(payload=4)])
    second = await store.read_context(key, limit=2, after=first.head)
    third = await store.read_context(key, after=second.head)
    last = await store.read_context(key, after=third.head)
    pages = first, second, third, last
    expect(list(map(_payloads, pages)), [[0, 1], [2, 3], [4], []], "the pages")
    expect([(page.cursor, page.reset) for page in pages], [(None, False)] * 4, "their cursor and reset")
    expect((third.head, last.head), (appended, None), "the last heads")


@_case
async def before_and_after_together_are_refused(store: Store) -> None:
    key = await _filled(store, "aa")
    page = await store.read_context(key, limit=1)
    with expect_error(Exception, "reading with both"):
        await store.read_context(key, before=page.cursor, after=page.head)


@_case
async def names_filter_and_cursors_stay_positions_in_the_whole_log(store: Store) -> None:
    key = await _filled(store, "cabcabcc")
    newest = await store.read_context(key, limit=3, names=["a", "b"])
    oldest = await store.read_context(key, limit=3, names=["a", "b"], before=newest.cursor)
    expect((_payloads(newest), _payloads(oldest), oldest.cursor), ([2, 4, 5], [1], None), "the filtered pages")
    expect((await store.read_context(key, limit=2, names=["a"])).cursor, None, "the cursor with no older match")
    expect(_payloads(await store.read_context(key, after=newest.head)), [6, 7], "all that follows")
    expect(_payloads(await store.read_context(key, before=newest.cursor)), [0, 1], "all that precedes")
    expect(_payloads(await store.read_context(key, limit=2, after=oldest.head, names=["c"])), [3, 6], "forward")
    expect((await store.read_context(key, names=["z"])).head, None, "the head with no match")


@_case
async def latest_finds_the_newest_of_its_names(store: Store) -> None:
    key = await _filled(store, "abacb")
    latest = await History(store, key).latest(["a", "z"])
    expect(latest and latest.event.payload, 2, "the latest event")
    expect(latest and _payloads(await store.read_context(key, after=latest.cursor)), [3, 4], "what follows it")
    expect(await History(store, key).latest(["z"]), None, "the latest of an unused name")


@_case
async def a_foreign_cursor_resets(store: Store) -> None:
    key, other = await _filled(store, "aaa"), await _filled(store, "a")
    for cursor in (await store.read_context(other)).head, "another store's:7", "", "1", "\x00" + "9" * 40:
        page = await store.read_context(key, limit=2, after=cursor)
        expect((_payloads(page), page.reset), ([0, 1], True), f"the page after {cursor!r}")
        page = await store.read_context(key, before=cursor)
        expect((_payloads(page), page.reset), ([], True), f"the page before {cursor!r}")


@_case
async def a_deleted_history_resets_even_after_it_starts_over(store: Store) -> None:
    key, other = await _filled(store, "aa"), await _filled(store, "a")
    head = (await store.read_context(key)).head
    if not await _deleted(store, key):
        return
    page = await store.read_context(key, after=head)
    expect((_payloads(page), page.reset), ([], True), "the page after deletion")
    await store.append(key, [new_event(payload=n) for n in (7, 8, 9)], expected_head=None, new_run=True)
    page = await store.read_context(key, after=head)
    expect((_payloads(page), page.reset), ([7, 8, 9], True), "the page after starting over")
    expect(_payloads(await store.read_context(other)), [0], "another context")


@_case
async def contexts_are_listed_by_namespace(store: Store) -> None:
    keys = [StoreKey(new_id(), "a")]
    keys.append(StoreKey(keys[0].namespace, "b"))
    for key in *keys, _key():
        await store.append(key, [new_event()])
    with suppress(NotImplementedError):
        if hasattr(store, "list_contexts"):
            expect(sorted(await store.list_contexts(keys[0].namespace)), keys, "one namespace")
            expect(set(keys) < set(await store.list_contexts()), True, "all namespaces")


@_case
async def a_repeated_batch_is_stored_once_whatever_its_conditions(store: Store) -> None:
    key, batch = _key(), [new_event(payload=0), new_event(payload=1)]
    cursor = await store.append(key, batch, expected_head=None, new_run=True)
    await store.append(key, [new_event(run_id="other", payload=2)])
    expect(await store.append(key, batch, expected_head=None, new_run=True), cursor, "the repeat's cursor")
    expect(_payloads(await store.read_context(key)), [0, 1, 2], "the context")


@_case
async def a_stale_head_is_fenced_and_writes_nothing(store: Store) -> None:
    key = _key()
    first = await store.append(key, [new_event(payload=0)], expected_head=None)
    await store.append(key, [new_event(payload=1)], expected_head=first)
    for head in None, first, "another store's:7":
        with expect_error(FencedError, f"appending at {head!r}, which is checked before the run id"):
            await store.append(key, [new_event(), new_event()], expected_head=head, new_run=True)
    with expect_error(FencedError, "appending to an empty context at a head"):
        await store.append(_key(), [new_event()], expected_head=first)
    expect(_payloads(await store.read_context(key)), [0, 1], "the context")


@_case
async def a_used_run_id_is_refused_and_writes_nothing(store: Store) -> None:
    key = await _filled(store, "a")
    with expect_error(DuplicateRunError, "starting the run again"):
        await store.append(key, [new_event(), new_event()], new_run=True)
    expect(_payloads(await store.read_context(key)), [0], "the context")


@_case
async def of_writers_that_race_exactly_one_wins(store: Store) -> None:
    fenced, started = _key(), _key()

    async def race() -> None:
        with suppress(FencedError):
            await store.append(fenced, [new_event()], expected_head=None)
        with suppress(DuplicateRunError):
            await store.append(started, [new_event()], new_run=True)

    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(race)
    for key in fenced, started:
        expect(len((await store.read_context(key)).events), 1, "the events stored")


@_case
async def a_reader_that_follows_head_misses_nothing_of_concurrent_runs(store: Store) -> None:
    key, others, runs, batches = _key(), [_key() for _ in range(4)], 4, 10

    async def write(key: StoreKey, run_id: str) -> None:
        for batch in range(batches):
            await store.append(key, [new_event(run_id=run_id, payload=2 * batch + n) for n in (0, 1)])

    seen: list[StoredEvent] = []

    async def follow(head: str) -> str:
        page = await store.read_context(key, after=head)
        seen.extend(page.events)
        expect(len(seen) % 2, 0, "the events of half a batch")
        return page.head or head

    head: str = START
    async with trio.open_nursery() as nursery:
        for number in range(runs):
            nursery.start_soon(write, key, str(number))
            nursery.start_soon(write, others[number], "run")
        while nursery.child_tasks:
            head = await follow(head)
            await trio.lowlevel.checkpoint()
    await follow(head)
    expect([event.meta for event in seen], [event.meta for event in (await store.read_context(key)).events], "order")
    for number in range(runs):
        in_order = list(range(2 * batches))
        expect([event.payload for event in seen if event.meta.run_id == str(number)], in_order, "a run's events")
        expect(_payloads(await store.read_context(others[number])), in_order, "another context")


async def _store_run(store: Store, key: StoreKey, run_id: str, second: int, summary: RunSummary | None = None) -> None:
    """Write a run as a plane would: it starts at this second, and ends one later unless its summary is "running"."""
    token, said = new_id(), summary or RunSummary("completed")
    end = {"reason": "agent", "usage": said.usage, **({"error": {"kind": said.kind}} if said.kind else {})}
    steps = [("start", {}, RunSummary("running", parent_id=said.parent_id)), (f"m4trix:run.{said.status}", end, said)]
    for place, (name, payload, now) in enumerate(steps[: 1 if said.status == "running" else 2]):
        meta = Meta(run_id, key.context_id, f"{token}-{place + 1}", (second + place) * 1000, 0)
        events = [StoredEvent.of(name, meta, payload, ["main"])]
        if (ledger := getattr(store, "ledger", None)) is not None:
            opening = None if place else Opening(token, token, token, None, False, b"{}")
            await ledger.append(key, events, Entry((token, 0), run_id, None if place else b"{}", opening, now))
            continue
        if now.parent_id or now.usage or now.error:
            optional_method(store, "note_run")(key, run_id, now)
        await store.append(key, events, new_run=not place)


async def _listed(store: Store, **query: Any) -> list[RunInfo]:
    read, runs, cursor = optional_method(store, "list_runs"), [], None
    while True:
        page = await read(RunQuery(**query), before=cursor, limit=2)
        expect(len(page.runs) <= 2, True, "a page within its limit")
        runs += page.runs
        if (cursor := page.cursor) is None:
            return runs


@_optional_case
async def runs_are_listed_newest_first_under_each_filter(store: Store) -> None:
    ann = StoreKey(f"principal:{new_id()}", new_id())
    other, bob = StoreKey(ann.namespace, new_id()), StoreKey(f"principal:{new_id()}", ann.context_id)
    await _store_run(store, ann, "a", 10)
    await _store_run(store, other, "b", 20, RunSummary("failed", "agent-error"))
    await _store_run(store, bob, "c", 30)
    await _store_run(store, other, "d", 40, RunSummary("running", parent_id="a"))
    await _store_run(store, ann, "e", 50, RunSummary("running"))
    hers = {"namespace": ann.namespace}
    cases: list[tuple[dict[str, Any], str]] = [
        (hers, "eba"),
        ({**hers, "children": True}, "edba"),
        ({**hers, "statuses": ["failed", "running"]}, "eb"),
        ({**hers, "since": datetime.fromtimestamp(20, UTC)}, "eb"),
        ({**hers, "context_id": ann.context_id}, "ea"),
        ({"context_id": ann.context_id}, "eca"),
    ]
    for query, ids in cases:
        expect("".join(run.id for run in await _listed(store, **query)), ids, f"the runs of {query}")


@_optional_case
async def runs_that_start_together_are_each_listed_once(store: Store) -> None:
    namespace, runs = new_id(), [(context_id, run_id) for context_id in "xy" for run_id in ("a", "b:", "c\x00")]
    for context_id, run_id in runs:
        await _store_run(store, StoreKey(namespace, context_id), run_id, 10)
    expect(sorted((run.context_id, run.id) for run in await _listed(store, namespace=namespace)), runs, "the runs")


@_optional_case
async def a_runs_summary_is_listed_and_goes_with_its_context(store: Store) -> None:
    key, usage, own = StoreKey(f"principal:{new_id()}", "chat"), Usage(input_tokens=3), Usage(input_tokens=1)
    await _store_run(store, key, "run", 10, RunSummary("failed", "agent-error", "parent", usage, own, "why\x00"))
    [run] = await _listed(store, namespace=key.namespace, children=True)
    expect((run.principal_id, run.parent_id, run.status), (key.principal_id, "parent", "failed"), "the run")
    expect((run.kind, run.usage, run.own_usage, run.error), ("agent-error", usage, own, "why\x00"), "its summary")
    expect((run.started_at.timestamp(), run.ended_at and run.ended_at.timestamp()), (10, 11), "its times")
    if await _deleted(store, key):
        expect(await _listed(store, namespace=key.namespace, children=True), [], "the runs after deletion")
        await _store_run(store, key, "run", 20)
        expect([run.error for run in await _listed(store, namespace=key.namespace)], [None], "a new run's cause")


@_optional_case
async def a_fork_is_a_copy_of_what_precedes_a_run(store: Store) -> None:
    key, fork_context = StoreKey(new_id(), new_id()), optional_method(store, "fork_context")
    await _store_run(store, key, "a", 10)
    await _store_run(store, key, "b", 20, RunSummary("running"))
    await _store_run(store, key, "c", 30)
    fork = await fork_context(key, "c")
    expect((fork.namespace, fork == key), (key.namespace, False), "the fork's key")
    expect((await fork_context(key, "z"), await fork_context(_key())), (None, None), "forks of what is unknown")
    await _store_run(store, fork, "c", 40)
    expect(len((await store.read_context(key)).events), 5, "the source's events")
    await _deleted(store, key)
    events = (await store.read_context(fork)).events
    expect([event.meta.run_id for event in events], list("aabbcc"), "the fork's runs")
    expect(events[3].name, "m4trix:run.cancelled", "the end of the run that was cut short")
    expect({event.meta.context_id for event in events}, {fork.context_id}, "their context id")
    expect([run.id for run in await _listed(store, context_id=fork.context_id)], ["c"], "the runs listed in it")


@_optional_case
async def a_checkpoint_in_a_fork_has_a_cursor_of_the_fork(store: Store) -> None:
    key = _key()
    through = await store.append(key, [new_event(payload=0)])
    checkpoint = new_event(f"{CHECKPOINT_PREFIX}notes@1", payload={"through": through, "state": AWKWARD_PAYLOAD})
    await store.append(key, [new_event(payload=1), checkpoint])
    fork = await optional_method(store, "fork_context")(key)
    copy = (await store.read_context(fork, limit=1)).events[0].payload
    page = await store.read_context(fork, after=copy["through"], limit=1)
    expect((_payloads(page), page.reset), ([1], False), "what follows its cursor")
    expect(copy["state"], AWKWARD_PAYLOAD, "its state")
