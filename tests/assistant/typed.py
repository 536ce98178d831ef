"""Asking a model for typed output, in a network of one agent."""

import msgspec

from m4trix_trio import AgentNetwork, Context, agent
from m4trix_trio.assistant import Answer, Prompt, generate


class Refund(msgspec.Struct, frozen=True):
    cents: int


class Reply(msgspec.Struct, frozen=True):
    is_polite: bool


async def generated(model, output, *, tools=(), prompt="Refund 4 cents."):
    results = []

    @agent(tools=list(tools))
    async def asker(ctx: Context[Prompt, Answer]):
        results.append(await generate(ctx, model, prompt, output=output))
        ctx.emit(Answer("Done."))

    def wire(net):
        net.register_agent(asker).subscribe(net.main_channel).publish_to(net.create_channel("client"))
        net.ends_on(Answer)

    async with AgentNetwork.setup(wire).run() as plane:
        await plane.execute(Prompt(prompt))
    return results[0]
