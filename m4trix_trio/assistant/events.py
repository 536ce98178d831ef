"""The events of a turn: a prompt, any number of tool steps, and an answer."""

from typing import Annotated, Any

import msgspec

from m4trix_trio import event


@event("prompt")
class Prompt(msgspec.Struct, frozen=True):
    """What the user says. It starts a run."""

    text: Annotated[str, msgspec.Meta(pattern=r"\S")]


@event("token", transient=True)
class Token(msgspec.Struct, frozen=True):
    """A piece of the model's text, as it comes."""

    text: str


class ToolCall(msgspec.Struct, frozen=True):
    """`arguments` is the JSON text that the model wrote, which may be broken."""

    id: str
    name: str
    arguments: str

    def parsed(self) -> dict[str, Any]:
        """The arguments, or none if they are broken. Providers refuse a history with broken ones in it."""
        try:
            return msgspec.json.decode(self.arguments, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return {}


@event("tool-calls")
class ToolCalls(msgspec.Struct, frozen=True):
    """A model step that asks for tools, with whatever it said first."""

    text: str
    calls: tuple[ToolCall, ...]


@event("tool-reply")
class ToolReply(msgspec.Struct, frozen=True):
    """The result of the call at `index` in the step that triggered it. A model's own ids may repeat."""

    index: int
    name: str
    ok: bool
    text: str


@event("tools-done")
class ToolsDone(msgspec.Struct, frozen=True):
    """Every call of a step has its result."""


@event("answer")
class Answer(msgspec.Struct, frozen=True):
    """The model's last word, which ends the run. It is `truncated` if the model ran out of output tokens."""

    text: str
    truncated: bool = False
