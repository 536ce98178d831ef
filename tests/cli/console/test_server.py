"""What the console's server gives, and whom it refuses."""

import signal
import subprocess
import sys
import time

import httpx
import pytest
import trio

from m4trix_trio.cli.console.totals import Totals
from m4trix_trio.cli.database import Database
from m4trix_trio.stores import StoreInspector
from tests.cli.test_runs import as_json, m4trix
from tests.test_examples import ENVIRONMENT, ROOT

from .kit import console, network, start
from .large import add_long_run, add_runs, sql

CHAT = {"session": "chat", "principal": "ann"}


def get(client, name, **parameters):
    response = client.get(name, params=parameters)
    assert response.is_success, response.text
    return response.json()


@pytest.fixture
def file(tmp_path):
    start(path := str(tmp_path / "store.db"), "ask")
    return path


def test_only_the_printed_url_from_its_own_page_is_answered(file):
    with console(file, network) as client:
        url = client.base_url
        assert "default-src 'none'" in (policy := client.get("").headers["content-security-policy"])
        assert "unsafe" not in policy
        assert client.get("runs", headers={"Host": "localhost:9000", "Origin": "http://localhost:9000"}).is_success
        for path in "/", "/runs", "/wrong/runs", "/%C3%A9/":
            assert client.get(url.copy_with(path=path)).status_code == 403
        for headers in (
            {"Host": f"example.test:{url.port}"},
            {"Host": "localhost.example.test"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Sec-Fetch-Site": "same-site"},
        ):
            assert client.get("runs", headers=headers).status_code == 403
            assert client.post("cancel", json={**CHAT, "run": "ask"}, headers=headers).status_code == 403
        assert client.get("cancel", params={**CHAT, "run": "ask"}).status_code == 404
        assert get(client, "run", **CHAT, run="ask")["status"] == "waiting"


def test_bad_requests_are_explained(file):
    with console(file, network) as client:
        for path, status, words in [
            ("runs?status=lost", 400, "status"),
            ("runs?since=-1", 400, "whole number"),
            ("runs?before=x", 400, "cursor"),
            ("run?session=chat", 400, "run="),
            ("run?session=chat&run=ask", 404, "no run 'ask'"),
            ("schemas?id=q-1", 404, "Another network"),
        ]:
            assert ((response := client.get(path)).status_code, words in response.text) == (status, True), path
        assert client.post("answer", content=b"[\xff").status_code == 400
        assert client.post("cancel", json={**CHAT, "run": "other"}).status_code == 400


def test_the_command_prints_its_url_and_without_a_network_only_reads(file, tmp_path):
    assert m4trix(file, "runs").split()[2] == "waiting"
    command = [sys.executable, "-m", "m4trix_trio.cli", "ui", "--db", file]
    before = (tmp_path / "store.db").read_bytes()
    with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            refusal = httpx.post(f"{url}cancel", json={**CHAT, "run": "ask"}, trust_env=False)
        finally:
            process.send_signal(signal.SIGINT)
    assert (url.startswith("http://127.0.0.1:"), refusal.status_code, process.returncode) == (True, 403, 130)
    assert (tmp_path / "store.db").read_bytes() == before


def test_answering_and_cancelling_run_no_agent_and_touch_no_other_run(db):
    start(db, "ask", "one")
    start(db, "ask", "two", session="other")
    with console(db, network) as client:
        [question] = get(client, "questions", **CHAT, run="one")["questions"]
        client.post("answer", json={"id": question["id"], "json": '{"approved": true}'}).raise_for_status()
        client.post("cancel", json={**CHAT, "session": "other", "run": "two"}).raise_for_status()
    assert {run["id"]: run["status"] for run in as_json(db, "runs")} == {"one": "waiting", "two": "cancelled"}


def test_runs_of_one_id_keep_their_own_children_and_steps(db):
    for session in "chat", "other":
        start(db, "work", session=session)
    with console(db) as client:
        assert len(get(client, "runs", id="work")["runs"]) == 2
        for session in "chat", "other":
            where = {"principal": "ann", "session": session, "run": "work"}
            [child] = get(client, "run", **where)["children"]
            parent = get(client, "run", principal="ann", session=child["session"], run=child["run"])["parent"]
            assert parent["session"] == session
            begun = {each["name"]: each for each in get(client, "entries", **where)["effects"] if "name" in each}
            assert begun["fetch"]["parent"] == begun["outer"]["id"]
        # It is in the event, and in the tool's arguments.
        assert len(get(client, "search", **CHAT, q="üNÏCODE\nsecond")["hits"]) == 2


def test_a_failure_is_listed_with_its_exception_and_found_by_it(file):
    start(file, "fail")
    with console(file) as client:
        assert [run["cause"] for run in get(client, "runs", status="failed")["runs"]] == ["ValueError: a private cause"]
        assert [hit["run"] for hit in get(client, "search", **CHAT, q="on two lines")["hits"]] == ["fail"]


def test_a_long_run_comes_in_pages_with_no_gap_and_runs_are_paged_within_times(db):
    start(db)
    add_long_run(db, 3000)
    add_runs(db, 120, every=60)
    with console(db) as client:
        where, ids, pages = {"session": "long", "run": "long"}, [], 0
        while events := get(client, "entries", **where, event=ids[-1] if ids else "")["events"]:
            ids, pages = ids + [each["id"] for each in events], pages + 1
        assert (ids, pages > 1) == ([f"long-{n}" for n in range(1, 3001)], True)
        assert get(client, "search", session="long", q="item")["hasMore"]
        assert [hit["item"] for hit in get(client, "search", session="long", q="2999")["hits"]] == ["long-2999"]

        now = int(time.time() * 1000)
        times = {"since": now - 70 * 60_000 - 55_000, "until": now - 10 * 60_000 - 55_000}
        first = get(client, "runs", **times)
        second = get(client, "runs", **times, before=first["cursor"])
        assert [each["run"] for each in first["runs"] + second["runs"]] == [f"run-{n}" for n in range(11, 71)]


def test_usage_agrees_with_the_command_and_a_later_look_reads_only_what_can_have_changed(db):
    start(db)
    add_runs(db, 500, every=600)
    sql(db, "UPDATE runs SET status = 'waiting' WHERE run_id = 'run-400'")
    read = []

    class Counting(StoreInspector):
        async def usage(self, *arguments, **options):
            found = await super().usage(*arguments, **options)
            read.extend(count for each in found.values() for count in each.runs.values())
            return found

    async def look(totals, **options):
        read.clear()
        edges = [int(time.time()) + days * 86400 for days in range(-7, 2)]
        while (found := await totals.between(edges, **options))["left"]:
            options = {}
        return sum(usage.total_tokens for period in found["bars"] for _, usage in period["models"])

    async def main(expected):
        async with Database(db).open(read_only=True) as store:
            totals = Totals(Counting(store))
            assert (await look(totals), sum(read) >= 500) == (expected, True)
            assert (await look(totals), sum(read) < 5) == (expected, True)
            sql(db, "UPDATE runs SET status = 'completed', own_usage = NULL WHERE run_id = 'run-400'")
            assert (await look(totals), sum(read) < 8) == (expected - 150, True)
            sql(db, "DELETE FROM runs WHERE run_id = 'run-300'")
            assert await look(totals, recount=True) == expected - 300

    trio.run(main, sum(each["totalTokens"] for each in as_json(db, "usage")))
