"""Answering other planes about this one's runs, through the same access that a caller here would use."""

from collections.abc import Awaitable, Callable
from functools import partial

from ...core.errors import RunUnavailableError, UnknownQuestionError
from ...core.lifecycle import RUN_END_NAMES
from ...stores.questions import is_question_id
from ..handles.locator import RunAccess, RunHere, find_here
from ..run.endings import left_error
from ..run.environment import RunEnvironment
from ..run.readers import Reader
from ..run_table import RunTable
from .messages import Began, Cancel, Done, Ended, Events, Follow, Locate, Publish, Question
from .rpc import SendAnswer


def answerer(
    env: RunEnvironment, table: RunTable, has_claims: bool, asked: Question
) -> Callable[[SendAnswer], Awaitable[None]] | None:
    """Where runs have claims, an end that is not stored may yet be replaced, so other planes are sent to the store."""
    is_remembered = not has_claims and (asked.key, asked.run_id) in table.remembered
    is_known = table.find_live(asked.key, asked.run_id) or is_remembered
    return partial(_answer, env, table, has_claims, asked) if is_known or not isinstance(asked, Locate) else None


async def _answer(env: RunEnvironment, table: RunTable, has_claims: bool, question: Question, send: SendAnswer) -> None:
    if (run := await find_here(table, question.key, question.run_id)) is None:
        if isinstance(question, Locate):
            return
        if has_claims:
            raise left_error(question.run_id)
        raise RunUnavailableError(f"Run {question.run_id!r} has left the plane that had it. Attach to it again.")
    match question:
        case Publish(correlation_id=id) if is_question_id(id):  # once stored, a rerun would take it for the answer
            raise UnknownQuestionError("An event from another plane cannot answer a question. Use plane.answer.")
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
    if has_claims and not _has_stored_end(run):
        raise left_error(question.run_id)
    send(Ended(outcome.end_event, None if outcome.event is None else outcome.event.to_stored(())))


def _has_stored_end(run: RunAccess) -> bool:
    """False if that is no longer known. A run with no claim has only the end that its plane gives."""
    return isinstance(run, RunHere) and (run.run.claim is None or run.run.claim.has_stored_end)


async def _forward(run: RunAccess, reader: Reader, question: Follow, send: SendAnswer) -> None:
    async with run.follow(reader, is_client=question.holds) as position:
        if position is not None:
            send(Began(*position))
            async for first in reader:
                batch = [first, *reader.take_live()]
                if batch[-1].name in RUN_END_NAMES and not _has_stored_end(run):
                    batch = batch[:-1]
                if wanted := [each for each in batch if question.correlation_id in (None, each.stamp.correlation_id)]:
                    send(Events([each.to_stored(()) for each in wanted]))
