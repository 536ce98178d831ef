"""Publishers that wait for room: code outside the run, and agents in `ctx.send`.

What must stay true:

- An event is admitted when none of its mailboxes is full, and nobody who came earlier waits for one of them (G6).
- That happens inside the very call that makes the room, so nothing can take the room first.
- A send that waits in a cycle of agents is admitted at once, past the bound (G24). One that the others of its cycle
  have overtaken twice is admitted too, or a busy sender could starve the very agent that it is sending to.
- A waiter that has been cancelled is never admitted.
"""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from time import time
from types import MappingProxyType
from typing import Any, TypeVar, cast

import trio

from ...core.codec import Draft
from ...core.envelope import Envelope, Meta
from ...core.scheduling import Alarm
from ...wiring.routes import Route
from ...wiring.setup import Binding
from .deadlocks import AgentNode, MailboxView, reachable
from .environment import RunEnvironment
from .replies import Replies
from .state import RunState

T = TypeVar("T")

_ARRIVALS = itertools.count()
#: Shared by the many runs in which nobody ever waits.
_NO_GROUPS: Any = MappingProxyType({})


class _Ticket:
    def __init__(self, route: Route, admit: Callable[[], Any], sender: AgentNode | None) -> None:
        self.number = next(_ARRIVALS)
        self.route = route
        self.sender = sender
        self.alarm = Alarm()
        #: How often another send of a cycle with this one has passed the bound.
        self.times_overtaken = 0
        self._admit = admit
        self._result: Any = None

    @property
    def is_waiting(self) -> bool:
        """A cancelled waiter is not, though it keeps its place until its own task removes it."""
        return self.alarm.sleeper is not None

    def admit(self) -> None:
        try:
            self._result = self._admit()
        except Exception as error:  # a limit, or the run's end. It is the waiter's, not that of whoever made the room
            self._result = error
        self.alarm.ring()

    def result(self) -> Any:
        if isinstance(self._result, Exception):
            raise self._result
        return self._result


class Line:
    """The waiters of one run. Those with the same route and sender form a group, whose first alone can be next."""

    __slots__ = ("_env", "_groups", "_is_admitting", "_mailboxes", "_replies", "_state", "length")

    def __init__(
        self, state: RunState, env: RunEnvironment, replies: Replies, mailboxes: Mapping[Binding, MailboxView]
    ) -> None:
        self.length = 0
        self._state = state
        self._env = env
        self._replies = replies
        self._mailboxes = mailboxes
        self._groups: dict[tuple[Route, AgentNode | None], OrderedDict[_Ticket, None]] = _NO_GROUPS
        self._is_admitting = False

    @property
    def has_outsiders(self) -> bool:
        return any(sender is None for _, sender in self._groups)

    def has_room(self, route: Route, ticket: _Ticket | None = None) -> bool:
        """Whether this waiter may go, or with none a newcomer."""
        for binding in route.listeners:
            if (mailbox := self._mailboxes.get(binding)) is not None and mailbox.is_full():
                return False
        if ticket is None:
            return not self.length or not self._is_behind_another(route, math.inf)
        return self.length == 1 or not self._is_behind_another(route, ticket.number)

    def may_pass(self, route: Route, draft: Draft, stamp: Meta) -> bool:
        """Whether an event needs no room: an awaited reply passes the bound, and a terminal event enters no mailbox."""
        if stamp.correlation_id is None and not route.terminals:
            return False
        envelope = Envelope(route.name, *draft, stamp, self._state.seq + 1, time())
        return self._replies.awaits(envelope) or self._state.check_terminal(envelope, route.terminals) is not None

    @trio.lowlevel.enable_ki_protection
    async def wait(self, route: Route, admit: Callable[[], T], sender: AgentNode | None) -> T:
        """Have `admit` called when it is this waiter's turn, and return its result."""
        ticket = _Ticket(route, admit, sender)
        if sender is not None and self._is_in_cycle(ticket):
            overtaken = self._others_in_cycle(ticket)
            result = admit()
            for other in overtaken:
                other.times_overtaken += 1
            self.admit_waiters()
            await trio.lowlevel.cancel_shielded_checkpoint()
            return result
        self._groups = self._groups or {}
        self._groups.setdefault((route, sender), OrderedDict())[ticket] = None
        self.length += 1
        if sender is not None:
            self._env.waits.senders.add((route, sender))
        try:
            await ticket.alarm.wait()
        except BaseException:
            if ticket in self._groups.get((route, sender), ()):
                self._remove(ticket)
                self.admit_waiters()
            raise
        return cast(T, ticket.result())

    @trio.lowlevel.enable_ki_protection
    def admit_waiters(self) -> None:
        """Admit everyone who may go now. Once the run has stopped that is everyone, and `admit` refuses them."""
        if self._is_admitting:  # an admission has led here again, and the loop below is still to look
            return
        self._is_admitting = True
        try:
            while self.length and (ticket := self._next()) is not None:
                self._remove(ticket)
                ticket.admit()
        finally:
            self._is_admitting = False

    def review(self) -> None:
        """`admit_waiters`, from any thread."""
        if threading.get_ident() == self._env.thread:
            self.admit_waiters()
        elif self.length:
            with suppress(trio.RunFinishedError):
                self._env.token.run_sync_soon(self.admit_waiters, idempotent=True)

    def blockers_of(self, sender: AgentNode) -> Iterator[AgentNode]:
        for ticket in self._firsts():
            if ticket.sender is sender and ticket.is_waiting:
                yield from self._blockers(ticket)

    def _next(self) -> _Ticket | None:
        firsts = self._firsts()
        if not self._state.is_open:
            return firsts[0]
        for ticket in firsts:
            if ticket.is_waiting and (ticket.times_overtaken > 1 or self.has_room(ticket.route, ticket)):
                return ticket
        return next((each for each in firsts if each.sender and each.is_waiting and self._is_in_cycle(each)), None)

    def _firsts(self) -> list[_Ticket]:
        """The first of each group, in order of arrival."""
        firsts = [ticket for group in list(self._groups.values()) for ticket in itertools.islice(group, 1)]
        return sorted(firsts, key=lambda ticket: ticket.number) if len(firsts) > 1 else firsts

    def _is_behind_another(self, route: Route, number: float) -> bool:
        ahead = (other.route for other in self._firsts() if other.number < number)
        return any(binding in other.listeners for other in ahead for binding in route.listeners)

    def _is_in_cycle(self, ticket: _Ticket) -> bool:
        return ticket.sender in reachable(self._blockers(ticket))

    def _others_in_cycle(self, newcomer: _Ticket) -> list[_Ticket]:
        awaited = reachable(self._blockers(newcomer))
        others = (each for each in self._firsts() if each.sender in awaited and each.is_waiting)
        return [each for each in others if newcomer.sender in reachable(self._blockers(each))]

    def _blockers(self, ticket: _Ticket) -> list[AgentNode]:
        """The agents whose full mailboxes hold up this waiter, or those whom it is in line behind."""
        needed = dict.fromkeys(ticket.route.listeners)
        for other in reversed(self._firsts()) if self.length else ():
            if other.number < ticket.number and not needed.keys().isdisjoint(other.route.listeners):
                needed.update(dict.fromkeys(other.route.listeners))
        return [mailbox.host for each in needed if (mailbox := self._mailboxes.get(each)) and mailbox.is_full()]

    def _remove(self, ticket: _Ticket) -> None:
        group = self._groups[key := (ticket.route, ticket.sender)]
        del group[ticket]
        self.length -= 1
        if not group:
            del self._groups[key]
            self._env.waits.senders.discard(key)
