"""Run our workloads beside the peers', and print the ratios.

    python benchmarks/compare.py [WORKLOAD...]

Every peer first runs each workload once at a tenth of its size. Then we, bare Trio and the two best peers take
turns at full size, each run in a process of its own, and the medians are compared. Exits with 1 if a goal is missed.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import CANNOT_EXPRESS

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Driver:
    name: str
    file: str
    variant: str = ""
    #: The workloads where this form differs from the driver's usual one.
    only: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workload:
    n: int
    unit: str
    #: Our figure over the best peer's: at least this for a rate, at most this for memory.
    goal: float
    figure: str = "per_s"
    goal_over_bare_trio: float = 0


OURS = Driver("m4trix_trio", "ours.py")
BARE_TRIO = Driver("bare Trio", "floor_trio.py")
PEERS = [
    Driver("AutoGen", "peer_autogen.py"),
    Driver("AutoGen (dataclass)", "peer_autogen.py", "dataclass"),
    Driver("LangGraph", "peer_langgraph.py"),
    Driver("LangGraph (burst)", "peer_langgraph.py", "burst", ("mailbox", "fan-out")),
    Driver("LlamaIndex Workflows", "peer_llama.py"),
    Driver("Microsoft Agent Framework", "peer_maf.py"),
    Driver("pydantic-graph", "peer_pydantic_graph.py"),
    Driver("pydantic-graph (burst)", "peer_pydantic_graph.py", "burst", ("mailbox", "fan-out")),
]
WORKLOADS = {
    "mailbox": Workload(20_000, "events/s", 15, goal_over_bare_trio=2),
    "fan-out": Workload(4_000, "deliveries/s", 25),
    "ping-pong": Workload(10_000, "hops/s", 6),
    "request-reply": Workload(5_000, "round trips/s", 3.5),
    "many-runs": Workload(4_000, "runs/s", 2.2),
    "token-stream": Workload(100_000, "tokens/s", 0.7),
    "parked-runs": Workload(5_000, "bytes/run", 0.65, figure="bytes_per_run"),
}


def measure(driver: Driver, name: str, n: int) -> float | None:
    """None if the driver cannot express the workload."""
    command = [sys.executable, str(HERE / driver.file), name, str(n)]
    result = subprocess.run(
        command, env={**os.environ, "BENCH_VARIANT": driver.variant}, capture_output=True, text=True
    )
    if result.returncode == CANNOT_EXPRESS:
        return None
    if result.returncode:
        sys.exit(
            f'{driver.name} failed on {name}. Are the peers installed, by pip install ".[peers]"?\n{result.stderr}'
        )
    figure: float = json.loads(result.stdout)[WORKLOADS[name].figure]
    print(f"  {name:14} {driver.name:26} n={n:<7} {figure:>12,.0f} {WORKLOADS[name].unit}", file=sys.stderr)
    return figure


def compare(name: str, rounds: int) -> tuple[str, bool]:
    """Return the workload's row, and whether it meets its goals."""
    workload = WORKLOADS[name]
    is_rate = workload.figure == "per_s"
    trials = {peer: measure(peer, name, workload.n // 10) for peer in PEERS if not peer.only or name in peer.only}
    finalists = sorted((peer for peer in trials if trials[peer]), key=lambda peer: trials[peer], reverse=is_rate)[:2]
    figures: dict[Driver, list[float]] = {driver: [] for driver in (OURS, BARE_TRIO, *finalists)}
    for _ in range(rounds):
        for driver, measured in figures.items():
            measured.append(measure(driver, name, workload.n))
    median = {driver: statistics.median(measured) for driver, measured in figures.items()}
    best = (max if is_rate else min)(finalists, key=median.__getitem__)
    ratio, over_bare = median[OURS] / median[best], median[OURS] / median[BARE_TRIO]
    met = (ratio >= workload.goal if is_rate else ratio <= workload.goal) and over_bare >= workload.goal_over_bare_trio
    goal = f"{'≥' if is_rate else '≤'} {workload.goal:g}x" + ("" if met else ", missed")
    cells = [name, workload.unit, f"{median[OURS]:,.0f}", best.name, f"{median[best]:,.0f}", f"{ratio:.2f}x", goal]
    return f"| {' | '.join(cells)} | {over_bare:.2f}x |", met


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure m4trix_trio beside its peers.")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3, help="how many runs each median is of (default: 3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    results = [compare(name, arguments.rounds) for name in arguments.workloads or WORKLOADS]
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores\n")
    print("| Workload | Unit | m4trix_trio | Best peer | Its figure | Ratio | Goal | Over bare Trio |")
    print("|---|---|--:|---|--:|--:|---|--:|")
    print(*(row for row, _ in results), sep="\n")
    sys.exit(not all(met for _, met in results))


if __name__ == "__main__":
    main()
