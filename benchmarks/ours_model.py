"""m4trix_trio's `assistant_network`, with history on. Each turn is in a new context."""

import json

import trio

import harness
from harness import ADDITIONS, TEXT, Meter
from m4trix_trio import tool
from m4trix_trio.assistant import Answer, ModelRequest, ModelResponse, ModelTurn, Prompt, ToolCall, assistant_network


@tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class InstantModel:
    async def respond(self, request: ModelRequest) -> ModelResponse:
        request.on_usage(input_tokens=10, output_tokens=5)
        if isinstance(last := request.turns[-1], ModelTurn):
            request.on_text(" ".join(reply.text for _, reply in last.answered()))
            return ModelResponse()
        return ModelResponse([ToolCall(id, "add", json.dumps(arguments)) for id, arguments in ADDITIONS.items()])


async def model_turn(n: int, meter: Meter) -> None:
    async with assistant_network(InstantModel(), tools=[add], system=TEXT).run() as plane:

        async def turn() -> str:
            return (await plane.execute(Prompt(TEXT))).result(Answer).text

        await harness.time_model_turns(n, meter, turn)


if __name__ == "__main__":
    harness.main("m4trix_trio", {"model-turn": model_turn}, trio.run)
