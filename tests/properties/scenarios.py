"""Generated networks, agent scripts, outsiders and stores.

A scenario is read off a string of bytes. That is many times cheaper than a draw for each choice, and it
still shrinks, since a zero byte picks the first and simplest option.
"""

import math
from dataclasses import dataclass
from functools import partial

from hypothesis import strategies as st

DURABLE = ("a", "b", "c")
TRANSIENT = ("t",)
NAMES = DURABLE + TRANSIENT
CHANNELS = ("main", "left", "right")


class Choices:
    def __init__(self, data):
        self._bytes = iter(data)
        #: Whether agents send. If so they have no caps, since the model of one run cannot see a cycle through a cap.
        self.with_sends = False

    def pick(self, *options):
        return options[next(self._bytes, 0) % len(options)]

    def several(self, make, most, least=0):
        return tuple(make(self) for _ in range(self.pick(*range(least, most + 1))))

    def channels(self):
        return self.pick(("main",), ("main",), ("main",), ("left",), ("main", "left"), ("left", "right"), CHANNELS)

    def pause(self):
        """A number of scheduler steps, or of virtual seconds."""
        return self.pick(*[("steps", n) for n in (0, 1, 2, 3, 7)], *[("sleep", n) for n in (0.5, 1, 1, 2, 4)])


def agent_step(c):
    kind = c.pick(*["emit"] * 8, *["pause"] * 7, "burst", "burst", "ask", "ask", "read", "flush", "usage", "trouble")
    match kind:
        case "emit" | "burst" if c.with_sends and c.pick(True, True, True, False):
            return "send", c.pick(*NAMES), c.pick(1, 2, 3, 5), c.pick(None, None, None, c.pause())
        case "pause" if c.with_sends and c.pick(False, False, True):  # more requests, to close cycles with
            return "ask", c.pick(*NAMES), c.pick(*NAMES), 1
        case "emit" | "burst":
            return "emit", c.pick(*NAMES), 1 if kind == "emit" else c.pick(2, 3, 5)
        case "pause":
            return c.pause()
        case "ask":
            return "ask", c.pick(*NAMES), c.pick(*NAMES), c.pick(1, 2)
        case "usage":
            return "usage", c.pick(0, 4, 5), c.pick(0, 0.1, 0.2)
        case "trouble":
            return (c.pick("complete", "fail", "raise", "invalid"),)
    return (kind,)


def outsider_step(c):
    kind = c.pick(*["publish"] * 6, "pause", "pause", "impatient", "impatient", "ask", "reply", "reply", "replay")
    match kind:
        case "publish" | "reply":
            return kind, c.pick(*NAMES), c.channels()
        case "impatient":
            return kind, c.pick(*DURABLE), c.channels(), c.pause()
        case "ask":
            return kind, c.pick(*NAMES), c.channels(), c.pick(*NAMES)
        case "replay":
            return kind, c.pick(None, *CHANNELS)
    return c.pause()


@dataclass
class AgentPlan:
    listens_to: tuple
    subscribes: tuple
    publishes: tuple
    concurrency: float
    #: An invocation follows one of these, chosen by its trigger.
    scripts: tuple
    #: How long its `finally` takes.
    cleanup: float

    @classmethod
    def make(cls, c):
        listens_to = c.pick(("a",), ("a",), ("b",), ("a", "t"), ("b", "c"), ("a", "b", "t"), ())
        scripts = c.several(lambda c: c.several(agent_step, 4), 2, least=1)
        subscribes, publishes = c.channels(), c.channels()
        concurrency = math.inf if c.with_sends else c.pick(math.inf, math.inf, 1, 2)
        return cls(listens_to, subscribes, publishes, concurrency, scripts, c.pick(0, 0, 0, 1))


@dataclass
class RunPlan:
    delay: tuple
    held_by: str
    start: str
    limits: dict
    outsiders: tuple
    #: When it is cancelled, if at all: after two pauses.
    cancel_after: tuple | None
    reader_pause: tuple

    @classmethod
    def make(cls, c):
        limits = {
            "max_depth": c.pick(4, 4, 4, 6, 6, 8, 2, 0),
            "max_events": c.pick(*[40] * 8, 12, 12, 5, 1),
            "max_tokens": c.pick(math.inf, 9, 4),
            "max_cost_usd": c.pick(math.inf, 0.3, 0.1),
            "max_duration": c.pick(*[math.inf] * 5, 3),
        }
        outsiders = c.several(lambda c: c.several(outsider_step, 5, least=1), 3)
        cancel_after = c.pick(None, None, (c.pause(), c.pause()))
        return cls(
            c.pause(),
            c.pick("execute", "start", "stream"),
            c.pick(*"aaaabt"),
            limits,
            outsiders,
            cancel_after,
            c.pause(),
        )


@dataclass
class Scenario:
    seed: int
    capacity: int
    on_agent_error: str
    #: The event that ends a run, and the number that its value must be a multiple of.
    terminal: tuple | None
    #: The options of a `WatchedStore`, or None for the in-memory store.
    faults: dict | None
    store_timeout: float
    agents: tuple
    runs: tuple

    @classmethod
    def make(cls, data, with_sends=False):
        c = Choices(data)
        c.with_sends = with_sends
        faults = {
            "latency": c.pick(0, 0.25, 1, (0, 1)),
            "failure_rate": c.pick(0, 0, 0.2, 0.5),
            "lost_ack_rate": c.pick(0, 0, 0.3),
            "ack_latency": c.pick(0, 0, 0, 0.25),
        }
        return cls(
            seed=c.pick(*range(256)),
            capacity=c.pick(1, 1, 2, 3),
            on_agent_error=c.pick("fail", "continue"),
            terminal=c.pick(None, None, ("c", 1), ("c", 3), ("b", 4), ("a", 7), ("t", 5)),
            faults=c.pick(None, faults, faults),
            # No sum of latencies and pauses equals these, so an answer never ties with a deadline.
            store_timeout=c.pick(math.inf, math.inf, 0.3701, 0.6101, 1.3701),
            agents=c.several(AgentPlan.make, 4, least=2) if with_sends else c.several(AgentPlan.make, 3, least=1),
            runs=c.several(RunPlan.make, 3, least=1),
        )


scenarios = st.binary(min_size=320, max_size=320).map(Scenario.make)
scenarios_with_sends = st.binary(min_size=480, max_size=480).map(partial(Scenario.make, with_sends=True))
