"""An assistant whose model does what the prompt says. It keeps no state, so that it can be restarted."""

import json
import os

import msgspec
import trio

from m4trix_trio import File, Principal, ToolContext, ToolError, event, tool
from m4trix_trio.assistant import ModelError, ModelResponse, Prompt, ToolCall, UserTurn, assistant_network
from m4trix_trio.http import expose
from tests.http.kit import by_header


@event("refund-approval")
class Approval(msgspec.Struct):
    message: str


@event("refund-decision")
class Decision(msgspec.Struct):
    approved: bool


@tool
async def refund(ctx: ToolContext[Approval], order: str, of: str = "") -> str:
    """Refund an order, if someone approves."""
    decision = await ctx.ask(Approval(f"Refund {order}?"), Decision, of=of or None).wait()
    return f"{order} refunded" if decision.payload.approved else f"{order} refused"


@tool
def photo(ctx: ToolContext, order: str) -> File:
    """A picture of an order."""
    if order == "lost":
        raise ToolError("No such order.")
    return File(b"png", "image/png", "box.png")


class Clerk:
    async def respond(self, request):
        last = request.turns[-1]
        if not isinstance(last, UserTurn):
            for piece in "Done: ", ", ".join(reply.text for _, reply in last.answered()):
                request.on_text(piece)
            return ModelResponse()
        verb, *orders = last.text.splitlines()[-1].split()
        request.on_text("Well, ")
        await trio.lowlevel.checkpoint()
        if verb in ("refund", "escalate", "photo"):
            name, extra = ("refund", {"of": "managers"}) if verb == "escalate" else (verb, {})
            return ModelResponse(calls=tuple(ToolCall("same", name, json.dumps({"order": o} | extra)) for o in orders))
        if verb == "fail":
            raise ModelError("The model is down.")
        if verb == "hang" and "RESTARTED" not in os.environ:
            request.on_text("let me think")
            await trio.sleep_forever()
        files = "".join(f" {file.name}={file.data.decode()}" for file in last.files)
        request.on_text(f"turn {sum(isinstance(turn, UserTurn) for turn in request.turns)}{files}")
        return ModelResponse(truncated=verb == "ramble")


async def auth(request):
    if request.headers.get("authorization") == "mia":
        return Principal("mia", {"roles": ["managers"]})
    return await by_header(request)


def shop(**options):
    return assistant_network(Clerk(), tools=[refund, photo], name="shop", **options)


app = expose(shop(), channel="client", trigger_events=[Prompt], protocol="ag-ui", auth=auth)
