"""Answering other planes about this one's runs, through the same access that a caller here would use."""

from collections.abc import Awaitable, Callable
from functools import partial

from ...core.errors import RunUnavailableError
from ..handles.locator import RunAccess, find_here
from ..run.environment import RunEnvironment
from ..run.readers import Reader
from ..run_table import RunTable
from .messages import Began, Cancel, Done, Ended, Events, Follow, Locate, Publish, Question
from .rpc import SendAnswer


def answerer(env: RunEnvironment, table: RunTable, asked: Question) -> Callable[[SendAnswer], Awaitable[None]] | None:
    is_known = table.find_live(asked.key, asked.run_id) or (asked.key, asked.run_id) in table.remembered
    return partial(_answer, env, table, asked) if is_known or not isinstance(asked, Locate) else None


async def _answer(env: RunEnvironment, table: RunTable, question: Question, send: SendAnswer) -> None:
    if (run := await find_here(table, question.key, question.run_id)) is None:
        if isinstance(question, Locate):
            return
        raise RunUnavailableError(f"Run {question.run_id!r} has left the plane that had it. Attach to it again.")
    match question:
        case Publish(_, _, name, transient, data, channels, correlation_id):
            route = env.routes.named(name, channels, transient=transient)
            await run.publish(route, route.codec.encode(route.codec.decode(data), env.max_event_bytes), correlation_id)
        case Cancel(reason=reason):
            await run.cancel(reason)
        case Follow():
            await _forward(run, Reader(env.pacing_clock, env.routes.channel_name(question.channel)), question, send)
    if isinstance(question, Locate | Publish | Cancel):
        send(Done())
        return
    outcome = await run.wait()
    assert outcome.end_event is not None
    send(Ended(outcome.end_event, None if outcome.event is None else outcome.event.to_stored(())))


async def _forward(run: RunAccess, reader: Reader, question: Follow, send: SendAnswer) -> None:
    async with run.follow(reader, is_client=question.holds) as position:
        if position is not None:
            send(Began(*position))
            async for first in reader:
                batch = (first, *reader.take_live())
                if wanted := [each for each in batch if question.correlation_id in (None, each.stamp.correlation_id)]:
                    send(Events([each.to_stored(()) for each in wanted]))
