"""Whether a client's messages continue the stored conversation, which is the one that the model will see.

A turn's start event has a causation id that names its thread and its user message. A front end that edits or
regenerates drops the messages after that point, so it is enough to look for the newest turn among what it sends.
"""

from collections.abc import Collection

import msgspec

from m4trix_trio import History, RunFailed, StoredEvent

from .. import ids
from ..refusals import Refusal
from .run_input import RunInput, mark


def cause_of(given: RunInput, run_id: str) -> str:
    """The same for two requests only if they start this run with the same message."""
    content = ids.fingerprint(run_id, msgspec.json.encode(given.prompt()))
    return f"{_thread_prefix(given)}{given.prompt_mark}:{content}"


async def dropped_turn(history: History, triggers: Collection[type], given: RunInput) -> str | None:
    """The run id of the thread's newest turn, if the client has changed or dropped it. A failed turn may be retried."""
    start = await _newest_start(history, triggers)
    if start is None or not (cause := start.meta.causation_id or "").startswith(_thread_prefix(given)):
        return None
    if cause.split(":")[2] in given.earlier_prompt_marks:
        return None
    if cause == cause_of(given, run_id := start.meta.run_id):
        failures = (await history.context(names=[RunFailed], limit=1)).events
        if run_id == given.run_id or any(each.meta.run_id == run_id for each in failures):
            return None
    return run_id


def diverged(run_id: str) -> Refusal:
    message = (
        "The stored conversation has a turn that these messages change or leave out, and the model would still see it. "
        "Editing and regenerating are not supported in a thread. Send a new message after the others, or use a new "
        "threadId."
    )
    return Refusal(409, "conversation_diverged", message=message, runId=run_id)


def _thread_prefix(given: RunInput) -> str:
    return f"ag-ui:{mark(given.thread_id)}:"


async def _newest_start(history: History, triggers: Collection[type]) -> StoredEvent | None:
    """An agent may emit a trigger event too, or start a child run with one."""
    page = await history.context(names=triggers, limit=1)
    while page.events and page.events[0].meta.depth:
        if page.cursor is None:
            return None
        page = await history.context(names=triggers, limit=1, before=page.cursor)
    return page.events[0] if page.events else None
