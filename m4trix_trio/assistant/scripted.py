"""A model that follows a script, for tests and demonstrations."""

import json
import os
import re
from pathlib import Path
from typing import Any, Self

import msgspec
import trio

from m4trix_trio import M4trixError

from .events import ToolCall
from .model import ModelError, ModelRequest, ModelResponse


class ScriptError(M4trixError, ValueError):
    """A script cannot be read."""


class _Text(msgspec.Struct, tag="text", forbid_unknown_fields=True):
    text: str


class _Tool(msgspec.Struct, tag="tool", forbid_unknown_fields=True):
    id: str
    name: str
    params: Any = {}


class _Output(msgspec.Struct, tag="output", forbid_unknown_fields=True):
    value: Any
    kind: str = ""


class ScriptedModel:
    """Gives one entry for each call: `{"type": "text", "text"}`, `{"type": "tool", "id", "name", "params"}`, or for
    typed output `{"type": "output", "value"}`, with the class's name as `"kind"` if there are several.
    """

    def __init__(self, script: object, *, source: str = "The script") -> None:
        try:
            self._entries = iter(msgspec.convert(script, list[_Text | _Tool | _Output]))
        except msgspec.ValidationError as error:
            raise ScriptError(f'{source} must be an array of "text", "tool" and "output" entries: {error}.') from None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a script from a JSON file, in UTF-8, UTF-16 or UTF-32."""
        try:
            return cls(json.loads(Path(path).read_bytes()), source=f"The script {path}")
        except OSError as error:
            raise ScriptError(f"The script {path} cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise ScriptError(f"The script {path} is not Unicode text. Save it as UTF-8.") from None
        except (json.JSONDecodeError, RecursionError) as error:
            raise ScriptError(f"The script {path} is not valid JSON: {error}.") from None

    async def respond(self, request: ModelRequest) -> ModelResponse:
        """Give the next entry. Text comes a word at a time, and nothing is counted as usage."""
        request.on_usage(cost_usd=0)
        await trio.lowlevel.checkpoint()
        match next(self._entries, None):
            case _Text(text):
                for word in re.findall(r"\s*\S+|\s+", text):
                    request.on_text(word)
                    await trio.lowlevel.checkpoint()
                return ModelResponse()
            case _Tool(id, name, params):
                return ModelResponse([ToolCall(id, name, json.dumps(params, ensure_ascii=False))])
            case _Output(value, kind):
                fitting = [each for each in request.outputs if kind in ("", each.kind)]
                if len(fitting) != 1:
                    kinds = " or ".join(each.kind for each in request.outputs)
                    remedy = f'Set its "kind" to {kinds}.' if kinds else 'This call wants a "text" entry.'
                    raise ModelError(f'The script\'s "output" entry is of no class that was asked for. {remedy}')
                return ModelResponse([ToolCall("output", fitting[0].name, json.dumps(value, ensure_ascii=False))])
        raise ModelError("The script has no entry left for this model call. Add one for each call.")
