"""The networks whose runs are in the fixtures. Both the release that wrote those and today's code run this file."""

import msgspec
import trio

from m4trix_trio import AgentNetwork, Context, ToolContext, agent, event, tool
from m4trix_trio.assistant import ModelResponse, ToolCall, assistant_network


@event("job")
class Job(msgspec.Struct, frozen=True):
    kind: str


@event("note")
class Note(msgspec.Struct, frozen=True):
    text: str


@event("question")
class Question(msgspec.Struct, frozen=True):
    pass


@event("verdict")
class Verdict(msgspec.Struct, frozen=True):
    text: str


@event("done")
class Done(msgspec.Struct, frozen=True):
    pass


class World:
    """Notes side effects. If it `stalls`, no work gets past its `midway`."""

    def __init__(self, *, stalls):
        self.stalls, self.stalled, self.effects = stalls, 0, []

    async def midway(self, what):
        if self.stalls:
            self.stalled += 1
            await trio.sleep_forever()
        self.effects.append(what)


def shop(world):
    @tool
    async def pack(ctx: ToolContext[Note]) -> str:
        """Pack a parcel."""
        ctx.emit(Note("packing"))
        await world.midway("packed")
        return "parcel"

    @agent(tools=[pack])
    async def worker(ctx: Context[Job, Note | Question | Done]) -> None:
        world.effects.append(f"{ctx.payload.kind} {ctx.attempt}")
        match ctx.payload.kind:
            case "fails":
                ctx.fail("Out of stock.")
                return
            case "emits":
                ctx.emit(Note("one \0 \\u0000"))
                ctx.emit(Note("two"))
                await world.midway("emitted")
                ctx.emit(Note("three"))
            case "asks":
                ctx.emit(Note((await ctx.emit_and_await(Question(), Verdict, timeout=600)).payload.text))
            case "calls":
                ctx.emit(Note((await ctx.tools.execute_for_model("pack", "{}")).text))
            case "quick":
                ctx.report_usage(input_tokens=1, model="small")
            case "slow":
                ctx.report_usage(input_tokens=10, model="large")
                ctx.emit(Note("reported"))
                await world.midway("spent")
                ctx.report_usage(input_tokens=20, model="large")
            case "parent" | "grandparent" | "waiting parent" as kind:
                ctx.report_usage(input_tokens=100, model="large")
                await ctx.execute(Job("parent" if kind == "grandparent" else "quick"))
                ctx.emit(Note("first child"))
                await ctx.execute(Job("slow" if kind == "waiting parent" else "quick"))
            case "delegates":
                ctx.report_usage(input_tokens=100, model="large")
                await ctx.execute(Job("quick"))
                ctx.emit(Question())
                return
        ctx.emit(Done())

    @agent
    async def judge(ctx: Context[Question, Verdict | Done]) -> None:
        await world.midway("judged")
        ctx.emit(Verdict("yes") if ctx.trigger.meta.correlation_id else Done())

    def wire(net):
        for each in worker, judge:
            net.register_agent(each).subscribe(net.main_channel).publish_to(net.main_channel)
        net.ends_on(Done)

    return AgentNetwork.setup(wire, name="shop")


def helpdesk(world):
    @tool
    async def look_up(slowly: bool) -> str:
        """Look something up."""
        world.effects.append(f"look up slowly={slowly}")
        if slowly:
            await world.midway("looked up")
        return "found"

    class Model:
        async def respond(self, request):
            world.effects.append("model")
            request.on_usage(input_tokens=5, model="small")
            if len(request.turns) > 1:
                request.on_text("Both found.")
                return ModelResponse()
            return ModelResponse([ToolCall(each, "look_up", f'{{"slowly": {each}}}') for each in ("false", "true")])

    return assistant_network(Model(), tools=[look_up], name="helpdesk")
