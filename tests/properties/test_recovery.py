"""Generated agents are crashed, drained and unloaded, in step with the models."""

import random
from collections import Counter

from hypothesis import example, given
from hypothesis import strategies as st

from m4trix_trio.testing import explore

from .budget import CASES, cases
from .reruns.play import Play, shape, unaccounted
from .reruns.scripts import scripts

HOWS = st.sampled_from(["crash", "deploy", "unload"])
#: The usual tests stop at every third half-call, which is before some calls and after others. Larger runs stop at all.
STRIDE = 3 if CASES <= 1200 else 1
SEEDS = st.integers(0, 1000)


async def check(script, how, stops, undisturbed):
    play = Play(script, how)
    histories, _ = await play.play(stops)
    where = f"with a {how} at {stops}"
    (end,) = [events[-1] for events in histories if events[0].name == "go"]
    failures = [events[-1].payload for events in histories if events[-1].name == "m4trix:run.failed"]
    if b"crash-loop" in end.data:
        assert play.verdict, f"G23: a crash loop with fewer than three deaths at work, {where}"
        return
    if failures:
        assert "vary" in str(script), f"G22: {failures}, {where}"
        assert "diverged" in [each["error"]["kind"] for each in failures], f"G22: {failures}, {where}"
        if "limited" in str(script):  # G22 lets new work go ahead of a lock, with the events that must come before it
            return
        notes = Counter(each.payload["path"] for events in histories for each in events if each.name == "note")
        assert [path for path in notes if notes[path] > 1 and path != "same"] == [], f"G22: contradiction, {where}"
        return
    found = shape(histories)
    assert found == undisturbed, f"G22: extra {found - undisturbed}, missing {undisturbed - found}, {where}"
    assert [note for events in histories for note in unaccounted(events)] == [], f"G22: a mix of attempts, {where}"


def play(script, how, seed, choose_stops):
    async def scenario():
        histories, half_calls = await Play(script).play([])
        assert {events[-1].name for events in histories} == {"m4trix:run.completed"}, histories
        for stops in choose_stops(half_calls * (3 if how == "unload" else 2) // 2):  # loading takes calls too
            await check(script, how, stops, shape(histories))

    explore(scenario, seed=seed, max_steps=10**8)


@cases(1 / 1200)
@example(
    ["job", "job", "usage", "fold", "history", "request", ("retried", ["emit", "emit", "random"]), "compact"],
    "crash",
    0,
)
@example(["twins", "emit", ("race", [["work", "fold"], ["nap", "fold"], ["fold"]]), ("failing", [])], "deploy", 0)
@example(["vary", "emit", "random", ("race", [["vary"], ["random"]])], "crash", 0)
@example([("race", [["vary"], ["random"]])], "crash", 0)
@example([("child", ["late"]), "sleep"], "unload", 0)
@given(scripts(), HOWS, SEEDS)
def test_a_run_stopped_at_any_store_call_ends_as_an_undisturbed_one(script, how, seed):
    play(script, how, seed, lambda half_calls: [[each] for each in range(0, half_calls, STRIDE)])


@cases(1 / 80)
@example(
    [("race", [[("race", [[], []])], [("race", [["vary", "emit"], []]), ("limited", [["tick"], ["fold", "nap"]])]])],
    "deploy",
    113,
)
@example(["emit", ("race", [[("retried", [])], [("limited", [[], []])], ["fold"]])], "crash", 0)
@example([("race", [[("race", [["tick", "sleep"], ["compact"]]), ("race", [["fold"], ["sleep"]])]] * 3)], "crash", 0)
@given(scripts() | scripts("vary", "vary"), HOWS, SEEDS)
def test_only_an_agent_that_varies_outside_a_step_fails_after_restarts_and_then_as_diverged(script, how, seed):
    def stops(half_calls):
        return [[random.randrange(half_calls), *random.choices(range(40), k=later)] for later in range(3)]

    play(script, how, seed, stops)
