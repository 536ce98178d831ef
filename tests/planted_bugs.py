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
RUNS, PLANE, PAGING, JOINS, FORKS, RECOVERY = (
    f"tests/properties/test_{name}.py" for name in ("runs", "plane", "paging", "joins", "join_forks", "recovery")
)
SENDS, TURNS = "tests/properties/test_sends.py", "tests/properties/test_turns.py"

#: Each bug's test file and source file, and then pairs of a text to replace and what replaces it.
BUGS = {
    "max_events off by one": (RUNS, "runtime/run/state.py", "self.events >= self.limits", "self.events > self.limits"),
    "max_depth off by one": (RUNS, "runtime/run/state.py", "depth > self.limits", "depth >= self.limits"),
    "a budget fails at its limit, not above": (
        RUNS,
        "runtime/run/state.py",
        "total_tokens > self",
        "total_tokens >= self",
    ),
    "a later ending replaces the first": (
        RUNS,
        "runtime/run/state.py",
        "Phase.ENDING: {\n",
        "Phase.ENDING: {Signal.END: Phase.ENDING,\n",
    ),
    "a store error does not replace a completion": (
        RUNS,
        "runtime/run/state.py",
        "Phase.ENDING: {\n        Signal.STORE_FAILURE: Phase.FAILING,",
        "Phase.ENDING: {",
    ),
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
        "runtime/run/mailbox.py",
        "envelope.seq > writer.released",
        "False",
    ),
    "readers get an event before the store": (
        RUNS,
        "runtime/run/run.py",
        "        self._deliver_to_readers(route, envelope)\n        for binding",
        "        for binding",
        "self.writer.submit(route, envelope)",
        "self._deliver_to_readers(route, envelope); self.writer.submit(route, envelope)",
    ),
    "a transient event overtakes a durable one": (
        RUNS,
        "runtime/run/run.py",
        "        self._deliver_to_readers(route, envelope)\n        for binding",
        "        route.durable and self._deliver_to_readers(route, envelope)\n        for binding",
        "self.writer.submit(route, envelope)",
        "route.durable or self._deliver_to_readers(route, envelope); self.writer.submit(route, envelope)",
    ),
    "a write is tried only twice": (RUNS, "runtime/run/writer.py", "(0.0, 0.010, 0.020)", "(0.0, 0.010)"),
    "a retried batch is stored twice": (
        RUNS,
        "stores/memory_log.py",
        "by_id.keys().isdisjoint(",
        "by_id.keys().isdisjoint([] and ",
    ),
    "a write has no deadline": (
        RUNS,
        "runtime/run/writer.py",
        "min(began + self._timeout, self._deadline)",
        "self._deadline",
    ),
    "a write outlasts the shared allowance": (
        RUNS,
        "runtime/run/writer.py",
        "min(began + self._timeout, self._deadline)",
        "began + self._timeout",
    ),
    "each write gets the whole allowance": (
        RUNS,
        "runtime/run/writer.py",
        "self._allowance = self._deadline - self._clock()",
        "pass",
    ),
    "the allowance runs down between writes": (
        RUNS,
        "runtime/run/writer.py",
        "self._deadline = self._clock() + self._allowance",
        "pass",
    ),
    "a cancellation starts no allowance": (RUNS, "runtime/run/run.py", "self.writer.share_one_timeout()", "pass"),
    "two run ends": (
        RUNS,
        "runtime/run/run.py",
        "self._append_now(event)",
        "self._append_now(event); self._append_now(event)",
    ),
    "a lost wake-up of an idle agent": (
        RUNS,
        "runtime/run/mailbox.py",
        "elif self._alarm is not None:\n            self._alarm.ring()",
        "elif self._alarm is not None:\n            pass",
    ),
    "a lost wake-up of a waiting publish": (RUNS, "runtime/run/mailbox.py", "line.admit_waiters()", "pass"),
    "a lost wake-up of the next turn": (PLANE, "runtime/run_table.py", ".give_turn()", ""),
    "a permit leaks when its run ends": (
        RUNS,
        "runtime/run/invocation.py",
        "cap.release(self)",
        "self.closed or cap.release(self)",
    ),
    "a cancelled waiter keeps its permit": (RUNS, "runtime/run/concurrency.py", "if was_granted:", "if False:"),
    "reordering past the bound": (
        RUNS,
        "runtime/run/mailbox.py",
        "for each in *waiting, (envelope, droppable):",
        "for each in (envelope, droppable), *waiting:",
    ),
    "a mailbox holds one too many": (
        RUNS,
        "runtime/run/mailbox.py",
        "open_memory_channel(self._parts.env.capacity)",
        "open_memory_channel(self._parts.env.capacity + 1)",
    ),
    "an overflowed mailbox holds one too many": (
        RUNS,
        "runtime/run/mailbox.py",
        "or self.queued) >= ",
        "or self.queued - 1) >= ",
    ),
    "the newest transient event gives way": (
        RUNS,
        "runtime/run/mailbox.py",
        "self._droppable_overflow.popleft()",
        "self._droppable_overflow.pop()",
    ),
    "a publish jumps the line": (RUNS, "runtime/run/backpressure.py", "return self.length == 1 or", "return True or"),
    "an awaited reply waits for room": (RUNS, "runtime/run/backpressure.py", "self._replies.awaits(envelope)", "False"),
    "a request is its own reply": (
        RUNS,
        "runtime/run/replies.py",
        "self._is_published = False",
        "self._is_published = True",
    ),
    "the completing agent is cancelled with the rest": (
        RUNS,
        "runtime/run/run.py",
        "by if ending.completes else None",
        "None",
    ),
    "other agents go on after the end": (RUNS, "runtime/run/mailbox.py", "self._scope.cancel()", "pass"),
    "a history read does not wait for its emits": (
        RUNS,
        "runtime/run/invocation.py",
        ", partial(reading.wait_until_stored, parts))",
        ")",
    ),
    "receivers share a mutable payload": (
        RUNS,
        "core/codec.py",
        "None if self.shape.immutable else self._redecode",
        "None",
    ),
    "an error after the end is silent": (
        RUNS,
        "runtime/run/invocation.py",
        "if not _comes_from(error, parts.state.error) and",
        "if False and",
    ),
    "an event does not restart the idle timeout": (
        RUNS,
        "runtime/run/idle.py",
        "self._deadline = self._clock() + self._seconds",
        "self._deadline = min(self._deadline, self._clock() + self._seconds)",
    ),
    "a replay repeats what is not yet delivered": (
        RUNS,
        "runtime/handles/replay.py",
        "self._delivered = live[1]",
        "pass",
    ),
    "a page loses its cursor": (PAGING, "stores/log.py", "limit + backward", "limit"),
    "joins: parts of two rounds are paired": (
        FORKS,
        "agents/rounds.py",
        "one.between.isdisjoint(other.between)",
        "True",
    ),
    "joins: what an earlier attempt heard is forgotten": (
        JOINS,
        "agents/joins.py",
        "if host.hears(event):",
        "if False:",
    ),
    "recovery: a finished invocation runs again": (
        RECOVERY,
        "runtime/recovery/stored.py",
        "event.seq > self.progress",
        "event.seq >= self.progress",
    ),
    "recovery: the attempt is not raised": (
        RECOVERY,
        "runtime/recovery/records.py",
        "self.attempt += 1",
        "self.attempt = 2",
    ),
    "recovery: an emit is published twice": (
        RECOVERY,
        "runtime/run/invocation.py",
        "if effect.past is None and effect.scope.log is not None:",
        "if effect.scope.log is not None:",
    ),
    "recovery: the next invocation does not wait": (
        RECOVERY,
        "runtime/recovery/hooks.py",
        "if not run.is_stored(self._last_note):",
        "if False:",
    ),
    "recovery: a stored reply is missed": (
        RECOVERY,
        "runtime/recovery/stored.py",
        "id: exchanges[id] for",
        "id: exchanges[id][:1] for",
    ),
    "recovery: a child runs twice": (
        RECOVERY,
        "runtime/recovery/log.py",
        "owner.salt if stored is None else stored.start.salt",
        "owner.salt",
    ),
    "recovery: usage counts twice": (
        RECOVERY,
        "runtime/run/invocation.py",
        "to_json(report))).past is not None:",
        "to_json(report))) is None:",
    ),
    "recovery, once: a finished step runs again": (
        RECOVERY,
        "agents/steps.py",
        "if (stored := await effect.stored_outcome()) is not None:",
        'if (stored := await effect.stored_outcome()) is not None and stored.state == "failed":',
    ),
    "recovery, once: a failed step runs again": (
        RECOVERY,
        "runtime/recovery/past.py",
        'record.state == "succeeded" or record.state == "failed"',
        'record.state == "succeeded"',
    ),
    "recovery, once: a finished tool call is made again": (
        RECOVERY,
        "agents/tools/toolbox.py",
        "if (stored := await effect.stored_outcome()) is not None:",
        "if (stored := await effect.stored_outcome()) is False:",
    ),
    "recovery, once: a rerun begins with the first try": (
        RECOVERY,
        "agents/steps.py",
        "0 if effect.past is None else effect.past.retries",
        "0",
    ),
    "recovery, once: a compaction is stored twice": (
        RECOVERY,
        "runtime/run/invocation.py",
        "if await effect.stored_outcome() is None:",
        "if await effect.stored_outcome() is not False:",
    ),
    "recovery, once: a question is published twice": (
        RECOVERY,
        "runtime/run/questions.py",
        "if effect.past is not None:",
        "if False:",
    ),
    "recovery, its own: equal calls share a key": (
        RECOVERY,
        "agents/scopes.py",
        "digest(scope.key, kind, name, input, number)",
        "digest(scope.key, kind, name, input)",
    ),
    "recovery, its own: equal calls go by the scheduler": (
        RECOVERY,
        "agents/scopes.py",
        "sorted(self._arrivals.pop(identity), key=start_order)",
        "self._arrivals.pop(identity)",
    ),
    "recovery, its own: one task gets another's read": (
        RECOVERY,
        "agents/scopes.py",
        "if self.log is None or self.is_own_task:\n",
        "if True:\n",
    ),
    "recovery, its own: a step's second emit is not found": (
        RECOVERY,
        "runtime/recovery/effects.py",
        '0 if effect.kind == "emit" else effect.number',
        "effect.number",
    ),
    "recovery, the same past: a fold is read anew": (
        RECOVERY,
        "runtime/recovery/reads.py",
        "return state, cursor",
        "return await now()",
    ),
    "recovery, the same past: history is read anew": (
        RECOVERY,
        "runtime/recovery/reads.py",
        "(await self._now.run())[:length]",
        "await self._now.run()",
    ),
    "recovery, the same past: a first attempt's tasks finish in any order": (
        RECOVERY,
        "runtime/recovery/effects.py",
        "if all(each.is_sequential for",
        "if note or all(each.is_sequential for",
    ),
    "recovery, the same past: an outcome does not wait for a slower task": (
        RECOVERY,
        "runtime/recovery/effects.py",
        "elif next(iter(ungiven), position) < position:",
        "elif False:",
    ),
    "recovery, never a guess: a rerun is held to nothing": (
        RECOVERY,
        "runtime/recovery/hooks.py",
        "self._rerun, self._is_format_2)",
        "self._rerun, True)",
    ),
    "recovery, never a guess: a parallel task publishes a contradiction": (
        RECOVERY,
        "runtime/recovery/effects.py",
        "replay.held.append(act)",
        "act()",
    ),
    "recovery, time goes on: a deadline starts again": (
        RECOVERY,
        "runtime/recovery/past.py",
        "record.deadline + clock_offset",
        "record.deadline + clock_offset + wall_clock() - record.at",
        "import EffectRecord",
        "import EffectRecord, wall_clock",
    ),
    "recovery, questions: anyone may answer": (
        RECOVERY,
        "runtime/questions.py",
        "if found is None or not wanted.allows(found[0]):",
        "if found is None:",
    ),
    "send: it never waits": (
        SENDS,
        "runtime/run/backpressure.py",
        "return ticket.sender in reachable(",
        "return True or reachable(",
    ),
    "send: a transient event is dropped": (
        RUNS,
        "runtime/run/run.py",
        "not (route.durable or was_sent)",
        "not route.durable",
    ),
    "send: a newcomer jumps the line": (
        RUNS,
        "runtime/run/backpressure.py",
        "_is_behind_another(route, math.inf)",
        "_is_behind_another(route, -1)",
    ),
    "send: a cycle that closes later is missed": (
        RUNS,
        "runtime/run/run.py",
        "if self.env.waits.senders:",
        "if False:",
    ),
    "send: a cycle through a request is missed": (
        SENDS,
        "runtime/run/invocation.py",
        "found += parts.replies.blockers_of(self)",
        "pass",
    ),
    "send: a cycle through a cap is missed": (
        SENDS,
        "runtime/run/concurrency.py",
        "list(self._holders) if agent in self._line else []",
        "[]",
    ),
    "send: a cycle through a child is missed": (
        SENDS,
        "runtime/run/invocation.py",
        "found += self._children.agents()",
        "pass",
    ),
    "turns: a waiter goes first in its own plane's line": (
        TURNS,
        "runtime/run_table.py",
        "if run.claim is None else run.claim.has_turn",
        "if True else None",
    ),
    "turns: the last to arrive goes first": (
        TURNS,
        "stores/sql/claims.py",
        "ORDER BY place LIMIT",
        "ORDER BY place DESC LIMIT",
    ),
    "turns: reject knows only its own plane": (TURNS, "stores/sql/writes.py", 'int(append.on_busy == "reject")', "0"),
    "turns: interrupt knows only its own plane": (
        TURNS,
        "stores/sql/writes.py",
        "interrupting.append(append.key)",
        "pass",
    ),
    "turns: a parallel run does not make its context busy": (
        TURNS,
        "stores/sql/writes.py",
        "WHEN 0 THEN 0 ELSE",
        "WHEN 0 THEN NULL ELSE",
    ),
    "turns: a repeated join is given the turn": (
        TURNS,
        "stores/sql/writes.py",
        "return made[3] == _FIRST_PLACE",
        "return True",
    ),
    "turns: a lost place is never noticed": (
        TURNS,
        "runtime/recovery/ownership.py",
        "waiter.claim.lose_place()",
        "pass",
    ),
    "turns: a completion beats a stored cancellation": (
        TURNS,
        "runtime/recovery/claim.py",
        "yields and opening is None",
        "False",
    ),
    "turns: a cancellation is not stored": (
        TURNS,
        "stores/sql/claims.py",
        'f"{CANCEL} AND {_OF_RUN}"',
        'f"{CANCEL} AND false AND {_OF_RUN}"',
    ),
    "endings: a dead plane's run is left with no end": (
        TURNS,
        "runtime/recovery/takeover.py",
        "if self._lease.may_take_runs:",
        "if self._recovers and self._lease.may_take_runs:",
    ),
    "endings: a living plane's run is abandoned": (
        TURNS,
        "runtime/recovery/lease.py",
        "seconds / RENEWALS_PER_LEASE",
        "seconds * 1.4",
    ),
    "endings: a recoverable run is abandoned": (
        TURNS,
        "runtime/recovery/takeover.py",
        "elif not record.is_recoverable or not record.has_events:",
        "elif record.deaths or not record.has_events:",
    ),
    "endings: a thawed owner writes after the end": (
        TURNS,
        "stores/sql/writes.py",
        "claims.append((index, *claim, int(entry.unless_cancelled)))",
        "entry.unless_cancelled and claims.append((index, *claim, 1))",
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
