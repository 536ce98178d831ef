"""Whatever we parse ourselves gives the right result or a documented error.

Most inputs are a valid one with a few edits, since random text seldom gets past the first check. What is right is
worked out here with the standard library.
"""

import json
import math
import os
from contextlib import suppress
from functools import wraps
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

import click
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from m4trix_trio import ArgumentError, EventValidationError, Meta, Principal, StoredEvent
from m4trix_trio.cli.database import Database
from m4trix_trio.cli.main import commands
from m4trix_trio.http import expose
from m4trix_trio.stores import START, MemoryStore, StoreKey, open_sqlite_store
from tests.http.direct import call, closing
from tests.kit import Answer, Bag, Start, Work, collect, stored
from tests.properties.budget import cases

ADA = Principal("ada")
AWKWARD = [*'-:/%&=+~.,"\\[]{} \t\0', *"019", "00", "-1", "9" * 19, "9" * 5000, "é", "\u0663", "²", "\ufffd", "\udcff"]
AWKWARD += ["%2F", "%ff", "%C3", "%00", "%ED%A0%80", "\\ud800", "\\u0000", "1e999", "NaN", "null", "[" * 3000, "://"]

pieces = st.sampled_from(AWKWARD) | st.text(max_size=3)
#: Each edit is a place, how much to cut out there, and what to put in. A negative place counts from the end.
anywhere = st.tuples(st.integers(-4, 4) | st.integers(0, 500), st.integers(0, 3), pieces)
in_the_last_number = st.tuples(st.integers(-3, -1), st.integers(0, 1), st.sampled_from("0019"))
edits = st.lists(anywhere, max_size=3) | st.lists(anywhere | in_the_last_number, min_size=1, max_size=1)
ids = st.lists(pieces, min_size=1, max_size=3).map("".join).filter(lambda id: is_id(id))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text(), v), max_leaves=5)
not_json = st.sampled_from([object(), "\ud800", {1: 2}, {(1,): 2}, {1}, b"\xff", 1j, math.nan, 10**5000, Bag])


def edited(text, changes):
    for place, cut, piece in changes:
        place %= len(text) + 1
        text = text[:place] + piece + text[place + cut :]
    return text


def raw(text):
    """A surrogate becomes a byte that is not UTF-8."""
    return text.encode(errors="surrogateescape")


def is_id(text):
    return 0 < len(raw(text)) <= 1024 and "\udcff" not in text


def unquoted(data):
    """The id in URI-encoded bytes, or None."""
    with suppress(UnicodeError):
        return text if is_id(text := unquote_to_bytes(data).decode()) else None


def loads(data):
    """A part that is skipped, such as an unknown key's value, need not be UTF-8 or a number that Python will hold."""
    return json.loads(data.decode(errors="replace"), parse_int=lambda text: int(text) if len(text) < 4300 else None)


def in_trio(test):
    @wraps(test)
    def run(*arguments, **keywords):
        trio.run(lambda: test(*arguments, **keywords), clock=trio.testing.MockClock(autojump_threshold=0))

    return run


async def as_ada(request):
    return ADA


def app_of(*triggers, **options):
    return expose(closing(), channel="client", trigger_events=triggers, **{"auth": as_ada, **options})


@cases(0.05)
@given(index=st.integers(0, 5), changes=edits)
@in_trio
async def test_after_gives_what_follows_an_event_of_the_run_and_refuses_any_other_id(index, changes):
    async with closing().run() as plane:
        async with plane.stream(Start()) as events:
            seen = await collect(events)
        order = [each.meta.event_id for each in seen]
        after = edited(order[index % len(order)], changes)

        async def read():
            async with events.run.events(after=after) as rest:
                return await collect(rest)

        if after in order:
            assert await read() == [each for each in seen[order.index(after) + 1 :] if each.name != "token"]
        else:
            with pytest.raises(ArgumentError):
                await read()


@cases(0.075)
@given(context_id=ids, run_id=ids, index=st.integers(0, 4), changes=edits, in_query=st.booleans(), bare=st.booleans())
@in_trio
async def test_a_last_event_id_resumes_after_the_event_it_names_or_finds_no_run(
    context_id, run_id, index, changes, in_query, bare
):
    app = app_of(Start)
    async with app.open() as plane:
        await plane.execute(Start(), context_id=context_id, run_id=run_id, principal=ADA)
        order = [each.event_id for each in await plane.history(context_id, run_id=run_id, principal=ADA).run()]
        parts = [each if bare else quote(each, safe="") for each in (context_id, run_id, order[index])]
        given = raw(edited("/".join(parts), changes))
        how = {"query": b"lastEventId=" + quote(given).encode()} if in_query else {"headers": {"last-event-id": given}}
        response = await call(app, method="GET", **how)
    *run, event_id = map(unquoted, given.split(b"/"))
    if run == [context_id, run_id] and event_id in order:
        expected = order[order.index(event_id) + 1 :] or order[-1:]
        assert [each["meta"]["eventId"] for each in response.events] == expected
    else:
        assert response.is_refusal(404)


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
async def test_a_cursor_is_a_place_in_its_own_history_and_any_other_text_resets(kind, tmp_path):
    async def check(store, key, events, cursors, index, changes, limit):
        cursor = edited(cursors[index], changes)
        after = await store.read_context(key, after=cursor, limit=limit)
        before = await store.read_context(key, before=cursor, limit=limit)
        place = cursors.index(cursor) if cursor in cursors else 0
        assert after.reset == before.reset == (cursor not in cursors)
        assert after.events == events[place:][:limit]
        assert before.events == events[: max(place - 1, 0)][-(limit or len(events)) :]

    async with open_sqlite_store(tmp_path / "store.db") as sqlite:
        store, key = sqlite if kind == "sqlite" else MemoryStore(), StoreKey.of("context")
        events = [StoredEvent.of("note", Meta("run", "context", f"event-{n}", 0, 0), n) for n in range(12)]
        cursors = [START] + [await store.append(key, [each]) for each in events]

        @cases(0.05)
        @given(st.integers(0, 12), edits, st.none() | st.integers(1, 13) | st.just(2**70))
        def fuzz(index, changes, limit):
            trio.from_thread.run(check, store, key, events, cursors, index, changes, limit)

        await trio.to_thread.run_sync(fuzz)


@cases(0.075)
@given(id=ids, payload=values, changes=edits, indent=st.sampled_from([None, 1]), as_text=st.booleans())
def test_from_json_reads_what_the_json_says_or_refuses_it(id, payload, changes, indent, as_text):
    event = StoredEvent.of("note", Meta(id, id, "event-1", 1, 0, correlation_id=id), payload, ["main"])
    text = edited(json.dumps(json.loads(event.to_json()), indent=indent, ensure_ascii=False), changes)
    try:
        read = StoredEvent.from_json(text if as_text else raw(text))
    except ArgumentError:
        assert changes
        return
    said, written = loads(raw(text)), loads(read.to_json())
    assert (written["name"], written["payload"]) == (said["name"], said["payload"])
    assert written["meta"].items() <= said["meta"].items()
    assert b"\n" not in read.to_json()
    assert StoredEvent.from_json(read.to_json()) == read


@cases(0.075)
@given(value=values, changes=edits, form=st.sampled_from(["payload", "named", "on_request"]), cut=st.integers(-9, 30))
@in_trio
async def test_a_request_starts_a_run_with_what_its_json_says_or_is_invalid(value, changes, form, cut):
    sent, options = {"value": value}, {"on_request": lambda _, data: {"value": data}} if form == "on_request" else {}
    sent = {"payload": sent, "named": {"name": "bag", "payload": sent}, "on_request": value}[form]
    app = app_of(Bag, *[Start] * (form == "named"), **options)
    body = raw(edited(json.dumps(sent, ensure_ascii=False), changes))
    async with app.open() as plane:
        if cut < 0:
            response = await call(app, method="GET", query=b"payload=" + quote(body).encode())
        else:
            response = await call(app, [body[:cut], body[cut:]])
        if response.status != 200:
            assert (bool(changes), response.is_refusal(400), bool(response.json["issues"])) == (True, True, True)
            assert await plane.store.list_contexts() == []
            return
        start = (await plane.history(response.headers["x-context-id"], principal=ADA).context()).events[0]
    said = loads(body.strip() or b"{}")
    said = said.get("payload", {}) if form == "named" else said
    assert start.payload == {"value": said if form == "on_request" else said.get("value")}


@cases(0.05)
@given(id=ids, changes=edits, in_query=st.booleans())
@in_trio
async def test_a_context_id_comes_back_as_it_was_sent_or_is_invalid(id, changes, in_query):
    given = raw(edited(quote(id, safe=""), changes))
    query = b"contextId=" + given.replace(b"&", b"%26").replace(b"+", b"%2B")
    app = app_of(Start)
    async with app.open():
        response = await call(app, **{"query": query} if in_query else {"headers": {"x-context-id": given}})
    if (meant := unquoted(given)) is not None:
        assert unquoted(response.headers["x-context-id"]) == meant
        assert {each["meta"]["contextId"] for each in response.events} == {meant}
    else:
        assert response.is_refusal(400) if given else response.status == 200


HEADERS = {"x-context-id": "c" * 32, "x-run-id": "run", "last-event-id": "c" * 32 + "/run/a-1", "content-length": "2"}
HEADERS |= {"idempotency-key": "k" * 16, "origin": "http://[::1]:80", "referer": "http://localhost/", "host": "[::1]"}
HEADERS |= {"user-agent": "Mozilla", "sec-fetch-site": "none", "access-control-request-headers": "x-run-id"}


@cases(0.1)
@given(
    route=st.sampled_from(["POST /", "GET /", "POST /reply", "POST /cancel", "OPTIONS /", "PUT /", "GET /%"]),
    headers=st.dictionaries(st.sampled_from(list(HEADERS)), edits, max_size=4),
    query=edits,
    body=edits,
    origins=st.sampled_from([[], ["*"], ["http://localhost"]]),
    anonymous=st.booleans(),
)
@in_trio
async def test_no_request_is_the_servers_own_fault(route, headers, query, body, origins, anonymous):
    app = app_of(Start, inbound_events=[Answer], allowed_origins=origins, auth=None if anonymous else as_ada)
    async with app.open() as plane:
        await plane.start(
            Work(), context_id="c" * 32, run_id="run", principal=None if anonymous else ADA, idle_timeout=1
        )
        response = await call(
            app,
            raw(edited('{"name":"answer","payload":{"n":1},"correlationId":"a"}', body)),
            method=route.split()[0],
            path=route.split()[1],
            query=raw(edited(f"runId=run&payload=%7B%7D&contextId={'c' * 32}", query)),
            headers={name: raw(edited(HEADERS[name], changes)) for name, changes in headers.items()},
        )
    assert response.status in (200, 202, 204) or response.is_refusal()


async def through_a_bridge(message):
    """What the message published, or None if it was refused."""
    async with closing().run() as plane:
        run = await plane.start(Work())
        with suppress(EventValidationError):
            await plane.bridge("client", inbound_events=[Bag]).publish(run, message)
        run.cancel()
        return next((each for each in await stored(plane, run) if each.name == "bag"), None)


@cases(0.05)
@given(value=values, id=st.none() | ids | pieces, changes=edits, as_text=st.booleans())
@in_trio
async def test_a_bridge_publishes_what_json_says_or_refuses_it(value, id, changes, as_text):
    text = edited(json.dumps({"correlationId": id, "name": "bag", "payload": {"value": value}}), changes)
    if published := await through_a_bridge(text if as_text else raw(text)):
        said = loads(raw(text))
        assert published.payload == {"value": said.get("payload", {}).get("value")}
        assert published.meta.correlation_id == said.get("correlationId")
    else:
        assert changes or not (id is None or is_id(id))


@cases(0.05)
@given(value=values, place=st.sampled_from([None, "name", "payload", "correlationId", "value"]), odd=not_json | values)
@in_trio
async def test_a_bridge_publishes_plain_values_unchanged_or_refuses_them(value, place, odd):
    message = {"name": "bag", "payload": (payload := {"value": value})}
    if place:
        (payload if place == "value" else message)[place] = odd
    if published := await through_a_bridge(message):
        assert published.payload == {"value": message["payload"].get("value")}
    else:
        assert place


@cases(0.05)
@given(number=st.from_regex(r"[0-9]{1,4}(\.[0-9]{1,3})?", fullmatch=True), unit=st.sampled_from("smhd"), changes=edits)
def test_older_than_is_a_number_and_a_unit_or_a_usage_error(number, unit, changes):
    age = edited(number + unit, changes)
    try:
        parsed = commands.commands["prune"].make_context("prune", [f"--older-than={age}", "--db=store.db"])
    except click.BadParameter:
        assert changes
        return
    assert set(age[:-1]) <= set("0123456789.")
    seconds = float(age[:-1]) * {"s": 1, "m": 60, "h": 60 * 60, "d": 24 * 60 * 60}[age[-1]]
    assert parsed.params["older_than"] == pytest.approx(seconds)


@cases(0.05)
@given(
    st.sampled_from(
        ["store.db", "~/a/store.db", "postgresql://ada:hunter2@localhost/db", "password=hunter2 dbname=db"]
    ),
    edits,
)
def test_db_is_a_file_or_a_database_whose_password_is_never_shown(start, changes):
    """It only parses: nothing is opened."""
    given = edited(start, changes).replace("\0", "")  # no argument or variable can hold one
    try:
        database = Database(given)
    except click.ClickException as error:
        database = error
    except OSError:  # a name that is too long, which the command tells in one line
        assert len(given) > 255
        return
    if isinstance(database, click.ClickException):
        assert (bool(changes), "hunter2" in database.message) == (True, False)
        return
    if given.startswith(("postgresql://", "postgres://", "password=")):
        assert (database.path, "hunter2" in str(database)) == (None, False)
    elif "=" not in given:
        assert "://" not in given
        assert database.path == Path(os.path.expanduser(given))
