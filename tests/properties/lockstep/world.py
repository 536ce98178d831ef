"""The network and the plane of one scenario, and what must hold across its runs."""

import math
from collections import Counter
from functools import partial

import trio

from m4trix_trio import (
    AgentNetwork,
    agent,
)
from m4trix_trio.stores import MemoryStore
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import assert_nothing_left

from ..scenarios import CHANNELS, TRANSIENT
from .agents import invoke
from .common import END_GRACE, EXPECTED_ERRORS, IDLE_TIMEOUT, TYPES, brief, is_end, pause
from .judge import judge
from .play import Play
from .store import WatchedStore


class World:
    """One scenario: a network, a plane, and a `Play` for each run."""

    def __init__(self, scenario):
        self.scenario = scenario
        self.problems, self.logged = [], []
        self.inside = Counter()
        self.store = MemoryStore() if scenario.faults is None else WatchedStore(self, **scenario.faults)
        self.network = AgentNetwork.setup(
            self.wire,
            store=self.store,
            logger=self,
            on_agent_error=scenario.on_agent_error,
            ignore_warnings=WARNING_CODES,
            idle_timeout=IDLE_TIMEOUT,
            end_grace=END_GRACE,
            store_timeout=scenario.store_timeout,
        )
        self.plays = {f"run{n}": Play(self, f"run{n}", plan) for n, plan in enumerate(scenario.runs)}

    def wire(self, net):
        for channel in CHANNELS[1:]:
            net.create_channel(channel)
        for number, plan in enumerate(self.scenario.agents):
            listens_to = [TYPES[name] for name in plan.listens_to]
            define = agent(id=str(number), listens_to=listens_to, emits=TYPES.values(), concurrency=plan.concurrency)
            binding = net.register_agent(define(partial(self.invoke, str(number), plan)))
            binding.subscribe(*plan.subscribes).publish_to(*plan.publishes)
        if self.scenario.terminal:
            name, every = self.scenario.terminal
            net.ends_on(TYPES[name], None if every == 1 else lambda envelope: envelope.payload.n % every == 0)

    def is_terminal(self, event):
        name, every = self.scenario.terminal or (None, 0)
        return event.name == name and event.value % every == 0

    async def invoke(self, name, plan, ctx):
        self.inside[name] += 1
        self.expect(self.inside[name] <= plan.concurrency, "G3: more invocations than the cap")
        try:
            await invoke(self.plays[ctx.trigger.meta.run_id], name, plan, ctx)
        finally:
            self.inside[name] -= 1

    def expect(self, condition, problem):
        """An assertion that no error policy can swallow."""
        if not condition:
            self.problems.append(problem)

    def raise_first_problem(self):
        """What went wrong first explains whatever followed, such as a wrong ending or a scenario that got stuck."""
        outcomes = [play.outcome for play in self.plays.values() if play.outcome and play.outcome.error]
        for error in self.logged + [outcome.error for outcome in outcomes]:
            assert error is not None, "An error was logged without its exception."
            if not isinstance(error, EXPECTED_ERRORS):
                raise error
        assert not self.problems, self.problems[0]

    def warning(self, message):
        pass

    def error(self, message, exc_info):
        self.logged.append(exc_info)

    def saw(self, who, envelope, replayed=False):
        if (
            isinstance(self.store, WatchedStore)
            and envelope.name not in TRANSIENT
            and not (is_end(envelope) or replayed)
        ):
            self.expect(
                envelope.meta in self.store.acknowledged, f"G4: {who} saw {brief(envelope)} before it was stored"
            )
        if envelope.name == "b":
            self.expect(envelope.payload.scratch == [], "G19: another receiver's change shows")
            envelope.payload.scratch.append(1)

    async def play(self):
        tasks = trio.lowlevel.current_statistics().tasks_living
        heard = []
        async with self.network.run(capacity=self.scenario.capacity) as self.plane:
            async with self.plane.subscribe("left") as events, trio.open_nursery() as subscribers:
                subscribers.start_soon(self.read, events, heard)
                async with trio.open_nursery() as nursery:
                    for play in self.plays.values():
                        nursery.start_soon(play.play)
                await self.plane.drain(math.inf)
            assert_nothing_left(self.plane)
        assert trio.lowlevel.current_statistics().tasks_living == tasks, "G14: a task remains"
        for play in self.plays.values():
            await judge(play, [each for each in heard if each.meta.run_id == play.id])
        if all(play.exact for play in self.plays.values()):
            dropped = sum(play.model.dropped for play in self.plays.values())
            assert self.plane.statistics().dropped_events == dropped, "G8: the count of dropped events"

    async def read(self, events, into, pace=("steps", 0), replayed=False):
        async for envelope in events:
            self.saw("a reader", envelope, replayed)
            if is_end(envelope):
                self.expect(not self.plays[envelope.meta.run_id].running, "G14: the end came before an agent's exit")
            into.append(envelope)
            await pause(*pace)
