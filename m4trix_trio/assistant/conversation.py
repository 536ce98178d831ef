"""The conversation, as a fold with a segment for each thing that the user or the model said."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from m4trix_trio import Envelope, File, RunCancelled, RunCompleted, RunFailed, Segment, SegmentedFold, SegmentedState

from .events import Answer, Prompt, Reasoning, ToolCall, ToolCalls, ToolReply

UNKNOWN_OUTCOME = "The call was interrupted, so its outcome is unknown. It may or may not have taken effect."
PENDING = "The call is still pending: it is waiting, perhaps for someone's approval. Do not make it again."


class UserTurn(msgspec.Struct, frozen=True, tag="user", omit_defaults=True):
    """What the user said."""

    text: str
    files: tuple[File, ...] = ()


class ModelTurn(msgspec.Struct, frozen=True, tag="model", omit_defaults=True):
    """What the model said, with the calls that it made and the replies that they got."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    replies: tuple[ToolReply, ...] = ()
    reasoning: Reasoning | None = None
    #: The invocation that is making the calls, until all have their replies or its run has ended.
    pending_in: str = ""

    def answered(self) -> Iterator[tuple[ToolCall, ToolReply]]:
        """Each call with exactly one reply, which providers insist on, even if it is pending or was interrupted."""
        replies = {reply.index: reply for reply in self.replies}
        for index, call in enumerate(self.calls):
            lacking = ToolReply(
                index, call.name, bool(self.pending_in), PENDING if self.pending_in else UNKNOWN_OUTCOME
            )
            yield call, replies.get(index, lacking)


Turn = UserTurn | ModelTurn
State = SegmentedState[Turn, str]

#: The turns of a context, each a `UserTurn` or a `ModelTurn`, and the summary of older ones.
conversation: SegmentedFold[Turn, str] = SegmentedFold("conversation", data=Turn, summary=str)


@conversation.open(Prompt)
def _prompted(envelope: Envelope[Prompt]) -> Turn:
    return UserTurn(envelope.payload.text, envelope.payload.files)


@conversation.open(ToolCalls)
def _called(envelope: Envelope[ToolCalls]) -> Turn | None:
    step = envelope.payload
    return None if step.aside else ModelTurn(step.text, step.calls, (), step.reasoning, _invocation(envelope))


@conversation.on(ToolReply)
def _replied(state: State, envelope: Envelope[ToolReply]) -> State:
    """A reply is emitted by the invocation that made the call. In older sessions, by one that the call triggered."""
    invocation, cause = _invocation(envelope), envelope.meta.causation_id
    for index in () if envelope.payload.aside else reversed(range(len(state.segments))):
        id, turn = state.segments[index].id, state.segments[index].data
        if isinstance(turn, ModelTurn) and (turn.pending_in == invocation or id == cause):
            replies = (*turn.replies, envelope.payload)
            turn = replace(turn, replies=replies, pending_in=turn.pending_in * (len(replies) < len(turn.calls)))
            return replace(state, segments=(*state.segments[:index], Segment(id, turn), *state.segments[index + 1 :]))
    return state


@conversation.open(Answer)
def _answered(envelope: Envelope[Answer]) -> Turn | None:
    """Providers refuse an empty message."""
    return ModelTurn(envelope.payload.text) if envelope.payload.text.strip() else None


@conversation.on(RunCompleted | RunFailed | RunCancelled)
def _ended(state: State, envelope: Envelope[RunCompleted | RunFailed | RunCancelled]) -> State:
    """The run's calls are no longer pending. What a model refused is left out, or it would refuse every later turn."""
    run, end = run_of(envelope.event_id), envelope.payload
    if isinstance(end, RunFailed) and end.error.name == "RefusalError":
        return replace(state, segments=tuple(each for each in state.segments if run_of(each.id) != run))

    def is_cut_off(each: Segment[Turn]) -> bool:
        return isinstance(each.data, ModelTurn) and bool(each.data.pending_in) and run_of(each.id) == run

    if not any(map(is_cut_off, state.segments)):
        return state
    closed = (
        Segment(each.id, replace(each.data, pending_in="")) if is_cut_off(each) else each for each in state.segments
    )
    return replace(state, segments=tuple(closed))


def run_of(event_id: str) -> str:
    """What the ids of one run's events begin with."""
    return event_id.rpartition("-")[0]


def _invocation(envelope: Envelope[ToolCalls] | Envelope[ToolReply]) -> str:
    return f"{(meta := envelope.meta).causation_id} {meta.agent_id} {envelope.payload.source}"
