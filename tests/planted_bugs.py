"""Plant bugs in a copy of the package, one at a time, and require a property test to catch each for a sound reason.

    python -m tests.planted_bugs [WORD...]

With words, only the bugs whose names contain one of them. A bug is `caught` if an assertion fails, and `MISSED` if
none does. It is `REFUSED` if it merely breaks the code: see `tests/failure_reasons.py`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
SECONDS_EACH = 600
NO_CACHES = shutil.ignore_patterns("__pycache__")
RUNS, PLANE, PAGING, RECOVERY = (f"tests/properties/test_{name}.py" for name in ("runs", "plane", "paging", "recovery"))

#: Each bug's test file and source file, and then pairs of a text to replace and what replaces it.
BUGS = {
    "max_events off by one": (RUNS, "runtime/rules.py", "self.events >= self.limits", "self.events > self.limits"),
    "max_depth off by one": (RUNS, "runtime/rules.py", "depth > self.limits", "depth >= self.limits"),
    "a budget fails at its limit, not above": (RUNS, "runtime/rules.py", "total_tokens > self", "total_tokens >= self"),
    "a later ending replaces the first": (RUNS, "runtime/rules.py", "wins = self.ending is None or", "wins = True or"),
    "a store error does not replace a completion": (RUNS, "runtime/endings.py", "error, lost_events=True", "error"),
    "transient events count toward max_events": (
        RUNS,
        "wiring/routes.py",
        "self.durable and not spec.reserved",
        "not spec.reserved",
    ),
    "an event on two channels arrives twice": (
        RUNS,
        "wiring/routes.py",
        "subscribers = dict.fromkeys(",
        "subscribers = list(",
    ),
    "an agent runs before its trigger is stored": (
        RUNS,
        "runtime/worker.py",
        "envelope.seq > writer.released",
        "False",
    ),
    "readers get an event before the store": (
        RUNS,
        "runtime/writer.py",
        "        self._run.deliver(route, envelope)\n",
        "",
        "        if not self._outbox and not route.durable:\n",
        "        self._run.deliver(route, envelope)\n        if not self._outbox and not route.durable:\n",
    ),
    "a transient event overtakes a durable one": (
        RUNS,
        "runtime/writer.py",
        "        self._run.deliver(route, envelope)\n",
        "        route.durable and self._run.deliver(route, envelope)\n",
        "        if not self._outbox and not route.durable:\n",
        "        route.durable or self._run.deliver(route, envelope)\n"
        "        if not self._outbox and not route.durable:\n",
    ),
    "a write is tried only twice": (RUNS, "runtime/writer.py", "(0.0, 0.010, 0.020)", "(0.0, 0.010)"),
    "a retried batch is stored twice": (
        RUNS,
        "stores/memory_log.py",
        "by_id.keys().isdisjoint(",
        "by_id.keys().isdisjoint([] and ",
    ),
    "a write has no deadline": (RUNS, "runtime/writer.py", "min(began + timeout, self._deadline)", "self._deadline"),
    "a write outlasts the shared allowance": (
        RUNS,
        "runtime/writer.py",
        "min(began + timeout, self._deadline)",
        "began + timeout",
    ),
    "each write gets the whole allowance": (
        RUNS,
        "runtime/writer.py",
        "self._allowance = self._deadline - run.services.clock()",
        "pass",
    ),
    "the allowance runs down between writes": (
        RUNS,
        "runtime/writer.py",
        "self._deadline = run.services.clock() + self._allowance",
        "pass",
    ),
    "a cancellation starts no allowance": (RUNS, "runtime/live.py", "self.writer.hurry()", "pass"),
    "two run ends": (
        RUNS,
        "runtime/holder.py",
        "                self._append(event)\n",
        "                self._append(event)\n                self._append(event)\n",
    ),
    "a lost wake-up of an idle agent": (
        RUNS,
        "runtime/worker.py",
        "if self._has_task:\n            self._alarm.ring()",
        "if self._has_task:\n            pass",
    ),
    "a lost wake-up of a waiting publish": (
        RUNS,
        "runtime/door.py",
        "            to_try += ticket.route.listeners\n",
        "",
    ),
    "a lost wake-up of the next turn": (
        PLANE,
        "runtime/registry.py",
        "next(iter(self.waiting[key].values())).alarm.ring()",
        "pass",
    ),
    "a permit leaks when its run ends": (
        RUNS,
        "runtime/worker.py",
        "if cap is not None:\n                        cap.release()",
        "if cap is not None and not self.closed:\n                        cap.release()",
    ),
    "a cancelled waiter keeps its permit": (
        RUNS,
        "runtime/cap.py",
        "            if was_granted:\n",
        "            if False:\n",
    ),
    "reordering past the bound": (
        RUNS,
        "runtime/mailbox.py",
        "if backlog.overflow or backlog.in_channel",
        "if backlog.in_channel",
    ),
    "a mailbox holds one too many": (
        RUNS,
        "runtime/mailbox.py",
        "return self.queued >= self.capacity",
        "return self.queued > self.capacity",
    ),
    "the newest transient event gives way": (
        RUNS,
        "runtime/mailbox.py",
        "            backlog.transient.popleft()\n",
        "            backlog.transient.pop()\n",
    ),
    "a publish jumps the line": (RUNS, "runtime/door.py", "run.door.first(binding) is not ticket", "False"),
    "an awaited reply waits for room": (
        RUNS,
        "runtime/door.py",
        "request is not None and request.awaits(envelope)",
        "False",
    ),
    "a request is its own reply": (RUNS, "runtime/replies.py", "self._published = False", "self._published = True"),
    "the completing agent is cancelled with the rest": (
        RUNS,
        "runtime/live.py",
        "by if ending.completes else None",
        "None",
    ),
    "other agents go on after the end": (
        RUNS,
        "runtime/worker.py",
        "            self.scope.cancel()\n",
        "            pass\n",
    ),
    "a history read does not wait for its emits": (
        RUNS,
        "runtime/worker.py",
        ", self.run.id, self.run.settle)",
        ", self.run.id)",
    ),
    "receivers share a mutable payload": (
        RUNS,
        "core/codec.py",
        "None if self.shape.immutable else self._redecode",
        "None",
    ),
    "an error after the end is silent": (
        RUNS,
        "runtime/worker.py",
        "if not _comes_from(error, run.error):",
        "if False:",
    ),
    "an event does not restart the idle timeout": (
        RUNS,
        "runtime/live.py",
        "if deadline != self._deadline:",
        "if deadline < self._deadline or deadline == math.inf:",
    ),
    "a replay repeats what is not yet delivered": (RUNS, "runtime/replay.py", "self._delivered = live[1]", "pass"),
    "a page loses its cursor": (PAGING, "stores/log.py", "limit + backward", "limit"),
    "recovery: a finished invocation runs again": (
        RECOVERY,
        "runtime/recovery/taken.py",
        "event.seq > progress",
        "event.seq >= progress",
    ),
    "recovery: the attempt is not raised": (
        RECOVERY,
        "runtime/recovery/taken.py",
        "underway.attempt += 1",
        "underway.attempt = 2",
    ),
    "recovery: an emit is published twice": (
        RECOVERY,
        "runtime/recovery/worker.py",
        "is not None)) in rerun.stored",
        "is None)) in rerun.stored",
    ),
    "recovery: an emit loses its number": (
        RECOVERY,
        "runtime/recovery/worker.py",
        "if number != rerun.expected:",
        "if False:",
    ),
    "recovery: the next invocation does not wait": (
        RECOVERY,
        "runtime/recovery/worker.py",
        "journal.recorded < self._mark and",
        "False and",
    ),
    "recovery: a stored reply is missed": (RECOVERY, "runtime/recovery/taken.py", "correlated[asked][1:]", "[]"),
    "recovery: a child runs twice": (
        RECOVERY,
        "runtime/recovery/worker.py",
        "self._journal.salt,",
        "self._journal.keeper.salt,",
    ),
    "recovery: usage counts twice": (
        RECOVERY,
        "runtime/recovery/worker.py",
        "usage) and self._rerun is not None",
        "usage) and False",
    ),
}


def planted(source, *edits):
    """The source of a file with a bug in it."""
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        if source.count(old) != 1:
            raise LookupError(f"The file has {old!r} {source.count(old)} times, not once. Update the bug.")
        source = source.replace(old, new)
    return source


def make_copy(copy):
    for folder in "m4trix_trio", "tests", "benchmarks":
        shutil.copytree(ROOT / folder, copy / folder, ignore=NO_CACHES)
    shutil.copy(ROOT / "pyproject.toml", copy)


def run_tests(copy, *arguments):
    """Return "passed", "caught" or "REFUSED", and the reason."""
    (report := copy / "reason.txt").unlink(missing_ok=True)
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--tb=no", "-p", "tests.failure_reasons", *arguments]
    environment = {"M4TRIX_CASES": "5000", **os.environ, "M4TRIX_NO_SHRINK": "1", "PYTHONPATH": str(copy)}
    try:
        result = subprocess.run(
            command, cwd=copy, env=environment, capture_output=True, text=True, timeout=SECONDS_EACH
        )
    except subprocess.TimeoutExpired:
        return "REFUSED", f"The tests were still going after {SECONDS_EACH} s."
    if report.exists():
        return tuple(report.read_text().split(" ", 1))
    return (
        ("REFUSED", f"The tests could not run:\n{result.stdout}{result.stderr}")
        if result.returncode
        else ("passed", "")
    )


def try_bug(copy, tests, file, *edits):
    """Return "caught", "MISSED" or "REFUSED", and the reason."""
    source = (path := copy / "m4trix_trio" / file).read_text()
    path.write_text(planted(source, *edits))
    try:
        verdict, reason = run_tests(copy, "--watch-for-mistakes", tests)
    finally:
        path.write_text(source)
    return ("MISSED", f"{tests} passed.") if verdict == "passed" else (verdict, reason)


def main(words):
    bugs = {name: bug for name, bug in BUGS.items() if not words or any(word in name for word in words)}
    if not bugs:
        sys.exit(f"No bug's name contains any of {words}.")
    caught = 0
    with tempfile.TemporaryDirectory() as folder:
        make_copy(copy := Path(folder))
        verdict, reason = run_tests(copy, *sorted({bug[0] for bug in bugs.values()}))
        if verdict != "passed":
            sys.exit(f"The property tests fail with no bug planted. {reason}")
        for name, bug in bugs.items():
            began, (verdict, reason) = time.monotonic(), try_bug(copy, *bug)
            caught += verdict == "caught"
            print(f"{verdict:7} {time.monotonic() - began:3.0f} s  {name}\n{'':15}{reason}", flush=True)
    print(f"{caught} of {len(bugs)} planted bugs were caught.")
    sys.exit(caught < len(bugs))


if __name__ == "__main__":
    main(sys.argv[1:])
