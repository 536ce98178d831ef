"""One turn of a session with the assistant."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Literal

import click
import trio

from m4trix_trio import Envelope, Session, Usage, event_name, tool
from m4trix_trio.assistant import (
    Answer,
    Model,
    Prompt,
    Token,
    ToolCalls,
    ToolReply,
    assistant_network,
)
from m4trix_trio.stores import START, StoreKey

from .database import Database
from .terminal import as_text, discard_stdout, note


@tool
async def text_stats(text: str) -> dict[str, int | str]:
    """Count the characters and the words of a text, and give it in capitals."""
    return {"characters": len(text), "words": len(text.split()), "uppercase": text.upper()}


async def take_turn(
    db: Database,
    model: AbstractAsyncContextManager[Model],
    session_id: str,
    mode: Literal["create", "resume"],
    prompt: str,
) -> int:
    """Return the exit status. A signal cancels the run, whose end is then stored as any other."""
    with _cancelled_by_signal() as received:
        async with (
            model as opened,
            db.open() as store,
            assistant_network(opened, tools=[text_stats], store=store).run() as plane,
            plane.open_session(session_id, mode=mode) as session,
        ):
            first = (await store.read_context(StoreKey.of(session_id), after=START, limit=1)).events
            if first and first[0].name != event_name(Prompt):
                raise click.ClickException(f"Session {session_id!r} belongs to another network, not to the assistant.")
            note(f"session: {session_id}")
            await _show(session, prompt)
    return 128 + received[0] if received else 0


@contextmanager
def _cancelled_by_signal() -> Iterator[list[int]]:
    """A second signal exits at once. The handler is Python's own, since that runs even during a blocked write."""
    received: list[int] = []
    scope, token = trio.CancelScope(), trio.lowlevel.current_trio_token()

    def handle(number: int, frame: object) -> None:
        if received:
            os._exit(128 + number)
        received.append(number)
        if not sys.stdout.isatty():  # a pipe that nobody reads must not hold up the run's end
            discard_stdout()
        token.run_sync_soon(scope.cancel)

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with scope:
            yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


async def _show(session: Session, prompt: str) -> None:
    screen, run = _Screen(), None
    try:
        async with session.stream(Prompt(prompt), channel="client") as events:
            run = events.run
            async for envelope in events:
                screen.show(envelope)
    finally:
        screen.end_line()
        if run and run.outcome and (usage := run.outcome.usage) != Usage():
            note(f"usage: {usage.input_tokens} in, {usage.output_tokens} out, {usage.total_tokens} tokens in all")


class _Screen:
    def __init__(self) -> None:
        self._mid_line = False

    def show(self, envelope: Envelope[Any]) -> None:
        match envelope.payload:
            case Token(text):
                sys.stdout.write(as_text(text.replace("\r\n", "\n")))
                sys.stdout.flush()
                self._mid_line = not text.endswith("\n")
            case ToolCalls(_, calls):
                self.end_line()
                for call in calls:
                    note(f"tool: {call.name} {call.arguments}", 200)
            case ToolReply(_, name, ok, text):
                note(f"{'result' if ok else 'failed'}: {name} {text}", 200)
            case Answer(_, True):
                self.end_line()
                note("The model stopped before the end of its answer.")

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(flush=True)
