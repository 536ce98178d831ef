"""Saying what each task of a stuck scenario is waiting for."""

import linecache
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import trio

from ..core.events import listed
from ..runtime.handles.locator import Locator
from ..runtime.run.backpressure import Line
from ..runtime.run.concurrency import ConcurrencyCap
from ..runtime.run.mailbox import Mailbox
from ..runtime.run.readers import PacingReader, Reader
from ..runtime.run.replies import Request
from ..runtime.run.run import LiveRun
from ..runtime.run.waiting import Waiting
from ..runtime.run.writer import Writer
from ..runtime.run_table import RunTable

#: What it means to be suspended in each of the runtime's functions, given that function's locals.
_REASONS: dict[CodeType, Callable[[dict[str, Any]], str]] = {
    Mailbox._serve.__code__: lambda _: "its next event",
    ConcurrencyCap.acquire.__code__: lambda _: "a permit of its concurrency cap",
    Request.wait.__code__: lambda local: (
        f'the reply {listed(local["self"].expectation.specs.values())} to its request "{local["self"].route.name}"'
    ),
    Waiting.wait.__code__: lambda local: "the end of its sleep" if local["answered"] is None else "an answer",
    Locator.watch.__code__: lambda local: f"run {local['self'].id!r}, which is unloaded or in another plane",
    Line.wait.__code__: lambda local: f'room in a mailbox for "{local["route"].name}"',
    PacingReader.wait_until_within.__code__: lambda _: "the stream's reader to catch up",
    Reader.__anext__.__code__: lambda _: "the next event of a reader",
    Writer.wait.__code__: lambda _: "the store",
    LiveRun.run_to_end.__code__: lambda local: f"the end of run {local['self'].spec.id!r}",
    LiveRun.finished.__code__: lambda local: f"the end of run {local['self'].spec.id!r}",
    RunTable.take_turn.__code__: lambda local: f"its turn in context {local['key'].context_id!r}",
    RunTable.close.__code__: lambda _: "the plane's runs to end",
}
_LIBRARIES = ("trio", "m4trix_trio", "contextlib")


def describe_waits(task: trio.lowlevel.Task, owner: str | None = None) -> Iterator[str]:
    """A line for this task and each one under it, but for those that only hold a run for someone else."""
    reason, place, who = None, "", f"a task of {owner}" if owner else None
    for frame, line in task.iter_await_frames():
        if frame.f_code is Mailbox._serve.__code__:
            mailbox = frame.f_locals["self"]
            who = owner = f'agent "{mailbox.host.agent.id}" in run {mailbox._parts.spec.id!r}'
        if frame.f_code in _REASONS:
            reason = _REASONS[frame.f_code](frame.f_locals)
        elif _is_users(frame):
            source = linecache.getline(frame.f_code.co_filename, line).strip()
            reason, place = None, f" at {frame.f_code.co_filename}:{line}: {source}"
            who = who or f"task {frame.f_code.co_name}"
    if who is not None:
        yield f"{who} waits{f' for {reason}' if reason else ''}{place}"
    for nursery in task.child_nurseries:
        yield from sorted(line for child in nursery.child_tasks for line in describe_waits(child, owner))


def error_in_flight(task: trio.lowlevel.Task) -> BaseException | None:
    """The error that the task is leaving an `async with` block with, if it waits in that block's exit."""
    exits = (frame for frame, _ in task.iter_await_frames() if frame.f_code.co_name == "__aexit__")
    return next((value for frame in exits for value in frame.f_locals.values() if isinstance(value, Exception)), None)


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
