"""Remote calls between planes. A call is one question and its answers.

While a call is open, both sides say so at every heartbeat. A side that has not heard of the call for `SILENT_BEATS`
gives it up, so neither waits for ever on a plane that has died. With no call open, nothing is sent and no timer runs.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import trio

from ...core.errors import M4trixError, PlaneClosedError, RunUnavailableError, TransportError
from ...core.scheduling import Alarm
from ...observe.log import Log
from ...transports import Relay
from . import messages
from .messages import Alive, Answer, Drop, Frame, Question, Refused

BEAT_SECONDS = 1.0
SILENT_BEATS = 5
EVERYONE = "everyone"

SendAnswer = Callable[[Answer], None]
#: Gives the work that answers a question, or None to stay silent.
Answerer = Callable[[Question], Callable[[SendAnswer], Awaitable[None]] | None]


class Call:
    """A question of ours. `peer` is whoever answered last, or else whoever was asked."""

    def __init__(self, id: str, peer: str | None, question: Question) -> None:
        self.id = id
        self.peer = peer
        self.question = question
        self.silence = 0
        self._answers: deque[Answer | Exception] = deque()
        self._alarm = Alarm()
        #: Takes each answer as it comes.
        self.take: Callable[[Answer | Exception], None] = self._keep

    async def answer(self) -> Any:
        """Return the next answer, or raise the refusal."""
        while not self._answers:
            await self._alarm.wait()
        if isinstance(answer := self._answers.popleft(), Exception):
            raise answer
        return answer

    def divert(self, take: Callable[[Answer | Exception], None]) -> None:
        self.take = take
        while self._answers:
            take(self._answers.popleft())

    def _keep(self, answer: Answer | Exception) -> None:
        self._answers.append(answer)
        self._alarm.ring()


class _Served:
    """A question of another plane."""

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.silence = 0
        self.scope = trio.CancelScope()


class Link:
    _nursery: trio.Nursery

    def __init__(self, relay: Relay, network: str, id: str, answerer: Answerer, log: Log) -> None:
        self._relay = relay
        self._network = network
        self._id = id
        self._answerer = answerer
        self._log = log
        self._calls: dict[str, Call] = {}
        self._served: dict[str, _Served] = {}
        self._count = 0
        self._cut_off_beats = 0
        self._busy = Alarm()
        self._listening = trio.CancelScope()
        self._closed = trio.Event()
        #: Set while answers can reach this plane.
        self.ready = trio.Event()
        #: When anything last came in. It hears itself too, which tells a dead peer from a dead transport.
        self.heard_at = -math.inf

    async def serve(self) -> None:
        """It is shielded, so that a cancelled plane still tells its runs' ends."""
        with trio.CancelScope(shield=True) as life:
            async with trio.open_nursery() as self._nursery, trio.open_nursery() as background:
                background.start_soon(self._listen)
                background.start_soon(self._beat)
                await self._closed.wait()
                background.cancel_scope.cancel()
                life.relative_deadline = BEAT_SECONDS

    def close(self) -> None:
        self._closed.set()
        for call in list(self._calls.values()):
            self._give_up(call, self._closed_error())

    @contextmanager
    def call(self, question: Question, peer: str | None) -> Iterator[Call]:
        """With no peer, nothing is sent until `ask`, and silence is no failure."""
        if self._closed.is_set():
            raise self._closed_error()
        self._count += 1
        call = Call(f"{self._id}-{self._count}", peer, question)
        self._calls[call.id] = call
        try:
            if peer is not None:
                self._busy.ring()
                self.ask(call, peer)
            yield call
        finally:
            if self._calls.pop(call.id, None) and call.peer is not None:
                self._send(call.peer, call.id, Drop())

    def ask(self, call: Call, address: str) -> None:
        self._send(address, call.id, call.question)

    # The `Listener` of both its addresses

    def receive(self, message: bytes) -> None:
        try:
            frame = messages.decode(message)
        except ValueError as error:
            self._log.error("Another plane sent a message that this one cannot read.", error)
            return
        self.heard_at = trio.current_time()
        if frame.sender == self._id:
            return
        match body := frame.body:
            case Question():
                if frame.call not in self._served and (work := self._answerer(body)):
                    self._served[frame.call] = served = _Served(frame.sender)
                    self._nursery.start_soon(self._answer, frame.call, served, work, name="m4trix remote call")
                    self._busy.ring()
            case Alive(ids):
                for each in filter(None, (self._calls.get(id) or self._served.get(id) for id in ids)):
                    each.silence = 0
            case Drop():
                if frame.call in self._served:
                    self._served[frame.call].scope.cancel()
            case _ if call := self._calls.get(frame.call):
                call.peer, call.silence = frame.sender, 0
                if not isinstance(body, messages.Began | messages.Events):
                    del self._calls[call.id]
                call.take(body.error() if isinstance(body, Refused) else body)

    def fail(self, error: Exception) -> None:
        """Any call may have lost a message, so none goes on."""
        self.ready = trio.Event() if self.ready.is_set() else self.ready
        self._listening.cancel()
        for call in list(self._calls.values()):
            if call.peer is not None:
                self._give_up(call, cut_off(call.question))
        for served in self._served.values():
            served.scope.cancel()

    async def _listen(self) -> None:
        listen, complained = partial(self._relay.listen, self._network, listener=self), False
        while True:
            try:
                with trio.CancelScope() as self._listening:
                    async with listen(self._id), listen(EVERYONE):
                        self.ready.set()
                        complained = False
                        await trio.sleep_forever()
            except Exception as error:
                if not complained:
                    self._log.error("This plane cannot hear the others, and goes on trying.", error)
                complained = True
                await trio.sleep(BEAT_SECONDS)

    async def _beat(self) -> None:
        while True:
            if not self._calls and not self._served:
                await self._busy.wait()
                self.heard_at = max(self.heard_at, trio.current_time() - BEAT_SECONDS / 2)
            await trio.sleep(BEAT_SECONDS)
            hears_nothing = trio.current_time() - self.heard_at > 2 * BEAT_SECONDS
            self._cut_off_beats = SILENT_BEATS if hears_nothing else max(self._cut_off_beats - 1, 0)
            by_peer: dict[str, list[str]] = {self._id: []}
            sides: list[tuple[str, Call | _Served]] = [*self._calls.items(), *self._served.items()]
            for id, side in sides:
                if side.peer is None:
                    continue
                side.silence += 1
                if side.silence <= SILENT_BEATS:
                    by_peer.setdefault(side.peer, []).append(id)
                elif isinstance(side, Call):
                    self._give_up(side, (cut_off if self._cut_off_beats else _silent)(side.question))
                else:
                    side.scope.cancel()
            for peer, ids in by_peer.items():
                self._send(peer, "", Alive(ids))

    async def _answer(self, id: str, served: _Served, work: Callable[[SendAnswer], Awaitable[None]]) -> None:
        def send(answer: Answer) -> None:
            if self._served.get(id) is served:
                self._send(served.peer, id, answer)

        try:
            with served.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                await work(send)
        except M4trixError as error:
            send(Refused.of(error))
        except Exception as error:
            self._log.error("A call from another plane failed.", error)
            send(Refused.of(RunUnavailableError("The run's plane failed to answer. The cause is in its log.")))
        finally:
            self._served.pop(id, None)

    def _give_up(self, call: Call, error: Exception) -> None:
        del self._calls[call.id]
        if call.peer is not None:  # should the question still be on its way, this comes right behind it
            self._send(call.peer, call.id, Drop())
        call.take(error)

    def _send(self, address: str, call: str, body: Any) -> None:
        try:
            self._relay.send(self._network, address, messages.encode(Frame(self._id, call, body)))
        except Exception as error:
            self._log.error("The transport refused a message to another plane.", error)
            if call in self._served:  # its caller must not get what comes after the gap
                self._served.pop(call).scope.cancel()

    def _closed_error(self) -> PlaneClosedError:
        return PlaneClosedError(
            "The plane is closed, and no longer reaches the runs of others. Attach from an open one."
        )


_UNSURE = "What was asked of it may or may not have happened; the run's history says which."


def _silent(question: Question) -> RunUnavailableError:
    return RunUnavailableError(f"The plane of run {question.run_id!r} has died, or has stopped answering. {_UNSURE}")


def cut_off(question: Question) -> TransportError:
    return TransportError(
        f"The transport is down or has lost messages, so run {question.run_id!r} is out of reach. Try again. {_UNSURE}"
    )
