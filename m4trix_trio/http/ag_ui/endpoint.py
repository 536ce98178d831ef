"""`POST /` in AG-UI. The other routes are those of the plain endpoint."""

import re
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from functools import partial

import attrs
import msgspec
from starlette.requests import ClientDisconnect, Request

from m4trix_trio import (
    ArgumentError,
    EventValidationError,
    Feed,
    Issue,
    Principal,
    QuestionClosedError,
    QuestionInfo,
    RunCancelledError,
    RunUnavailableError,
    StoreError,
    UnknownRunError,
    event_name,
)

from ..clients import client_of
from ..endpoint import Endpoint
from ..exchange import Exchange
from ..refusals import Refusal, invalid, refusal_for
from ..sse import keep_alive
from .interrupts import InterruptId
from .response import Response
from .run_input import Resume, RunInput, read_input
from .translation import Translation
from .turns import cause_of, diverged, dropped_turn

_RANDOM_UUID = re.compile(r"[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}", re.IGNORECASE)


def check_triggers(triggers: Collection[type], has_on_request: bool) -> None:
    if not has_on_request and "prompt" not in map(event_name, triggers):
        raise ArgumentError(
            "AG-UI starts a run with the assistant's Prompt. Put that in trigger_events, or build your own event from "
            "its JSON with on_request."
        )


@attrs.frozen
class _Call:
    """One request, with what is known once its body has been read."""

    exchange: Exchange
    given: RunInput
    response: Response
    principal: Principal | None
    context_id: str

    @property
    def client(self) -> str | None:
        return client_of(self.exchange.request) if self.principal is None else None


class AgUiEndpoint(Endpoint):
    async def stream(self, exchange: Exchange, principal: Principal | None) -> None:
        if exchange.request.method != "POST":
            raise Refusal(405, "method_not_allowed", {"allow": "POST"})
        given = read_input(await exchange.body())
        response = Response(exchange, given, self.heartbeat)
        chosen = await self._chosen_context(exchange.request)
        context_id = chosen or await self._context_of_thread(given.thread_id, principal)
        call = _Call(exchange, given, response, principal, context_id)
        interrupts = [InterruptId.parse(entry.interrupt_id) for entry in given.resume or ()]
        if len({each.run_id for each in interrupts}) > 1:
            raise invalid([Issue("resume", "Expected the interrupts of one run")])
        has_prompt = not interrupts or given.prompt_mark not in ("", interrupts[0].prompt_mark)
        start_event = await self._prompt(exchange.request, given) if has_prompt else None
        if has_prompt and not given.keeps_stored_turns:
            await self._check_continues(call)
        async with exchange.while_connected():
            try:
                if not interrupts or await self._resume(call, interrupts, has_prompt):
                    await self._start(call, start_event)
            except Exception as error:
                if not exchange.begun or isinstance(error, ClientDisconnect):
                    raise
                await self._end_after(error, response)

    async def _context_of_thread(self, thread_id: str, principal: Principal | None) -> str:
        """An anonymous client has only its thread's id to keep others out, so that must be beyond guessing."""
        if principal is not None:
            return thread_id
        if not _RANDOM_UUID.search(thread_id):
            raise invalid([Issue("threadId", "Expected a random UUID (version 4), since the request is anonymous")])
        return (await self.idempotency.ids(thread_id, None, None, b"AG-UI thread"))[0]

    async def _prompt(self, request: Request, given: RunInput) -> object:
        data = given.prompt()
        if self.on_request is None and len(self.trigger_events) > 1:
            data = {"name": "prompt", "payload": data}
        return await self._start_event(request, msgspec.json.encode(data))

    async def _check_continues(self, call: _Call) -> None:
        """Refuse an edit or a regenerate. A repeat of an older request is neither, since it starts nothing."""
        history = self.plane.history(call.context_id, principal=call.principal)
        if (dropped := await dropped_turn(history, self.trigger_events, call.given)) is not None:
            try:
                await self._attach(call.context_id, call.given.run_id, call.principal)
            except UnknownRunError:
                raise diverged(dropped) from None

    async def _start(self, call: _Call, start_event: object) -> None:
        """A request that is sent again follows the run that it started the first time."""
        async with self.bridge.start_once(
            start_event,
            cause=cause_of(call.given, call.given.run_id),
            client=call.client,
            while_queued=partial(keep_alive, call.exchange, heartbeat=self.heartbeat),
            context_id=call.context_id,
            run_id=call.given.run_id,
            principal=call.principal,
            on_busy=self.on_busy,
        ) as feed:
            translation = Translation(call.response.transcript, self.names)
            if await self._relay(call, feed, translation, call.given.prompt_mark):
                await call.response.finish(translation)

    async def _resume(self, call: _Call, interrupts: list[InterruptId], has_prompt: bool) -> bool:
        """Answer or cancel, and relay the rest of the run. Return whether a new prompt's run is to follow."""
        response, first, entries = call.response, interrupts[0], call.given.resume or []
        gives_up = any(entry.status == "cancelled" for entry in entries)
        async with AsyncExitStack() as stack:
            try:  # the run is followed before it is answered, so that no token is missed
                run = await self._attach(call.context_id, first.run_id, call.principal)
                feed = await stack.enter_async_context(self.bridge.follow(run, client=call.client))
            except (UnknownRunError, RunUnavailableError):
                if not gives_up:
                    raise
                if not has_prompt:  # a client cannot go on with its thread until some resume has succeeded
                    await response.begin(call.context_id, first.run_id)
                    await response.cancel("client-cancel")
                return has_prompt
            if gives_up:
                await self.bridge.cancel(run, "client-cancel")
            else:
                for index, (entry, interrupt) in enumerate(zip(entries, interrupts, strict=True)):
                    await self._answer(call, entry, interrupt.question_id, f"resume[{index}]")
            translation = Translation(response.transcript, self.names, first.place)
            if not await self._relay(call, feed, translation, first.prompt_mark):
                return False
        if not has_prompt:
            await response.finish(translation)
        return has_prompt

    async def _answer(self, call: _Call, entry: Resume, question_id: str, path: str) -> None:
        """A question that has closed is no reason to refuse, since the client still needs the rest of the run."""
        data = {"id": question_id, "name": (entry.metadata or {}).get("name"), "payload": entry.payload}
        try:
            await self.bridge.answer(
                msgspec.json.encode(data), principal=call.principal, context_id=call.context_id, key=entry.interrupt_id
            )
        except QuestionClosedError:
            value = {"interruptId": entry.interrupt_id}
            call.response.transcript.send("CUSTOM", name="m4trix:question.closed", value=value)
        except EventValidationError as error:
            error.issues = [
                msgspec.structs.replace(
                    issue, path=f"{path}.metadata.name" if issue.path == "$.name" else path + issue.path[1:]
                )
                for issue in error.issues
            ]
            raise

    async def _relay(self, call: _Call, feed: Feed, translation: Translation, prompt_mark: str) -> bool:
        """Return whether the run ended. If not, the response has ended with an interrupt."""
        questions = await call.response.relay(feed, translation, partial(self._open_questions, call, feed.run.id))
        if questions:
            await call.response.interrupt(questions, translation, prompt_mark)
        return not questions

    async def _open_questions(self, call: _Call, run_id: str) -> list[QuestionInfo]:
        """Those that the client may answer. By its roles it may also see another principal's run with the same ids."""
        wanted, found, after = (call.principal and call.principal.id, run_id), list[QuestionInfo](), None
        with suppress(StoreError):  # the run may outlast the outage, and the next look will find its questions
            while True:
                page = await self.bridge.questions(principal=call.principal, context_id=call.context_id, after=after)
                found += [each for each in page.questions if (each.principal_id, each.run_id) == wanted]
                if (after := page.cursor) is None:
                    return found
        return []

    async def _end_after(self, error: Exception, response: Response) -> None:
        """It is too late for a status, and an AG-UI client does not come back to a stream that just stops."""
        if isinstance(error, RunCancelledError):
            return await response.cancel(error.outcome.reason or "")
        if (refusal := refusal_for(error)) is None or isinstance(error, StoreError):
            self.log("An AG-UI stream failed.", error)
        code = "internal_error" if refusal is None else refusal.error
        await response.fail(code, f"The stream could not go on: {code}.")
