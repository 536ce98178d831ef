"""A refund that waits days for a manager, with a reminder and an escalation. No process need run meanwhile.

    python examples/slow_approval.py FILE request ORDER AMOUNT
    python examples/slow_approval.py FILE list
    python examples/slow_approval.py FILE approve ORDER --by mia --role managers
    python examples/slow_approval.py FILE reject ORDER --by dan --role directors
    python examples/slow_approval.py FILE work

Each command does whatever has become due, and exits. `work` does only that, as cron might. To see the reminder and the
escalation without waiting for days, set REFUND_PATIENCE to a few seconds.

The same network can be served, and answered with `POST /answer` or `m4trix answer`:

    m4trix serve examples/slow_approval.py:network --db FILE --recover
"""

import argparse
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from m4trix_trio import (
    AgentNetwork,
    Context,
    M4trixError,
    NetworkSetup,
    Plane,
    Principal,
    ReplyTimeoutError,
    agent,
    event,
    proxy,
)
from m4trix_trio.stores import open_sqlite_store

#: How many seconds each role gets, before its reminder and again after it.
PATIENCE = float(os.environ.get("REFUND_PATIENCE", 24 * 3600))


@event("refund-requested")
class RefundRequested(msgspec.Struct, frozen=True):
    order: str
    amount: int


@event("approval-needed")
class ApprovalNeeded(msgspec.Struct, frozen=True):
    order: str
    amount: int


@event("decision")
class Decision(msgspec.Struct, frozen=True):
    approved: bool


@event("refund-settled")
class RefundSettled(msgspec.Struct, frozen=True):
    paid: bool


async def send_mail(to: str, text: str) -> None:
    print(f"Mail to {to}: {text}")


async def pay(order: str, amount: int, idempotency_key: str) -> None:
    """A crash inside a step runs the step again. Give the key to your payment provider, so that it pays once."""
    print(f"Paid {amount} for order {order}.")


ClerkContext = Context[RefundRequested, ApprovalNeeded | RefundSettled]


async def consult(ctx: ClerkContext, role: str) -> Decision | None:
    """Ask those who have the role, and remind them once. Return None if nobody answers."""
    refund = ctx.payload
    question = ctx.ask(ApprovalNeeded(refund.order, refund.amount), Decision, of=role)
    for mail in "Please decide", "Reminder: please decide":
        await ctx.step("mail", send_mail, role, f"{mail} on {refund.amount} for order {refund.order}.")
        with suppress(ReplyTimeoutError):
            return (await question.wait(timeout=PATIENCE)).payload
    return None


@agent
async def clerk(ctx: ClerkContext) -> None:
    """After a wait or a restart this runs again from the top, and each finished step only gives its stored result."""
    refund, decision = ctx.payload, None
    for role in "managers", "directors":
        # A question closes with the step that asked it, so a manager cannot answer once it has gone to the directors.
        if decision := await ctx.step(f"consult {role}", consult, ctx, role):
            break
    is_approved = decision is not None and decision.approved
    if is_approved:
        await ctx.step("pay", pay, refund.order, refund.amount, ctx.idempotency_key)
    verdict = "approved" if is_approved else "rejected" if decision else "not decided in time"
    await ctx.step("tell", send_mail, "the customer", f"Your refund for order {refund.order} was {verdict}.")
    ctx.emit(RefundSettled(is_approved))


def wire(net: NetworkSetup) -> None:
    net.register_agent(clerk).subscribe(net.main_channel).publish_to(net.create_channel("client").proxy(proxy.sse()))
    net.ends_on(RefundSettled)


network = AgentNetwork.setup(wire, name="refunds")


async def decide(plane: Plane, order: str, decision: Decision, by: Principal) -> bool:
    """Answer, and see the refund through. Return whether the order had a question that this person may answer."""
    async for question in plane.questions(by, context_id=order):
        await plane.answer(question.id, decision, by)
        await (await plane.attach(question.run_id, context_id=order)).wait()
        return True
    return False


async def main(given: argparse.Namespace) -> str | None:
    """Return what went wrong, if anything. Leaving the plane lets each run go on until it ends or waits."""
    async with open_sqlite_store(given.file) as store, network.run(store=store, recover=True) as plane:
        try:
            if given.action == "request":
                # With the order as the run's id, a second request for it is refused.
                request = RefundRequested(given.order, given.amount)
                await plane.start(request, context_id=given.order, run_id=given.order)
            elif given.action == "list":
                async for question in plane.questions():
                    needed = question.decode(ApprovalNeeded)
                    print(f"Order {needed.order}: {needed.amount}, waiting for the {question.of}.")
            elif given.action != "work":
                by = Principal(given.by, {"roles": [given.role]})
                if not await decide(plane, given.order, Decision(given.action == "approve"), by):
                    return f"Order {given.order} is not waiting for the {given.role}."
        except M4trixError as error:
            return str(error)
    return None


def arguments() -> argparse.Namespace:
    command = argparse.ArgumentParser(description="Request a refund, or decide on one.")
    command.add_argument("file", type=Path)
    actions = command.add_subparsers(dest="action", required=True)
    request = actions.add_parser("request")
    request.add_argument("order")
    request.add_argument("amount", type=int)
    for name in "approve", "reject":
        action = actions.add_parser(name)
        action.add_argument("order")
        action.add_argument("--by", required=True)
        action.add_argument("--role", default="managers")
    actions.add_parser("list")
    actions.add_parser("work")
    return command.parse_args()


if __name__ == "__main__":
    sys.exit(trio.run(main, arguments()))
