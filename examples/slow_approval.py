"""An approval that can wait for days, because nothing runs meanwhile.

    python examples/slow_approval.py FILE request ORDER AMOUNT
    python examples/slow_approval.py FILE approve ORDER
    python examples/slow_approval.py FILE reject ORDER

Each command is one run of the order's context, in a process of its own. Of two answers the first wins: a later one
finds the order settled, and of two at the same moment, one is fenced.
"""

import argparse
import random
import sys
from pathlib import Path

import msgspec
import trio

from m4trix_trio import (
    AgentNetwork,
    Context,
    ContextFold,
    Envelope,
    FencedError,
    M4trixError,
    NetworkSetup,
    RunFailedError,
    agent,
    event,
)
from m4trix_trio.stores import open_sqlite_store


@event("requested")
class Requested(msgspec.Struct, frozen=True):
    amount: int


@event("decided")
class Decided(msgspec.Struct, frozen=True):
    approved: bool


@event("notice")
class Notice(msgspec.Struct, frozen=True):
    text: str


class Order(msgspec.Struct, frozen=True):
    amount: int = 0
    #: The first decision in the log, which is the one that counts.
    decision_id: str | None = None
    approved: bool = False


order = ContextFold("order", initial=Order, state=Order)


@order.on(Requested)
def requested(state: Order, envelope: Envelope[Requested]) -> Order:
    return Order(envelope.payload.amount)


@order.on(Decided)
def decided(state: Order, envelope: Envelope[Decided]) -> Order:
    return state if state.decision_id else Order(state.amount, envelope.meta.event_id, envelope.payload.approved)


@agent(folds=[order])
async def clerk(ctx: Context[Requested | Decided, Notice]) -> None:
    state = await ctx.read(order)
    verdict = f"The refund of {state.amount} is {'approved' if state.approved else 'rejected'}."
    if state.decision_id is None:
        ctx.emit(Notice(f"The refund of {state.amount} is waiting for an answer."))
    else:
        ctx.emit(Notice(verdict if state.decision_id == ctx.trigger.meta.event_id else f"Too late. {verdict}"))


def wire(net: NetworkSetup) -> None:
    net.register_agent(clerk).subscribe(net.main_channel).publish_to(net.create_channel("notices"))
    net.ends_on(Notice)


network = AgentNetwork.setup(wire)


async def main(file: Path, order_id: str, payload: Requested | Decided) -> None:
    async with open_sqlite_store(file) as store, network.run(store=store) as plane:
        while True:
            async with plane.open_session(
                order_id, mode="create" if isinstance(payload, Requested) else "resume"
            ) as session:
                try:
                    print((await session.execute(payload)).result(Notice).text)
                    return
                except RunFailedError as error:
                    if not isinstance(error.__cause__, FencedError):
                        raise
            # Someone else wrote at the same moment. Go on from what is there now.
            await trio.sleep(random.uniform(0.05, 0.2))


if __name__ == "__main__":
    command = argparse.ArgumentParser(description="Request a refund, or answer such a request.")
    command.add_argument("file", type=Path)
    command.add_argument("action", choices=["request", "approve", "reject"])
    command.add_argument("order")
    command.add_argument("amount", type=int, nargs="?", default=10)
    given = command.parse_args()
    try:
        trio.run(
            main,
            given.file,
            given.order,
            Requested(given.amount) if given.action == "request" else Decided(given.action == "approve"),
        )
    except M4trixError as error:
        sys.exit(str(error))
