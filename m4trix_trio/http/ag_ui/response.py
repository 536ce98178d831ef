"""One response, which is one run to AG-UI: it starts once, and ends once with a finish, an interrupt or an error."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio

from m4trix_trio import Feed, QuestionInfo

from ..exchange import Exchange
from ..ids import headers
from ..sse import HEADERS, PING
from .interrupts import InterruptId, interrupt_for
from .run_input import RunInput
from .transcript import Transcript
from .translation import Translation

PROTOCOL_VERSION = "1.0"
#: The open questions are looked up after this many seconds of silence, and then at doubling intervals. The first is
#: for a stream that has shown a stored event with a correlation id, as a question has. The second finds a question
#: that is not on the channel.
LOOK_SOON, LOOK_ANYWAY = 0.05, 1.0
LONGEST_BETWEEN_LOOKS = 15.0


class Response:
    def __init__(self, exchange: Exchange, given: RunInput, heartbeat: float) -> None:
        self.transcript = Transcript(given.messages)
        self._exchange, self._heartbeat = exchange, heartbeat
        self._ids = {"threadId": given.thread_id, "runId": given.run_id}
        self.transcript.send("RUN_STARTED", **self._ids, protocolVersion=PROTOCOL_VERSION)

    async def begin(self, context_id: str, run_id: str) -> None:
        if not self._exchange.begun:
            await self._exchange.begin(200, HEADERS | headers(context_id, run_id))

    async def relay(
        self, feed: Feed, translation: Translation, open_questions: Callable[[], Awaitable[list[QuestionInfo]]]
    ) -> list[QuestionInfo]:
        """Send the run's events until it ends, or falls silent with questions for the client, which are returned."""
        await self.begin(feed.run.context_id, feed.run.id)
        batch, pause = feed.ready(), LOOK_ANYWAY
        ping_at = look_at = trio.current_time()
        look_at += pause
        while True:
            if batch:
                may_be_questions = [translation.add(event).correlation_id and event.id for event in batch]
                pause = LOOK_SOON if any(may_be_questions) else min(pause, LOOK_ANYWAY)
                look_at = trio.current_time() + pause
            if translation.end is not None:
                return []
            if (frames := self.transcript.take_frames()) or trio.current_time() >= ping_at:
                await self._exchange.write(frames or PING, last=False)
                ping_at = trio.current_time() + self._heartbeat
            batch = feed.ready() or await feed.next_within(min(ping_at, look_at) - trio.current_time())
            if not batch and trio.current_time() >= look_at:
                questions = await open_questions()
                if not (batch := feed.ready()) and questions:
                    return questions
                pause = min(2 * pause, LONGEST_BETWEEN_LOOKS)
                look_at = trio.current_time() + pause

    async def interrupt(self, questions: list[QuestionInfo], translation: Translation, prompt_mark: str) -> None:
        interrupts = [
            interrupt_for(
                each,
                InterruptId(each.id, translation.place, prompt_mark, each.run_id),
                translation.call_that_asked(each.event.meta),
            )
            for each in questions
        ]
        await self._end("RUN_FINISHED", **self._ids, outcome={"type": "interrupt", "interrupts": interrupts})

    async def finish(self, translation: Translation) -> None:
        match translation.end:
            case "m4trix:run.failed", {"error": error}:
                await self.fail(error.get("kind") or error["name"], error["message"])
            case "m4trix:run.cancelled", {"reason": reason}:
                await self.cancel(reason)
            case _:
                result = {} if translation.answer is None else {"result": translation.answer}
                await self._end("RUN_FINISHED", **self._ids, **result)

    async def cancel(self, reason: str) -> None:
        await self._end("RUN_FINISHED", **self._ids, outcome={"type": "cancelled"}, metadata={"reason": reason})

    async def fail(self, code: str, message: str) -> None:
        await self._end("RUN_ERROR", message=message, code=code)

    async def _end(self, type: str, **fields: Any) -> None:
        self.transcript.end_texts()
        self.transcript.send(type, **fields)
        await self._exchange.write(self.transcript.take_frames(), last=True)
