"""An agent that follows its script."""

from contextlib import suppress

import trio

from m4trix_trio import (
    EmitValidationError,
    RunLimitExceededError,
)
from m4trix_trio.core.scheduling import ungrouped

from .common import END_GRACE, TYPES, ScriptError, brief, pause

#: A sent transient event is neither dropped nor counted, so sends must stop somewhere.
MOST_EVENTS = 60


async def invoke(play, name, plan, ctx):
    current = play.model.mailboxes[name].current
    play.expect(current and brief(current) == brief(ctx.trigger), f"G1: {name} got {brief(ctx.trigger)}, not {current}")
    play.expect(name not in play.running, "G2: two invocations at once")
    play.world.saw("an agent", ctx.trigger)
    if current is None or not play.exact:
        return
    play.running.add(name)
    raised, invalid, began = False, False, 0
    try:
        for step in plan.scripts[ctx.payload.n % len(plan.scripts)]:
            raised = step == ("raise",) and not invalid
            if raised:
                play.raised.append(ScriptError())
                raise play.raised[-1]
            invalid |= step == ("invalid",)
            began = began if play.model.ending else trio.current_time()
            await agent_step(play, name, plan, ctx, *step)
    except trio.Cancelled:
        ending, in_grace = play.model.ending, trio.current_time() < began + END_GRACE
        play.expect(ending and not (ending.spared == name and in_grace), f"G13: {name} was cancelled too early")
        raise
    finally:
        if plan.cleanup:
            with trio.CancelScope(shield=True):
                await trio.sleep(plan.cleanup)
        play.running.remove(name)
        play.last_busy = trio.current_time()
        play.model.leave(name, raised=raised)


async def agent_step(play, name, plan, ctx, kind, *arguments):
    ending = play.model.ending
    admitted = [brief(each) for each in play.model.order if not each.transient]
    match kind, arguments:
        case "emit", (event_name, times):
            for _ in range(times):
                event, payload = play.new_event(event_name, plan.publishes)
                fate, over_limit = play.model.emit(name, event), True
                with suppress(RunLimitExceededError):
                    ctx.emit(payload)
                    over_limit = False
                play.expect(over_limit == (fate == "over-limit"), f"G12: the emit of {event} was not {fate}")
        case "send", (event_name, times, patience):
            for _ in range(times if len(play.model.order) < MOST_EVENTS else 0):
                await send(play, name, ctx, *play.new_event(event_name, plan.publishes), patience)
        case "ask", (event_name, wanted, every):
            request = play.new_request(wanted, every)
            event, payload = play.new_event(event_name, plan.publishes, request)
            play.model.emit(name, event)
            where = lambda reply: reply.payload.n % every == 0  # noqa: E731
            await play.await_reply(request, ctx.emit_and_await(payload, TYPES[wanted], where=where, timeout=2))
        case "usage", (tokens, cost):
            play.model.report_usage(tokens, cost)
            ctx.report_usage(input_tokens=tokens, cost_usd=cost)
        case "complete", ():
            play.model.complete(name)
            ctx.complete()
        case "fail", ():
            play.model.fail()
            play.raised.append(ScriptError())
            ctx.fail(play.raised[-1])
        case "invalid", ():
            play.model.emit_invalid(name)
            with suppress(EmitValidationError):
                ctx.emit(TYPES["a"]("not a number"))
        case "read", ():
            history = [brief(each) for each in await ctx.history.run()]
            play.expect(history[: len(admitted)] == admitted, "G5: a read missed an earlier event")
        case "flush", ():
            await ctx.flush()
            history = await play.history()
            play.expect(len(history) >= len(admitted), "G7: flush returned before the events were stored")
        case (("sleep" | "steps"), (amount,)):
            await pause(kind, amount)
            play.expect(not amount or not ending or ending.spared == name, f"G13: {name} went on after the end")


async def send(play, name, ctx, event, payload, patience):
    async def give_up():
        await pause(*patience)
        sent.cancelled = True
        nursery.cancel_scope.cancel()

    async def send_and_check():
        try:
            await ctx.send(payload)
            play.expect(sent.fate in ("admitted", "ended"), f"G24: the send of {event} returned, but was {sent.fate}")
        except RunLimitExceededError:
            play.expect(sent.fate == "over-limit", f"G12: the send of {event} was not {sent.fate}")
        finally:
            play.model.withdraw(sent)

    sent = play.model.send(name, event)
    if patience is None:
        await send_and_check()
    else:
        with ungrouped:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(give_up)
                await send_and_check()
                nursery.cancel_scope.cancel()
