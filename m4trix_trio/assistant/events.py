"""The events of a turn: a prompt, any number of tool steps, and an answer."""

from typing import Annotated, Any

import msgspec

from m4trix_trio import File, event


@event("prompt")
class Prompt(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user says. It starts a run."""

    text: Annotated[str, msgspec.Meta(pattern=r"\S")]
    files: tuple[File, ...] = ()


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


class Reasoning(msgspec.Struct, frozen=True):
    """What a model that thinks must be sent back with its calls, in a form that only its adapter reads."""

    data: str
    #: A digest of the request that it came from. Once that has changed, it is no longer sent.
    prefix: str


@event("tool-calls")
class ToolCalls(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model step that asks for tools, with whatever it said first."""

    text: str
    calls: tuple[ToolCall, ...]
    #: The number of the model call in its `generate`, from 1. Older sessions have 0.
    step: int = 0
    reasoning: Reasoning | None = None
    #: It is of a `generate` with its own prompt, and no part of the conversation.
    aside: bool = False
    #: Which `generate` of the invocation it is from: its `name` unless that is the default, after a tool's call id.
    source: str = ""


@event("tool-reply")
class ToolReply(msgspec.Struct, frozen=True, omit_defaults=True):
    """The result of the call at `index` in the last step of its `source`. A model's own ids may repeat."""

    index: int
    name: str
    ok: bool
    text: str
    files: tuple[File, ...] = ()
    aside: bool = False
    source: str = ""


@event("tools-done")
class ToolsDone(msgspec.Struct, frozen=True):
    """Every call of a step has its result."""


@event("answer")
class Answer(msgspec.Struct, frozen=True):
    """The model's last word, which ends the run. It is `truncated` if it was cut off, or the run was."""

    text: str
    truncated: bool = False


#: What `generate` emits, if the agent or the tool declares it.
ModelEvents = Token | ToolCalls | ToolReply | ToolsDone
