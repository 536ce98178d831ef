"""Time every feature at a usual size and at ten times that, each in a process of its own.

    python benchmarks/sweep.py [WORD...]

With words, only the cases whose names contain one. Exits with 1 if a unit of work costs over twice as much at the
larger size.
"""

import subprocess
import sys

import trio

from cases import CASES, crowds, durable, features, interfaces, payloads, storage  # noqa: F401  Each adds its cases.
from harness import Meter

MOST_GROWTH = 2
PATIENCE_SECONDS = 120


def microseconds(name: str, n: int) -> float:
    return float(
        subprocess.run(
            [sys.executable, __file__, "--one", name, str(n)],
            stdout=subprocess.PIPE,
            check=True,
            timeout=PATIENCE_SECONDS,
        ).stdout
    )


def main(words: list[str]) -> None:
    if not (names := [name for name in CASES if not words or any(word in name for word in words)]):
        sys.exit("No case has such a name.")
    print("| Case | Unit | Size | µs each | At ten times the size | Growth |\n|---|---|--:|--:|--:|--:|")
    worst = 0.0
    for name in names:
        _, unit, n = CASES[name]
        small, large = microseconds(name, n), microseconds(name, 10 * n)
        worst = max(worst, large / small)
        print(f"| {name} | {unit} | {n:,} | {small:,.1f} | {large:,.1f} | {large / small:.1f}x |", flush=True)
    sys.exit(worst > MOST_GROWTH)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        trio.run(CASES[sys.argv[2]][0], int(sys.argv[3]), meter := Meter())
        print(1e6 / meter.figures["per_s"])
    else:
        main(sys.argv[1:])
