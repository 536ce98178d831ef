"""Pydantic AI's `Agent` on a `FunctionModel`: not streamed, with no instrumentation and nothing stored."""

import json

from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai.usage import RequestUsage

import harness
from harness import ADDITIONS, TEXT, Meter


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    usage = RequestUsage(input_tokens=10, output_tokens=5)
    if sums := [str(part.content) for part in messages[-1].parts if isinstance(part, ToolReturnPart)]:
        return ModelResponse([TextPart(" ".join(sums))], usage=usage)
    calls = [ToolCallPart("add", json.dumps(arguments), id) for id, arguments in ADDITIONS.items()]
    return ModelResponse(calls, usage=usage)


async def model_turn(n: int, meter: Meter) -> None:
    agent = Agent(FunctionModel(respond), name="benchmark", tools=[add], instructions=TEXT)

    async def turn() -> str:
        return (await agent.run(TEXT)).output

    await harness.time_model_turns(n, meter, turn)


if __name__ == "__main__":
    harness.main("pydantic-ai", {"model-turn": model_turn})
