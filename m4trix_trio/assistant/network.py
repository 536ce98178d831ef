"""The assistant: a network whose agent answers each prompt with `generate`."""

from collections.abc import Callable, Iterable
from typing import Any

from m4trix_trio import AgentNetwork, Context, NetworkSetup, Tool, agent, event_name, proxy

from .conversation import conversation
from .events import Answer, ModelEvents, Prompt, ToolCalls, ToolReply, ToolsDone
from .loop import check_settings, generate, run_calls
from .model import Model, ModelError

SYSTEM = "You are a helpful assistant. Use a tool when it helps."
#: The durable events that `max_events` allows for each step: its calls' replies, and what its tools emit.
EVENTS_PER_STEP = 200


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
    check_settings(model, max_steps, token_budget)
    tools = list(tools)

    @agent(id="model", folds=[conversation], tools=tools)
    async def answer(ctx: Context[Prompt | ToolsDone, ModelEvents | Answer]) -> None:
        if isinstance(ctx.payload, Prompt) or ctx.trigger.meta.agent_id == "tools":
            limits = {"max_steps": max_steps, "token_budget": token_budget}
            try:
                ctx.emit(await generate(ctx, model, instructions=system, output=Answer, **limits))  # type: ignore[call-overload]
            except ModelError as error:
                ctx.fail(error)

    @agent(id="tools", tools=tools)
    async def finish_stored_step(ctx: Context[ToolCalls, ToolReply | ToolsDone]) -> None:
        """A run that format version 2 began made its calls in this agent, and may have been left in the middle."""
        if not ctx.payload.step:
            own = (each for each in await ctx.history.run() if each.meta.causation_id == ctx.trigger.event_id)
            done = {each.decode(ToolReply).index for each in own if each.name == event_name(ToolReply)}
            await run_calls(ctx, ctx.tools, ctx.payload.calls, token_budget, skip=done)

    def wire_all(net: NetworkSetup) -> None:
        client, steps = net.create_channel("client").proxy(proxy.sse()), net.create_channel("steps")
        steps.events(ToolCalls, ToolsDone)
        net.register_agent(answer).subscribe(net.main_channel, steps).publish_to(client, steps)
        net.register_agent(finish_stored_step).subscribe(steps).publish_to(client, steps)
        net.ends_on(Answer)
        if wire is not None:
            wire(net)

    defaults: dict[str, Any] = {
        "on_busy": "queue",
        "max_depth": 2 * max_steps + 25,
        "max_events": EVENTS_PER_STEP * max_steps,
    }
    return AgentNetwork.setup(wire_all, **defaults | options)
