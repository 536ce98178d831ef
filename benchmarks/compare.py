"""Run our workloads beside the peers', and print the ratios.

    python benchmarks/compare.py [WORKLOAD...]

We, bare Trio and a row's rivals take turns, each run in a process of its own, and the medians are compared. After the
first round only the two best rivals go on. Peers that are known to be far behind run only with --every-peer.
Exits with 1 if a goal is missed.
"""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import chart
from harness import CANNOT_EXPRESS

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Driver:
    name: str
    file: str
    variant: str = ""
    #: A size of its own, for comparing us with ourselves.
    n: int = 0


OURS = Driver("m4trix_trio", "ours.py")
BARE_TRIO = Driver("bare Trio", "floor_trio.py")
LANGGRAPH = Driver("LangGraph", "peer_langgraph.py")
AUTOGEN = (Driver("AutoGen", "peer_autogen.py"), Driver("AutoGen (dataclass)", "peer_autogen.py", "dataclass"))
LLAMA = Driver("LlamaIndex Workflows", "peer_llama.py")
MAF = Driver("Microsoft Agent Framework", "peer_maf.py")
PYDANTIC_GRAPH = Driver("pydantic-graph", "peer_pydantic_graph.py")
PYKKA = Driver("Pykka", "peer_pykka.py")
PEERS = (*AUTOGEN, LANGGRAPH, LLAMA, MAF, PYDANTIC_GRAPH)
BURSTS = (
    Driver("LangGraph (burst)", "peer_langgraph.py", "burst"),
    Driver("pydantic-graph (burst)", "peer_pydantic_graph.py", "burst"),
)
EXPOSED = Driver(OURS.name, "over_http.py")
PLAIN_SSE = Driver("sse-starlette", EXPOSED.file, "sse-starlette")
SERVED_GRAPH = (Driver("LangGraph behind sse-starlette", EXPOSED.file, "langgraph"),)
FROM_ASYNCIO = Driver(OURS.name, OURS.file, "asyncio")
ON_TRIO = Driver("ours on Trio", OURS.file)
CHECKPOINTED_CHATS = (LANGGRAPH, Driver("LangGraph (delta)", "peer_langgraph.py", "delta"))
MODEL_AGENTS = (Driver("Pydantic AI", "peer_pydantic_ai.py"), Driver("LangGraph (prebuilt)", "peer_langgraph_agent.py"))
DBOS = Driver("DBOS", "peer_dbos.py")
DURABLE = (LANGGRAPH, DBOS)
WAITING = Driver(OURS.name, "ours_waiting.py")
#: It takes this many runs to fill SQLite's page cache, which has a fixed size.
MANY_WAITING = Driver(OURS.name, WAITING.file, n=25_000)
DURABLE_ON_POSTGRES = (*DURABLE, Driver("LangGraph (pool)", LANGGRAPH.file, "pool"))


@dataclass(frozen=True)
class Row:
    workload: str
    n: int
    unit: str
    #: Our figure over the best rival's: at least this for a rate, at most this for memory.
    goal: float
    rivals: tuple[Driver, ...]
    ours: Driver = OURS
    figure: str = "per_s"
    #: The same work with no framework at all.
    floor: Driver = BARE_TRIO
    #: The goal is for our figure itself.
    absolute: bool = False
    #: The rivals that --every-peer adds.
    others: tuple[Driver, ...] = ()
    #: A smaller size for slow rivals, where the cost of a unit does not depend on the size.
    rival_n: int = 0


ROWS = {
    "mailbox": Row("mailbox", 20_000, "events/s", 28, (MAF, AUTOGEN[0]), others=PEERS + BURSTS),
    "mailbox-pykka": Row("mailbox", 20_000, "events/s", 2, (PYKKA,)),
    "back-pressure": Row("back-pressure", 50_000, "events/s", 1.5, (BARE_TRIO,)),
    "outside-publish": Row("outside-publish", 50_000, "events/s", 0.7, (BARE_TRIO,)),
    "fan-out": Row("fan-out", 4_000, "deliveries/s", 45, (*AUTOGEN, MAF), others=PEERS + BURSTS),
    "ping-pong": Row("ping-pong", 10_000, "hops/s", 10, (PYDANTIC_GRAPH, *AUTOGEN), others=PEERS),
    "request-reply": Row("request-reply", 5_000, "round trips/s", 4.5, (*AUTOGEN, MAF, PYDANTIC_GRAPH), others=PEERS),
    "many-runs": Row("many-runs", 4_000, "runs/s", 2.2, (*AUTOGEN, MAF, PYDANTIC_GRAPH), others=PEERS),
    "token-stream": Row("token-stream", 100_000, "tokens/s", 1, (LANGGRAPH,), others=PEERS),
    "token-trickle": Row("token-trickle", 100_000, "tokens/s", 2.8, (LANGGRAPH, MAF), others=PEERS),
    "parked-runs": Row("parked-runs", 5_000, "bytes/run", 0.55, AUTOGEN, figure="bytes_per_run", others=PEERS),
    "sqlite-runs": Row("sqlite-runs", 500, "runs/s", 10, DURABLE, others=(LLAMA,), rival_n=300),
    "sqlite-one-run": Row("sqlite-one-run", 300, "runs/s", 4, DURABLE, rival_n=100),
    "take-over": Row("take-over", 10_000, "runs/s", 10 / 12, (Driver("ours at 1,000", OURS.file, n=1_000),)),
    "postgres-runs": Row("postgres-runs", 1_000, "runs/s", 8, DURABLE_ON_POSTGRES, rival_n=300),
    "postgres-one-run": Row("postgres-one-run", 300, "runs/s", 2.5, DURABLE_ON_POSTGRES, rival_n=100),
    "sqlite-steps": Row("sqlite-steps", 2_000, "steps/s", 3, (DBOS,), WAITING, rival_n=500),
    "waiting-runs": Row("waiting-runs", 1_000, "bytes/run", 0.01, (DBOS,), MANY_WAITING, "bytes_per_run"),
    "answer-runs": Row("answer-runs", 1_000, "runs/s", 5, (DBOS,), WAITING),
    "redis-events": Row(
        "redis-events", 200_000, "events/s", 30_000, (), Driver(OURS.name, "over_redis.py"), absolute=True
    ),
    "model-turn": Row("model-turn", 1_000, "turns/s", 5, MODEL_AGENTS, Driver(OURS.name, "ours_model.py"), rival_n=300),
    "long-chat": Row("long-chat", 2_000, "turns/s", 10, CHECKPOINTED_CHATS),
    "long-chat-list": Row("long-chat", 2_000, "turns/s", 3, CHECKPOINTED_CHATS, Driver(OURS.name, OURS.file, "list")),
    "compacted-chat": Row("compacted-chat", 20_000, "turns/s", 1 / 1.3, (Driver("ours at 200", OURS.file, n=200),)),
    "resume-session": Row("resume-session", 100_000, "resumes/s", 1 / 1.5, (Driver("ours at 100", OURS.file, n=100),)),
    "cold-read": Row("cold-read", 100_000, "events/s", 10 / 12, (Driver("ours at 10,000", OURS.file, n=10_000),)),
    "mailbox-asyncio": Row("mailbox", 20_000, "events/s", 0.9, (ON_TRIO,), FROM_ASYNCIO),
    "many-runs-asyncio": Row("many-runs", 4_000, "runs/s", 0.7, (ON_TRIO,), FROM_ASYNCIO),
    "http-tokens": Row("http-tokens", 100_000, "tokens/s", 3.5, SERVED_GRAPH, EXPOSED, floor=PLAIN_SSE),
    "http-requests": Row("http-requests", 4_000, "requests/s", 3, SERVED_GRAPH, EXPOSED, floor=PLAIN_SSE),
    "http-streams": Row(
        "http-streams", 2_000, "bytes/stream", 100_000, SERVED_GRAPH, EXPOSED, "bytes_per_run", PLAIN_SSE, absolute=True
    ),
}


@cache
def measure(driver: Driver, workload: str, n: int, round: int) -> dict[str, float] | None:
    """None if the driver cannot express the workload. Rows that share a rival share its runs."""
    command = [sys.executable, str(HERE / driver.file), workload, str(driver.n or n)]
    environment = {**os.environ, "BENCH_VARIANT": driver.variant}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode == CANNOT_EXPRESS:
        return None
    if result.returncode:
        sys.exit(f'{driver.name} failed. Are the peers installed, by pip install ".[peers]"?\n{result.stderr}')
    print(" ", driver.variant, result.stdout, end="", file=sys.stderr)
    return json.loads(result.stdout)


def compare(name: str, rounds: int, every_peer: bool) -> tuple[str, bool, tuple[str, float, str] | None]:
    """Return the table's row, whether it meets its goals, and its bar in the chart if its rival is a peer."""
    row = ROWS[name]
    is_rate, began = row.figure == "per_s", time.monotonic()
    finalists = [*dict.fromkeys(row.rivals + (row.others if every_peer else ()))]
    runs: dict[Driver, list[float]] = {}
    for round in range(rounds if is_rate else 1):  # memory hardly varies
        for driver in dict.fromkeys([row.ours, row.floor, *finalists]):
            n = row.rival_n if row.rival_n and driver in finalists else row.n
            if figures := measure(driver, row.workload, n, round):
                runs.setdefault(driver, []).append(figures[row.figure])
        median = {driver: statistics.median(figures) for driver, figures in runs.items()}
        finalists = sorted(finalists, key=median.__getitem__, reverse=is_rate)[:2]
    print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    ours, best = median[row.ours], next(iter(finalists), None)
    ratio, over_floor = ours / median.get(best, math.inf), ours / median.get(row.floor, math.inf)
    judged, wanted = (ours, f"{row.goal:,.0f}") if row.absolute else (ratio, f"{row.goal:.2g}x")
    met = judged >= row.goal if is_rate else judged <= row.goal
    goal = f"{'≥' if is_rate else '≤'} {wanted}" + ("" if met else ", missed")
    rival = [best.name, f"{median[best]:,.0f}", f"{ratio:.2f}x"] if best else ["", "", ""]
    cells = [name, row.unit, f"{ours:,.0f}", *rival, goal, f"{over_floor:.2f}x" if over_floor else ""]
    bar = (
        (name, ratio if is_rate else 1 / ratio, best.name)
        if best and best.file not in (OURS.file, BARE_TRIO.file)
        else None
    )
    return f"| {' | '.join(cells)} |", met, bar


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure m4trix_trio beside its peers.")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3, help="how many runs each rate is a median of (default: 3)")
    parser.add_argument("--every-peer", action="store_true", help="also try the peers that are known to be far behind")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios, as SVG")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - ROWS.keys():
        parser.error(f"there is no workload {min(unknown)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    results = [compare(name, arguments.rounds, arguments.every_peer) for name in arguments.workloads or ROWS]
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores\n")
    print("| Workload | Unit | m4trix_trio | Best rival | Its figure | Ratio | Goal | Over no framework |")
    print("|---|---|--:|---|--:|--:|---|--:|")
    print(*(row for row, _, _ in results), sep="\n")
    if arguments.chart:
        arguments.chart.write_text(chart.draw([bar for _, _, bar in results if bar]), encoding="utf-8")
    sys.exit(not all(met for _, met, _ in results))


if __name__ == "__main__":
    main()
