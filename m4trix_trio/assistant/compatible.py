"""Where servers that speak OpenAI's chat completions differ from it, and Pydantic AI does not allow for that."""

import sys
from collections.abc import AsyncIterator
from typing import Any, Self

#: Other servers' words for why an answer ended. A word that is not here, such as "abort", stands for an error.
_FINISH_REASONS = {
    **dict.fromkeys(["stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"], "stop"),
    **dict.fromkeys(["length", "max_tokens", "model_length"], "length"),
    **dict.fromkeys(["content_filter", "refusal", "sensitive"], "content_filter"),
}


def says_too_long(error: BaseException) -> bool:
    """llama.cpp's word for a request that is beyond the context window."""
    return getattr(error, "provider_error_type", None) == "exceed_context_size_error"


def says_no_images(error: BaseException) -> bool:
    """llama.cpp refuses files for a model that cannot see with status 500, as if that might pass."""
    return "input is not supported" in str(getattr(error, "body", ""))


def speaks_chat(model: object) -> bool:
    module = sys.modules.get("pydantic_ai.models.openai")  # importing it would need OpenAI's SDK
    return module is not None and isinstance(model, module.OpenAIChatModel)


class MendedChunks:
    """Stands between a stream's chunks and Pydantic AI. It tells calls apart, and keeps what would be dropped."""

    def __init__(self, chunks: AsyncIterator[Any]) -> None:
        self._chunks = chunks
        #: Pydantic AI takes a stream that is cut for one that has ended. Here that stays None.
        self.finish_reason: str | None = None
        self.total_tokens: int | None = None
        self.cost_usd: float | None = None
        #: The id and the name of each call so far, and which call each of the server's indexes last stood for.
        self._ids: list[str] = []
        self._names: list[str] = []
        self._latest: dict[int | None, int] = {}

    @classmethod
    def put_into(cls, stream: Any) -> Self | None:
        """The hook is set on the stream, not in a subclass, so that it serves a model that the user has made too."""
        if not hasattr(stream, "validate_chunks"):
            return None
        mended = cls(aiter(stream.validate_chunks()))
        stream.validate_chunks = lambda: mended
        return mended

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        chunk = await anext(self._chunks)
        if chunk.usage is not None:
            self.total_tokens = chunk.usage.total_tokens
            cost = getattr(chunk.usage, "cost", None)
            self.cost_usd = cost if isinstance(cost, int | float) else None
        for choice in (chunk.choices or ())[:1]:
            if choice.finish_reason:
                self.finish_reason = _FINISH_REASONS.get(str(choice.finish_reason).lower(), "error")
            for piece in getattr(choice.delta, "tool_calls", None) or ():
                self._mend(piece)
        return chunk

    def _mend(self, piece: Any) -> None:
        """Some servers give every call the same index, or none, and some repeat the name in each piece."""
        call, name = self._latest.get(piece.index), piece.function and piece.function.name
        if call is not None and piece.id and self._ids[call] not in ("", piece.id):
            if piece.id in self._ids:
                call = self._ids.index(piece.id)
            elif name:
                call = None
        if call is None:
            call = len(self._ids)
            self._ids.append("")
            self._names.append("")
        self._latest[piece.index] = call
        piece.index = call
        self._ids[call] = self._ids[call] or piece.id or ""
        piece.id = self._ids[call] or None
        if name == self._names[call]:
            piece.function.name = None
        elif name:
            self._names[call] += name
