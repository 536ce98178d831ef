"""The commands `runs`, `usage`, `fork` and `cancel`."""

import json
import shutil
from datetime import UTC, datetime
from functools import partial

import pytest
import trio
from click.testing import CliRunner

from m4trix_trio import Principal, StoreFormatError
from m4trix_trio.cli.commands import commands
from m4trix_trio.cli.database import Database
from tests.runtime.test_listing import ANN, Do, network
from tests.test_examples import ROOT


def m4trix(db, *arguments, status=0):
    result = CliRunner().invoke(commands, [*arguments, "--db", str(db)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def as_json(db, *arguments):
    return [json.loads(line) for line in m4trix(db, *arguments, "--json").splitlines()]


@pytest.fixture
def filled(db):
    async def fill():
        async with Database(db).open() as store, network.run(store=store) as plane:
            await plane.execute(Do("delegate"), run_id="a", context_id="chat", principal=ANN)
            await (await plane.start(Do("fail"), run_id="b", context_id="chat", principal=ANN)).wait()
            await plane.execute(Do("spend"), run_id="c\x1b\n", context_id="\x9b", principal=Principal("\x1b[2J"))
            await plane.execute(Do(), run_id="a", context_id="other")

    trio.run(fill)
    return db


def test_runs_are_listed_and_filtered(filled):
    def ids(*filters):
        return [run["id"][0] for run in as_json(filled, "runs", *filters)]

    assert ids() == ids("--since", "1h") == ids("--since", "2001-01-01") == list("acba")
    assert (ids("--status", "failed"), ids("--principal", "ann"), ids("--anonymous")) == (["b"], ["b", "a"], ["a"])
    assert (ids("--session", "other"), ids("--limit", "2"), ids("--since", "0s")) == (["a"], ["a", "c"], [])
    assert len(ids("--children")) == 5
    assert m4trix(filled, "runs").splitlines()[2].split()[2::2] == ["failed:agent-error", "b", "ann"]
    assert "Write an age" in m4trix(filled, "runs", "--since", "soon", status=2)


def test_one_run_is_shown_with_its_cause(filled):
    assert "ValueError: the secret \\u001b[2J" in m4trix(filled, "runs", "b")
    assert "2 runs have the id 'a'" in m4trix(filled, "runs", "a", status=1)
    assert as_json(filled, "runs", "a", "--anonymous")[0]["context_id"] == "other"
    assert "There is no run 'z'" in m4trix(filled, "runs", "z", status=1)


def test_what_users_wrote_stays_text(filled):
    for command in ["runs"], ["runs", "--json"], ["runs", "c\x1b\n"], ["usage"], ["cancel", "c\x1b\n"]:
        assert m4trix(filled, *command).replace("\n", "").isprintable()
    assert len(m4trix(filled, "runs").splitlines()) == 4


def test_usage_counts_children_and_forks_once(filled):
    def sums(by):
        return {row[by]: (row["runs"], row["inputTokens"]) for row in as_json(filled, "usage", "--by", by)}

    m4trix(filled, "fork", "chat", "--principal", "ann")
    assert sums("principal") == {None: (1, 0), "\x1b[2J": (1, 10), "ann": (3, 20)}
    assert sums("model") == {"small": (3, 30)}
    assert max(sums("day")) <= datetime.now(UTC).date().isoformat()
    assert sum(tokens for _, tokens in sums("day").values()) == 30
    assert m4trix(filled, "usage").splitlines()[-1].split() == ["total", "30", "0", "0", "0", "30", "1.5000"]


def test_sessions_has_a_fork_and_no_context_of_a_child(filled):
    hers = "--principal", "ann"
    fork = m4trix(filled, "fork", "chat", "--before", "b", *hers).strip()
    assert {line.split()[0] for line in m4trix(filled, "sessions", *hers).splitlines()} == {"chat", fork}
    assert {event["meta"]["runId"] for event in as_json(filled, "inspect", fork, *hers)} == {"a"}
    assert "There is no run 'z'" in m4trix(filled, "fork", "chat", "--before", "z", *hers, status=1)


async def test_cancel_reaches_the_plane_that_has_the_run(db):
    async with Database(db).open() as store, network.run(store=store) as plane:
        run = await plane.start(Do("hang"), principal=ANN)
        await trio.to_thread.run_sync(m4trix, db, "cancel", run.id, "--reason", "stuck")
        assert (await run.wait()).reason == "stuck"
    assert "ended already: cancelled" in await trio.to_thread.run_sync(m4trix, db, "cancel", run.id)
    for more in [], ["--session", "chat"]:
        assert "There is no run" in await trio.to_thread.run_sync(partial(m4trix, db, "cancel", "z", *more, status=1))


def test_cancel_ends_a_run_that_no_plane_will_recover_and_no_other(db):
    async def leave_runs():
        async with Database(db).open() as store, network.run(store=store, recover=True) as plane:
            for run_id in "ab":
                await plane.start(Do("hang"), run_id=run_id)
            await plane.drain(0)

    trio.run(leave_runs)
    m4trix(db, "cancel", "a")
    assert [(run["id"], run["status"]) for run in as_json(db, "runs")] == [("b", "running"), ("a", "cancelled")]


def test_cancel_ends_a_run_whose_plane_died(db):
    async def leave_a_dead_owner():
        async with Database(db).open() as store:
            async with network.run(store=store, recover=True) as plane:
                await plane.start(Do("hang"), run_id="a")
                await plane.drain(0)
            await store._threads.write(lambda tables: tables.execute("UPDATE claims SET owner = 'dead'"))

    trio.run(leave_a_dead_owner)
    m4trix(db, "cancel", "a")
    assert [run["status"] for run in as_json(db, "runs")] == ["cancelled"]


def test_a_missing_file_is_not_made(tmp_path):
    db = tmp_path / "missing.db"
    assert m4trix(db, "runs") == m4trix(db, "usage", "--json") == ""
    for command in ["runs", "a"], ["cancel", "a", "--session", "chat"], ["fork", "chat"]:
        assert "There is no" in m4trix(db, *command, status=1)
    assert not db.exists()


def test_an_older_format_is_not_upgraded_by_listing_its_runs(tmp_path):
    db = shutil.copy(ROOT / "tests/stores/version_1.db", tmp_path)
    with pytest.raises(StoreFormatError, match="older format version 1"):
        m4trix(db, "runs")
