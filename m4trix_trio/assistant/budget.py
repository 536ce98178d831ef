"""Making turns into a request that providers accept, and that is within the token budget."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from m4trix_trio import File, Toolbox

from .conversation import ModelTurn, Turn, UserTurn
from .events import ToolCall
from .model import ModelError, OutputTool

BYTES_PER_TOKEN = 4
#: What is counted for each message, call and reply beside its text, and for an image.
FRAME_TOKENS, IMAGE_TOKENS = 8, 1600
#: Of a document such as a PDF, most bytes are not text.
DOCUMENT_BYTES_PER_TOKEN = 50
ELIDED_BYTES = 500
LEFT_OUT = " [the rest is left out]"
#: Stands between two turns of the model, when an earlier request was answered late.
GO_ON = UserTurn("(The calls that were pending have now returned. Go on with the request that they were for.)")
_CLOSING, _GO_ON_ANYWAY = ModelTurn("(I have noted that.)"), UserTurn("(Go on.)")
BEGINNING = UserTurn("(The beginning of the conversation is left out.)")


def tokens_of_text(text: str) -> int:
    """An estimate: a quarter of its bytes in JSON."""
    return len(msgspec.json.encode(text)) // BYTES_PER_TOKEN


def tokens_of(turn: Turn | str) -> int:
    if isinstance(turn, str):
        return tokens_of_text(turn)
    tokens = FRAME_TOKENS + tokens_of_text(turn.text)
    if isinstance(turn, UserTurn):
        return tokens + sum(map(_tokens_of_file, turn.files))
    for call, reply in turn.answered():
        tokens += 2 * FRAME_TOKENS + tokens_of_text(call.name + call.arguments) + tokens_of_text(reply.text)
        tokens += sum(map(_tokens_of_file, reply.files))
    return tokens + (0 if turn.reasoning is None else tokens_of_text(turn.reasoning.data))


def setting_of(system: str, tools: Toolbox | None, outputs: Sequence[OutputTool]) -> str:
    """All that a request holds beside its turns, as text."""
    described = [(each.name, each.description, each.input_schema) for each in tools or ()]
    return system + msgspec.json.encode([described, outputs]).decode()


def _tokens_of_file(file: File) -> int:
    if file.media_type.startswith("image/"):
        return IMAGE_TOKENS
    if file.media_type.startswith("text/"):
        return len(file.data) // BYTES_PER_TOKEN + FRAME_TOKENS
    return max(len(file.data) // DOCUMENT_BYTES_PER_TOKEN, IMAGE_TOKENS)


def shortened(text: str, most_bytes: int) -> str:
    """The text, or as much of its beginning as fits in this many bytes of JSON."""
    while (size := len(msgspec.json.encode(text)) - 2) > max(most_bytes, len(LEFT_OUT)):
        kept = text.removesuffix(LEFT_OUT)
        text = kept[: max(min(len(kept) * (most_bytes - len(LEFT_OUT)) // size, len(kept) - 1), 0)] + LEFT_OUT
    return text


def fitted(turns: Sequence[Turn], prompt: int, budget: int) -> list[Turn]:
    """The turns as a request: they alternate, and fit. The one at the index `prompt` is kept whole."""
    request, room = alternating(turns), budget
    while sum(map(tokens_of, request)) > budget:
        request = alternating(_trimmed(turns, prompt, room))
        room -= tokens_of(GO_ON)  # for the next try, if what `alternating` put between the turns was too much
    return request


def _trimmed(turns: Sequence[Turn], prompt: int, budget: int) -> list[Turn]:
    """Leave out what matters least until the turns fit.

    In order: older files, the long part of older results, older turns, the long part of the newest results, their
    files, the earlier steps of the turn in hand, and last what the model said beside its newest calls.
    """
    sizes = list(map(tokens_of, turns))
    excess = sum(sizes) - budget
    kept: list[Turn | None] = list(turns)

    def change(indexes: Sequence[int], how: Callable[[Turn], Turn | None]) -> None:
        nonlocal excess
        for index in indexes:
            if excess > 0 and index != prompt and (turn := kept[index]) is not None:
                kept[index] = turn = how(turn)
                size = 0 if turn is None else tokens_of(turn)
                excess, sizes[index] = excess + size - sizes[index], size

    last = len(turns) - 1
    excess += tokens_of(BEGINNING) * (prompt > 0)
    change(range(last), without_files)
    change(range(last), lambda turn: turn if isinstance(turn, UserTurn) else _cut(turn, ELIDED_BYTES))
    if sum(sizes[prompt:]) <= budget // 2:
        change(range(prompt), lambda turn: None)
    # A very long result would otherwise push out the whole conversation before it.
    change([last], lambda turn: _cut_to_tokens(turn, max(sizes[last] - excess, budget // 2)))
    change(range(prompt), lambda turn: None)
    change([last], lambda turn: _cut_to_tokens(turn, sizes[last] - excess))
    change([last], without_files)
    change(range(last), lambda turn: None)
    change([last], lambda turn: replace(turn, text=shortened(turn.text, ELIDED_BYTES)))
    if sum(sizes) > budget:
        raise ModelError(
            f"The message takes about {sum(sizes):,} tokens, and the budget leaves {max(budget, 0):,} beside the "
            "instructions and tools. Shorten it, or raise token_budget."
        )
    return [turn for turn in kept if turn is not None]


def without_files(turn: Turn) -> Turn:
    def noted(text: str, files: Sequence[File]) -> str:
        return text + "".join(f"\n[{each.name or each.media_type} is left out]" for each in files)

    if isinstance(turn, UserTurn):
        return UserTurn(noted(turn.text, turn.files))
    return replace(
        turn, replies=tuple(replace(each, text=noted(each.text, each.files), files=()) for each in turn.replies)
    )


def _cut(turn: Turn, most_bytes: int) -> Turn:
    """Shorten each result and each call's arguments to this size."""
    if isinstance(turn, UserTurn):
        return replace(turn, text=shortened(turn.text, most_bytes))

    def cut_call(call: ToolCall) -> ToolCall:
        is_long = len(call.arguments) > most_bytes + len(LEFT_OUT)
        return replace(call, arguments=json.dumps({"cut": shortened(call.arguments, most_bytes)})) if is_long else call

    replies = tuple(replace(each, text=shortened(each.text, most_bytes)) for each in turn.replies)
    calls = tuple(map(cut_call, turn.calls))
    return replace(turn, calls=calls, replies=replies, reasoning=turn.reasoning if calls == turn.calls else None)


def _cut_to_tokens(turn: Turn, tokens: int) -> Turn:
    low, high = 0, max(tokens, 0) * BYTES_PER_TOKEN
    while high - low > 16:
        middle = (low + high) // 2
        low, high = (middle, high) if tokens_of(_cut(turn, middle)) <= tokens else (low, middle)
    return _cut(turn, low)


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """The user speaks first and last, and never twice in a row. A model's calls end with replies, which count so."""
    result: list[Turn] = []
    for turn in turns:
        before = result[-1] if result else None
        if isinstance(turn, UserTurn) and isinstance(before, UserTurn):
            result[-1] = UserTurn(f"{before.text}\n\n{turn.text}", before.files + turn.files)
            continue
        if isinstance(turn, ModelTurn) and (before is None or (isinstance(before, ModelTurn) and not before.calls)):
            result.append(BEGINNING if before is None else GO_ON)
        result.append(turn)
    if not result:
        raise ModelError("There is nothing to answer: the conversation is empty. Publish a Prompt, or give prompt=.")
    if isinstance(last := result[-1], ModelTurn) and not last.calls:
        result.append(_GO_ON_ANYWAY)
    return result


def prefixes(setting: str, turns: Sequence[Turn]) -> Iterator[str]:
    """A digest of all that comes before each turn, and then of all of them. `setting` is the instructions and tools."""
    digest = hashlib.sha256(setting.encode())
    for turn in turns:
        yield digest.hexdigest()[:16]
        if isinstance(turn, ModelTurn):
            digest.update(msgspec.json.encode([turn.text, list(turn.answered())]))
        else:
            digest.update(msgspec.json.encode(turn))
    yield digest.hexdigest()[:16]


def request_turns(setting: str, turns: Sequence[Turn], prompt: int, budget: int) -> list[Turn]:
    """`fitted`, with only the reasoning that providers still accept.

    They sign a model's reasoning together with what came before it, and refuse it once that has changed. Yet they want
    the last step back with its reasoning, so a step that has lost it is followed by a turn of the model that closes it.
    """
    if not any(isinstance(turn, ModelTurn) and turn.reasoning for turn in turns):
        return fitted(turns, prompt, budget)
    given = fitted(turns, prompt, budget - tokens_of(_CLOSING) - tokens_of(_GO_ON_ANYWAY))
    request = [
        replace(turn, reasoning=None)
        if isinstance(turn, ModelTurn) and turn.reasoning and turn.reasoning.prefix != prefix
        else turn
        for turn, prefix in zip(given, prefixes(setting, given), strict=False)
    ]
    last = max((index for index, turn in enumerate(request) if isinstance(turn, ModelTurn)), default=0)
    if request[last] is given[last]:
        return request
    return [*request[: last + 1], _CLOSING, *(request[last + 1 :] or [_GO_ON_ANYWAY])]
