"""Plant bugs in a copy of the package, one at a time, and require the property tests alone to catch each.

    python -m tests.planted_bugs [WORD...]

With words, only the bugs whose names contain one of them.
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

#: Each bug's file, the text to replace, and what replaces it.
BUGS = {
    "max_events off by one": ("runtime/rules.py", "self.events >= self.limits", "self.events > self.limits"),
    "max_depth off by one": ("runtime/rules.py", "depth > self.limits", "depth >= self.limits"),
    "a budget fails at its limit, not above": ("runtime/rules.py", "total_tokens > self", "total_tokens >= self"),
    "a later ending replaces the first": ("runtime/rules.py", "wins = self.ending is None or", "wins = True or"),
    "a store error does not replace a completion": ("runtime/endings.py", "error, lost_events=True", "error"),
    "transient events count toward max_events": (
        "wiring/routes.py",
        "self.durable and not spec.reserved",
        "not spec.reserved",
    ),
    "an event on two channels arrives twice": (
        "wiring/routes.py",
        "subscribers = dict.fromkeys(",
        "subscribers = list(",
    ),
    "an agent runs before its trigger is stored": ("runtime/worker.py", "envelope.seq > writer.released", "False"),
    "readers get an event before the store": (
        "runtime/writer.py",
        "            self._run.busy += 1\n",
        "            self._run.busy += 1\n            self._run.deliver(route, envelope)\n",
    ),
    "a transient event overtakes a durable one": (
        "runtime/writer.py",
        "if not self._outbox and not route.durable:",
        "if not route.durable:",
    ),
    "a write is tried only twice": ("runtime/writer.py", "(0.0, 0.010, 0.020)", "(0.0, 0.010)"),
    "a retried batch is stored twice": ("stores/log.py", "self.position_of(events[-1].meta.event_id)", "None"),
    "two run ends": (
        "runtime/holder.py",
        "                self._append(event)\n",
        "                self._append(event)\n" * 2,
    ),
    "a lost wake-up of an idle agent": (
        "runtime/worker.py",
        "if self._has_task:\n            self._alarm.ring()",
        "if self._has_task:\n            pass",
    ),
    "a lost wake-up of a waiting publish": ("runtime/door.py", "            to_try += ticket.route.listeners\n", ""),
    "a lost wake-up of the next turn": (
        "runtime/registry.py",
        "next(iter(self.waiting[key].values())).alarm.ring()",
        "pass",
    ),
    "a permit leaks when its run ends": (
        "runtime/worker.py",
        "if cap is not None:\n                        cap.release()",
        "if cap is not None and not self.closed:\n                        cap.release()",
    ),
    "a cancelled waiter keeps its permit": (
        "runtime/cap.py",
        "            if was_granted:\n",
        "            if False:\n",
    ),
    "reordering past the bound": (
        "runtime/mailbox.py",
        "if backlog.overflow or backlog.in_channel",
        "if backlog.in_channel",
    ),
    "a mailbox holds one too many": (
        "runtime/mailbox.py",
        "return self.queued >= self.capacity",
        "return self.queued > self.capacity",
    ),
    "the newest transient event gives way": (
        "runtime/mailbox.py",
        "            backlog.transient.popleft()\n",
        "            backlog.transient.pop()\n",
    ),
    "a publish jumps the line": ("runtime/door.py", "run.door.first(binding) is not ticket", "False"),
    "an awaited reply waits for room": ("runtime/door.py", "request is not None and request.awaits(envelope)", "False"),
    "a request is its own reply": ("runtime/replies.py", "self._published = False", "self._published = True"),
    "the completing agent is cancelled with the rest": ("runtime/live.py", "by if ending.completes else None", "None"),
    "other agents go on after the end": (
        "runtime/worker.py",
        "            self.scope.cancel()\n",
        "            pass\n",
    ),
    "a history read does not wait for its emits": (
        "runtime/worker.py",
        ", self.run.id, self.run.settle)",
        ", self.run.id)",
    ),
    "receivers share a mutable payload": ("core/codec.py", "None if self.shape.immutable else self._redecode", "None"),
    "an error after the end is silent": ("runtime/worker.py", "if not _comes_from(error, run.error):", "if False:"),
    "an event does not restart the idle timeout": (
        "runtime/live.py",
        "if deadline != self._deadline:",
        "if deadline < self._deadline or deadline == math.inf:",
    ),
    "a replay repeats what is not yet delivered": (
        "runtime/replay.py",
        "self._delivered = live[1]",
        "pass",
    ),
    "a page loses its cursor": ("stores/log.py", "limit + backward", "limit"),
    "recovery: a finished invocation runs again": (
        "runtime/recovery/taken.py",
        "event.seq > progress",
        "event.seq >= progress",
    ),
    "recovery: the attempt is not raised": (
        "runtime/recovery/taken.py",
        "underway.attempt += 1",
        "underway.attempt = 2",
    ),
    "recovery: an emit is published twice": (
        "runtime/recovery/worker.py",
        "is not None)) in rerun.stored",
        "is None)) in rerun.stored",
    ),
    "recovery: an emit loses its number": ("runtime/recovery/worker.py", "if number != rerun.expected:", "if False:"),
    "recovery: the next invocation does not wait": (
        "runtime/recovery/worker.py",
        "journal.recorded < self._mark and",
        "False and",
    ),
    "recovery: a stored reply is missed": ("runtime/recovery/taken.py", "correlated[asked][1:]", "[]"),
    "recovery: a child runs twice": ("runtime/recovery/worker.py", "self._journal.salt,", "self._journal.keeper.salt,"),
    "recovery: usage counts twice": (
        "runtime/recovery/worker.py",
        "usage) and self._rerun is not None",
        "usage) and False",
    ),
}


def caught(copy, file="", old="", new=""):
    """Whether the property tests fail with this change in the copy."""
    shutil.copytree(ROOT / "m4trix_trio", copy / "m4trix_trio", dirs_exist_ok=True, ignore=NO_CACHES)
    if file:
        source = copy / "m4trix_trio" / file
        source.write_text(source.read_text().replace(old, new))
    command = [sys.executable, "-B", "-m", "pytest", "-x", "-q", "--tb=no"]
    command += sorted(map(str, copy.glob("tests/properties/test_*.py")), reverse=True)  # the runs come first
    environment = {"M4TRIX_CASES": "5000", **os.environ, "M4TRIX_NO_SHRINK": "1", "PYTHONPATH": str(copy)}
    result = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True, timeout=SECONDS_EACH)
    if result.returncode not in (0, 1):
        sys.exit(f"The tests could not run:\n{result.stdout}{result.stderr}")
    return result.returncode == 1


def main(words):
    bugs = {name: bug for name, bug in BUGS.items() if not words or any(word in name for word in words)}
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        shutil.copytree(ROOT / "tests", copy / "tests", ignore=NO_CACHES)
        shutil.copy(ROOT / "pyproject.toml", copy)
        if caught(copy):
            sys.exit("The property tests fail with no bug planted.")
        for name, bug in bugs.items():
            began, found = time.monotonic(), caught(copy, *bug)
            missed += not found
            print(f"{'caught' if found else 'MISSED'} {time.monotonic() - began:4.0f} s  {name}", flush=True)
    print(f"{len(bugs) - missed} of {len(bugs)} planted bugs were caught.")
    sys.exit(missed > 0)


if __name__ == "__main__":
    main(sys.argv[1:])
