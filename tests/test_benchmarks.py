"""The measuring tools work. Nothing here depends on a figure."""

import xml.etree.ElementTree

from benchmarks import chart
from benchmarks.servers import Postgres, Redis
from tests.kit import needs_server
from tests.test_examples import run

EVERY_CASE = """
import sys, trio
sys.path.insert(0, "benchmarks")
from sweep import CASES, Meter
for case, _, n in CASES.values():
    trio.run(case, min(n, 20), meter := Meter())
    print(meter.figures["per_s"] > 0)
"""


def test_every_case_of_the_sweep_passes_its_own_checks():
    needs_server(Postgres), needs_server(Redis)
    result = run("-c", EVERY_CASE)
    assert (result.returncode, result.stderr, set(result.stdout.split())) == (0, "", {"True"})


def test_the_sweep_and_the_latency_command_print_their_tables():
    assert "| async tools | call | 500 |" in run("benchmarks/sweep.py", "async tools").stdout
    result = run("benchmarks/latency.py", 5, "memory")
    assert (result.stderr, result.stdout.count("| memory |"), "importing Trio" in result.stdout) == ("", 3, True)


def test_the_chart_has_a_bar_on_each_side_of_parity():
    svg = xml.etree.ElementTree.fromstring(chart.draw([("slow", 0.5, "A & B"), ("fast", 4, "<C>")]))
    fast, slow = [
        (int(bar.get("x")), int(bar.get("width"))) for bar in svg if bar.get("fill") in (chart.AHEAD, chart.BEHIND)
    ]
    assert (fast[0], fast[1]) == (slow[0] + slow[1], 2 * slow[1])
    assert {"0.5x A & B", "4.0x <C>"} <= {each.text for each in svg}
