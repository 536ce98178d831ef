"""A chat page on the assistant, mounted in Starlette. Conversations and unfinished answers survive a restart.

    python examples/chat.py [PORT] [--db FILE]

With OPENAI_API_KEY or ANTHROPIC_API_KEY it uses that provider. With neither, a stand-in counts your words.
"""

import argparse
import json
import os
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

import msgspec
import trio
import uvicorn
from starlette.applications import Starlette
from starlette.responses import FileResponse
from starlette.routing import Mount, Route

from m4trix_trio import ToolContext, ToolError, aio, event, tool
from m4trix_trio.assistant import (
    AnthropicModel,
    ModelError,
    ModelRequest,
    ModelResponse,
    ModelTurn,
    OpenAIModel,
    Prompt,
    ToolCall,
    assistant_network,
)
from m4trix_trio.http import expose
from m4trix_trio.stores import open_sqlite_store


@event("approval-request")
class ApprovalRequest(msgspec.Struct, frozen=True):
    action: str
    detail: str


@event("approval")
class Approval(msgspec.Struct, frozen=True):
    granted: bool


@tool
async def count_words(text: str) -> int:
    """Count the words of a text."""
    return len(text.split())


@tool
async def send_note(ctx: ToolContext[ApprovalRequest], text: str) -> str:
    """Send a note to the team, once the user has approved it."""
    approval = await ctx.ask(ApprovalRequest("Send this note to the team?", text), Approval).wait()
    if not approval.payload.granted:
        raise ToolError("You declined, so the note was not sent.")
    return "The note was sent."  # your own code would send it here


STORY = (
    "A lighthouse keeper kept a log of every ship that passed. One winter night the lamp went out, and so did she, "
    "fast asleep on the stairs.\n\nHer relief rowed out at dawn, opened the log at its last line, and went on from "
    "there. The ships never knew that anything had happened, which is the most that can be said for a lighthouse."
)


class StandIn:
    """Stands in for a model. A message that begins with "send", "tell", "ramble" or "fail" shows one case each."""

    async def respond(self, request: ModelRequest) -> ModelResponse:
        if request.tools is None:  # it is asked to summarize the older turns
            request.on_text("The user sent messages, and I counted their words.")
            return ModelResponse()
        last = request.turns[-1]
        if isinstance(last, ModelTurn):
            result = last.replies[0]
            counted = result.name == "count_words"
            return await self.say(request, f"Words in your last paragraph: {result.text}." if counted else result.text)
        # A summary, or a message that got no answer, comes in the same turn as the newest message, and before it.
        text = last.text.strip().rpartition("\n\n")[2].strip()
        if text.startswith("(The calls that were pending"):  # an approval came after other messages
            results = [each for turn in request.turns if isinstance(turn, ModelTurn) for each in turn.replies]
            notes = [each.text for each in results if each.name == "send_note"]
            return await self.say(request, notes[-1] if notes else "Done.")
        match text.lower().split()[0]:
            case "send":
                return ModelResponse([ToolCall("call", "send_note", json.dumps({"text": text[4:].strip()}))])
            case "tell":
                return await self.say(request, STORY)
            case "ramble":
                return await self.say(request, STORY[:90], truncated=True)
            case "fail":
                raise ModelError("The stand-in failed, as you asked it to.")
        return ModelResponse([ToolCall("call", "count_words", json.dumps({"text": text}))])

    async def say(self, request: ModelRequest, text: str, *, truncated: bool = False) -> ModelResponse:
        for word in re.findall(r"\S+\s*", text):
            request.on_text(word)
            await trio.sleep(0.06)
        return ModelResponse(truncated=truncated)


provider = OpenAIModel if os.getenv("OPENAI_API_KEY") else AnthropicModel if os.getenv("ANTHROPIC_API_KEY") else None
model = provider() if provider else StandIn()
network = assistant_network(model, tools=[count_words, send_note], name="chat", max_event_bytes=500_000)
# Whoever has a conversation's id has the conversation. Give expose an `auth` function to tie each to a user.
chat = expose(network, channel="client", trigger_events=[Prompt], show_start_events=True)


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    """The model is used on Trio, so it is closed there too."""
    async with (
        aio.enter_trio(model) if provider else nullcontext(),
        chat.open(store=open_sqlite_store(app.state.db), recover=True, grace=1),
    ):
        yield


page = Route("/", lambda request: FileResponse(Path(__file__).with_name("chat.html")))
app = Starlette(routes=[page, Mount("/chat", chat)], lifespan=lifespan)
app.state.db = "chat.db"

if __name__ == "__main__":
    command = argparse.ArgumentParser(description="Serve a chat page.")
    command.add_argument("port", type=int, nargs="?", default=8000)
    command.add_argument("--db", default=app.state.db, help="the SQLite file that keeps the conversations")
    arguments = command.parse_args()
    app.state.db = arguments.db
    listener = socket.create_server(("127.0.0.1", arguments.port))
    print(f"Open http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, http="h11", log_level="warning")).run([listener])
