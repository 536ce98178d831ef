"""`GET /questions` and `POST /answer`, and that nothing else answers a question that has a role."""

from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
import pytest
import trio

from m4trix_trio import AgentNetwork, ArgumentError, Principal, ReplyTimeoutError, UnknownQuestionError, event, proxy
from m4trix_trio.http import expose
from m4trix_trio.transports import MemoryTransport
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import Answer, Ask, Done, Note, on, open_db

from .kit import Connection, by_header, eventually, served

MIA = Principal("mia", {"roles": ["managers"]})


@event("wish")
class Wish(msgspec.Struct):
    of: str | None = None
    count: int = 1
    either: bool = False


@event("verdict")
class Verdict(msgspec.Struct):
    """It is nowhere in the wiring."""

    n: int
    why: str = ""


@on(Wish)
async def asker(ctx):
    wish = ctx.payload
    questions = [ctx.ask(Ask(n), Verdict | Answer if wish.either else Verdict, of=wish.of) for n in range(wish.count)]
    ctx.emit(Note())
    answers = [await question.wait() for question in questions]
    ctx.emit(Done(sum(answer.payload.n for answer in answers)))


def asking(*others, name="wishes", **options):
    def wire(net):
        client = net.create_channel("client").proxy(proxy.sse())
        net.register_agent(asker).subscribe("main").publish_to(client)
        for each in others:
            net.register_agent(each).subscribe(client).publish_to("main")
        net.ends_on(Done)

    return AgentNetwork.setup(wire, name=name, ignore_warnings=WARNING_CODES, **options)


async def with_roles(request):
    managers = {"mia": MIA, "max": Principal("max", MIA.claims)}
    return managers.get(request.headers.get("authorization")) or await by_header(request)


@asynccontextmanager
async def desk(network=None, db=None, **options):
    """A client, with the plane as `client.plane`. With `db`, the plane recovers."""
    options |= {"auth": with_roles, "inbound_events": [Answer, Note]}
    app = expose(network or asking(), channel="client", trigger_events=[Wish], **options)
    stored = {"store": open_db(db), "recover": True} if db else {}
    async with app.open(**stored) as plane, served(app) as client, AsyncExitStack() as client.cleanups:
        client.plane = plane
        yield client


def user(name):
    return {"authorization": name}


async def wish(client, headers=None, **fields):
    """Start a run, and return its connection once it has asked. `id` is that of its first question."""
    connection = await Connection().open(client, msgspec.json.encode(fields), **headers or {})
    client.cleanups.push_async_callback(connection.drop)
    asked = next(frame for frame in await connection.until("event: note") if frame.get("event") == "ask")
    connection.id = msgspec.json.decode(asked["data"])["meta"]["correlationId"]
    return connection


async def listed(client, headers):
    return (await client.get("/questions", headers=headers)).json()["questions"]


async def answer(client, id, headers, payload=None, **more):
    response = await client.post("/answer", json={"id": id, "payload": payload or {"n": 7}, **more}, headers=headers)
    return response.status_code, response.json().get("issues") or response.json().get("error")


async def test_a_manager_can_answer_and_the_customer_cannot():
    async with desk() as client:
        run = await wish(client, user("ann"), of="managers", either=True)
        reply = {"name": "answer", "payload": {"n": 1}, "correlationId": run.id}
        refused = await client.post("/reply", json=reply, headers=user("ann") | run.ids)
        assert (refused.status_code, refused.json()) == (404, {"error": "question_not_found"})
        assert await answer(client, run.id, user("ann"), name="answer") == (404, "question_not_found")
        assert await listed(client, user("ann")) == []
        (question,) = await listed(client, user("mia"))
        assert question.pop("askedAt").endswith("Z")
        assert question == {
            "id": run.id,
            "name": "ask",
            "payload": {"n": 0},
            "expects": ["verdict", "answer"],
            "of": "managers",
            "principalId": "ann",
            "contextId": run.ids["x-context-id"],
            "runId": run.ids["x-run-id"],
        }
        assert await answer(client, run.id, user("mia"), name="verdict") == (202, None)
        assert '{"n":7}' in (await run.until("run.completed"))[-2]["data"]
        assert await answer(client, run.id, user("mia"), name="verdict") == (409, "question_closed")
        assert await answer(client, run.id, user("ann"), name="verdict") == (404, "question_not_found")


async def check_repeats(client):
    run, keyed = await wish(client, user("ann"), of="managers"), user("mia") | {"idempotency-key": "one"}
    assert [await answer(client, run.id, keyed) for _ in range(2)] == [(202, None)] * 2
    await run.until("run.completed")
    assert await answer(client, run.id, keyed) == (202, None)
    others = (keyed, {"n": 8}), (keyed | {"idempotency-key": "two"}, None), (keyed | user("max"), None)
    assert [await answer(client, run.id, *each) for each in others] == [(409, "question_closed")] * 3


async def test_a_repeat_of_the_accepted_answer_with_its_key_succeeds_and_no_other_does():
    async with desk() as client:
        await check_repeats(client)


async def test_a_sql_store_knows_a_repeat_of_the_accepted_answer(db):
    async with desk(db=db) as client:
        await check_repeats(client)


async def test_an_anonymous_client_has_only_its_own_contexts_questions_without_a_role():
    async with desk() as client:
        own, other, managers = await wish(client), await wish(client), await wish(client, of="managers")
        anns = await wish(client, user("ann"))
        assert [each["id"] for each in await listed(client, own.ids)] == [own.id]
        for run, ids in (other, own.ids), (managers, managers.ids), (anns, anns.ids), (own, own.ids | user("mia")):
            assert await answer(client, run.id, ids) == (404, "question_not_found")
        assert await listed(client, managers.ids) == await listed(client, anns.ids) == []
        assert (await client.get("/questions")).json()["issues"][0]["path"] == "contextId"
        assert (await answer(client, own.id, {}))[0] == 400
        assert await answer(client, own.id, {"x-context-id": "guessable"}) == (404, "context_not_found")
        assert managers.ids["x-context-id"] not in str(seen := await listed(client, user("mia")))
        assert [each["id"] for each in seen] == [managers.id]
        assert await answer(client, own.id, own.ids) == (202, None)


async def test_a_bad_answer_has_every_fault_named_and_leaves_the_question_open():
    async def paths(*arguments, **more):
        status, issues = await answer(client, *arguments, **more)
        assert status == 400
        return [issue["path"] for issue in issues]

    async with desk() as client:
        one, either = await wish(client, ann := user("ann")), await wish(client, ann, either=True)
        assert await paths(one.id, ann, {"n": "x", "why": 1}) == ["payload.n", "payload.why"]
        assert await paths(one.id, ann, '{"n": 1}') == await paths(one.id, ann, [1]) == ["payload"]
        assert await paths(one.id, ann, name="note") == await paths(either.id, ann) == ["name"]
        assert await paths(1, ann, name=2) == ["id", "name"]
        for id in "", "\0", "x" * 5000:
            assert await answer(client, id, ann) == (404, "question_not_found")
        for body in b"", b"[", b"\xff", b"{}":
            assert (await client.post("/answer", content=body, headers=ann)).status_code == 400
        reply = {"name": "note", "correlationId": one.id}
        assert (await client.post("/reply", json=reply, headers=ann | one.ids)).json()["issues"][0]["path"] == "name"
        reply = {"name": "answer", "correlationId": either.id}
        assert (await client.post("/reply", json=reply, headers=ann | either.ids)).status_code == 202
        assert await answer(client, one.id, ann) == (202, None)


async def test_both_routes_keep_the_rules_for_auth_origin_method_and_size():
    async with desk(asking(max_event_bytes=2000)) as client:
        for method, path, other in ("GET", "/questions", "POST"), ("POST", "/answer", "GET"):
            for headers in user("mallory"), user("mia") | {"origin": "https://elsewhere.example"}:
                assert (await client.request(method, path, headers=headers)).status_code == 403
            assert (await client.request(other, path)).status_code == 405
        assert await answer(client, "q", user("mia"), {"why": "x" * 2000}) == (413, "payload_too_large")
        assert (await client.get("/questions", headers=user("mia"))).headers["cache-control"] == "no-store"


async def test_paging_misses_nothing_while_questions_are_answered(db):
    async with desk(db=db) as client:
        run, pages, after = await wish(client, of="managers", count=6), [], ""
        while after is not None:
            page = (await client.get("/questions", params={"limit": 2, "after": after}, headers=user("mia"))).json()
            pages.append([each["payload"]["n"] for each in page["questions"]])
            for each in page["questions"]:
                assert await answer(client, each["id"], user("mia")) == (202, None)
            after = page["next"]
        assert pages == [[0, 1], [2, 3], [4, 5]]
        await run.until('{"n":42}')
        for name, value in (
            ("limit", "0"),
            ("limit", "x"),
            ("after", "x"),
            ("after", "9" * 30 + ".q"),
            ("after", "1.\0"),
        ):
            refused = await client.get("/questions", params={name: value}, headers=user("mia"))
            assert refused.json()["issues"][0]["path"] == name


async def test_a_run_that_has_asked_is_not_cancelled_for_lack_of_a_reader():
    async with desk(reconnect_window=0) as client:
        run = await wish(client)
        await run.drop()
        await eventually(lambda: not client.plane.statistics().subscribers)
        await trio.sleep(0.05)
        assert await answer(client, run.id, run.ids) == (202, None)
        handle = await client.plane.attach(run.ids["x-run-id"], context_id=run.ids["x-context-id"])
        assert (await handle.wait()).result(Done) == Done(7)


@on(Ask)
async def meddler(ctx):
    """Its events inherit the question's correlation id, and so does the record of its failure."""
    ctx.emit(Answer(666))
    raise ValueError("meddled")


async def test_no_event_with_its_id_answers_a_question_that_has_a_role_even_after_a_restart(tmp_path):
    network, where = asking(meddler, on_agent_error="continue"), {"context_id": "c", "principal": MIA}
    async with network.run(store=open_db(str(tmp_path / "db")), recover=True) as plane:
        run = await plane.start(Wish("managers", either=True), **where)
        async with run.events() as events:
            async for each in events:
                if each.name == "ask":
                    asked = each
                elif each.name == "answer":
                    break
        id = asked.meta.correlation_id
        assert each.meta.correlation_id == id
        bridge = plane.bridge("client", inbound_events=[Answer])
        for attempt in (
            lambda: run.reply(asked, Answer(1)),
            lambda: run.publish(Answer(1), correlation_id=id),
            lambda: plane.publish(Answer(1), run_id=run.id, correlation_id=id, **where),
            lambda: bridge.publish(run, {"name": "answer", "correlationId": id}),
            lambda: bridge.answer({"id": id, "name": "answer"}, principal=None, context_id="c"),
        ):
            with pytest.raises(UnknownQuestionError):
                await attempt()
        with pytest.raises(ReplyTimeoutError):
            await run.publish_and_await(Answer(1), Done, timeout=0.05)
        with pytest.raises(ArgumentError, match="anonymous"):
            await bridge.questions(principal=None)
    async with network.run(store=open_db(str(tmp_path / "db")), recover=True) as plane:
        run = await plane.attach(run.id, **where)
        await run.publish(Note())  # which loads it
        await plane.answer(id, Verdict(7), MIA)
        assert (await run.wait()).result(Done) == Done(7)


@pytest.mark.parametrize("sender_checks", [True, False], ids=["this release", "one that knows no questions"])
async def test_a_publish_from_another_plane_does_not_answer_a_question_that_has_a_role(
    tmp_path, monkeypatch, sender_checks
):
    if not sender_checks:
        monkeypatch.setattr("m4trix_trio.runtime.handles.locator.is_question_id", lambda id: False)
    network, db, transport = asking(), str(tmp_path / "db"), MemoryTransport()
    async with (
        network.run(store=open_db(db), transport=transport) as owner,
        network.run(store=open_db(db), transport=transport) as other,
    ):
        run = await owner.start(Wish("managers", either=True), context_id="c")
        async with run.events() as events:
            while (asked := await anext(events)).name != "ask":
                pass
        with pytest.raises(UnknownQuestionError):
            await other.publish(Answer(1), run_id=run.id, context_id="c", correlation_id=asked.meta.correlation_id)
        await other.answer(asked.meta.correlation_id, Answer(7), MIA)
        assert (await run.wait()).result(Done) == Done(7)


async def test_expose_takes_unload_after(tmp_path):
    options = {"channel": "client", "trigger_events": [Wish]}
    async with desk(db=str(tmp_path / "db"), unload_after=0) as client:
        plane = client.plane
        run = await wish(client)
        await eventually(lambda: not plane.statistics().active_runs)
        assert await answer(client, run.id, run.ids) == (202, None)
        await run.until("run.completed")
        for wrong in {"unload_after": -1}, {"unload_after": 1, "plane": plane}:
            with pytest.raises(ArgumentError, match="unload_after"):
                expose(asking(), **options, **wrong)
