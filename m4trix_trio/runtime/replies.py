"""Requests that wait for their reply.

A reply is matched as it is admitted, so the first in the run's order wins, and whatever was admitted
before the run's end has been matched by then. The waiter returns it only once it is stored.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import trio

from ..agents.host import Expectation
from ..core.envelope import Envelope
from ..core.errors import ReplyTimeoutError
from ..core.events import listed
from ..core.scheduling import Alarm
from ..wiring.routes import Route
from ..wiring.setup import Binding

if TYPE_CHECKING:
    from .live import LiveRun


class Request:
    """Inside its `with` block, the request is listed in its run and its timeout is running."""

    __slots__ = ("_alarm", "_published", "_result", "_run", "_scope", "asker", "expectation", "id", "route")

    def __init__(self, run: LiveRun, route: Route, expectation: Expectation, asker: Binding | None = None) -> None:
        self.id = run.new_correlation_id()
        self._run = run
        self.route = route
        self.expectation = expectation
        self.asker = asker
        self._alarm = Alarm()
        self._published = False
        self._result: Envelope[Any] | Exception | None = None
        self._scope = trio.CancelScope(deadline=run.services.clock() + expectation.timeout)

    def __enter__(self) -> Self:
        self._scope.__enter__()
        self._run.requests[self.id] = self
        return self

    def __exit__(self, *raised: Any) -> bool | None:
        self._run.requests.pop(self.id, None)
        return self._scope.__exit__(*raised)

    def awaits(self, envelope: Envelope[Any]) -> bool:
        """Whether this event, which has the request's id, would end the wait."""
        return self._published and self._match(envelope) is not None

    def offer(self, envelope: Envelope[Any]) -> None:
        """Take an admitted event that has the request's id. The first one is the request itself."""
        if not self._published:
            self._published = True
        elif (result := self._match(envelope)) is not None:
            self.settle(result)

    def resume(self, id: str, heard: list[Envelope[Any]]) -> None:
        """Become the request that an earlier attempt published, and take what has had its id since."""
        self._run.requests[id] = self._run.requests.pop(self.id)
        self.id, self._published = id, True
        for envelope in heard:
            if self._result is None:
                self.offer(envelope)

    def settle(self, result: Envelope[Any] | Exception) -> None:
        self._run.requests.pop(self.id, None)
        self._result = result
        self._alarm.ring()

    async def wait(self) -> None:
        if self._result is None:
            await self._alarm.wait()
        else:
            await trio.lowlevel.checkpoint()

    async def reply(self) -> Envelope[Any]:
        """After the block: the reply, or why there is none."""
        result, self._result = self._result, None
        if result is None:
            raise self._timed_out()
        if isinstance(result, Exception):
            raise result
        if self._run.writer is not None:
            await self._run.stored(result.seq)
        return result

    def _match(self, envelope: Envelope[Any]) -> Envelope[Any] | Exception | None:
        try:
            return self.expectation.accept(envelope)
        except Exception as error:  # the waiter's own `where` failed, so the waiter gets the error
            return error

    def _timed_out(self) -> ReplyTimeoutError:
        listeners, expectation = self.route.listeners, self.expectation
        if not self._published:
            hint = "The time ran out before it was published, as it does when a mailbox stays full."
        elif not listeners:
            hint = "No agent listens to it on its channels; an answer from outside needs its correlation id."
        elif listeners == (self.asker,):
            hint = (
                f'Its only listener is "{listeners[0].agent.id}" itself, and an agent cannot answer its own '
                "request, since it handles one event of a run at a time. Let another agent answer."
            )
        else:
            hint = "Emit the reply while handling the request, or raise timeout=."
        expected = listed(expectation.specs.values())
        message = f'The request "{self.route.spec.name}" got no {expected} within {expectation.timeout:g} s. {hint}'
        return ReplyTimeoutError(message, expectation.timeout)
