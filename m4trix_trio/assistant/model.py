"""What the assistant needs from a model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import attrs

from m4trix_trio import M4trixError, Toolbox

from .conversation import Turn
from .events import ToolCall


class ModelError(M4trixError):
    """A model call failed. Its text is public, and its `__cause__` has what the provider said."""


@attrs.frozen(kw_only=True)
class ModelRequest:
    """One call of a model."""

    system: str
    #: Oldest first, beginning with the user's.
    turns: Sequence[Turn]
    tools: Toolbox | None
    #: Call it with each piece of text, as it comes.
    on_text: Callable[[str], None]
    #: Call it with the keywords of `report_usage`, even if the call then fails.
    on_usage: Callable[..., None]


@attrs.frozen
class ModelResponse:
    """What a model gave, beside its text."""

    calls: Sequence[ToolCall] = ()
    #: It ran out of output tokens.
    truncated: bool = False


class Model(Protocol):
    """Write this one method to use a model of your own."""

    async def respond(self, request: ModelRequest) -> ModelResponse:
        """Stream the text, report the usage, and return the tool calls. Raise `ModelError` to fail the run."""
