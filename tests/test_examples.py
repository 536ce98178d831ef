import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trio

from benchmarks.servers import Postgres, Redis
from tests.kit import needs_server

SERVERS = {"postgres": Postgres, "redis": Redis}
ROOT = Path(__file__).parent.parent


ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}


def run(*arguments, input=""):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=ENVIRONMENT, input=input, capture_output=True, text=True
    )


def figures(report):
    return {what: int(number) for number, what in re.findall(r"^ +(\d+)  (.*)$", report, re.MULTILINE)}


def test_the_survey_reports_on_a_folder_with_awkward_files(tmp_path):
    (tmp_path / "good.py").write_bytes(b"\xef\xbb\xbfimport os.path\r\n\r\ndef f():\r\n    return '\\d'  # TODO\r\n")
    (tmp_path / "latin.py").write_bytes(b"# coding: latin-1\nclass Caf\xe9: pass\n")
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "image.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "huge.txt").write_text("x" * 2_000_001)
    (tmp_path / "\x1b[31m.txt").write_text("red")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    result = run("examples/survey.py", tmp_path, tmp_path / "good.py")
    found = figures(result.stdout)
    assert (result.returncode, result.stderr) == (0, "7 of 7 files\n")
    assert [found[what] for what in ("files", "lines", "blank lines", "Python classes", "TODO", "os")] == [
        4,
        8,
        1,
        1,
        1,
        1,
    ]
    assert found[f"f in {tmp_path / 'good.py'}"] == 2
    assert found["Python files that do not parse"] == 1
    assert sum("such as" in what for what in found) == 3
    assert "\x1b" not in result.stdout


def test_the_survey_names_a_path_that_does_not_exist():
    result = run("examples/survey.py", "nowhere")
    assert (result.returncode, result.stderr.splitlines()[-1]) == (
        2,
        "survey.py: error: there is no file or folder nowhere",
    )


@pytest.mark.parametrize(
    "workload", sorted(set(re.findall(r'Row\(\s*"(.*?)"', (ROOT / "benchmarks/compare.py").read_text())))
)
def test_our_benchmark_driver_passes_its_own_checks(workload):
    kind = workload.partition("-")[0]
    if kind in SERVERS:
        needs_server(SERVERS[kind])
    driver = {"http": "over_http", "redis": "over_redis", "model": "ours_model"}.get(kind, "ours")
    if workload in ("sqlite-steps", "waiting-runs", "answer-runs"):
        driver = "ours_waiting"
    result = run(f"benchmarks/{driver}.py", workload, 200)
    assert (result.returncode, result.stderr) == (0, "")
    assert f'"workload": "{workload}"' in result.stdout


def test_the_research_pipeline_reports_around_its_failing_branch():
    result = run("examples/research.py")
    assert result.stdout.splitlines() == [
        "- A nursery waits for its tasks.",
        "- Each run is a nursery.",
        "Only these words were searched for: nursery.",
        "The archive could not be reached.",
    ]
    assert (result.returncode, "archive is offline" in result.stderr) == (0, True)


@pytest.mark.parametrize(
    ("amount", "answer", "output"),
    [
        (40, "y\n", "Pay 40? [y/N]\nPaid 40.\n"),
        (40, "", "Pay 40? [y/N]\nThe payment was declined.\n"),
        (101, "", "The balance is only 100.\n"),
    ],
)
def test_the_approval_comes_from_the_terminal(amount, answer, output):
    result = run("examples/approval.py", amount, input=answer)
    assert (result.returncode, result.stdout, result.stderr) == (0, output, "")


def test_the_tcp_server_keeps_conversations_apart_and_outlives_bad_clients():
    command = [sys.executable, "examples/tcp_server.py"]
    with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            address = "127.0.0.1", int(server.stdout.readline().rpartition(b":")[2])

            def said(*lines):
                with socket.create_connection(address, timeout=30) as client, client.makefile("rb") as replies:
                    return [client.sendall(line) or replies.readline() for line in lines]

            with socket.create_connection(address, timeout=30) as vanishing:
                vanishing.sendall(b"a " * 2000 + b"\n")
            assert said(b"x" * 5000) == [b"error: a line may have 4096 bytes\n"]
            assert said(b"to be\n", b"or not to\r\n") == [b"to:1 be:1 \n", b"or:1 not:1 to:2 \n"]
            assert said(b"to\n") == [b"to:1 \n"]
            server.send_signal(signal.SIGINT)
            assert (server.wait(30), server.stderr.read()) == (0, b"")
        finally:
            server.kill()


@pytest.mark.parametrize("example", ["research", "approval", "tcp_server", "survey"])
def test_the_patterns_page_has_each_examples_own_diagram(example):
    diagram = run(f"examples/{example}.py", "--graph").stdout
    assert f"```mermaid\n{diagram}```" in (ROOT / "docs/patterns.md").read_text(encoding="utf-8")


def test_a_slow_approval_is_paid_once_however_many_answer(tmp_path):
    def command(*arguments):
        return run("examples/slow_approval.py", tmp_path / "orders.db", *arguments)

    assert command("request", "a", 25).stdout == "Mail to managers: Please decide on 25 for order a.\n"
    assert command("list").stdout == "Order a: 25, waiting for the managers.\n"
    assert "not waiting for the guests" in command("approve", "a", "--by", "eve", "--role", "guests").stderr
    with ThreadPoolExecutor() as pool:
        at_once = list(pool.map(lambda name: command("approve", "a", "--by", name), ["mia", "max"]))
    assert sorted(each.returncode for each in at_once) == [0, 1]
    assert sorted("".join(each.stdout for each in at_once).splitlines()) == [
        "Mail to the customer: Your refund for order a was approved.",
        "Paid 25 for order a.",
    ]


async def test_a_slow_approval_reminds_and_escalates_and_then_gives_up(autojump_clock, capsys):
    example = runpy.run_path(str(ROOT / "examples/slow_approval.py"))
    async with example["network"].run() as plane:
        refund = await plane.start(example["RefundRequested"]("a", 25))
        await trio.sleep(2.5 * example["PATIENCE"])
        assert [question.of async for question in plane.questions()] == ["directors"]
        assert not (await refund.wait()).result(example["RefundSettled"]).paid
    assert capsys.readouterr().out.splitlines() == [
        *(
            f"Mail to {role}: {mail} decide on 25 for order a."
            for role in ("managers", "directors")
            for mail in ("Please", "Reminder: please")
        ),
        "Mail to the customer: Your refund for order a was not decided in time.",
    ]


@pytest.mark.parametrize(
    ("action", "says"),
    [("approve", "Paid back order 7.\nOrder 7 is refunded.\n"), ("reject", "A manager declined to refund order 7.\n")],
)
def test_a_refund_at_the_help_desk_outlives_its_process_while_other_messages_are_answered(tmp_path, action, says):
    def command(*arguments):
        result = run("examples/support.py", tmp_path / "desk.db", *arguments)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    waits = "The refund of order 7 waits for a manager.\n"
    assert command("say", "I was charged twice for order 7.") == waits
    assert command("say", "How do I log in?") == f"Please see the help page, under Account.\n{waits}"
    assert command(action) == says
