"""A model call as tracers see it, in the message form of OpenTelemetry's GenAI conventions."""

from collections.abc import Iterable, Iterator
from typing import Any

from m4trix_trio import File, TracedModelCall

from .conversation import Turn, UserTurn
from .events import ToolCall
from .model import ModelRequest, ModelResponse


def describe_request(traced: TracedModelCall, request: ModelRequest) -> None:
    traced.system = request.system
    traced.messages = [message for turn in request.turns for message in _messages(turn)]


def describe_response(traced: TracedModelCall, text: str, response: ModelResponse) -> None:
    traced.output = _parts(text, calls=response.calls)
    traced.finish_reason = "length" if response.truncated else "tool_call" if response.calls else "stop"


def _messages(turn: Turn) -> Iterator[dict[str, Any]]:
    if isinstance(turn, UserTurn):
        yield {"role": "user", "parts": _parts(turn.text, files=turn.files)}
        return
    yield {"role": "assistant", "parts": _parts(turn.text, calls=turn.calls)}
    for call, reply in turn.answered():
        yield {"role": "tool", "parts": [{"type": "tool_call_response", "id": call.id, "response": reply.text}]}


def _parts(text: str, calls: Iterable[ToolCall] = (), files: Iterable[File] = ()) -> list[dict[str, Any]]:
    """A file is only mentioned, since its bytes would swamp a span."""
    return [
        *({"type": "text", "content": each} for each in (text, *map(repr, files)) if each),
        *({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments} for call in calls),
    ]
