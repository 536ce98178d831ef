"""What history and the readers must show once a run is over."""

from m4trix_trio import (
    Usage,
)
from m4trix_trio.testing import check_history

from .common import IDLE_TIMEOUT, brief, is_end


async def judge(play, heard_on_left):
    history = await play.history()
    violations = check_history(history, network=play.world.network, **play.plan.limits)
    assert not violations, [f"{each.guarantee}: {each.message}" for each in violations]
    if not play.exact:
        return
    end = heard_on_left[-1]
    judge_ending(play, end)
    order = play.last_model.order
    durable = [brief(each) for each in order if not each.transient]
    stored = [brief(each) for each in history if not is_end(each)]
    if play.lost_from:
        assert stored == durable[: len(stored)], "G1: history, up to the lost write"
        acknowledged = sum(each.meta in play.world.store.acknowledged for each in history if not is_end(each))
        order = order[: [n for n, each in enumerate(order) if not each.transient][acknowledged]]
    else:
        assert stored == durable, "G1: history"
        assert play.end_lost or history[-1].meta == end.meta, "G13: history lacks its end"

    def on(channel):
        return [brief(each) for each in order if each.is_lifecycle or channel is None or channel in each.channels]

    assert list(map(brief, heard_on_left[:-1])) == on("left"), "G9: the subscription"
    if play.streamed:
        expected = [*on(None), brief(end)]
        cut = len(play.streamed) if play.scope.cancel_called else None
        assert list(map(brief, play.streamed)) == expected[:cut], "G9: the stream"
    for channel, read in play.replays if not play.lost_from else ():
        seen = list(map(brief, read[:-1]))
        assert (seen, read[-1]) == ([each for each in on(channel) if each[0] != "t" or each in seen], end), (
            "G9: a replay"
        )
    raised_to_caller = (play.outcome and play.outcome.error) or (play.handle and play.handle.outcome.error)
    assert all(error in play.world.logged or error is raised_to_caller for error in play.raised), "G17: a silent error"


def judge_ending(play, end):
    error = getattr(end.payload, "error", None)
    actual = end.name.removeprefix("m4trix:run."), error and error.kind, error and error.limit
    if actual[1] == "idle-timeout":
        assert (play.last_model.ending, play.last_model.idle, play.last_model.line) == (None, True, []), (
            "G15: it was not idle"
        )
        assert play.ended_at - play.last_busy >= IDLE_TIMEOUT - 0.001, "G15: too early"
    else:
        ending = play.model.ending
        assert ending, f"G13: nothing should have ended it with {actual}"
        assert actual == (ending.status, ending.kind, ending.limit), "G13: the ending"
    usage = end.payload.usage or Usage()
    assert (usage.total_tokens, usage.cost_usd) == (play.last_model.tokens, float(play.last_model.cost)), "G12: usage"
    assert play.outcome is None or play.outcome.end == end.payload, "G13: the outcome is not the run-end event"
