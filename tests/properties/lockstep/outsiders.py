"""Those who publish into a run, or read it, from outside."""

import math
from functools import partial

import trio

from m4trix_trio import (
    RunEndedError,
    RunLimitExceededError,
)

from ..scenarios import TRANSIENT
from .common import TYPES, brief, pause


async def outsider(play, steps):
    for kind, *arguments in steps:
        match kind, arguments:
            case "publish", (name, channels):
                await publish(play, name, channels)
            case "impatient", (name, channels, patience):
                await publish_impatiently(play, name, channels, patience)
            case "reply", (name, channels):
                await publish(play, name, channels, *await last_request(play))
            case "ask", (name, channels, wanted):
                request = play.new_request(wanted)
                event, payload = play.new_event(name, channels, request)
                play.model.publish(event)
                ask = play.world.plane.publish_and_await
                await play.await_reply(
                    request, ask(payload, TYPES[wanted], channel=channels, timeout=math.inf, **play.ids)
                )
                return  # the wait may have lasted until the idle timeout
            case "replay", (channel,) if play.handle:
                async with play.handle.events(channel) as events:
                    play.replays.append((channel, read := []))
                    await play.world.read(events, read, replayed=True)
                return
            case (("sleep" | "steps"), (amount,)):
                await pause(kind, amount)


async def last_request(play):
    """The newest stored request, as the model and as the plane name it."""
    in_model = {each.value: each.correlation for each in play.model.order}
    for each in reversed(await play.history()):
        if each.meta.correlation_id and (request := in_model.get(each.payload.get("n"))):
            return request, each.meta.correlation_id
    return None, None


async def publish(play, name, channels, request=None, correlation_id=None, announce=None):
    event, payload = play.new_event(name, channels, request)
    publish = play.model.publish(event)
    if announce:
        announce(publish)
    try:
        await play.world.plane.publish(payload, channel=channels, correlation_id=correlation_id, **play.ids)
        fate = "admitted"
        play.last_busy = trio.current_time()
        play.expect(name in TRANSIENT or brief(event) in map(brief, await play.history()), "G6: not stored yet")
    except RunLimitExceededError:
        fate = "over-limit"
    except RunEndedError:
        fate = publish.fate if play.lost_from else "ended"
    finally:
        play.model.withdraw(publish)
    play.expect(fate == publish.fate, f"G6: {event} was {fate}, not {publish.fate}")


async def publish_impatiently(play, name, channels, patience):
    async def give_up(publish):
        await pause(*patience)
        publish.cancelled = True
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        await publish(play, name, channels, announce=partial(nursery.start_soon, give_up))
