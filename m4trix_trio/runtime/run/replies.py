"""Requests that wait for their reply (G11).

A reply is matched as it is admitted, so the first in the run's order wins, and whatever was admitted before the run's
end has been matched by then. The waiter returns the reply only once it is stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NoReturn, Self

import trio
from trio.lowlevel import Task

from ...agents.host import Expectation
from ...core.envelope import Envelope
from ...core.errors import ReplyTimeoutError
from ...core.events import listed
from ...core.scheduling import Alarm
from ...wiring.routes import Route
from ...wiring.setup import Binding
from .deadlocks import AgentNode, MailboxView
from .environment import RunEnvironment, RunSpec
from .state import RunState
from .writer import Writer

#: The events that have had one correlation id, beginning with the request.
Exchange = list[tuple[Route, Envelope[Any]]]
#: Shared by the many runs that never make a request.
_NO_REQUESTS: Any = MappingProxyType({})


class Replies:
    """The open requests of one run, by correlation id."""

    __slots__ = ("_count", "_env", "_mailboxes", "_spec", "_state", "_unclaimed", "requests", "writer")

    def __init__(
        self,
        spec: RunSpec,
        state: RunState,
        env: RunEnvironment,
        writer: Writer | None,
        mailboxes: Mapping[Binding, MailboxView],
        unclaimed: Mapping[str | None, Exchange] | None,
    ) -> None:
        self.requests: dict[str | None, Request] = _NO_REQUESTS
        self._spec = spec
        self._state = state
        self._env = env
        self.writer = writer
        self._mailboxes = mailboxes
        self._count = state.seq  # a restored run must not repeat an earlier owner's ids
        #: In a restored run, the requests that are published and that their agent has not yet made again.
        self._unclaimed = unclaimed

    def new_request(self, route: Route, expectation: Expectation, asker: AgentNode | None) -> Request:
        if self.requests is _NO_REQUESTS:
            self.requests = {}
        self._count += 1
        deadline = self._env.clock() + expectation.timeout
        return Request(self, f"{self._spec.token}-r{self._count}", route, expectation, asker, deadline)

    def offer(self, route: Route, envelope: Envelope[Any]) -> None:
        """Show an admitted event to the request with its correlation id."""
        if (request := self.requests.get(id := envelope.stamp.correlation_id)) is not None:
            request.offer(route, envelope)
        elif self._unclaimed and id in self._unclaimed:
            self._unclaimed[id].append((route, envelope))

    def awaits(self, envelope: Envelope[Any]) -> bool:
        """Whether this event would end a wait."""
        request = self.requests.get(id := envelope.stamp.correlation_id)
        return id in (self._unclaimed or ()) if request is None else request.would_accept(envelope)

    def close(self) -> None:
        for request in list(self.requests.values()):
            request.settle(self._state.stopped_error(self._spec.id))

    def blockers_of(self, asker: AgentNode) -> Iterator[AgentNode]:
        """An agent waits for those who have yet to finish with an event of its requests.

        Once a join has had such an event, the reply may also need any agent that leads to the join's other parts.
        """
        for request in list(self.requests.values()):
            if request.asker is asker:
                yield from self._handlers(request)

    @property
    def has_outsiders(self) -> bool:
        return any(request.asker is None for request in self.requests.values())

    def held_up_by_agents(self) -> Iterator[tuple[Task, float]]:
        """The task and the deadline of each request of an agent that another agent has yet to finish with."""
        for request in self.requests.values():
            if request.asker is not None and (task := request.sleeper) and any(True for _ in self._handlers(request)):
                yield task, request.deadline

    def _handlers(self, request: Request) -> Iterator[AgentNode]:
        for binding, seq in list(request.handlers.items()):
            mailbox = self._mailboxes.get(binding)
            if mailbox is not None and (current := mailbox.current) is not None and current.seq <= seq:
                yield mailbox.host
            upstream = (self._mailboxes.get(each) for each in self._env.routes.upstream_of_joins.get(binding, ()))
            yield from (each.host for each in upstream if each is not None)

    def raise_not_stored(self) -> NoReturn:
        raise self._state.stopped_error(self._spec.id) from self._state.error

    def is_only_listener(self, route: Route, agent: AgentNode | None) -> bool:
        mailbox = self._mailboxes.get(route.listeners[0])
        return len(route.listeners) == 1 and mailbox is not None and mailbox.host is agent


class Request:
    """Inside its `with` block, the request is listed. `reply` follows the block."""

    __slots__ = ("_alarm", "_is_published", "_replies", "_result", "asker", "deadline", "expectation", "handlers", "id",
                 "route")  # fmt: skip

    def __init__(
        self,
        replies: Replies,
        id: str,
        route: Route,
        expectation: Expectation,
        asker: AgentNode | None,
        deadline: float,
    ) -> None:
        self.id = id
        self.route = route
        self.expectation = expectation
        self.asker = asker
        self.deadline = deadline
        #: For each agent that has been given an event with this request's id, the place of the last.
        self.handlers: dict[Binding, int] = {}
        self._replies = replies
        self._alarm = Alarm()
        self._is_published = False
        self._result: Envelope[Any] | Exception | None = None

    def __enter__(self) -> Self:
        self._replies.requests[self.id] = self
        return self

    def __exit__(self, *raised: object) -> None:
        self._replies.requests.pop(self.id, None)

    @property
    def sleeper(self) -> Task | None:
        return self._alarm.sleeper

    def offer(self, route: Route, envelope: Envelope[Any]) -> None:
        """Take an admitted event that has the request's id. The first one is the request itself."""
        for binding in route.listeners:
            self.handlers[binding] = envelope.seq
        if not self._is_published:
            self._is_published = True
        elif (result := self._match(envelope)) is not None:
            self.settle(result)

    def would_accept(self, envelope: Envelope[Any]) -> bool:
        return self._is_published and self._match(envelope) is not None

    def resume(self, id: str, exchange: Exchange, deadline: float) -> None:
        """Become the request that an earlier attempt published, and catch up on what has followed it."""
        self._replies.requests[id] = self._replies.requests.pop(self.id)
        self.id, self.deadline = id, min(deadline, self.deadline)
        for route, envelope in exchange:
            if self._result is None:
                self.offer(route, envelope)

    def settle(self, result: Envelope[Any] | Exception) -> None:
        self._replies.requests.pop(self.id, None)
        self._result = result
        self._alarm.ring()

    async def wait(self) -> None:
        """Return once it is settled, or at its deadline."""
        if self._result is not None:
            return await trio.lowlevel.checkpoint()
        # With no store to wait for, an idle agent often answers within two turns, which cost less than a cancel scope.
        if self._replies.writer is None and self.expectation.timeout:
            for _ in range(2):
                await trio.lowlevel.checkpoint()
                if self._result is not None:
                    return
        with trio.CancelScope(deadline=self.deadline):
            await self._alarm.wait()

    async def reply(self) -> Envelope[Any]:
        """The reply, once it is stored. If there is none, it raises why."""
        result, self._result = self._result, None
        if result is None or isinstance(result, Exception):
            raise result or self._timed_out()
        if self._replies.writer is not None and not await self._replies.writer.wait(result.seq):
            self._replies.raise_not_stored()
        return result

    def _match(self, envelope: Envelope[Any]) -> Envelope[Any] | Exception | None:
        try:
            return self.expectation.accept(envelope)
        except Exception as error:  # the waiter's own `where` failed, so the waiter gets the error
            return error

    def _timed_out(self) -> ReplyTimeoutError:
        if not self._is_published:
            hint = "The time ran out before it was published, as it does when a mailbox stays full."
        elif not self.route.listeners:
            hint = "No agent listens to it on its channels; an answer from outside needs its correlation id."
        elif self._replies.is_only_listener(self.route, self.asker):
            hint = (
                f'Its only listener is "{self.route.listeners[0].agent.id}" itself, and an agent cannot answer its own '
                "request, since it handles one event of a run at a time. Let another agent answer."
            )
        else:
            hint = "Emit the reply while handling the request, or raise timeout=."
        expected, timeout = listed(self.expectation.specs.values()), self.expectation.timeout
        return ReplyTimeoutError(
            f'The request "{self.route.name}" got no {expected} within {timeout:g} s. {hint}', timeout
        )
