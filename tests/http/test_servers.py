"""What `expose` returns, under each server, alone and mounted."""

import re
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import h2.connection
import httpx
import pytest

from benchmarks.servers import free_port
from tests.kit import CANCELLED, COMPLETED
from tests.test_examples import ENVIRONMENT, ROOT, run

from .kit import events_in, frames

ADA = {"authorization": "ada"}
COMMANDS = {
    "uvicorn": "uvicorn {app} --port {port} --log-level warning --loop asyncio --http h11",
    "uvloop": "uvicorn {app} --port {port} --log-level warning --loop uvloop --http httptools",
    "hypercorn": "hypercorn {app} --bind 127.0.0.1:{port} --workers 0 --log-level warning",
    "m4trix": "m4trix_trio.cli serve {app} --port {port} --db {db}",
}


@contextmanager
def serving(server, app, tmp_path, *options, **environment):
    """A client, with the server's `process`, `port` and `log`."""
    port, target = free_port(), app if ":" in app else f"tests.http.apps:{app}"
    command = [sys.executable, "-m", *COMMANDS[server].format(app=target, port=port, db=tmp_path / "db").split()]
    log, environment = tmp_path / f"{port}.log", ENVIRONMENT | environment
    with (
        log.open("w") as output,
        subprocess.Popen([*command, *options], cwd=ROOT, env=environment, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client,
    ):
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with suppress(httpx.TransportError):
                    client.get("/missing")
                    break
                time.sleep(0.05)
            client.process, client.port, client.log = process, port, log
            yield client
        finally:
            process.kill()


def read_until(chunks, text):
    data = b""
    while text not in data:
        data += next(chunks)
    return data


def stop(client):
    client.process.send_signal(signal.SIGTERM)
    client.process.wait(30)
    return client.log.read_text()


def stored_names(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        return [name for (name,) in db.execute("SELECT name FROM events ORDER BY position")]


HOSTED = [(server, app) for server in COMMANDS for app in ("alone", "in_fastapi")]


@pytest.mark.parametrize(("server", "app"), [*HOSTED, ("uvloop", "given_a_plane"), ("m4trix", "unopened")])
def test_it_authenticates_resumes_and_stops_cleanly_with_a_stream_open(server, app, tmp_path):
    root = "/" if app == "alone" else "/agents/"
    with serving(server, app, tmp_path) as client:
        assert client.post(root, json={"name": "start"}, headers={"authorization": "mallory"}).status_code == 403
        with client.stream("POST", root, json={"name": "work"}, headers=ADA) as first:
            asked = frames(read_until(first.iter_bytes(), b"event: ask").decode())[-1]
        ids = {name: first.headers[name] for name in ("x-context-id", "x-run-id")}
        answer = {"name": "answer", "payload": {"n": 7}, "correlationId": re.search(r'"([^"]*-r1)"', asked["data"])[1]}
        assert client.post(f"{root}reply", json=answer, headers=ids).status_code == 404
        assert client.post(f"{root}reply", json=answer, headers=ids | ADA).status_code == 202
        resumed = events_in(client.get(root, headers={"last-event-id": asked["id"], **ADA}))
        assert (resumed[0], resumed[1][0]) == (("done", {"n": 7}), COMPLETED)

        with client.stream("POST", root, json={"name": "work"}) as open_stream:
            read_until(chunks := open_stream.iter_bytes(), b"event: ask")
            said = stop(client)
            assert (CANCELLED.encode() in b"".join(chunks)) == (app != "given_a_plane")
    expected = ["The lifespan has ended."] if app in ("in_fastapi", "given_a_plane") else []
    assert [line for line in said.splitlines() if not line.startswith("Serving on")] == expected
    assert client.process.returncode == (-signal.SIGTERM if server.startswith("uv") else 0)
    if server == "m4trix":
        assert CANCELLED in stored_names(tmp_path)


def test_under_uvicorn_an_app_opens_a_store_in_its_lifespan(tmp_path):
    with serving("uvloop", "in_fastapi", tmp_path, APP_DB=str(tmp_path / "db")) as client:
        assert client.post("/agents/", json={"name": "start"}).headers["x-stamp"] == "yes"
        stop(client)
    assert stored_names(tmp_path) == ["start", "done", COMPLETED]


def test_the_command_recovers_the_runs_of_a_mounted_network_over_redis(tmp_path, redis):
    options = "--recover", "--redis", redis.url, "--grace", "1"
    with serving("m4trix", "in_fastapi", tmp_path, *options) as client:
        assert client.get("/greeting").json() == "hello"
        with client.stream("POST", "/agents/", json={"name": "work"}) as first:
            read_until(first.iter_bytes(), b"event: ask")
        stop(client)
    assert stored_names(tmp_path) == ["work", "note", "ask"]
    with (
        serving("m4trix", "in_fastapi", tmp_path, *options) as owner,
        serving("m4trix", "in_fastapi", tmp_path, *options[1:]) as other,
    ):
        ids = {name: first.headers[name] for name in ("x-context-id", "x-run-id")}
        assert other.post("/agents/cancel", headers=ids).status_code == 202
        deadline = time.monotonic() + 30  # 202 says that the cancellation is stored, and the owner acts on it later
        while stored_names(tmp_path)[-1] != CANCELLED and time.monotonic() < deadline:
            time.sleep(0.05)
        stop(owner)
    assert stored_names(tmp_path)[-1] == CANCELLED


@pytest.mark.parametrize(
    ("app", "cause"),
    [("empty", "nor a Starlette or FastAPI app that mounts"), ("given_a_plane", "plane="), ("broken", "has failed")],
)
def test_the_command_says_in_one_line_why_it_cannot_serve_an_app(app, cause, tmp_path):
    result = run("-m", "m4trix_trio.cli", "serve", f"tests.http.apps:{app}", "--port", 0, "--db", tmp_path / "db")
    assert (result.returncode, cause in result.stderr, result.stderr.count("\n")) == (1, True, 1)


def test_the_command_says_when_it_cuts_off_the_apps_own_shutdown(tmp_path):
    with serving("m4trix", "slow", tmp_path, "--grace", "1") as client:
        assert ("own shutdown outlasted --grace" in stop(client), client.process.returncode) == (True, 1)


def request(*headers, body=b"", line=b"POST / HTTP/1.1"):
    return b"\r\n".join([line, b"Host: x", b"Content-Length: %d" % len(body), *headers, b"", body])


def http2(path, goaway=False):
    connection = h2.connection.H2Connection()
    connection.config.validate_outbound_headers = False
    connection.initiate_connection()
    connection.send_headers(1, [(":method", "GET"), (":scheme", "http"), (":authority", "x"), (":path", path)], True)
    if goaway:
        connection.close_connection()
    return connection.data_to_send()


START, WORK = b'{"name": "start"}', b'{"name": "work"}'
H2C = b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: a"
WEBSOCKET = b"Connection: Upgrade", b"Upgrade: websocket", b"Sec-WebSocket-Version: 13"
WEBSOCKET += (b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",)
GET = b"GET / HTTP/1.1"
MALFORMED = [
    request(*H2C, line=GET),
    request(*H2C, line=GET) * 5000,
    request(*WEBSOCKET, line=GET) + b"\x81\x05early",
    request(*WEBSOCKET, b"Sec-WebSocket-Protocol: \xff\xfe", line=GET),
    request(body=WORK) + request(*WEBSOCKET, line=GET),
    http2(b"/\xff\xfe"),
    http2(b"/?payload=%7B%22name%22%3A%22work%22%7D", goaway=True),
    request(line=b"GET /\xff HTTP/1.1"),
    request(line=b"CONNECT x:80 HTTP/1.1"),
    request(b"Transfer-Encoding: chunked", body=b"zz\r\n"),
    request(body=WORK) + b"\0" * 100,
    bytes(range(256)),
]


def exchange(client, data, until=None):
    """What the server answers, up to `until` or the connection's end, or with no `until` a short silence."""
    answer = b""
    with socket.create_connection(("127.0.0.1", client.port), timeout=30 if until else 0.2) as connection:
        with suppress(ConnectionError, TimeoutError):
            connection.sendall(data)
            while not (until and until(answer)) and (more := connection.recv(65536)):
                answer += more
    return answer


@pytest.mark.parametrize("server", COMMANDS)
def test_whatever_one_connection_sends_the_other_runs_go_on(server, tmp_path):
    with (
        serving(server, "alone", tmp_path) as client,
        client.stream("POST", "/", content=WORK) as bystander,
    ):
        read_until(chunks := bystander.iter_bytes(), b"event: ask")
        for data in MALFORMED:
            exchange(client, data)
        ids = {name: bystander.headers[name] for name in ("x-context-id", "x-run-id")}
        assert client.post("/cancel", headers=ids).status_code == 202
        assert b"client-cancel" in b"".join(chunks)


def test_the_command_bounds_what_one_connection_makes_it_hold(tmp_path):
    chunked = b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"
    endless = {b"GET /": b"a", GET + b"\r\n": b"a: b\r\n", GET + b"\r\na: ": b"b", chunked: b"a: b\r\n"}
    endless[b""] = request(line=b"GET /missing HTTP/1.1")
    with serving("m4trix", "alone", tmp_path) as client:
        for opening, repeated in endless.items():
            with socket.create_connection(("127.0.0.1", client.port), timeout=30) as connection:
                with pytest.raises(ConnectionError):
                    connection.sendall(opening + repeated * (50_000_000 // len(repeated)))
        assert client.post("/", content=START).status_code == 200


def test_the_command_declines_an_upgrade_and_answers_pipelined_requests(tmp_path):
    with serving("m4trix", "alone", tmp_path) as client:
        data = request(*H2C, body=START) * 2 + request(body=START)
        answer = exchange(client, data, until=lambda so_far: so_far.count(COMPLETED.encode()) == 6)
    assert (answer.count(b"200 OK"), answer.count(b"event: done")) == (3, 3)


def test_a_body_that_the_server_has_dropped_is_not_taken_for_an_empty_one(tmp_path):
    with serving("uvloop", "alone", tmp_path) as client:
        answer = exchange(client, request(*H2C, body=START), until=lambda so_far: so_far.endswith(b"}"))
    assert (answer.startswith(b"HTTP/1.1 400"), b"Content-Length" in answer) == (True, True)


@pytest.mark.parametrize("server", ["uvicorn", "m4trix"])
def test_the_example_service_streams_a_run_that_queries_postgres(server, tmp_path, dsn):
    with serving(server, "examples.service:app", tmp_path, DATABASE_URL=dsn) as client:
        *tables, summary, end = events_in(client.post("/tables/", json={"schema": "pg_catalog"}))
        assert ("pg_class" in [table["name"] for _, table in tables], end[0]) == (True, COMPLETED)
        assert summary == ("summary", {"tables": len(tables), "size": sum(table["size"] for _, table in tables)})
        assert client.get("/summary/nothing").json() == {"tables": 0, "size": 0}
        assert "Traceback" not in stop(client)
