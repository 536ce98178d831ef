"""A question as an AG-UI interrupt. Its id has all that a resume needs, so that any server can take the resume."""

import re
from contextlib import suppress
from typing import Any, NamedTuple, Self

import msgspec

from m4trix_trio import ArgumentError, QuestionInfo, Schema

from ..refusals import Refusal
from .run_input import is_id

_ID = re.compile(r"([^.]+)\.([0-9]{1,18})\.([0-9a-f]*)\.(.+)", re.DOTALL)


class InterruptId(NamedTuple):
    """It grants nothing: the run is looked for in the client's own thread, and the answer is checked as any other."""

    question_id: str
    #: The place in the run of the last stored event that the client was sent.
    place: int
    #: The `RunInput.prompt_mark` of the message that the run is answering.
    prompt_mark: str
    run_id: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _ID.fullmatch(text)) or not is_id(match[4]):
            raise Refusal(404, "question_not_found")
        return cls(match[1], int(match[2]), match[3], match[4])

    def __str__(self) -> str:
        return ".".join(map(str, self))


def interrupt_for(question: QuestionInfo, id: InterruptId, tool_call_id: str | None) -> dict[str, Any]:
    payload = msgspec.json.decode(question.event.data)
    fields = payload if isinstance(payload, dict) else {}
    texts = (text for key in ("message", "question", "text") if isinstance(text := fields.get(key), str))
    interrupt: dict[str, Any] = {
        "id": str(id),
        "reason": "input_required",
        "message": next(texts, question.name),
        "metadata": {"questionId": question.id, "name": question.name, "payload": payload, "expects": question.expects},
    }
    if tool_call_id is not None:
        interrupt["toolCallId"] = tool_call_id
    if len(question.expects) == 1 and (answer_type := question.answer_type(question.expects[0])) is not None:
        with suppress(ArgumentError):  # JSON Schema cannot describe every class
            interrupt["responseSchema"] = Schema(answer_type).json_schema
    return interrupt
