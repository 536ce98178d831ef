"""A help desk: triage hands off to billing or support, and a refund waits for a manager, with no process running.

    python examples/support.py FILE say "I was charged twice for order 7."
    python examples/support.py FILE say "Meanwhile, how do I log in?"
    python examples/support.py FILE list
    python examples/support.py FILE approve      # or reject

It needs no key, since `Keywords` stands in for a model. Any other `Model` can be given to `help_desk`.
"""

import argparse
import json
import re
from pathlib import Path

import msgspec
import trio

from m4trix_trio import AgentNetwork, Context, NetworkSetup, Principal, ToolContext, agent, event, proxy, tool
from m4trix_trio.assistant import (
    Answer,
    Model,
    ModelEvents,
    ModelRequest,
    ModelResponse,
    ModelTurn,
    Prompt,
    ToolCall,
    conversation,
    generate,
)
from m4trix_trio.stores import open_sqlite_store


@event("to-billing")
class ToBilling(msgspec.Struct, frozen=True):
    """Charges, invoices and refunds."""

    issue: str


@event("to-support")
class ToSupport(msgspec.Struct, frozen=True):
    """Anything else."""

    issue: str


@event("refund-proposed")
class RefundProposed(msgspec.Struct, frozen=True):
    order: str


@event("decision")
class Decision(msgspec.Struct, frozen=True):
    approved: bool


async def pay_back(order: str, idempotency_key: str) -> None:
    """A crash inside a step runs the step again. Give the key to your payment provider, so that it pays once."""
    print(f"Paid back order {order}.")


@tool
async def refund(ctx: ToolContext[RefundProposed], order: str) -> str:
    """Refund an order, if a manager approves."""
    decision = await ctx.ask(RefundProposed(order), Decision, of="managers").wait()
    if not decision.payload.approved:
        return f"A manager declined to refund order {order}."
    await ctx.step("pay", pay_back, order, ctx.idempotency_key)
    return f"Order {order} is refunded."


def help_desk(model: Model) -> AgentNetwork:
    @agent(folds=[conversation])
    async def triage(ctx: Context[Prompt, ToBilling | ToSupport]) -> None:
        ctx.emit(await generate(ctx, model, instructions="Route the last message.", output=ToBilling | ToSupport))

    @agent(folds=[conversation], tools=[refund])
    async def billing(ctx: Context[ToBilling, ModelEvents | Answer]) -> None:
        ctx.emit(Answer(await generate(ctx, model, instructions=f"You work in billing. Settle: {ctx.payload.issue}")))

    @agent(folds=[conversation])
    async def support(ctx: Context[ToSupport, ModelEvents | Answer]) -> None:
        ctx.emit(Answer(await generate(ctx, model, instructions=f"You work in support. Solve: {ctx.payload.issue}")))

    def wire(net: NetworkSetup) -> None:
        desks, client = net.create_channel("desks"), net.create_channel("client").proxy(proxy.sse())
        net.register_agent(triage).subscribe(net.main_channel).publish_to(desks)
        net.register_agent(billing).subscribe(desks).publish_to(client)
        net.register_agent(support).subscribe(desks).publish_to(client)
        net.ends_on(Answer)

    return AgentNetwork.setup(wire, name="help-desk", on_busy="queue")


class Keywords:
    """Stands in for a model. It refunds any order that a message names."""

    async def respond(self, request: ModelRequest) -> ModelResponse:
        message = request.turns[-1].text
        order = re.search(r"order (\w+)", message, re.IGNORECASE)
        if request.outputs:
            desk = request.outputs[0 if order else 1]
            return ModelResponse([ToolCall("route", desk.name, json.dumps({"issue": message}))])
        if not request.tools:
            request.on_text("Please see the help page, under Account.")
        elif order:
            return ModelResponse([ToolCall("refund", "refund", json.dumps({"order": order[1]}))])
        else:
            replies = [reply.text for turn in request.turns if isinstance(turn, ModelTurn) for reply in turn.replies]
            request.on_text(replies[-1])
        return ModelResponse()


network = help_desk(Keywords())


async def main(file: Path, action: str, message: str) -> None:
    """Leaving the plane lets each run go on until it ends or waits."""
    manager, runs = Principal("mia", {"roles": ["managers"]}), []
    async with open_sqlite_store(file) as store:
        async with network.run(store=store, recover=True) as plane:
            if action == "say":
                runs.append((await plane.start(Prompt(message), context_id="chat")).id)
            elif action != "list":
                for question in [each async for each in plane.questions(manager)]:
                    await plane.answer(question.id, Decision(action == "approve"), manager)
                    await (await plane.attach(question.run_id, context_id="chat")).wait()
                    runs.append(question.run_id)
        async with network.run(store=store) as plane:
            for run_id in runs:
                for each in await plane.history("chat", run_id=run_id).run():
                    if each.name == "answer":
                        print(each.decode(Answer).text)
            async for question in plane.questions(manager):
                print(f"The refund of order {question.decode(RefundProposed).order} waits for a manager.")


if __name__ == "__main__":
    command = argparse.ArgumentParser(description="Write to a help desk, or decide on its refunds as a manager.")
    command.add_argument("file", type=Path)
    command.add_argument("action", choices=["say", "list", "approve", "reject"])
    command.add_argument("message", nargs="?", default="")
    given = command.parse_args()
    if (given.action == "say") != bool(given.message.strip()):
        command.error("say takes a message, and the other actions take none")
    trio.run(main, given.file, given.action, given.message)
