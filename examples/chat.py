"""A chat page on the assistant, mounted in Starlette.

    python examples/chat.py [PORT]

With OPENAI_API_KEY or ANTHROPIC_API_KEY it uses that provider. With neither, a stand-in counts your words.
"""

import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import hypercorn.trio
import trio
from starlette.applications import Starlette
from starlette.responses import FileResponse
from starlette.routing import Mount, Route

from m4trix_trio import tool
from m4trix_trio.assistant import (
    AnthropicModel,
    Model,
    ModelRequest,
    ModelResponse,
    OpenAIModel,
    Prompt,
    ToolCall,
    UserTurn,
    assistant_network,
)
from m4trix_trio.http import expose


@tool
async def count_words(text: str) -> int:
    """Count the words of a text."""
    return len(text.split())


class WordCounter:
    """Stands in for a model: it calls the tool, and then says the result a word at a time."""

    async def respond(self, request: ModelRequest) -> ModelResponse:
        last = request.turns[-1]
        if isinstance(last, UserTurn):
            return ModelResponse([ToolCall("call", "count_words", json.dumps({"text": last.text}))])
        turn = sum(isinstance(each, UserTurn) for each in request.turns)
        for word in f"Message {turn} has {last.replies[0].text} words.".split():
            request.on_text(f"{word} ")
            await trio.sleep(0.1)
        return ModelResponse()


def make_app(model: Model) -> Starlette:
    chat = expose(assistant_network(model, tools=[count_words]), channel="client", trigger_events=[Prompt])

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with chat.open():  # a mounted app gets no lifespan of its own
            yield

    page = Route("/", lambda request: FileResponse(Path(__file__).with_name("chat.html")))
    return Starlette(routes=[page, Mount("/chat", chat)], lifespan=lifespan)


async def main(port: str) -> None:
    provider = (
        OpenAIModel if os.getenv("OPENAI_API_KEY") else AnthropicModel if os.getenv("ANTHROPIC_API_KEY") else None
    )
    async with provider() if provider else nullcontext(WordCounter()) as model:
        await hypercorn.trio.serve(make_app(model), hypercorn.Config.from_mapping(bind=[f"127.0.0.1:{port}"]))


if __name__ == "__main__":
    try:
        trio.run(main, sys.argv[1] if sys.argv[1:] else "8000")
    except* KeyboardInterrupt:
        pass
