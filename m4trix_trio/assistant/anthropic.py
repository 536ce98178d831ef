"""Anthropic's messages. Needs the `anthropic` extra."""

import re
from collections.abc import Iterator
from typing import Any

import trio

from m4trix_trio import needs_extra

from .conversation import UserTurn
from .events import ToolCall
from .model import ModelRequest, ModelResponse
from .providers import provider_error, provider_key

_USAGE = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_input_tokens": "cache_read_tokens",
    "cache_creation_input_tokens": "cache_write_tokens",
}


class AnthropicModel(trio.abc.AsyncResource):
    """A model on the official SDK, whose client gets `client_options`. Close it with `async with`.

    The key is `api_key` or `ANTHROPIC_API_KEY`; with a `base_url` there need be none. `options` go into each request.
    """

    def __init__(
        self,
        model: str = "claude-sonnet-5-5",
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        options: dict[str, Any] | None = None,
        **client_options: Any,
    ) -> None:
        with needs_extra("anthropic"):
            import anthropic
            import httpx2

        key = provider_key("Anthropic", "ANTHROPIC_API_KEY", api_key, base_url)
        self._client = anthropic.AsyncAnthropic(base_url=base_url, api_key=key, **client_options)
        self._errors = anthropic.APIError, httpx2.TransportError, ValueError
        self._options: dict[str, Any] = {"model": model, "max_tokens": 8192, **(options or {})}

    async def respond(self, request: ModelRequest) -> ModelResponse:
        """Make one streamed call."""
        tools: dict[str, Any] = {"tools": request.tools.to_anthropic()} if request.tools else {}
        messages: list[Any] = list(_messages(request))
        calls: dict[int, list[str]] = {}
        usage: dict[str, int] = {}
        stop_reason = None
        try:
            create = self._client.messages.create
            async with await create(
                system=request.system, messages=messages, stream=True, **tools, **self._options
            ) as stream:
                async for part in stream:
                    if part.type == "message_start":
                        usage |= _figures(part.message.usage)
                    elif part.type == "content_block_start" and part.content_block.type == "tool_use":
                        calls[part.index] = [part.content_block.id, part.content_block.name, ""]
                    elif part.type == "content_block_delta" and part.delta.type == "text_delta":
                        request.on_text(part.delta.text)
                    elif (
                        part.type == "content_block_delta"
                        and part.delta.type == "input_json_delta"
                        and part.index in calls
                    ):
                        calls[part.index][2] += part.delta.partial_json
                    elif part.type == "message_delta":
                        usage |= _figures(part.usage)
                        stop_reason = part.delta.stop_reason or stop_reason
        except self._errors as error:
            status = getattr(error, "status_code", None)
            raise provider_error(None if status == 200 else status) from error
        finally:
            if usage:  # Anthropic leaves cached tokens out of input_tokens
                usage["input_tokens"] = sum(usage.values()) - usage.get("output_tokens", 0)
                request.on_usage(**usage, model=self._options["model"])
        if stop_reason is None:  # the SDK takes a stream that is cut for one that has ended
            raise provider_error(None)
        truncated = stop_reason not in ("end_turn", "tool_use", "stop_sequence")
        return ModelResponse([ToolCall(*call) for call in calls.values()], truncated)

    async def aclose(self) -> None:
        """Close the client's connections."""
        with trio.CancelScope(shield=True):
            await self._client.close()


def _figures(usage: object) -> dict[str, int]:
    return {ours: figure for theirs, ours in _USAGE.items() if (figure := getattr(usage, theirs, None)) is not None}


def _messages(request: ModelRequest) -> Iterator[dict[str, Any]]:
    used: set[str] = set()
    for turn in request.turns:
        if isinstance(turn, UserTurn):
            yield {"role": "user", "content": turn.text}
            continue
        said: list[dict[str, Any]] = [{"type": "text", "text": turn.text}] if turn.text.strip() else []
        results = []
        for call, reply in turn.answered():
            # Earlier turns may be another model's, and Anthropic wants ids that are plain and never repeat.
            id = re.sub(r"[^A-Za-z0-9_-]", "_", call.id)
            used.add(id := f"{id}_{len(used)}" if id in used or not id else id)
            said.append({"type": "tool_use", "id": id, "name": call.name, "input": call.parsed()})
            results.append({"type": "tool_result", "tool_use_id": id, "content": reply.text, "is_error": not reply.ok})
        yield {"role": "assistant", "content": said}
        if results:
            yield {"role": "user", "content": results}
