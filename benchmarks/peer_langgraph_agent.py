"""LangGraph's prebuilt agent: not streamed, with no checkpointer and LangSmith tracing off."""

import warnings
from typing import Any, Self

import langsmith
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.prebuilt import create_react_agent

import harness
from harness import ADDITIONS, TEXT, Meter


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class InstantModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "instant"

    def bind_tools(self, *args: Any, **options: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **options: Any) -> ChatResult:
        sums = [str(each.content) for each in messages if isinstance(each, ToolMessage)]
        calls = [] if sums else [{"id": id, "name": "add", "args": arguments} for id, arguments in ADDITIONS.items()]
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        message = AIMessage(" ".join(sums), tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(self, messages: list[BaseMessage], *args: Any, **options: Any) -> ChatResult:
        """The default would go to a thread."""
        return self._generate(messages)


async def model_turn(n: int, meter: Meter) -> None:
    with warnings.catch_warnings(action="ignore"):  # it points to its successor, in the langchain package
        agent = create_react_agent(InstantModel(), [add], prompt=TEXT)

    async def turn() -> str:
        return str((await agent.ainvoke({"messages": [("user", TEXT)]}))["messages"][-1].content)

    await harness.time_model_turns(n, meter, turn)


if __name__ == "__main__":
    langsmith.configure(enabled=False)
    harness.main("langgraph", {"model-turn": model_turn})
