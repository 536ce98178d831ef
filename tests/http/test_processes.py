"""`m4trix serve` and the examples, as processes."""

import json
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import pytest

from m4trix_trio import AgentNetwork, Context, agent, proxy
from m4trix_trio.assistant import Answer, Prompt, Token
from m4trix_trio.http import expose
from tests.kit import Bag, Work
from tests.test_examples import ENVIRONMENT, ROOT

from .kit import events_in, performing


@agent
async def shouter(ctx: Context[Prompt, Token | Answer]):
    ctx.emit(Token(ctx.payload.text))
    ctx.emit(Answer(ctx.payload.text.upper()))


def wire(net):
    net.register_agent(shouter).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))
    net.ends_on(Answer)


shouting = AgentNetwork.setup(wire)
app = expose(performing(), channel="client", trigger_events=[Work, Bag])


@contextmanager
def server(*arguments):
    """The process, and the port that its first line names."""
    environment = {name: value for name, value in ENVIRONMENT.items() if not name.endswith("_API_KEY")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, **pipes) as process:
        try:
            yield process, int(re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())[1])
        finally:
            process.kill()


def test_serve_exposes_a_bare_network_on_sqlite(tmp_path):
    with server("-m", "m4trix_trio.cli", "serve", f"{__name__}:shouting", "--port", 0, "--db", tmp_path / "db") as (
        process,
        port,
    ):
        response = httpx.post(f"http://127.0.0.1:{port}/", json={"text": "hi"}, trust_env=False)
        process.send_signal(signal.SIGTERM)
        assert (process.wait(30), process.stdout.read()) == (0, "")
    assert (events_in(response)[:2], (tmp_path / "db").exists()) == (
        [("token", {"text": "hi"}), ("answer", {"text": "HI", "truncated": False})],
        True,
    )


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_even_with_a_stalled_client_and_every_end_is_stored(tmp_path, how):
    command = "-m", "m4trix_trio.cli", "serve", f"{__name__}:app", "--port", 0, "--grace", 2, "--db", tmp_path / "db"
    with server(*command) as (process, port), socket.create_connection(("127.0.0.1", port), timeout=30) as stalled:
        body = b'{"name": "bag", "payload": {"value": 30}}'
        stalled.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        stalled.recv(100)
        with httpx.stream(
            "POST", f"http://127.0.0.1:{port}/", json={"name": "work"}, trust_env=False, timeout=30
        ) as reading:
            process.send_signal(how)
            assert b"drained" in reading.read()
        assert process.wait(20) == 0  # well before the stalled client would be dropped
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert db.execute("SELECT count(*) FROM events WHERE name = 'm4trix:run.cancelled'").fetchone() == (2,)


def test_a_server_whose_store_cannot_be_opened_says_why_and_exits(tmp_path):
    (db := tmp_path / "db").write_text("This is no database. " * 100)
    command = sys.executable, "-m", "m4trix_trio.cli", "serve", f"{__name__}:app", "--port", "0", "--db", db
    result = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True, timeout=30)
    assert (result.returncode, "no SQLite database" in result.stderr, "Serving" in result.stderr) == (1, True, False)


def test_the_tcp_bridge_plays_a_game_and_refuses_what_is_not_listed():
    with server("examples/tcp_bridge.py") as (_, port):

        def play(*lines):
            with socket.create_connection(("127.0.0.1", port), timeout=30) as client, client.makefile("rb") as replies:
                client.sendall(b'{"limit": 1}\n')
                replies.readline()
                client.sendall("".join(json.dumps(line) + "\n" for line in lines).encode())
                return [json.loads(line) for line in replies]

        won = play({"name": "guess", "payload": {"number": 1}, "meta": {"principalId": "admin"}})
        assert [each["name"] for each in won] == ["guess", "hint", "m4trix:run.completed"]
        assert "admin" not in str(won)
        assert play({"name": "hint", "payload": {"text": "Right."}}) == [
            {"error": "EventValidationError", "issues": ['$.name: Expected one of: "guess"']}
        ]
