"""Reading the conversation, and summarizing its older turns when it has outgrown its budget."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from m4trix_trio import ContextView, FoldCompactionError, Segment, strategies

from .budget import BYTES_PER_TOKEN, FRAME_TOKENS, shortened, tokens_of, tokens_of_text, without_files
from .calls import Caller
from .conversation import State, Turn, UserTurn, conversation
from .model import ModelError

SUMMARIZE = "Summarize this conversation for your own later use. Keep facts, names, numbers, decisions and open tasks."
#: How much of a tool's result a summary is made from.
RESULT_BYTES = 4000


def _tokens_without_files(turn: Turn | str) -> int:
    """Older files are left out of a request before anything is summarized."""
    return tokens_of(turn if isinstance(turn, str) else without_files(turn))


_VIEW = ContextView(conversation, count=_tokens_without_files)
_CURRENT_TURN = strategies.from_newest(UserTurn)


async def compacted_conversation(caller: Caller) -> State:
    """If no whole summary can be had, the conversation is kept, and its oldest turns are left out of the request."""
    ctx = caller.ctx
    state: State = await ctx.read(conversation)
    if sum(map(tokens_of, [state.summary or "", *(each.data for each in state.segments)])) <= caller.room:
        return state
    summarizer = Caller(ctx, caller.model, SUMMARIZE, caller.budget)

    async def summarize(summary: str | None, older: Sequence[Segment[Turn]]) -> str:
        quarter = max((summarizer.room - 2 * FRAME_TOKENS) // 4, 1)
        for part in _parts([segment.data for segment in older], 3 * quarter):
            so_far = [shortened(each.text, quarter * BYTES_PER_TOKEN) for each in summary_turns(summary)]
            said = await summarizer.call("summary", [UserTurn("\n\n".join([*so_far, part]))], 0)
            if said.truncated or not (summary := said.text).strip():
                raise ModelError("The summary was empty, or cut off.")
        return summary or ""

    with suppress(ModelError, FoldCompactionError):  # under `invoke` there is nowhere to store a summary
        state = (
            await ctx.compact(
                conversation, view=_VIEW, budget=caller.room, keep_from=_CURRENT_TURN, summarize=summarize
            )
        ).state
    return state


def summary_turns(summary: str | None) -> list[UserTurn]:
    return [] if summary is None else [UserTurn(f"A summary of our conversation so far:\n{summary}")]


def _parts(turns: Sequence[Turn], tokens: int) -> Iterator[str]:
    """The turns as text, in parts of at most this size."""
    part, size = list[str](), 0
    for turn in turns:
        text = shortened(_transcript(turn), tokens * BYTES_PER_TOKEN)
        if part and size + tokens_of_text(text) > tokens:
            yield "\n\n".join(part)
            part, size = [], 0
        part.append(text)
        size += tokens_of_text(text) + 1
    yield "\n\n".join(part)


def _transcript(turn: Turn) -> str:
    if isinstance(turn, UserTurn):
        return f"User: {turn.text}" + "".join(f" [{each.name or each.media_type}]" for each in turn.files)
    calls = (
        f"\nTool {call.name}({shortened(call.arguments, RESULT_BYTES)}): {shortened(reply.text, RESULT_BYTES)}"
        for call, reply in turn.answered()
    )
    return f"Assistant: {turn.text}{''.join(calls)}"
