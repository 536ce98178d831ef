"""A request and its reply, with an approval from outside.

    python examples/approval.py [AMOUNT]

The clerk asks the ledger for the balance, and then its tool asks you. `--graph` prints the network.
"""

import argparse
import sys

import msgspec
import trio

from m4trix_trio import AgentNetwork, Context, NetworkSetup, ToolContext, ToolError, agent, event, proxy, tool


@event("payment")
class Payment(msgspec.Struct, frozen=True):
    amount: int


@event("balance-request")
class BalanceRequest(msgspec.Struct, frozen=True): ...


@event("balance")
class Balance(msgspec.Struct, frozen=True):
    amount: int


@event("approval-request")
class ApprovalRequest(msgspec.Struct, frozen=True):
    amount: int


@event("approval")
class Approval(msgspec.Struct, frozen=True):
    granted: bool


@event("receipt")
class Receipt(msgspec.Struct, frozen=True):
    text: str


@tool
async def pay(ctx: ToolContext[ApprovalRequest], amount: int) -> str:
    """Pay an amount, once a person has approved it."""
    approval = await ctx.emit_and_await(ApprovalRequest(amount), Approval, timeout=3600)
    if not approval.payload.granted:
        raise ToolError("The payment was declined.")
    return f"Paid {amount}."


@agent(tools=[pay])
async def clerk(ctx: Context[Payment, BalanceRequest | Receipt]) -> None:
    balance = (await ctx.emit_and_await(BalanceRequest(), Balance)).payload.amount
    if ctx.payload.amount > balance:
        ctx.emit(Receipt(f"The balance is only {balance}."))
    else:
        ctx.emit(Receipt((await ctx.tools.execute_for_model("pay", {"amount": ctx.payload.amount})).text))


@agent(replies=[Balance])
async def ledger(ctx: Context[BalanceRequest, Balance]) -> None:
    ctx.emit(Balance(100))


def wire(net: NetworkSetup) -> None:
    books = net.create_channel("books").events(BalanceRequest, Balance)
    desk = net.create_channel("desk").events(ApprovalRequest, Receipt).proxy(proxy.custom("terminal"))
    net.register_agent(clerk).subscribe(net.main_channel).publish_to(books, desk)
    net.register_agent(ledger).subscribe(books).publish_to(books)
    net.ends_on(Receipt)


network = AgentNetwork.setup(wire)


async def main(amount: int) -> None:
    async with network.run() as plane, plane.stream(Payment(amount), channel="desk") as events:
        async for envelope in events:
            match envelope.payload:
                case ApprovalRequest(asked):
                    print(f"Pay {asked}? [y/N]", flush=True)
                    answer = await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
                    await events.run.reply(envelope, Approval(answer.strip().lower() in ("y", "yes")))
                case Receipt(text):
                    print(text)


if __name__ == "__main__":
    command = argparse.ArgumentParser(description="Make a payment that you approve.")
    command.add_argument("amount", type=int, nargs="?", default=40)
    command.add_argument("--graph", action="store_true", help="print the network as a Mermaid diagram")
    arguments = command.parse_args()
    if arguments.graph:
        print(network.to_mermaid(), end="")
    else:
        trio.run(main, arguments.amount)
