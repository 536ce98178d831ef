"""A chat page on the assistant, mounted in Starlette.

    python examples/chat.py [PORT]

With OPENAI_API_KEY or ANTHROPIC_API_KEY it uses that provider. With neither, a stand-in counts your words.
"""

import json
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

import trio
import uvicorn
from starlette.applications import Starlette
from starlette.responses import FileResponse
from starlette.routing import Mount, Route

from m4trix_trio import aio, tool
from m4trix_trio.assistant import (
    AnthropicModel,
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


provider = OpenAIModel if os.getenv("OPENAI_API_KEY") else AnthropicModel if os.getenv("ANTHROPIC_API_KEY") else None
model = provider() if provider else WordCounter()
chat = expose(assistant_network(model, tools=[count_words]), channel="client", trigger_events=[Prompt])


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    """The model is used on Trio, so it is closed there too."""
    async with aio.enter_trio(model) if provider else nullcontext(), chat.open():
        yield


page = Route("/", lambda request: FileResponse(Path(__file__).with_name("chat.html")))
app = Starlette(routes=[page, Mount("/chat", chat)], lifespan=lifespan)

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000))
    print(f"Open http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, http="h11", log_level="warning")).run([listener])
