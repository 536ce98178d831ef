"""Slow clients, queues, repeats and limits, on a virtual clock."""

import math
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

from m4trix_trio import AgentNetwork, Principal, proxy
from m4trix_trio.http import expose
from m4trix_trio.runtime.run import readers
from m4trix_trio.stores import MemoryStore
from m4trix_trio.testing import FaultyStore
from m4trix_trio.wiring.check import WARNING_CODES
from tests.http.direct import call
from tests.http.kit import by_header, frames
from tests.kit import CANCELLED, COMPLETED, FAILED, Bag, Done, Start, Token, Work, on, quiet

ADA, BOB = {"authorization": b"ada"}, {"authorization": b"bob"}
CHAT = {**ADA, "x-context-id": b"chat"}
KEYED = {"idempotency-key": b"3f1c9a7e-55b0-4d52-9c1e"}
LONG = b'{"n": 100}'


@on(Start, Work, Bag)
async def worker(ctx):
    """Start: it takes n seconds. Work: it emits n tokens, and flushes after each ten."""
    if isinstance(ctx.payload, Start):
        await trio.sleep(ctx.payload.n)
    for n in range(ctx.payload.n if isinstance(ctx.payload, Work) else 0):
        ctx.emit(Token(n))
        if n % 10 == 9:
            await ctx.flush()
    ctx.emit(Done())


def working(**options):
    def wire(net):
        net.register_agent(worker).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))
        net.ends_on(Done)

    return AgentNetwork.setup(wire, ignore_warnings=WARNING_CODES, **options)


class Client:
    def __init__(self, app, plane, nursery):
        self.ask, self.plane, self._nursery = partial(call, app, patience=math.inf), plane, nursery

    async def begin(self, *arguments, **options):
        """Make a request in the background, and return what it has been sent so far."""
        pending = Pending()
        self._nursery.start_soon(pending.run, partial(self.ask, *arguments, **options))
        await quiet()
        return pending


class Pending:
    def __init__(self):
        self.sent, self.scope, self._done = [], trio.CancelScope(), trio.Event()

    async def run(self, ask):
        async def send(message):
            self.sent.append(message)

        with self.scope:
            self._response = await ask(send=send)
        self._done.set()

    @property
    def status(self):
        return self.sent[0]["status"]

    @property
    def ids(self):
        return {name.decode(): value for name, value in self.sent[0]["headers"] if name.endswith(b"-id")}

    @property
    def first_id(self):
        return frames(self.sent[1]["body"].decode())[0]["id"].encode()

    async def response(self):
        await self._done.wait()
        return self._response


@asynccontextmanager
async def serving(network=None, trigger=Start, plane_options=(), **options):
    app = expose(network or working(), channel="client", trigger_events=[trigger], auth=by_header, **options)
    async with trio.open_nursery() as nursery, app.open(**dict(plane_options)) as plane:
        yield Client(app, plane, nursery)
        nursery.cancel_scope.cancel()


def ending(response):
    return response.events[-1]["name"]


async def test_flush_paces_an_agent_to_the_client_that_started_the_run(autojump_clock, monkeypatch, store):
    async def slowly(message):
        await trio.sleep(6)

    monkeypatch.setattr(readers, "MAX_BEHIND_EVENTS", 100)
    async with serving(working(store=store), Work) as client:
        response = await client.ask(b'{"n": 1000}', send=slowly)
    assert (len(response.events), ending(response)) == (1002, COMPLETED)


@pytest.mark.parametrize(("leaves_after", "ends_at"), [(5, 5), (math.inf, 30)])
async def test_flush_stops_waiting_for_a_client_that_has_gone(autojump_clock, leaves_after, ends_at):
    async with working().run() as plane:
        async with plane.bridge("client", trigger_events=[Work]).start(Work(1000)) as feed:
            with trio.move_on_after(leaves_after):
                await feed.run.wait()
        assert ((await feed.run.wait()).status, trio.current_time()) == ("completed", ends_at)


async def test_a_queued_request_gets_headers_at_once_then_heartbeats_then_its_run(autojump_clock, store):
    async with serving(working(store=store)) as client:
        await client.begin(b'{"n": 40}', headers=CHAT)
        queued = await client.begin(headers=CHAT)
        assert queued.status == 200
        response = await queued.response()
    assert response.body.startswith(b": ping\n\n: ping\n\nid: chat/" + queued.ids["x-run-id"])
    assert ending(response) == COMPLETED


async def test_a_queued_request_and_its_repeat_can_be_cancelled_by_their_owner_alone(autojump_clock, store):
    async with serving(working(store=store)) as client:
        await client.begin(LONG, headers=CHAT)
        queued, repeat = [await client.begin(headers=CHAT | KEYED) for _ in range(2)]
        assert (repeat.status, repeat.ids) == (200, queued.ids)
        assert (await client.ask(LONG, headers=CHAT | KEYED)).status == 422
        assert [(await client.ask(path="/cancel", headers=who | queued.ids)).status for who in (BOB, ADA)] == [404, 202]
        for each in queued, repeat:
            (end,) = (await each.response()).events
            assert (end["name"], end["payload"]) == (CANCELLED, {"reason": "client-cancel"})


@pytest.mark.parametrize("first_leaves", [False, True])
async def test_a_repeat_of_a_queued_request_gets_its_one_run(autojump_clock, store, first_leaves):
    async with serving(working(store=store)) as client:
        await client.begin(LONG, headers=CHAT)
        first, repeat = [await client.begin(headers=CHAT | KEYED) for _ in range(2)]
        if first_leaves:
            first.scope.cancel()
        assert ending(await repeat.response()) == COMPLETED
        assert len((await client.plane.history("chat", principal=Principal("ada")).context(names=Start)).events) == 2


async def test_a_queued_request_whose_run_cannot_start_is_told_so(autojump_clock):
    async with serving(working(store=(store := FaultyStore()))) as client:
        await client.begin(LONG, headers=CHAT)
        queued = await client.begin(headers=CHAT)
        store.failure_rate = 1
        (end,) = (await queued.response()).events
    assert (end["name"], end["payload"]["error"]["kind"]) == (FAILED, "not-started")


async def test_one_user_cannot_take_every_place_and_gets_its_own_back(autojump_clock):
    async with serving(max_runs=30) as client:
        flood = [await client.begin(LONG, headers=CHAT) for _ in range(40)]
        assert [each.status for each in flood] == [200] * 10 + [429] * 30
        refused = await client.ask(headers=ADA)
        assert (refused.json, refused.headers["retry-after"]) == ({"error": "too_many_requests"}, "1")
        assert [(await client.ask(headers=who)).status for who in (BOB, {})] == [200, 200]
        await flood[0].response()
        await quiet()
        assert (await client.ask(headers=ADA)).status == 200


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("8.8.8.8", "8.8.8.8", 429),
        ("8.8.8.8", "::ffff:8.8.8.8", 429),
        ("8.8.8.8", "8.8.4.4", 200),
        ("2600::1", "2600::2", 429),
        ("127.0.0.1", "127.0.0.1", 200),
        ("10.0.0.1", "10.0.0.1", 200),
    ],
)
async def test_an_anonymous_user_is_a_public_address_or_else_a_context(autojump_clock, first, second, status):
    """The addresses are only text in the ASGI scope."""
    async with serving(max_runs_per_user=1) as client:
        await client.begin(LONG, client=(first, 1))
        assert (await client.ask(client=(second, 2), headers={"x-forwarded-for": b"1.1.1.1"})).status == status
        context = {"x-context-id": (await client.ask()).headers["x-context-id"].encode()}
        assert [(await client.begin(LONG, headers=context)).status for _ in range(2)] == [200, 429]


async def test_resumed_streams_and_repeats_are_limited_as_runs_are(autojump_clock):
    async with serving(max_runs=3, max_runs_per_user=2) as client:
        ada, bob = [await client.begin(LONG, headers=who | KEYED) for who in (ADA, BOB)]
        resumed = [await client.begin(headers=ADA | {"last-event-id": ada.first_id}) for _ in range(3)]
        repeats = [await client.begin(LONG, headers=BOB | KEYED) for _ in range(2)]
        assert [each.status for each in resumed + repeats] == [200, 200, 429, 200, 503]
        resumed[0].scope.cancel()
        await quiet()
        assert (await client.begin(headers=BOB | {"last-event-id": bob.first_id})).status == 200


async def test_a_key_with_another_body_is_refused_on_any_server(autojump_clock, store):
    stamps = iter(range(100))
    network, options = working(store=store), {"on_request": lambda request, data: Bag([data, next(stamps)])}
    async with serving(network, Bag, **options) as first, serving(network, Bag, **options) as second:
        run_id = (await first.ask(b'{"a": 1, "b": 0.1}', headers=ADA | KEYED)).headers["x-run-id"]
        for client in first, second:
            assert (await client.ask(b'{"b":0.1,"a":1}', headers=ADA | KEYED)).headers["x-run-id"] == run_id
            refused = await client.ask(b'{"a": 2, "b": 0.1}', headers=ADA | KEYED)
            assert (refused.status, refused.json) == (422, {"error": "idempotency_key_reused"})
        assert (await second.ask(b'{"a": 2}', headers=BOB | KEYED)).status == 200


async def test_the_secret_of_anonymous_keys_outlives_the_bounds_of_the_in_memory_store(autojump_clock):
    network = working(store=MemoryStore(max_contexts=1, clock=trio.current_time))
    async with serving(network) as early:
        await early.ask(headers=KEYED)
        await trio.sleep(3600)
        async with serving(network) as late:
            responses = [await each.ask(b'{"n": 1}', headers=KEYED) for each in (late, early)]
    assert [each.status for each in responses] == [200, 200]
    assert responses[0].headers["x-context-id"] == responses[1].headers["x-context-id"]


@pytest.mark.parametrize("set_on", ["nothing", "network", "plane", "expose"])
async def test_a_run_has_ten_minutes_unless_max_duration_is_set_even_to_infinity(autojump_clock, set_on):
    def limit(place):
        return {"max_duration": math.inf} if place == set_on else {}

    async with serving(working(**limit("network")), plane_options=limit("plane"), **limit("expose")) as client:
        assert ending(await client.ask(b'{"n": 601}')) == (FAILED if set_on == "nothing" else COMPLETED)


@pytest.mark.parametrize(
    "headers",
    [
        {"sec-purpose": b"prefetch"},
        {"sec-purpose": b"prefetch;prerender"},
        {"purpose": b"prefetch"},
        {"x-moz": b"prefetch"},
    ],
)
async def test_a_prefetch_starts_no_run(autojump_clock, headers):
    async with serving() as client:
        response = await client.ask(method="GET", headers=headers)
        assert (response.status, await client.plane.store.list_contexts()) == (403, [])


@pytest.mark.parametrize(
    ("agent", "status"),
    [
        (b"Mozilla/5.0 (Windows NT; Windows NT 10.0; en-US) WindowsPowerShell/5.1.19041.1", 200),
        (b"Mozilla/5.0 (Linux; Ubuntu 22.04; en-US) PowerShell/7.4.1", 200),
        (b"Mozilla/4.0 (compatible; Win32; WinHttp.WinHttpRequest.5)", 200),
        (b"Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0", 403),
        (b"Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/126.0 Safari/537.36", 403),
    ],
)
async def test_only_a_browser_has_to_name_its_page(autojump_clock, agent, status):
    async with serving() as client:
        assert (await client.ask(method="GET", headers={"user-agent": agent})).status == status


@pytest.mark.parametrize("host", [b"evil.example:8000", b"evil.example:9000"], ids=["direct", "tunnel"])
async def test_a_rebound_page_cannot_pass_itself_off_as_a_proxy(autojump_clock, host):
    headers = {"user-agent": b"Mozilla/5.0", "connection": b"keep-alive", "x-forwarded-for": b"10.0.0.1"}
    async with serving() as client:
        response = await client.ask(headers=headers | {"host": host, "origin": b"http://" + host}, server=("::1", 8000))
    assert response.status == 403
