"""The assistant's two agents: one calls the model, and one runs the tools that it asks for."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import trio

from m4trix_trio import (
    AgentNetwork,
    ArgumentError,
    Context,
    ContextFold,
    NetworkSetup,
    Segment,
    Tool,
    Toolbox,
    agent,
    event_name,
    proxy,
)

from .conversation import CURRENT_TURN, Turn, UserTurn, conversation, for_model, transcript, whole
from .events import Answer, Prompt, Token, ToolCall, ToolCalls, ToolReply, ToolsDone
from .model import Model, ModelError, ModelRequest, ModelResponse

SYSTEM = "You are a helpful assistant. Use a tool when it helps."
SUMMARIZE = "Summarize this conversation for your own later use. Keep facts, names, numbers, decisions and open tasks."
#: The durable events that `max_events` allows for each step: its calls' replies, and what its tools emit.
EVENTS_PER_STEP = 200

ModelContext = Context[Prompt | ToolsDone, Token | ToolCalls | Answer]

_steps = ContextFold("assistant-steps", initial=int, state=int, scope="run")
_steps.on(ToolCalls)(lambda steps, envelope: steps + 1)


def assistant_network(
    model: Model,
    *,
    tools: Iterable[Tool] = (),
    system: str = SYSTEM,
    token_budget: int = 32_000,
    max_steps: int = 50,
    wire: Callable[[NetworkSetup], object] | None = None,
    **options: Any,
) -> AgentNetwork:
    """Make a network whose runs begin with a `Prompt` and end with an `Answer`. Stream its channel "client".

    Past `token_budget`, the model summarizes the older turns. A run fails after `max_steps` steps with no answer.
    `wire` can add agents of your own, and the other options go to `AgentNetwork.setup`.
    """
    for name, number in ("token_budget", token_budget), ("max_steps", max_steps):
        if type(number) is not int or number < 1:
            raise ArgumentError(f"{name} must be a whole number of at least 1, not {number!r}.")
    if not callable(getattr(model, "respond", None)):
        raise ArgumentError("model must be an OpenAIModel, an AnthropicModel, a ScriptedModel or a Model of your own.")
    tools = list(tools)

    @agent(id="model", folds=[conversation, _steps], tools=tools)
    async def think(ctx: ModelContext) -> None:
        async def summarize(summary: str | None, older: Sequence[Segment[Turn]]) -> str:
            text = "\n\n".join(transcript(turn) for turn in _with_summary(summary, older))
            summary, _ = await _ask(ctx, model, SUMMARIZE, [UserTurn(text)], None, stream=False)
            if not summary.strip():
                raise ModelError("The model gave an empty summary, so the conversation was left as it is. Try again.")
            return summary

        try:
            if await ctx.read(_steps) >= max_steps:
                raise ModelError(f"The model took {max_steps} steps and gave no answer. Ask again, or raise max_steps.")
            kept = await ctx.compact(
                conversation, view=whole, budget=token_budget, keep_from=CURRENT_TURN, summarize=summarize
            )
            state = for_model(kept.state, token_budget).state
            text, response = await _ask(ctx, model, system, _with_summary(state.summary, state.segments), ctx.tools)
            if response.calls and response.truncated:
                raise ModelError("The model reached its output limit inside a tool call. Raise it, or ask for less.")
        except ModelError as error:
            ctx.fail(error)
            return
        calls = tuple(ToolCall(*map(_valid, msgspec.structs.astuple(call))) for call in response.calls)
        ctx.emit(ToolCalls(text, calls) if calls else Answer(text, response.truncated))

    @agent(id="tools", tools=tools)
    async def act(ctx: Context[ToolCalls, ToolReply | ToolsDone]) -> None:
        async def run(index: int, call: ToolCall) -> None:
            if ctx.attempt == 1 or not await _has_reply(ctx, index):
                result = await ctx.tools.execute_for_model(call.name, call.arguments, tool_call_id=call.id)
                ctx.emit(ToolReply(index, call.name, result.ok, result.text))

        async with trio.open_nursery() as nursery:
            for index, call in enumerate(ctx.payload.calls):
                nursery.start_soon(ctx.step, f"call {index}", run, index, call)
        ctx.emit(ToolsDone())

    def wire_all(net: NetworkSetup) -> None:
        client, steps = net.create_channel("client").proxy(proxy.sse()), net.create_channel("steps")
        steps.events(ToolCalls, ToolsDone)
        net.register_agent(think).subscribe(net.main_channel, steps).publish_to(client, steps)
        net.register_agent(act).subscribe(steps).publish_to(client, steps)
        net.ends_on(Answer)
        if wire is not None:
            wire(net)

    # A step is two hops. The rest of the default depth is left for what tools start.
    defaults: dict[str, Any] = {
        "on_busy": "queue",
        "max_depth": 2 * max_steps + 25,
        "max_events": EVENTS_PER_STEP * max_steps,
    }
    return AgentNetwork.setup(wire_all, **defaults | options)


async def _has_reply(ctx: Context[ToolCalls, Any], index: int) -> bool:
    """Only in a run that format version 2 began can a reply be stored without its step."""
    replies = (each for each in await ctx.history.run() if each.name == event_name(ToolReply))
    return any(
        each.meta.causation_id == ctx.trigger.event_id and each.decode(ToolReply).index == index for each in replies
    )


async def _ask(
    ctx: ModelContext, model: Model, system: str, turns: list[Turn], tools: Toolbox | None, *, stream: bool = True
) -> tuple[str, ModelResponse]:
    pieces: list[str] = []

    def on_text(piece: str) -> None:
        pieces.append(piece)
        if stream and piece:
            ctx.emit(Token(_valid(piece)))

    request = ModelRequest(system=system, turns=turns, tools=tools or None, on_text=on_text, on_usage=ctx.report_usage)
    response = await model.respond(request)
    return _valid("".join(pieces)), response


def _with_summary(summary: str | None, segments: Sequence[Segment[Turn]]) -> list[Turn]:
    earlier = [] if summary is None else [UserTurn(f"A summary of our conversation so far:\n{summary}")]
    return [*earlier, *(segment.data for segment in segments)]


def _valid(text: str) -> str:
    """A server may split a surrogate pair between two pieces. Join the halves, and replace any left alone."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
