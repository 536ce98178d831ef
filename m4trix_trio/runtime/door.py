"""Publishing into a run from outside.

A durable event needs room in all its mailboxes at once. One that has to wait joins the line of each,
and is admitted when it is first in all of them and none is full. That happens in the very call that
makes the room, so nothing can take the room first. A run has a `Door` only while someone waits.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

import trio

from ..core.codec import Draft
from ..core.errors import RunLimitExceededError
from ..core.scheduling import Alarm
from ..wiring.routes import Route
from ..wiring.setup import Binding

if TYPE_CHECKING:
    from .live import LiveRun


async def publish(run: LiveRun, route: Route, draft: Draft, correlation_id: str | None) -> int:
    """Admit an event when it has room, and return its place. Cancelled, it has published nothing."""
    await trio.lowlevel.checkpoint_if_cancelled()
    if run.rules.ending is not None:
        raise run.ended_error()
    if not route.durable or _has_room(run, route, None) or _needs_no_room(run, route, draft, correlation_id):
        return run.admit_from_outside(route, draft, run.stamp(correlation_id))
    run.door = run.door or Door(run)
    return await run.door.wait(_Ticket(route, draft, correlation_id))


def _has_room(run: LiveRun, route: Route, ticket: _Ticket | None) -> bool:
    for binding in route.listeners:
        if (worker := run.workers.get(binding)) and worker.full:
            return False
        if run.door is not None and run.door.first(binding) is not ticket:
            return False
    return True


def _needs_no_room(run: LiveRun, route: Route, draft: Draft, correlation_id: str | None) -> bool:
    """A reply that someone awaits passes the bound, and a terminal event enters no mailbox."""
    envelope, request = run.preview(route, draft, correlation_id), run.requests.get(correlation_id)
    return (request is not None and request.awaits(envelope)) or run.rules.judge(envelope, route.terminals) is not None


class _Ticket:
    def __init__(self, route: Route, draft: Draft, correlation_id: str | None) -> None:
        self.route = route
        self.draft = draft
        self.correlation_id = correlation_id
        self.alarm = Alarm()
        self.result: int | Exception = 0


class Door:
    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._lines: dict[Binding, OrderedDict[_Ticket, None]] = {}
        self.waiting: dict[_Ticket, None] = {}

    def first(self, binding: Binding) -> _Ticket | None:
        return next(iter(self._lines.get(binding, ())), None)

    @trio.lowlevel.enable_ki_protection
    async def wait(self, ticket: _Ticket) -> int:
        self.waiting[ticket] = None
        for binding in ticket.route.listeners:
            self._lines.setdefault(binding, OrderedDict())[ticket] = None
        if self._run.stream is not None:
            self._run.stream.release_flushes()
        try:
            await ticket.alarm.wait()
        except BaseException:
            if ticket in self.waiting:
                self._remove(ticket)
                self.made_room(*ticket.route.listeners)
            raise
        if isinstance(ticket.result, Exception):
            raise ticket.result
        return ticket.result

    @trio.lowlevel.enable_ki_protection
    def made_room(self, *bindings: Binding) -> None:
        """Admit whoever can now go. A ticket that is cancelled holds its lines until its own task removes it."""
        to_try = list(bindings)
        while to_try:
            ticket = self.first(to_try.pop())
            if ticket is None or ticket.alarm.sleeper is None or not _has_room(self._run, ticket.route, ticket):
                continue
            self._remove(ticket)
            try:
                stamp = self._run.stamp(ticket.correlation_id)
                ticket.result = self._run.admit_from_outside(ticket.route, ticket.draft, stamp)
            except RunLimitExceededError as error:
                ticket.result = error
            ticket.alarm.ring()
            to_try += ticket.route.listeners

    def close(self) -> None:
        """The run has ended."""
        for ticket in list(self.waiting):
            self._remove(ticket)
            ticket.result = self._run.ended_error()
            ticket.alarm.ring()

    def _remove(self, ticket: _Ticket) -> None:
        del self.waiting[ticket]
        for binding in ticket.route.listeners:
            del self._lines[binding][ticket]
        if not self.waiting:
            self._run.door = None
