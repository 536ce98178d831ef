"""The rules of a run, stated a second time: pure, synchronous, and sharing no code with the runtime.

A `Run` has no tasks and no clock, and neither has the `Record` that a store keeps of it. Tell it what each agent or
outsider does, in any order, and it says what must follow. `Writes` is told the time. The property tests drive the real
plane and this model in step. The numbers are those of the guarantees in `docs/semantics.md`.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from itertools import dropwhile
from operator import is_not
from typing import Literal

#: What became of an emit, a send or a publish. "ended" is an ignored emit or send, or a publish that raises.
Fate = Literal["admitted", "waiting", "over-limit", "ended"]


@dataclass(frozen=True)
class Event:
    name: str
    value: object = None
    channels: Collection[str] = ("main",)
    transient: bool = False
    correlation: object = None
    depth: int = 0
    #: The agent that published it with `send`, if one did.
    sender: str | None = None

    @property
    def is_droppable(self) -> bool:
        return self.transient and self.sender is None

    @property
    def is_lifecycle(self) -> bool:
        return self.name.startswith("m4trix:")


@dataclass(frozen=True)
class Agent:
    channels: Collection[str] = ("main",)
    #: Empty for a catch-all agent.
    listens_to: Collection[str] = ()

    def hears(self, event: Event) -> bool:
        """G2: once, on however many channels, and never a lifecycle event."""
        wanted = not self.listens_to or event.name in self.listens_to
        return wanted and not event.is_lifecycle and any(channel in self.channels for channel in event.channels)


@dataclass(frozen=True)
class Network:
    agents: Mapping[str, Agent]
    ends_on: Callable[[Event], bool] = lambda event: False
    on_agent_error: Literal["fail", "continue"] = "fail"
    capacity: float = 16
    max_depth: float = 25
    max_events: float = 1000
    max_tokens: float = math.inf
    max_cost_usd: float = math.inf


@dataclass(frozen=True)
class Ending:
    status: Literal["completed", "failed", "cancelled"]
    kind: str | None = None
    limit: str | None = None
    #: The agent that completed the run. Its invocation alone is not cancelled.
    spared: str | None = None


@dataclass
class Mailbox:
    #: The event being handled, which takes no room.
    current: Event | None = None
    queue: list[Event] = field(default_factory=list)
    made_invalid_emit: bool = False


@dataclass(eq=False)
class Publish:
    event: Event
    fate: Fate = "waiting"
    #: It will never be admitted, but it keeps its place in line until it is withdrawn.
    cancelled: bool = False
    #: G24: a send goes once others of its cycle have passed the bound twice while it waited.
    times_overtaken: int = 0


@dataclass(eq=False)
class Request:
    """Give it to the request's event as the `correlation`."""

    accepts: Callable[[Event], bool]
    reply: Event | None = None
    #: From the request's admission until the reply, the run's end, or the asker giving up.
    waiting: bool = False
    #: The agent that made the request, or None if it came from outside.
    asker: str | None = None


class Run:
    def __init__(self, network: Network, start: Event) -> None:
        self.network = network
        #: G1: every admitted event. Readers get this, and history has its durable part.
        self.order: list[Event] = []
        self.mailboxes = {name: Mailbox() for name in network.agents}
        self.line: list[Publish] = []
        self.ending: Ending | None = None
        self.dropped = 0
        self.tokens = 0
        self.cost = Fraction(0)
        self._asked: list[Request] = []
        self._admit(start)

    @property
    def idle(self) -> bool:
        return all(mailbox.current is None for mailbox in self.mailboxes.values())

    # What an agent does while it handles its current event

    def emit(self, agent: str, event: Event) -> Fate:
        """G7: it never waits."""
        if self.ending:
            return "ended"
        return self._admit_and_serve_line(self._caused_by(agent, event), agent)

    def send(self, agent: str, event: Event) -> Publish:
        """G24: it waits in line, unless that would close a cycle. The model has no caps, children or joins."""
        if self.ending:
            return Publish(event, "ended")
        publish = Publish(event := replace(self._caused_by(agent, event), sender=agent))
        needs_no_room = event.depth > self.network.max_depth or self._answers(event)
        if needs_no_room or self._has_room(event, self.line):
            publish.fate = self._admit_and_serve_line(event, agent)
        elif self._is_in_cycle(event, self.line):
            awaited = self._waited_for(event, self.line)
            overtaken = [
                each
                for each, ahead in self._waiting()
                if each.event.sender in awaited and agent in self._waited_for(each.event, ahead)
            ]
            publish.fate = self._admit_and_serve_line(event, agent)
            for each in overtaken:
                each.times_overtaken += 1
            self._serve_line()
        else:
            self.line.append(publish)
        return publish

    def emit_invalid(self, agent: str) -> None:
        """G17: the agent's error, caught or not: at once, or on return under "continue"."""
        if self.network.on_agent_error == "fail":
            self.end(Ending("failed", "invalid-emit"))
        self.mailboxes[agent].made_invalid_emit = True

    def complete(self, agent: str) -> None:
        self.end(Ending("completed", spared=agent))

    def fail(self) -> None:
        self.end(Ending("failed", "agent-error"))

    def report_usage(self, tokens: int = 0, cost_usd: float = 0) -> None:
        """G12: a report counts first, even after the end, and then fails the run."""
        self.tokens += tokens
        self.cost += Fraction(str(cost_usd))
        if self.tokens > self.network.max_tokens:
            self.end(Ending("failed", "limit-exceeded", "tokens"))
        elif float(self.cost) > self.network.max_cost_usd:
            self.end(Ending("failed", "limit-exceeded", "cost"))

    def leave(self, agent: str, *, raised: bool = False) -> None:
        """The invocation returns or raises. G2: only then does the agent get its next event."""
        if raised and self.network.on_agent_error == "fail":
            self.fail()
        if self.ending:
            return
        mailbox, trigger = self.mailboxes[agent], self._trigger(agent)
        if raised or mailbox.made_invalid_emit:
            self._admit(Event("m4trix:agent.error", agent, (), correlation=trigger.correlation, depth=trigger.depth))
        self.mailboxes[agent] = Mailbox(mailbox.queue[0] if mailbox.queue else None, mailbox.queue[1:])
        self._serve_line()

    # What happens from outside

    def publish(self, event: Event) -> Publish:
        """G6: a durable event waits for room, unless it is a reply that someone awaits."""
        publish = Publish(event)
        if self.ending:
            publish.fate = "ended"
        elif event.transient or self._answers(event) or self._has_room(event, self.line):
            publish.fate = self._admit_and_serve_line(event)
        else:
            self.line.append(publish)
        return publish

    def withdraw(self, publish: Publish) -> None:
        """G6: cancelled while it waited, it published nothing."""
        if publish in self.line:
            self.line.remove(publish)
            self._serve_line()

    def end(self, ending: Ending) -> None:
        """G13: the first ending wins, unless earlier events cannot be stored."""
        if self.ending is None or ending.kind == "store-error":
            self.ending = ending
        self.mailboxes = {name: Mailbox() for name in self.mailboxes}
        for request in self._asked:
            request.waiting = False
        while self.line:
            self.line.pop().fate = "ended"

    # The rules

    def _caused_by(self, agent: str, event: Event) -> Event:
        """G11: it inherits its trigger's correlation. G12: it is one hop deeper."""
        trigger = self._trigger(agent)
        return replace(event, depth=trigger.depth + 1, correlation=event.correlation or trigger.correlation)

    def _admit_and_serve_line(self, event: Event, by: str | None = None) -> Fate:
        """G24: an event that fills a mailbox, or belongs to a request, may close a cycle through a waiting send."""
        fate = self._admit(event, by)
        self._serve_line()
        return fate

    def _admit(self, event: Event, by: str | None = None) -> Fate:
        if limit := self._limit_passed_by(event):
            self.end(Ending("failed", "limit-exceeded", limit))
            return "over-limit"
        self.order.append(event)
        if isinstance(request := event.correlation, Request):
            if request not in self._asked:
                self._asked.append(request)
                request.waiting, request.asker = True, by
            elif self._answers(event):
                request.reply, request.waiting = event, False
        if self.network.ends_on(event):
            self.end(Ending("completed", spared=by))
        for name in self._targets(event):
            self._put(self.mailboxes[name], event)
        return "admitted"

    def _limit_passed_by(self, event: Event) -> str | None:
        """G12: transient and lifecycle events do not count toward `max_events`."""
        if event.depth > self.network.max_depth:
            return "depth"
        counted = [each for each in [*self.order, event] if not each.transient and not each.is_lifecycle]
        return "events" if len(counted) > self.network.max_events else None

    def _put(self, mailbox: Mailbox, event: Event) -> None:
        """G8: in a full mailbox a transient event replaces the oldest transient one, which may be itself."""
        if mailbox.current is None:
            mailbox.current = event
            return
        mailbox.queue.append(event)
        if event.is_droppable and len(mailbox.queue) > self.network.capacity:
            del mailbox.queue[[each.is_droppable for each in mailbox.queue].index(True)]
            self.dropped += 1

    def _targets(self, event: Event) -> set[str]:
        """G13: a terminal event reaches no mailbox."""
        hearers = {name for name, agent in self.network.agents.items() if agent.hears(event)}
        return set() if self.network.ends_on(event) else hearers

    def _has_room(self, event: Event, ahead: list[Publish]) -> bool:
        """G6: in all its mailboxes at once, and not before anyone who came earlier for one of them."""
        targets = self._targets(event)
        if any(targets & self._targets(other.event) for other in ahead):
            return False
        return not self._full(targets)

    def _full(self, agents: set[str]) -> set[str]:
        return {name for name in agents if len(self.mailboxes[name].queue) >= self.network.capacity}

    def _serve_line(self) -> None:
        """G6: the earliest that has room goes. G24: if none has, the earliest send in a cycle does."""
        while True:
            waiting = self._waiting()
            with_room = [
                each for each, ahead in waiting if each.times_overtaken > 1 or self._has_room(each.event, ahead)
            ]
            may_go = with_room or [each for each, ahead in waiting if self._is_in_cycle(each.event, ahead)]
            if not may_go:
                return
            self.line.remove(publish := may_go[0])
            publish.fate = self._admit(publish.event, publish.event.sender)

    def _waiting(self) -> list[tuple[Publish, list[Publish]]]:
        """Each that may yet be admitted, with those ahead of it."""
        return [(each, self.line[:place]) for place, each in enumerate(self.line) if not each.cancelled]

    def _is_in_cycle(self, event: Event, ahead: list[Publish]) -> bool:
        """G24: whether those who hold up a send are waiting, directly or not, for its sender."""
        return event.sender in self._waited_for(event, ahead)

    def _waited_for(self, event: Event, ahead: list[Publish]) -> set[str]:
        found = self._holding_up(event, ahead)
        while more := {other for name in found for other in self._awaited_by(name)} - found:
            found |= more
        return found

    def _holding_up(self, event: Event, ahead: list[Publish]) -> set[str]:
        """The agents with a full mailbox that this event needs, or that one which it is in line behind needs.

        Of several waiting events with the same name, channels and sender, only the first counts yet.
        """
        firsts: dict[object, Event] = {}
        for other in ahead:
            firsts.setdefault((other.event.name, tuple(other.event.channels), other.event.sender), other.event)
        needed = self._targets(event)
        for first in reversed(firsts.values()):
            if needed & self._targets(first):
                needed |= self._targets(first)
        return self._full(needed)

    def _awaited_by(self, agent: str) -> set[str]:
        """Those who hold up its sends, and those who have yet to get past an event of one of its open requests."""
        awaited: set[str] = set()
        for publish, ahead in self._waiting():
            if publish.event.sender == agent:
                awaited |= self._holding_up(publish.event, ahead)
        requests = [each for each in self._asked if each.waiting and each.asker == agent]
        for name, mailbox in self.mailboxes.items():
            to_come = dropwhile(partial(is_not, mailbox.current), self.order)
            if any(each.correlation in requests and name in self._targets(each) for each in to_come):
                awaited.add(name)
        return awaited

    def _answers(self, event: Event) -> bool:
        """G11: the first later event with the request's id that the asker accepts."""
        request = event.correlation
        return isinstance(request, Request) and request.waiting and request.accepts(event)

    def _trigger(self, agent: str) -> Event:
        if (event := self.mailboxes[agent].current) is None:
            raise ValueError(f'Agent "{agent}" is idle, so it can do nothing.')
        return event


class Writes:
    """G4: how long a run's writes may take, and when one has failed for good."""

    #: The pauses before a write's second and third attempts.
    PAUSES = 0.010, 0.020

    def __init__(self, store_timeout: float) -> None:
        self.store_timeout = store_timeout
        #: How many attempts the write in flight has begun. It is 0 between writes.
        self.attempts = 0
        #: When the attempt in flight began, or else the pause before the next one.
        self._step_began = 0.0
        #: What was left of the shared allowance at the time `_counted_at`. It runs down only during writes.
        self._allowance, self._counted_at = math.inf, 0.0

    @property
    def deadline(self) -> float:
        """When the attempt in flight is cut off."""
        return min(self._step_began + self.store_timeout, self._counted_at + self._allowance)

    def share_allowance(self, now: float) -> None:
        """The run is cancelled, times out or has lost a write. Its remaining writes share one `store_timeout`."""
        if self._allowance == math.inf:
            self._allowance, self._counted_at = self.store_timeout, now

    def cancel_holder_in_end_write(self, now: float) -> None:
        """Then the allowance is counted from the start of the attempt, or the pause, that is under way."""
        self.share_allowance(self._step_began if self.attempts else now)

    def attempt(self, now: float) -> None:
        if not self.attempts:
            self._counted_at = now
        self.attempts += 1
        self._step_began = now

    def succeed(self, now: float) -> None:
        self._finish(now)

    def fail(self, now: float) -> bool:
        """The attempt raised or was cut off. Return whether the write has failed for good."""
        self._step_began = now
        if self.attempts <= len(self.PAUSES):
            now += self.PAUSES[self.attempts - 1]
            if now < self._counted_at + self._allowance:
                return False
        self._finish(now)
        self.share_allowance(now)
        return True

    def _finish(self, now: float) -> None:
        self._allowance -= now - self._counted_at
        self.attempts, self._counted_at = 0, now


class Record:
    """What the store has of a recoverable run, which is all that outlives a crash. `effect_model` has its effects."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.events: list[Event] = []
        self.fence = self.strikes = 0
        #: For each agent: how many of its events it has finished with, and the attempt at the next.
        self._finished = dict.fromkeys(network.agents, 0)
        self._attempts = dict.fromkeys(network.agents, 1)
        #: G27: whether each invocation was in a sleep or a wait for an answer.
        self.is_waiting = False

    def accepts(self, fence: int) -> bool:
        """G23: only the latest owner writes."""
        return fence == self.fence

    def store(self, event: Event) -> None:
        self.events.append(event)

    def finish(self, agent: str) -> None:
        """G21: from here on the invocation never runs again."""
        self._finished[agent] += 1
        self._attempts[agent] = 1
        if set(self._attempts.values()) == {1}:  # G23: all that was interrupted has got through
            self.strikes = 0

    def next_invocation(self, agent: str) -> tuple[Event, int] | None:
        """G21: the only trigger that the agent may be given now, and the attempt."""
        heard = [event for event in self.events if self.network.agents[agent].hears(event)]
        queue = [event for event in heard[self._finished[agent] :] if not self.network.ends_on(event)]
        return (queue[0], self._attempts[agent]) if queue else None

    def take(self) -> None:
        self.fence += 1

    def resume(self, *, after_death: bool) -> Ending | None:
        """G23: a new owner's first write, which may fail the run. An owner that wrote nothing had run nothing."""
        interrupted = [agent for agent in self.network.agents if self.next_invocation(agent)]
        for agent in interrupted:
            self._attempts[agent] += 1
        self.strikes += after_death and bool(interrupted) and not self.is_waiting
        return Ending("failed", "crash-loop") if self.strikes >= 3 else None
