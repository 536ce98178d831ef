"""Answering other planes about this one's runs, through the same `Run` that a caller here would use."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from ...core.errors import RunUnavailableError
from ..handle import Run
from ..readers import Reader
from .link import Say
from .messages import Began, Cancel, Done, Ended, Events, Follow, Locate, Publish, Question

if TYPE_CHECKING:
    from ..services import Services


def answerer(services: Services, question: Question) -> Callable[[Say], Awaitable[None]] | None:
    if isinstance(question, Locate) and not services.registry.knows(question.key, question.run_id):
        return None
    return partial(_answer, services, question)


async def _answer(services: Services, question: Question, say: Say) -> None:
    run = Run(services, question.key, question.run_id, None)
    if not await run._where.look_here():
        if isinstance(question, Locate):
            return
        raise RunUnavailableError(f"Run {run.id!r} has left the plane that had it. Attach to it again.")
    match question:
        case Publish(_, _, name, transient, data, channels, correlation_id):
            route = services.routes.named(name, channels, transient=transient)
            draft = route.codec.encode(route.codec.decode(data), services.options.max_event_bytes)
            await run._publish(route, draft, correlation_id)
        case Cancel(reason=reason):
            run.cancel(reason)
        case Follow():
            await _forward(run, question, say)
    if isinstance(question, Locate | Publish | Cancel):
        say(Done())
        return
    outcome = await run.wait()
    assert outcome.end_event is not None
    say(Ended(outcome.end_event, None if outcome.event is None else outcome.event.to_stored(())))


async def _forward(run: Run, question: Follow, say: Say) -> None:
    if (live := run._where.live) is None or live.outcome is not None:
        return
    reader = Reader(live.services.pacing_clock, live.services.routes.channel_name(question.channel))
    with live.followed_by(reader, holds=question.holds) as (token, delivered):
        say(Began(token, delivered))
        async for first in reader:
            batch = (first, *reader.take_live())
            if wanted := [each for each in batch if question.correlation_id in (None, each.stamp.correlation_id)]:
                say(Events([each.to_stored(()) for each in wanted]))
