"""What `generate` needs from a model."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import attrs
import msgspec

from m4trix_trio import PublicError, Toolbox

from .conversation import Turn
from .events import ToolCall

OutputMode = Literal["auto", "tool", "native", "prompted"]


class ModelError(PublicError):
    """A model call failed. Its text is public, and its `__cause__` has what the provider said."""


class RefusalError(ModelError):
    """The model refused the prompt. If that fails the run, the prompt is left out of the conversation."""


class OutputTool(msgspec.Struct, frozen=True):
    """One class that the answer may have. A model gives it by calling this tool, or as JSON in its text."""

    name: str
    #: The class's name. In text, one of several is given as `{"result": {"kind": ..., "data": ...}}`.
    kind: str
    description: str
    schema: dict[str, Any]


@attrs.frozen(kw_only=True)
class ModelRequest:
    """One call of a model."""

    system: str
    #: Oldest first, beginning with the user's.
    turns: Sequence[Turn]
    tools: Toolbox | None
    #: The classes that the answer may have, and whether it may be plain text.
    outputs: Sequence[OutputTool] = ()
    allows_text: bool = True
    #: Call it with each piece of text, as it comes.
    on_text: Callable[[str], None]
    #: Call it with the keywords of `report_usage`, even if the call then fails. Otherwise the tokens are estimated.
    on_usage: Callable[..., None]


@attrs.frozen
class ModelResponse:
    """What a model gave, beside its text."""

    calls: Sequence[ToolCall] = ()
    #: It ran out of output tokens.
    truncated: bool = False
    #: Whatever the provider must be sent back with these calls. It comes back as `ModelTurn.reasoning.data`.
    reasoning: str = ""


class Model(Protocol):
    """Write this one method to use a model of your own."""

    async def respond(self, request: ModelRequest) -> ModelResponse:
        """Stream the text, report the usage, and return the tool calls. Raise `ModelError` to fail the run."""
