"""`@ag-ui/client` under Node, against `m4trix serve`. Node finds the package by NODE_PATH."""

import json
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.http.test_processes import server
from tests.kit import needs_program
from tests.test_examples import ENVIRONMENT


@pytest.fixture(scope="module")
def node():
    program = needs_program("node")
    if subprocess.run([program, "-e", "require.resolve('@ag-ui/client')"], capture_output=True).returncode:
        needs_program("@ag-ui/client")
    command = program, Path(__file__).with_name("client.mjs")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


class Chat:
    """One thread of the client."""

    def __init__(self, node, port):
        self.node, self.port, self.is_new = node, port, True

    def turn(self, say=None, **options):
        order = {"url": f"http://127.0.0.1:{self.port}/", "isNew": self.is_new, "say": say, **options}
        self.is_new = False
        print(json.dumps(order), file=self.node.stdin, flush=True)
        turn = SimpleNamespace(**{"result": None, "error": None} | json.loads(self.node.stdout.readline()))
        assert turn.warnings == []
        turn.said = [(each["role"], each.get("content")) for each in turn.messages]
        return turn


@contextmanager
def serving(*options):
    with server("-m", "m4trix_trio.cli", "serve", "tests.http.ag_ui.shop:app", "--port", 0, *options) as started:
        yield started


@pytest.fixture(scope="module")
def port(node):
    with serving() as (_, port):
        yield port


@pytest.fixture
def chat(node, port):
    return Chat(node, port)


def approving(*interrupts, approved=True):
    return [{"interruptId": each["id"], "status": "resolved", "payload": {"approved": approved}} for each in interrupts]


def test_text_streams_and_the_thread_goes_on_with_a_file(chat):
    first = chat.turn("hello")
    assert [each["delta"] for each in first.events if "delta" in each] == ["Well, ", "turn 1"]
    source = {"type": "data", "value": "YWJj", "mimeType": "image/png"}
    second = chat.turn([{"type": "image", "source": source, "metadata": {"filename": "a.png"}}])
    assert second.said[1::2] == [("assistant", "Well, turn 1"), ("assistant", "Well, turn 2 a.png=abc")]


def test_calls_with_one_id_from_the_model_each_get_their_own_result(chat):
    _, step, *results, answer = chat.turn("photo a lost").messages
    by_call = {each["toolCallId"]: each for each in results}
    found, lost = (by_call[call["id"]] for call in step["toolCalls"])
    assert (step["content"], step["toolCalls"][0]["function"]["arguments"]) == ("Well, ", '{"order": "a"}')
    assert found["content"][1]["source"] == {"type": "data", "value": "cG5n", "mimeType": "image/png"}
    assert ("No such order." in lost["content"], lost["metadata"]) == (True, {"ok": False})
    assert answer["content"].startswith("Done: ")


def test_an_answer_that_was_cut_off_says_so(chat):
    turn = chat.turn("ramble")
    assert (turn.result["truncated"], turn.messages[-1]["metadata"]) == (True, {"truncated": True})


def test_a_failure_is_a_run_error_and_the_thread_goes_on(chat):
    end = chat.turn("fail").events[-1]
    assert (end["type"], end["message"]) == ("RUN_ERROR", "The model is down.")
    assert chat.turn("hello").result["text"].startswith("Well, turn")


def test_stopping_an_answer_frees_the_thread_and_keeps_what_was_said(chat):
    chat.turn("hang", stopAtText=True)
    assert chat.turn("hello").result["text"] == "Well, turn 2"


def test_two_questions_are_one_interrupt_and_a_bad_answer_can_be_corrected(chat):
    a, b = sorted(chat.turn("refund a b").interrupts, key=lambda each: each["message"])
    refused = chat.turn(resume=approving(a) + approving(b, approved="perhaps"))
    assert [each["path"] for each in refused.error["issues"]] == ["resume[1].payload.approved"]
    turn = chat.turn(resume=approving(a) + approving(b, approved=False))
    assert (turn.said[-1], turn.interrupts) == (("assistant", "Done: a refunded, b refused"), [])
    assert [role for role, _ in turn.said] == ["user", "assistant", "tool", "tool", "assistant"]


def test_a_new_message_can_come_with_giving_up_on_a_question(chat):
    (interrupt,) = chat.turn("refund a").interrupts
    turn = chat.turn("hello", resume=[{"interruptId": interrupt["id"], "status": "cancelled"}])
    assert turn.said[2:] == [
        ("tool", "The call was interrupted, so its outcome is unknown."),
        ("user", "hello"),
        ("assistant", "Well, turn 2"),
    ]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_question_is_answered_after_a_restart(node, tmp_path, how):
    options = "--db", tmp_path / "db", "--recover", "--lease", 1
    with serving(*options) as (process, port):
        chat = Chat(node, port)
        asked = chat.turn("refund a")
        process.send_signal(how)
        process.wait(30)
    (interrupt,) = asked.interrupts
    assert (interrupt["message"], interrupt["toolCallId"]) == ("Refund a?", asked.messages[1]["toolCalls"][0]["id"])
    assert interrupt["responseSchema"]["required"] == ["approved"]
    with serving(*options) as (_, chat.port):
        assert chat.turn(resume=approving(interrupt)).said == [
            ("user", "refund a"),
            ("assistant", "Well, "),
            ("tool", "a refunded"),
            ("assistant", "Done: a refunded"),
        ]
        assert chat.turn("hello").result["text"] == "Well, turn 2"


def test_an_answer_that_a_stop_of_the_server_cut_off_is_replaced_when_the_request_is_sent_again(
    node, tmp_path, monkeypatch
):
    options = "--db", tmp_path / "db", "--recover", "--grace", 1
    with serving(*options) as (process, port):
        chat = Chat(node, port)
        cut_off = chat.turn("hang", runId="r", signalAtText={"text": "let me think", "pid": process.pid})
        process.wait(30)
    assert (cut_off.said[-1][1], cut_off.events[-1]["type"]) == ("Well, let me think", "RUN_ERROR")
    monkeypatch.setitem(ENVIRONMENT, "RESTARTED", "1")
    with serving(*options) as (_, chat.port):
        assert chat.turn(runId="r").said == [("user", "hang"), ("assistant", "Well, turn 1")]
