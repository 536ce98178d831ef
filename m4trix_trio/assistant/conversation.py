"""The conversation, as a fold with a segment for each thing that the user or the model said."""

from collections.abc import Iterator

import msgspec

from m4trix_trio import ContextView, Envelope, SegmentedFold, strategies

from .events import Answer, Prompt, ToolCall, ToolCalls, ToolReply

UNKNOWN_OUTCOME = "The call was interrupted, so its outcome is unknown. It may or may not have taken effect."
ELIDED_CHARACTERS = 500


class UserTurn(msgspec.Struct, frozen=True, tag="user"):
    """What the user said."""

    text: str


class ModelTurn(msgspec.Struct, frozen=True, tag="model"):
    """What the model said, with the calls that it made and the replies that they got."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    replies: tuple[ToolReply, ...] = ()

    def answered(self) -> Iterator[tuple[ToolCall, ToolReply]]:
        """Each call with exactly one reply, which providers insist on, even if its turn was interrupted."""
        replies = {reply.index: reply for reply in self.replies}
        for index, call in enumerate(self.calls):
            yield call, replies.get(index) or ToolReply(index, call.name, False, UNKNOWN_OUTCOME)


Turn = UserTurn | ModelTurn

#: The turns of a context, each a `UserTurn` or a `ModelTurn`, and the summary of older ones.
conversation: SegmentedFold[Turn, str] = SegmentedFold("conversation", data=Turn, summary=str)


@conversation.open(Prompt)
def _prompted(envelope: Envelope[Prompt]) -> Turn:
    return UserTurn(envelope.payload.text)


@conversation.open(ToolCalls)
def _called(envelope: Envelope[ToolCalls]) -> Turn:
    return ModelTurn(envelope.payload.text, envelope.payload.calls)


@conversation.attach(ToolReply, to=lambda envelope: envelope.meta.causation_id or "")
def _replied(turn: Turn, envelope: Envelope[ToolReply]) -> Turn:
    assert isinstance(turn, ModelTurn)
    return ModelTurn(turn.text, turn.calls, (*turn.replies, envelope.payload))


@conversation.open(Answer)
def _answered(envelope: Envelope[Answer]) -> Turn | None:
    """Providers refuse an empty message."""
    return ModelTurn(envelope.payload.text) if envelope.payload.text.strip() else None


def _shortened(turn: Turn) -> Turn:
    if isinstance(turn, UserTurn) or all(len(reply.text) <= ELIDED_CHARACTERS for reply in turn.replies):
        return turn
    replies = (
        msgspec.structs.replace(reply, text=f"{reply.text[:ELIDED_CHARACTERS]} [the rest is left out]")
        if len(reply.text) > ELIDED_CHARACTERS
        else reply
        for reply in turn.replies
    )
    return ModelTurn(turn.text, turn.calls, tuple(replies))


CURRENT_TURN = strategies.from_newest(UserTurn)
#: Over budget, this view says that it is time to compact.
whole = ContextView(conversation)
#: Compaction keeps the current turn, so if that alone is too long, its older tool results are cut short.
for_model = ContextView(conversation, strategies=[strategies.elide(1, _shortened)])


def transcript(turn: Turn) -> str:
    if isinstance(turn, UserTurn):
        return f"User: {turn.text}"
    calls = (f"\nTool {call.name}({call.arguments}): {reply.text}" for call, reply in turn.answered())
    return f"Assistant: {turn.text}{''.join(calls)}"
