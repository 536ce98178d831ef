"""Over real sockets, in real time."""

import json
from contextlib import asynccontextmanager

import pytest
import trio
from starlette.applications import Starlette
from starlette.routing import Mount

from m4trix_trio import ArgumentError, Principal
from m4trix_trio.http import expose
from m4trix_trio.stores import MemoryStore
from m4trix_trio.testing import FaultyStore
from tests.kit import COMPLETED, Answer, Start, Token, Work

from .kit import Connection, events_in, eventually, exposed, frames, performing, served

KEYED = {"idempotency-key": "3f1c9a7e-55b0-4d52-9c1e"}
ADA, BOB = {"authorization": "ada"}, {"authorization": "bob"}


def turn_of(response):
    return dict(events_in(response))["done"]["n"]


async def test_a_post_or_a_get_streams_the_run():
    async with exposed() as client:
        for response, n in (
            (await client.post("/", json={"n": 7}), 7),
            (await client.get("/?payload=%7B%22n%22:7%7D"), 7),
            (await client.post("/"), 0),
        ):
            first, token, done, end = frames(response.text)
            meta = json.loads(done["data"])["meta"]
            prefix = f"{response.headers['x-context-id']}/{response.headers['x-run-id']}/"
            assert (first, list(token), list(done)) == (
                {"id": prefix + meta["causationId"]},
                ["event", "data"],
                ["id", "event", "data"],
            )
            assert (done["id"], list(json.loads(done["data"])), end["event"]) == (
                prefix + meta["eventId"],
                ["name", "meta", "payload"],
                COMPLETED,
            )
            assert events_in(response)[0] == ("token", {"n": n})
    assert [response.headers[name] for name in ("content-type", "cache-control", "x-accel-buffering")] == [
        "text/event-stream",
        "no-cache",
        "no",
    ]


@pytest.mark.parametrize(
    ("triggers", "body", "path"),
    [
        (Start, b'{"n": "hunter2"}', "n"),
        (Start, b"{hunter2", ""),
        (Start, b"[]", ""),
        ([Start, Work], b"", "name"),
        ([Start, Work], b'{"name": "done", "payload": {}}', "name"),
        ([Start, Work], b'{"name": "start", "payload": {"n": "hunter2"}}', "payload.n"),
        ([Start, Work], b'{"name": "start", "payload": ' + b"[" * 9000 + b"]" * 9000 + b"}", ""),
    ],
)
async def test_a_bad_request_gets_its_issues_and_starts_nothing(triggers, body, path):
    async with exposed(trigger=triggers) as client:
        response = await client.post("/", content=body)
        assert await client.plane.store.list_contexts() == []
    (issue,) = response.json()["issues"]
    assert (response.status_code, response.json()["error"], list(issue), issue["path"]) == (
        400,
        "invalid_request",
        ["path", "message"],
        path,
    )
    assert "hunter2" not in response.text


async def test_with_several_triggers_the_body_names_its_event_and_never_its_principal():
    async with exposed(trigger=[Start, Work]) as client:
        response = await client.post("/", json={"name": "start", "payload": {"n": 1}, "meta": {"principalId": "ada"}})
    assert (turn_of(response), "principalId" in response.text) == (1, False)


async def test_other_refusals(caplog):
    async def broken_auth(request):
        raise ValueError("hunter2")

    async with exposed() as client, exposed(auth=broken_auth) as broken:
        responses = [await client.put("/"), await client.get("/favicon.ico"), await client.get("/cancel")]
        responses += [
            await client.post("/", content=b"{", headers={"authorization": "mallory"}),
            await broken.post("/"),
        ]
        responses += [await client.post("/", headers={**ADA, "x-context-id": id}) for id in ("%ff", "x" * 2000)]
    assert [response.status_code for response in responses] == [405, 404, 405, 403, 500, 400, 400]
    assert (responses[0].headers["allow"], responses[3].json()["message"]) == ("GET, POST", "Not you.")
    assert ("hunter2" in responses[4].text, "hunter2" in caplog.text) == (False, True)


async def test_a_body_over_the_limit_is_refused_without_being_read_to_its_end():
    async with exposed(performing(max_event_bytes=1000)) as client:
        declared = await Connection().open(client, b"{", content_length=10**9)
        chunked = await trio.open_tcp_stream("127.0.0.1", client.base_url.port)
        await chunked.send_all(
            b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
            + (b"64\r\n" + b" " * 100 + b"\r\n") * 50
        )
        for stream in declared.stream, chunked:
            async with stream:
                with trio.fail_after(30):
                    assert (await stream.receive_some()).startswith(b"HTTP/1.1 413")
        assert (await client.get("/?payload=" + "1" * 1001)).status_code == 413


async def test_a_busy_context_and_too_many_runs_are_refused():
    async with exposed(trigger=Work, on_busy="reject", max_runs=2) as client:
        waiting = [await Connection().open(client, authorization="ada", x_context_id="a")]
        await waiting[0].until("ask")
        assert (await client.post("/", headers={**ADA, "x-context-id": "a"})).status_code == 409
        waiting.append(await Connection().open(client))
        await waiting[1].until("ask")
        assert (await client.post("/")).json() == {"error": "too_many_runs"}
        for connection in waiting:
            await connection.drop()


@pytest.mark.parametrize("context_id", ["chat", "a%20b%2F%0D%0A%C3%A9"])
async def test_two_tenants_with_one_context_id_never_meet(context_id):
    async with exposed() as client:
        turns = [await client.post("/", headers={**who, "x-context-id": context_id}) for who in (ADA, BOB, ADA)]
        turns.append(await client.get(f"/?contextId={context_id}", headers=BOB))
        last_id = frames(turns[0].text)[0]["id"]
        ids = {"x-context-id": context_id, "x-run-id": turns[0].headers["x-run-id"]}
        for who in BOB, {}:
            for response in (
                await client.get("/", headers={**who, "last-event-id": last_id}),
                await client.post("/cancel", headers=who | ids),
            ):
                assert (response.status_code, response.json()) == (404, {"error": "run_not_found"})
    assert (list(map(turn_of, turns)), turns[0].headers["x-context-id"]) == ([1, 1, 2, 2], context_id)
    assert last_id.startswith(context_id + "/")


async def test_an_anonymous_client_can_continue_only_an_id_that_the_server_issued():
    async with exposed() as client:
        await client.plane.execute(Start(), context_id="internal")
        issued = (await client.post("/")).headers["x-context-id"]
        assert turn_of(await client.post("/", headers={"x-context-id": issued})) == 2
        for context_id in "internal", "0" * 32:
            assert (await client.post("/", headers={"x-context-id": context_id})).status_code == 404


@pytest.mark.parametrize("who", [{}, ADA])
async def test_a_repeated_idempotency_key_attaches_to_the_first_run_even_after_a_restart(who):
    network, responses = performing(store=MemoryStore()), []

    async def post(key):
        responses.append(await client.post("/", headers={**who, "idempotency-key": key * 8}))

    async with exposed(network) as client, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(post, "key")
    async with exposed(network) as client:
        await post("key")
        await post("another")
    assert len({(frames(each.text)[0]["id"], frames(each.text)[-1]["data"]) for each in responses[:4]}) == 1
    assert responses[4].headers["x-context-id"] != responses[0].headers["x-context-id"]


async def test_an_anonymous_key_does_not_lead_to_anothers_run():
    async with exposed() as client, exposed() as elsewhere:
        posts = [(client, 1), (client, 2), (elsewhere, 1)]
        responses = [await each.post("/", json={"n": n}, headers=KEYED) for each, n in posts]
        assert (await client.post("/", headers={"idempotency-key": "1"})).status_code == 400
    assert len({response.headers["x-context-id"] for response in responses}) == 3


async def test_a_retry_that_adds_the_issued_context_id_is_the_same_run():
    async with exposed() as client:
        first = await client.post("/", headers=KEYED)
        again = await client.post("/", headers={**KEYED, "x-context-id": first.headers["x-context-id"]})
    assert turn_of(again) == 1


async def test_a_keyed_run_survives_a_drop_while_its_start_is_being_stored():
    async with exposed(performing(store=FaultyStore(latency=0.2))) as client:
        with trio.move_on_after(0.1):
            await client.post("/", headers={**ADA, **KEYED})
        await trio.sleep(0.05)
        assert events_in(await client.post("/", headers={**ADA, **KEYED}))[-1][0] == COMPLETED


async def test_a_repeat_attaches_though_its_context_is_busy():
    network, headers = performing(store=MemoryStore()), {**ADA, **KEYED, "x-context-id": "chat"}
    async with exposed(network) as client:
        await client.post("/", headers=headers)
    async with exposed(network, on_busy="reject") as client:
        await client.plane.start(Work(), context_id="chat", principal=Principal(ADA["authorization"]))
        assert turn_of(await client.post("/", headers=headers)) == 1
        assert (await client.post("/?contextId=%ff", headers=ADA)).status_code == 400


BROWSER = {"user-agent": "Mozilla/5.0"}


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"origin": "https://evil.example"}, False),
        ({"origin": "null"}, False),
        ({"sec-fetch-site": "cross-site"}, False),
        ({"sec-fetch-site": "same-site", "origin": "http://127.0.0.1:1"}, False),
        ({**BROWSER, "referer": "http://evil.example/page"}, False),
        (BROWSER, False),
        ({**BROWSER, "origin": "http://evil.example", "host": "evil.example"}, False),
        ({**BROWSER, "sec-fetch-site": "same-origin"}, True),
        ({**BROWSER, "origin": "http://localhost:1", "host": "localhost:1"}, True),
        ({**BROWSER, "origin": "https://friend.example", "sec-fetch-site": "cross-site"}, True),
    ],
)
async def test_a_page_on_another_site_cannot_start_a_run(headers, allowed):
    async with exposed(allowed_origins=["https://friend.example"]) as client:
        statuses = [(await client.request(method, "/", headers=headers)).status_code for method in ("GET", "POST")]
        assert (statuses, len(await client.plane.store.list_contexts())) == (
            ([200] * 2, 2) if allowed else ([403] * 2, 0)
        )


async def test_an_allowed_page_gets_its_preflight():
    async with exposed(allowed_origins=["https://friend.example"]) as client:
        response = await client.options(
            "/", headers={"origin": "https://friend.example", "access-control-request-headers": "x-context-id"}
        )
    allowed = [response.headers[f"access-control-allow-{what}"] for what in ("origin", "headers")]
    assert (response.status_code, allowed) == (204, ["https://friend.example", "x-context-id"])


async def test_the_principal_can_reply_with_a_listed_event_or_cancel():
    async with exposed(trigger=Work, inbound_events=[Answer]) as client:
        asking, doomed = [await Connection().open(client, authorization="ada") for _ in range(2)]
        request = json.loads((await asking.until("event: ask"))[-1]["data"])
        reply = {"name": "answer", "payload": {"n": 42}, "correlationId": request["meta"]["correlationId"]}
        attempts = [(BOB, reply), (ADA, {**reply, "name": "done"}), (ADA, {**reply, "correlationId": ""}), (ADA, reply)]
        assert [
            (await client.post("/reply", json=body, headers=who | asking.ids)).status_code for who, body in attempts
        ] == [404, 400, 400, 202]
        assert json.loads((await asking.until(COMPLETED))[-2]["data"])["payload"] == {"n": 42}
        assert (await client.post("/reply", json=reply, headers=ADA | asking.ids)).status_code == 409
        await doomed.until("event: ask")
        assert (await client.post("/cancel", headers=ADA | doomed.ids)).status_code == 202
        assert "client-cancel" in (await doomed.until("run.cancelled"))[-1]["data"]
        for connection in asking, doomed:
            await connection.drop()


async def test_on_request_builds_the_start_event_and_events_filters_the_stream():
    async def on_request(request, data):
        return Start(len(request.state.principal.id)) if data else {"n": "bad"}

    async with exposed(on_request=on_request, events=[Token]) as client:
        response = await client.post("/", json=[1], headers=ADA)
        assert [name for name, _ in events_in(response)] == ["token", COMPLETED]
        assert (events_in(response)[0][1], (await client.post("/", headers=ADA)).status_code) == ({"n": 3}, 400)


async def test_alone_it_opens_its_resources_and_plane_and_stores_every_end():
    steps, network = [], performing()

    @asynccontextmanager
    async def resources():
        steps.append("open")
        yield [7]
        steps.append("closed")

    async with served(expose(network, channel="client", trigger_events=[Work], resources=resources())) as client:
        connection = await Connection().open(client)
        await connection.until("ask")
        await connection.drop()
    page = await network.store.read_context(("anonymous", connection.ids["x-context-id"]))
    assert (steps, page.events[-1].name) == (["open", "closed"], "m4trix:run.cancelled")


async def test_mounted_in_starlette_it_uses_the_hosts_plane(caplog):
    options = {"channel": "client", "trigger_events": [Start]}
    async with (network := performing()).run() as plane:
        apps = {
            "given": expose(network, plane=plane, **options),
            "lazy": expose(network, plane=lambda: plane, **options),
            "none": expose(network, **options),
        }
        async with served(Starlette(routes=[Mount(f"/{name}", app) for name, app in apps.items()])) as client:
            assert [(await client.post(f"/{name}/")).status_code for name in apps] == [200, 200, 500]
        await eventually(lambda: plane.statistics().remembered_runs == 2)
    assert "gets no lifespan" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"channel": "main"},
        {"trigger_events": []},
        {"trigger_events": [Token]},
        {"heartbeat": 0},
        {"max_runs": 0},
        {"on_busy": "wait"},
        {"max_depht": 1},
        {"auth": print},
        {"allowed_origins": ["example.com"]},
        {"events": [int]},
    ],
)
def test_options_are_checked_at_once(options):
    with pytest.raises(ArgumentError):
        expose(performing(), **{"channel": "client", "trigger_events": [Start], **options})
