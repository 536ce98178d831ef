"""The command, as a process."""

import json
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from html.parser import HTMLParser

import pytest
import trio

from m4trix_trio import Principal
from m4trix_trio.stores import open_sqlite_store
from tests.assistant.provider import provider
from tests.browser import chromium
from tests.kit import Start, finisher, network_of
from tests.test_examples import ENVIRONMENT, ROOT

SCRIPT = ["--script", "examples/script.json"]
NASTY = "\x1b[2J\x9b</script><!-- <img src=x onerror=\"document.title='hacked'\">"


@pytest.fixture
def m4trix(tmp_path):
    def popen(*arguments, **variables):
        environment = {
            name: value for name, value in ENVIRONMENT.items() if not name.startswith(("OPENAI", "ANTHROPIC"))
        }
        environment |= {"M4TRIX_DB": str(call.db), **variables}
        command = [sys.executable, "-m", "m4trix_trio.cli", *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def call(*arguments, **variables):
        with popen(*arguments, **variables) as process:
            return *process.communicate(timeout=120), process.returncode

    def started(*arguments):
        return re.match(r"session: (\w+)\n", call("start", *arguments)[1])[1]

    call.db, call.popen, call.started = tmp_path / "sessions.db", popen, started
    return call


def stored(m4trix, session_id):
    return [json.loads(line) for line in m4trix("inspect", session_id, "--json")[0].splitlines()]


def test_a_session_is_started_resumed_listed_inspected_and_deleted(m4trix):
    out, err, status = m4trix("start", "How long is 'hello'?", *SCRIPT)
    first, *tool_lines = err.splitlines()
    session_id = first.removeprefix("session: ")
    assert (out, status) == ('"hello" has 5 characters.\n', 0)
    assert tool_lines == [
        'tool: text_stats {"text": "hello"}',
        'result: text_stats {"characters":5,"words":1,"uppercase":"HELLO"}',
    ]
    with provider({"texts": ["You asked ", "about hello."]}) as server:
        out, err, _ = m4trix("resume", session_id, "What happened?", "--base-url", server.url, ANTHROPIC_API_KEY="key")
    assert (out, err.splitlines()[-1]) == ("You asked about hello.\n", "usage: 10 in, 5 out, 15 tokens in all")
    assert [message["role"] for message in server.requests[0]["messages"]] == ["user", "assistant"] * 2 + ["user"]
    before = m4trix.db.read_bytes()
    assert re.fullmatch(rf"{session_id}  [\d :-]+  How long is 'hello'\?\n", m4trix("sessions")[0])
    names = [event["name"] for event in stored(m4trix, session_id)]
    assert names[:5] == ["prompt", "tool-calls", "tool-reply", "tools-done", "answer"]
    assert [line.split()[4] for line in m4trix("inspect", session_id)[0].splitlines()] == names
    assert (m4trix.db.read_bytes(), list(m4trix.db.parent.iterdir())) == (before, [m4trix.db])
    assert m4trix("delete", session_id) == m4trix("sessions") == ("", "", 0)
    assert b"hello" not in m4trix.db.read_bytes()
    assert "no session" in m4trix("resume", session_id, "Hello?", *SCRIPT)[1]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["start", "Hello."], "Set OPENAI_API_KEY or ANTHROPIC_API_KEY"),
        (["start", " ", *SCRIPT], "blank"),
        (["start", "Hello.", "--script", "README.md"], "not valid JSON"),
        (["start", "Hello.", "--db", "README.md", *SCRIPT], "no SQLite database"),
        (["resume", "nope", "Hello.", *SCRIPT], "no session 'nope'"),
        (["inspect", "nope"], "no session 'nope'"),
        (["delete", "nope"], "no session 'nope'"),
        (["check", "nowhere:network"], "cannot be imported"),
        (["graph", "json:loads"], "has the type function, and is neither a network"),
    ],
)
def test_a_mistake_gives_one_line_and_makes_no_file(m4trix, arguments, says):
    out, err, status = m4trix(*arguments)
    assert (out, len(err.splitlines()), says in err, status, m4trix.db.exists()) == ("", 1, True, 1, False)


def test_ctrl_c_stores_the_end_and_the_session_can_be_resumed(m4trix):
    with provider({"texts": ["Half"], "then": "stall"}) as server:
        with m4trix.popen("start", "Go on.", "--base-url", server.url) as process:
            session_id = process.stderr.readline().split()[1]
            assert process.stdout.read(4) == "Half"
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), [line.split()[0] for line in process.stderr]) == (130, ["usage:"])
    assert [event["name"] for event in stored(m4trix, session_id)] == ["prompt", "answer", "m4trix:run.cancelled"]
    assert m4trix("resume", session_id, "Again.", *SCRIPT)[2] == 0


def test_the_page_cannot_replace_a_part_of_the_database(m4trix):
    process = m4trix.popen("inspect", "any", "--html", f"{m4trix.db}-wal")
    assert ("names the database" in process.communicate()[1], process.returncode) == (True, 1)


def test_a_signal_ends_the_run_while_nobody_reads_the_answer(m4trix, tmp_path):
    (script := tmp_path / "long.json").write_text(json.dumps([{"type": "text", "text": ("w" * 999 + " ") * 1000}]))
    with m4trix.popen("start", "hi", "--script", script) as process:
        session_id = process.stderr.readline().split()[1]
        process.stdout.read(1)
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 143
    assert stored(m4trix, session_id)[-1]["name"].startswith("m4trix:run.")


def test_a_fenced_writer_gives_one_line(m4trix):
    """A second command opens the session in mid-turn, waits for that turn, and finds that the session has moved on."""
    with provider({"texts": ["Half"], "then": "pause"}) as server:
        with m4trix.popen("start", "Go on.", "--base-url", server.url) as process:
            session_id = process.stderr.readline().split()[1]
            assert process.stdout.read(4) == "Half"
            with m4trix.popen("resume", session_id, "Me too.", *SCRIPT) as second:
                opened = second.stderr.readline()
                server.go_on.set()
                errors = second.stderr.read().splitlines()
            process.communicate(timeout=120)
    assert (opened, process.returncode, second.returncode) == (f"session: {session_id}\n", 0, 1)
    assert (len(errors), "Another command" in errors[0]) == (1, True)


def test_a_401_does_not_show_the_key(m4trix):
    with provider(401) as server:
        _, err, status = m4trix("start", "Hello.", "--base-url", server.url, OPENAI_API_KEY="sk-hunter2")
    assert (status, err.splitlines()[1:]) == (
        1,
        ["m4trix: The model's server answered with status 401. Check the API key."],
    )


@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "ANTHROPIC_API_KEY"])
def test_a_403_shows_what_the_provider_said_but_not_the_key(m4trix, variable):
    with provider(403) as server:
        _, err, status = m4trix("start", "Hello.", "--base-url", server.url, **{variable: "sk-hunter2"})
    (line,) = err.splitlines()[1:]
    assert (status, "status 403" in line, "Incorrect key: [key]" in line, "hunter2" in err) == (1, True, True, False)


@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "ANTHROPIC_API_KEY"])
def test_a_tool_call_that_the_output_limit_cut_fails_the_turn_and_is_not_run(m4trix, variable):
    with provider({"calls": [("text_stats", '{"text": "hel')], "at_limit": True}, {"texts": ["Done."]}) as server:
        out, err, status = m4trix("start", "Hello.", "--base-url", server.url, **{variable: "key"})
    assert (out, status, "output limit inside a tool call" in err.splitlines()[-1]) == ("", 1, True)
    assert [event["name"] for event in stored(m4trix, err.split()[1])] == ["prompt", "m4trix:run.failed"]


def store_runs_of_another_network(path, *context_ids):
    async def main():
        async with open_sqlite_store(path) as store, network_of(finisher, store=store).run() as plane:
            for context_id in context_ids:
                await plane.execute(Start(), context_id=context_id)

    trio.run(main)


def test_resume_refuses_the_context_of_another_network_and_leaves_it_alone(m4trix):
    store_runs_of_another_network(m4trix.db, "theirs")
    before = stored(m4trix, "theirs")
    refusal = "m4trix: Session 'theirs' belongs to another network, not to the assistant.\n"
    assert m4trix("resume", "theirs", "Hello.", *SCRIPT) == ("", refusal, 1)
    assert stored(m4trix, "theirs") == before


@pytest.mark.parametrize("body", ["'{'", "json_set(CAST(body AS TEXT), '$.meta.ts', 1000000000000000000)"])
def test_a_session_that_cannot_be_read_is_named_and_the_others_are_listed(m4trix, body):
    store_runs_of_another_network(m4trix.db, "a", "b", "c")
    with closing(sqlite3.connect(m4trix.db)) as db, db:
        db.execute(f"UPDATE events SET body = {body} WHERE context = (SELECT id FROM contexts WHERE context_id = 'b')")
    out, err, status = m4trix("sessions")
    assert [line.split()[0] for line in out.splitlines()] == ["c", "a"]
    assert (status, len(err.splitlines()), "not listed: 'b'." in err) == (1, 1, True)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append([tag, dict(attributes).get("class"), ""])

    def handle_data(self, data):
        if self.elements:
            self.elements[-1][2] += data

    def texts(self, tag, name=None):
        return [text.strip() for each, class_name, text in self.elements if each == tag and name in (None, class_name)]


def test_stored_text_stays_text_in_the_terminal_and_in_the_page(m4trix, tmp_path):
    with provider({"calls": [("text_stats", json.dumps({"text": NASTY}))]}, {"texts": [NASTY]}) as server:
        out, err, _ = m4trix("start", NASTY, "--base-url", server.url)
    session_id = err.split()[1]
    shown = (
        out
        + err
        + "".join(
            m4trix(*arguments)[0]
            for arguments in [("sessions",), ("inspect", session_id), ("inspect", session_id, "--json")]
        )
    )
    assert (re.search("[\x1b\x9b]", shown), stored(m4trix, session_id)[0]["payload"]["text"]) == (None, NASTY)

    html = tmp_path / "page.html"
    assert m4trix("inspect", session_id, "--html", html) == ("", "", 0)
    page = Page(chromium(tmp_path, "--dump-dom", html.as_uri()))
    assert (page.texts("title")[0].split()[0], page.texts("img")) == ("Run", [])
    assert page.texts("button", "lane") == ["outside", "model"]
    assert page.texts("span", "string")[0].startswith(f'"{NASTY}"')


def test_check_and_graph(m4trix, tmp_path):
    program = "from tests.kit import *\nnetwork = AgentNetwork.setup(lambda net: {})"
    (tmp_path / "smelly.py").write_text(program.format("net.ends_on(Done)"))
    (tmp_path / "broken.py").write_text(program.format("[net.register_agent(finisher) for _ in 'ab']"))
    assert m4trix("check", "examples.research:network") == ("The wiring is sound.\n", "", 0)
    for module, start, status in (
        ("smelly", "warning [terminal-event-not-emitted]", 0),
        ("broken", "error [duplicate", 1),
    ):
        out, *rest = m4trix("check", f"{tmp_path / module}.py:network")
        assert (out.startswith(start), rest) == (True, ["", status])
    assert m4trix("graph", "examples.research:network")[0].startswith("flowchart LR\n")


def test_check_and_graph_take_what_serve_takes(m4trix, tmp_path):
    (tmp_path / "site_app.py").write_text("""
from starlette.applications import Starlette
from starlette.routing import Mount
from m4trix_trio.assistant import Prompt, ScriptedModel, assistant_network
from m4trix_trio.http import expose

sales, support = (assistant_network(ScriptedModel([]), name=name) for name in ("sales", "support"))
app, again, other = (expose(each, channel="client", trigger_events=[Prompt]) for each in (sales, sales, support))
site = Starlette(routes=[Mount("/a", app), Mount("/b", again), Mount("/c", other)])
""")
    module, sound = tmp_path / "site_app.py", "The wiring is sound.\n"
    assert m4trix("check", f"{module}:app") == (sound, "", 0)
    assert m4trix("check", f"{module}:site") == (f"Network sales:\n{sound}Network support:\n{sound}", "", 0)
    diagram = m4trix("graph", f"{module}:sales")[0]
    assert m4trix("graph", f"{module}:app") == (diagram, "", 0)
    assert m4trix("graph", f"{module}:site") == (f"{diagram}\n{diagram}", "", 0)


def test_an_empty_list_says_where_the_sessions_are_and_a_page_that_cannot_be_written_is_named(m4trix, tmp_path):
    async def fill():
        async with open_sqlite_store(m4trix.db) as store, network_of(finisher, store=store).run() as plane:
            await plane.execute(Start(), context_id="chat", principal=Principal("ada"))

    trio.run(fill)
    out, err, status = m4trix("sessions")
    assert (out, status, "'ada'" in err, "--principal ID" in err) == ("", 0, True, True)
    page = tmp_path / "missing" / "page.html"
    _, err, status = m4trix("inspect", "chat", "--principal", "ada", "--html", page)
    assert (err, status) == (f"m4trix: --html cannot write {page}: No such file or directory.\n", 1)
