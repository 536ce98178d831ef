"""A `ModelRequest` in Pydantic AI's terms, and the reasoning that must go back with a later one."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import attrs
import msgspec
from pydantic import ValidationError
from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from m4trix_trio import File

from .conversation import ModelTurn, UserTurn
from .model import ModelRequest, OutputMode, OutputTool

_ASK_FOR_JSON = "Answer with nothing but JSON that fits this schema:\n{schema}"


def messages_of(request: ModelRequest, *, plain_ids: bool) -> list[ai.ModelMessage]:
    messages: list[ai.ModelMessage] = []
    parts: list[ai.ModelRequestPart] = []
    used: set[str] = set()
    for turn in request.turns:
        if isinstance(turn, UserTurn):
            parts.append(ai.UserPromptPart(_content(turn.text, turn.files)))
            continue
        if parts:
            messages.append(ai.ModelRequest(parts))
        calls, parts = [], []
        for call, reply in turn.answered():
            # Earlier turns may be another model's, whose ids repeat or have characters that this one refuses.
            id = re.sub(r"[^A-Za-z0-9_-]", "_", call.id) if plain_ids else call.id
            while not id or id in used:
                id = f"{id}_{len(used)}"
            used.add(id)
            calls.append(ai.ToolCallPart(call.name, call.parsed(), id))
            content = _content(reply.text, reply.files)
            parts.append(ai.ToolReturnPart(call.name, content, id, outcome="success" if reply.ok else "failed"))
        messages.append(_response(turn, calls))
    return [*messages, ai.ModelRequest(parts, instructions=request.system or None)]


def _content(text: str, files: Sequence[File]) -> Any:
    attached = [ai.BinaryContent(each.data, media_type=each.media_type, identifier=each.name or None) for each in files]
    return [*filter(None, [text]), *attached] if files else text


def without_side_files(request: ModelRequest) -> ModelRequest | None:
    """The request with a note for each file but those of the latest prompt, or None if there are no such files.

    A file that the model cannot take would otherwise fail every later turn of its conversation.
    """

    def noted(holder: Any) -> Any:
        notes = "".join(f"\n[A file of type {each.media_type} could not be shown to you.]" for each in holder.files)
        return msgspec.structs.replace(holder, text=holder.text + notes, files=())

    prompt = next((turn for turn in reversed(request.turns) if isinstance(turn, UserTurn)), None)
    turns = [
        msgspec.structs.replace(turn, replies=tuple(map(noted, turn.replies)))
        if isinstance(turn, ModelTurn)
        else (turn if turn is prompt else noted(turn))
        for turn in request.turns
    ]
    return None if turns == list(request.turns) else attrs.evolve(request, turns=turns)


def reasoning_of(response: ai.ModelResponse) -> str:
    """The response's parts in their order, if one is a thought or has a signature. The turn has the arguments."""
    if not response.tool_calls or not any(
        isinstance(part, ai.ThinkingPart) or part.provider_details for part in response.parts
    ):
        return ""
    parts = [replace(part, args=None) if isinstance(part, ai.ToolCallPart) else part for part in response.parts]
    kept = replace(response, parts=parts, provider_url=None, provider_details=None)  # a URL may hold a password
    return ai.ModelMessagesTypeAdapter.dump_json([kept], exclude_none=True).decode()


def _response(turn: ModelTurn, calls: list[ai.ToolCallPart]) -> ai.ModelResponse:
    try:
        (kept,) = ai.ModelMessagesTypeAdapter.validate_json(turn.reasoning.data) if turn.reasoning else (None,)
    except ValidationError:  # it is that of a user's own `Model`
        kept = None
    if not isinstance(kept, ai.ModelResponse) or len(kept.tool_calls) != len(calls):
        return ai.ModelResponse([ai.TextPart(turn.text), *calls] if turn.text.strip() else calls)
    return replace(kept, parts=list(_with_calls(kept.parts, iter(calls))))


def _with_calls(
    parts: Sequence[ai.ModelResponsePart], calls: Iterator[ai.ToolCallPart]
) -> Iterator[ai.ModelResponsePart]:
    for part in parts:
        if isinstance(part, ai.ToolCallPart):
            call = next(calls)
            yield replace(part, args=call.args_as_json_str(), tool_call_id=call.tool_call_id)
        elif not isinstance(part, ai.TextPart) or part.content.strip() or part.provider_details:
            yield part


def parameters_of(request: ModelRequest, mode: OutputMode) -> ModelRequestParameters:
    tools = [
        ToolDefinition(
            name=t.name, description=t.description, parameters_json_schema=dict(t.input_schema), strict=False
        )
        for t in request.tools or ()
    ]
    if not request.outputs:
        return ModelRequestParameters(function_tools=tools)
    return ModelRequestParameters(
        function_tools=tools,
        output_mode="tool" if request.allows_text else mode,  # only a tool tells a typed answer from plain text
        allow_text_output=request.allows_text or mode in ("native", "prompted"),
        output_tools=[
            ToolDefinition(name=o.name, description=o.description, parameters_json_schema=o.schema, kind="output")
            for o in request.outputs
        ],
        output_object=_output_object(request.outputs),
        prompted_output_template=_ASK_FOR_JSON,  # a server may hold the model to a schema that it never shows it
    )


def _output_object(outputs: Sequence[OutputTool]) -> OutputObjectDefinition:
    if len(outputs) == 1:
        return OutputObjectDefinition(outputs[0].schema, outputs[0].kind)
    choices, definitions = [], dict[str, Any]()
    for each in outputs:  # references start at the root, so each class's definitions move there, under its name
        schema = json.loads(json.dumps(each.schema).replace('"#/$defs/', f'"#/$defs/{each.kind}_'))
        definitions |= {f"{each.kind}_{name}": value for name, value in schema.pop("$defs", {}).items()}
        choices.append(_record(kind={"type": "string", "enum": [each.kind]}, data=schema))
    root = _record(result={"anyOf": choices})
    return OutputObjectDefinition(root | {"$defs": definitions} if definitions else root, "result")


def _record(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
