"""OpenAI's chat completions, and any server that speaks them. Needs the `openai` extra."""

import json
from collections.abc import Iterator
from typing import Any

import trio

from m4trix_trio import needs_extra

from .conversation import UserTurn
from .events import ToolCall
from .model import ModelRequest, ModelResponse
from .providers import provider_error, provider_key


class OpenAIModel(trio.abc.AsyncResource):
    """A model on the official SDK, whose client gets `client_options`. Close it with `async with`.

    The key is `api_key` or `OPENAI_API_KEY`; with a `base_url` there need be none. `options` go into each request.
    """

    def __init__(
        self,
        model: str = "gpt-5.4-mini",
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        options: dict[str, Any] | None = None,
        **client_options: Any,
    ) -> None:
        with needs_extra("openai"):
            import openai

        key = provider_key("OpenAI", "OPENAI_API_KEY", api_key, base_url)
        self._client = openai.AsyncOpenAI(base_url=base_url, api_key=key, **client_options)
        self._errors = openai.APIError
        self._options: dict[str, Any] = {"model": model, "stream_options": {"include_usage": True}, **(options or {})}

    async def respond(self, request: ModelRequest) -> ModelResponse:
        """Make one streamed call."""
        tools: dict[str, Any] = {"tools": request.tools.to_openai()} if request.tools else {}
        messages: list[Any] = list(_messages(request))
        calls: dict[object, list[str]] = {}
        finish_reason, usage = None, None
        try:
            async with await self._client.chat.completions.create(
                messages=messages, stream=True, **tools, **self._options
            ) as stream:
                async for chunk in stream:
                    usage = chunk.usage or usage
                    for choice in (chunk.choices or ())[:1]:
                        finish_reason = choice.finish_reason or finish_reason
                        if choice.delta:
                            request.on_text(choice.delta.content or choice.delta.refusal or "")
                            _gather(calls, choice.delta.tool_calls or ())
        except (self._errors, ValueError) as error:
            raise provider_error(getattr(error, "status_code", None)) from error
        finally:
            if usage is not None:
                request.on_usage(
                    input_tokens=usage.prompt_tokens,
                    output_tokens=usage.completion_tokens,
                    cache_read_tokens=getattr(usage.prompt_tokens_details, "cached_tokens", None),
                    model=self._options["model"],
                )
        if finish_reason is None:  # the SDK takes a stream that is cut for one that has ended
            raise provider_error(None)
        made = [ToolCall(id or f"call_{n}", name, arguments) for n, (id, name, arguments) in enumerate(calls.values())]
        return ModelResponse(made, truncated=finish_reason in ("length", "content_filter"))

    async def aclose(self) -> None:
        """Close the client's connections."""
        with trio.CancelScope(shield=True):
            await self._client.close()


def _gather(calls: dict[object, list[str]], pieces: Any) -> None:
    """A call's id, name and arguments may each come in pieces, between those of other calls."""
    for piece in pieces:
        call = calls.setdefault(piece.id if piece.index is None else piece.index, ["", "", ""])
        call[0] = call[0] or piece.id or ""
        if piece.function:
            call[1] += piece.function.name or ""
            call[2] += piece.function.arguments or ""


def _messages(request: ModelRequest) -> Iterator[dict[str, Any]]:
    yield {"role": "system", "content": request.system}
    for turn in request.turns:
        if isinstance(turn, UserTurn):
            yield {"role": "user", "content": turn.text}
        elif not turn.calls:
            yield {"role": "assistant", "content": turn.text}
        else:
            calls = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.parsed(), ensure_ascii=False)},
                }
                for call in turn.calls
            ]
            yield {"role": "assistant", "content": turn.text or None, "tool_calls": calls}
            for call, reply in turn.answered():
                yield {"role": "tool", "tool_call_id": call.id, "content": reply.text}
