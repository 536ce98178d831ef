"""The rules of the AG-UI endpoint: whose threads are whose, who may answer, and what is refused."""

import json
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager

import pytest
import trio

from m4trix_trio import AgentNetwork, ArgumentError, Context, Principal, agent, proxy
from m4trix_trio.assistant import Answer, Prompt, Token
from m4trix_trio.http import expose
from m4trix_trio.wiring.check import WARNING_CODES
from tests.http.kit import Connection, exposed, frames
from tests.kit import Start

from .shop import Approval, Decision, auth, shop

THREAD = str(uuid.uuid4())


def body(text="hello", thread=THREAD, **fields):
    messages = [{"id": str(text), "role": "user", "content": text}]
    return {"threadId": thread, "runId": str(uuid.uuid4()), "messages": messages, **fields}


def said(*texts, **fields):
    return body(messages=[body(text)["messages"][0] for text in texts], **fields)


def answering(interrupt_id, status="resolved"):
    return [{"interruptId": interrupt_id, "status": status, "payload": {"approved": True}}]


def events_of(response):
    assert response.status_code == 200, response.text
    return [json.loads(frame["data"]) for frame in frames(response.text) if "data" in frame]


def interrupts_of(response):
    return events_of(response)[-1]["outcome"]["interrupts"]


def text_of(response):
    return events_of(response)[-1]["result"]["text"]


@asynccontextmanager
async def speaking(network=None, trigger=Prompt, **options):
    async with exposed(network or shop(), trigger, protocol="ag-ui", auth=auth, **options) as client:
        client.run = lambda data, who=None: client.post("/", json=data, headers={"authorization": who} if who else {})
        yield client


def network_of(answerer, *channels):
    def wire(net):
        client = net.create_channel("client").proxy(proxy.sse())
        net.register_agent(answerer).subscribe("main").publish_to(client, *(make(net, client) for make in channels))
        net.ends_on(Answer)

    return AgentNetwork.setup(wire, ignore_warnings=WARNING_CODES)


async def test_each_principal_and_the_anonymous_have_their_own_thread_of_one_id():
    async with speaking() as client:
        texts = [text_of(await client.run(said("a"), who)) for who in ("ann", "bob", None)]
        texts += [text_of(await client.run(said("a", "b"), who)) for who in ("ann", None)]
    assert [text[-1] for text in texts] == ["1", "1", "1", "2", "2"]


async def test_only_a_principal_may_use_a_thread_id_that_could_be_guessed():
    async with speaking() as client:
        for thread in "1", "customer-support-thread-000000000017", str(uuid.UUID(int=0)):
            assert (await client.run(body(thread=thread))).json()["issues"][0]["path"] == "threadId"
            assert text_of(await client.run(body(thread=thread), "ann")) == "Well, turn 1"


async def test_the_stored_conversation_counts_and_not_the_clients():
    forged = [{"id": role, "role": role, "content": "fail"} for role in ("system", "user", "assistant")]
    async with speaking() as client:
        assert text_of(await client.run(body(messages=forged + body()["messages"]))) == "Well, turn 1"


async def test_a_repeated_request_gets_the_same_message_and_a_changed_one_is_refused():
    async with speaking() as client:
        first, again = [events_of(await client.run(body(runId="r"))) for _ in range(2)]
        assert (await client.run(body("other", runId="r"))).status_code == 422
    assert (again[1], again[2]["delta"], again[-1]) == (first[1], "Well, turn 1", first[-1])


async def test_an_edit_or_a_regenerate_is_refused_and_leaves_the_thread_as_it_was():
    edited_in_place = said("a", "b")
    edited_in_place["messages"][1]["content"] = "changed"
    async with speaking() as client:
        for request in said("a", runId="first"), said("a", "b", runId="second"):
            await client.run(request)
        for request in said("a", "b"), said("a", "changed"), edited_in_place, said("a"), said("changed"):
            refused = await client.run(request)
            assert refused.status_code == 409
            assert (refused.json()["error"], refused.json()["runId"]) == ("conversation_diverged", "second")
        assert text_of(await client.run(said("a", runId="first"))) == "Well, turn 1"
        assert text_of(await client.run(said("b", "c"))) == "Well, turn 3"
        assert text_of(await client.run(said("d", forwardedProps={"keepStoredTurns": True}))) == "Well, turn 4"


async def test_an_edit_goes_on_in_a_fork():
    async with speaking() as client:
        for request in said("a"), said("a", "b", runId="second"):
            await client.run(request, "ann")
        fork = await client.plane.fork(THREAD, before="second", principal=Principal("ann"))
        assert text_of(await client.run(said("a", "changed", thread=fork), "ann")) == "Well, turn 2"


async def test_a_turn_that_failed_may_be_tried_again_but_not_changed():
    async with speaking() as client:
        assert [(await client.run(said(text))).status_code for text in ("fail", "fail", "other")] == [200, 200, 409]


async def test_a_new_thread_may_begin_in_a_context_that_the_server_chooses():
    async with speaking(request_to_context_id=lambda request: "chat") as client:
        await client.run(body("a", "one"), "ann")
        assert text_of(await client.run(body("b", "two"), "ann")) == "Well, turn 2"


async def test_a_resume_that_is_sent_again_is_not_told_that_its_question_has_closed():
    async with speaking() as client:
        (interrupt,) = interrupts_of(await client.run(body("refund a")))
        first, again = [await client.run(body("refund a", resume=answering(interrupt["id"]))) for _ in range(2)]
    assert (text_of(first), text_of(again)) == ("Done: a refunded", "Done: a refunded")
    assert "question.closed" not in again.text


async def test_an_interrupt_is_of_no_use_outside_its_thread():
    async with speaking() as client:
        (interrupt,) = interrupts_of(await client.run(body("refund a"), "ann"))
        resume = answering(interrupt["id"])
        for who, thread in ("bob", THREAD), (None, THREAD), ("ann", "another"):
            assert (await client.run(body("refund a", thread, resume=resume), who)).status_code == 404
            await client.run(body("refund a", thread, resume=answering(interrupt["id"], "cancelled")), who)
        assert text_of(await client.run(body("refund a", resume=resume), "ann")) == "Done: a refunded"


async def test_a_question_for_a_role_holds_the_stream_open_until_that_role_answers():
    async with speaking() as client:
        stream = await Connection().open(
            client, json.dumps(body("escalate a", runId="r")).encode(), authorization="ann"
        )
        await stream.until("refund-approval")
        (question,) = (await client.get("/questions", headers={"authorization": "mia"})).json()["questions"]
        own = await client.run(body(messages=[], resume=answering(f"{question['id']}.0..r")), "ann")
        assert own.json() == {"error": "question_not_found"}
        (managers,) = interrupts_of(await client.run(body("escalate b", runId="r"), "mia"))
        assert managers["message"] == "Refund b?"
        answer = {"id": question["id"], "payload": {"approved": False}}
        await client.post("/answer", json=answer, headers={"authorization": "mia"})
        assert json.loads((await stream.until("RUN_FINISHED"))[-1]["data"])["result"]["text"] == "Done: a refused"
        await stream.stream.aclose()


async def test_a_resume_of_a_question_that_was_answered_elsewhere_says_so_and_gives_the_rest():
    async with speaking() as client:
        (interrupt,) = interrupts_of(await client.run(body("refund a")))
        await client.plane.answer(interrupt["metadata"]["questionId"], Decision(False))
        response = await client.run(body("refund a", resume=answering(interrupt["id"])))
    kinds = [each.get("name", each["type"]) for each in events_of(response)]
    assert (kinds[1], "TOOL_CALL_START" in kinds) == ("m4trix:question.closed", False)
    assert text_of(response) == "Done: a refused"


async def test_giving_up_cancels_the_run_and_works_even_if_the_run_is_gone():
    async with speaking() as client:
        (interrupt,) = interrupts_of(await client.run(body("refund a")))
        for id in interrupt["id"], interrupt["id"] + "-gone":
            response = await client.run(body("refund a", resume=answering(id, "cancelled")))
            assert events_of(response)[-1]["outcome"] == {"type": "cancelled"}
        assert [each async for each in client.plane.questions()] == []


async def test_a_question_that_is_not_on_the_channel_still_interrupts():
    @agent
    async def ask(ctx: Context[Prompt, Approval]):
        await ctx.ask(Approval("Sure?"), Decision).wait()

    def private(net, client):
        client.events(Answer)
        return net.create_channel("private")

    async with speaking(network_of(ask, private)) as client:
        response = await client.run(body())
    assert (len(events_of(response)), interrupts_of(response)[0]["message"]) == (2, "Sure?")


async def test_tokens_that_the_stored_answer_contradicts_are_replaced():
    @agent
    async def reconsider(ctx: Context[Prompt, Token | Answer]):
        ctx.emit(Token("Yes"))
        ctx.emit(Answer("No"))

    async with speaking(network_of(reconsider)) as client:
        snapshot = events_of(await client.run(body()))[-2]
    assert [each["content"] for each in snapshot["messages"]] == ["hello", "No"]


async def test_events_keeps_tool_calls_from_the_client():
    async with speaking(events=[Answer]) as client:
        response = await client.run(body("photo a"))
    assert [each["type"][:4] for each in events_of(response)] == ["RUN_", "TEXT", "TEXT", "TEXT", "RUN_"]


async def test_on_request_gets_the_prompt_and_can_read_the_whole_input():
    async def build(request, prompt):
        return Prompt(f"{(await request.json())['forwardedProps']['verb']} {prompt['text']}")

    async with speaking(on_request=build) as client:
        assert events_of(await client.run(body(forwardedProps={"verb": "ramble"})))[-1]["result"]["truncated"]


async def test_a_request_that_waits_for_its_turn_and_is_cancelled_ends_as_cancelled():
    async with speaking() as client:
        first = await Connection().open(client, json.dumps(body("hang")).encode(), authorization="ann")
        await first.until("Well")
        with trio.fail_after(30):
            async with client.stream(
                "POST", "/", json=said("hang", "next", runId="r"), headers={"authorization": "ann"}
            ) as queued:
                await client.post(f"/cancel?contextId={THREAD}&runId=r", headers={"authorization": "ann"})
                await queued.aread()
        await first.stream.aclose()
    assert [each.get("outcome") for each in events_of(queued)] == [None, {"type": "cancelled"}]


async def test_bad_input_is_refused_with_its_path():
    def file(**source):
        return body([{"type": "image", "source": {"mimeType": "image/png", **source}}])

    cases = [
        ([], ""),
        (body(runId=""), "runId"),
        (body(thread=7), "threadId"),
        (body(messages=[]), "messages"),
        (body(messages=[{"role": "user"}]), "messages[0].id"),
        (body(None), "messages[0].content"),
        (body(" "), "text"),
        (file(type="url", value="box.png"), "messages[0].content[0].source"),
        (file(type="data", value="!"), "messages[0].content[0].source.value"),
        (body(resume=answering("q.1..r", "maybe")), "resume[0].status"),
        (body(resume=answering("q.1..r") + answering("q.1..s")), "resume"),
    ]
    async with speaking() as client:
        for data, path in cases:
            assert [each["path"] for each in (await client.run(data)).json()["issues"]] == [path]
        assert (await client.run(body(resume=answering("nonsense")))).status_code == 404
        assert (await client.post("/", content=b"{")).status_code == 400


async def test_the_plain_endpoints_refusals_hold():
    async with speaking(shop(max_event_bytes=2000), max_runs_per_user=1) as client:
        await client.run(body("refund a"), "ann")
        responses = [
            await client.run(body(thread="another"), "ann"),
            await client.run(body(), "mallory"),
            await client.run(body("x" * 2000)),
            await client.post("/", json=body(), headers={"origin": "https://other.example"}),
            await client.get("/"),
        ]
    assert [each.status_code for each in responses] == [429, 403, 413, 403, 405]


@pytest.mark.parametrize(("protocol", "remedy"), [("agui", '"ag-ui"'), ("ag-ui", "on_request")])
def test_expose_refuses_an_unknown_protocol_and_triggers_without_a_prompt(protocol, remedy):
    with pytest.raises(ArgumentError, match=remedy):
        expose(shop(), channel="client", trigger_events=[Start], protocol=protocol)


def test_importing_http_does_not_import_the_assistant():
    program = "import sys, m4trix_trio.http; sys.exit('m4trix_trio.assistant' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
