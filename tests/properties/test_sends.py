"""G24 beyond the model: sends among requests, caps, child runs and joins.

Agents are numbered. A send may go to any of them, but a request or a child run only to a higher one. So with `emit` in
place of `send` nothing could deadlock, and a run that gets stuck is the fault of a send.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import count

import msgspec
import trio
from hypothesis import given, note
from hypothesis import strategies as st

from m4trix_trio import AgentNetwork, ConcurrencyDeadlockError, RunFailedError, agent, event, join
from m4trix_trio.stores import MemoryStore
from m4trix_trio.testing import FaultyStore, explore
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import assert_nothing_left

from .budget import cases
from .lockstep.common import pause
from .scenarios import Choices

AGENTS = range(4)
#: The join, and an event that agents 2 and 3 both hear.
JOIN, SHARED = "join", "shared"
HEARD_BY = {**{n: (n,) for n in AGENTS}, SHARED: (2, 3)}


class Job(msgspec.Struct, frozen=True):
    key: int
    #: An agent follows its script only while this is above 0, and passes on one less.
    fuel: int = 0
    #: What the agent must do after its script: "answer", "complete", "split" or "finish the split".
    duty: str | None = None
    #: Whether it was sent where no cycle is possible, and so must never be past the bound.
    is_bounded: bool = False


def job_type(name):
    return event(name)(msgspec.defstruct(name, [], bases=(Job,), frozen=True))


JOBS = {to: job_type(f"job-{to}") for to in HEARD_BY}
Left, Right, Reply = map(job_type, ("left", "right", "reply"))
EVENTS = [*JOBS.values(), Left, Right, Reply]


def step(number, c):
    kind, higher = c.pick("send", "send", "send", "pause", "answer", "complete", "split"), AGENTS[number + 1 :]
    if kind == "split":  # the agent that splits needs a higher one still
        higher = higher[:-1]
    if kind == "pause":
        return c.pause()
    if kind == "send" or not higher:
        return "send", c.pick(*higher, *higher, *HEARD_BY), c.pick(1, 3, 4)
    return kind, c.pick(*higher)


@dataclass
class Scenario:
    seed: int
    capacity: int
    latency: float | None
    scripts: dict
    caps: dict
    #: For each run, the agents that are given a job from outside.
    runs: tuple

    @classmethod
    def make(cls, data):
        c = Choices(data)
        seed, capacity, latency = c.pick(*range(256)), c.pick(1, 1, 2), c.pick(None, None, 0.25)
        scripts = {n: c.several(partial(step, n), 2) for n in AGENTS}
        scripts[JOIN] = c.pick((), (("send", c.pick(*AGENTS), 3),))
        caps = {name: c.pick(math.inf, 1, 1, 2) for name in scripts}
        runs = c.several(lambda c: c.several(lambda c: c.pick(0, *AGENTS), 3, least=1), 2, least=1)
        return cls(seed, capacity, latency, scripts, caps, runs)

    def may_wait_for(self, agents):
        """These agents, and all that they could ever wait for, going by the scripts alone."""
        found, pending = set(), list(agents)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self.may_wait_directly_for(name)
        return found

    def may_wait_directly_for(self, name):
        steps = [each for script in self.scripts.values() for each in script]
        splitters = [each[1] for each in steps if each[0] == "split"]
        for kind, to, *_ in self.scripts[name]:
            if kind == "split" or (kind == "answer" and splitters):  # a request that reaches the join waits for all
                yield from self.scripts
            elif kind in ("send", "answer", "complete"):
                yield from holding_up(to)
        if name in splitters:
            yield from (JOIN, *holding_up(name + 1))
        if any(name == each + 1 for each in splitters):
            yield JOIN


def holding_up(to):
    """A send to one hearer of the shared event may be in line behind that event, and so wait for the other."""
    return HEARD_BY[SHARED] if to in HEARD_BY[SHARED] else HEARD_BY[to]


class World:
    def __init__(self, scenario):
        self.scenario, self.keys, self.problems = scenario, count(), []
        #: For each run and agent, the bounded jobs that it has been sent and has not finished.
        self.unfinished = Counter()

    def wire(self, net):
        agents = [join(Left, Right, key=lambda part: part.key, **self.options(JOIN))(self.combine)]
        for n in AGENTS:
            triggers = [JOBS[to] for to, hearers in HEARD_BY.items() if n in hearers]
            agents.append(agent(listens_to=triggers, **self.options(n))(partial(self.work, n)))
        for each in agents:
            net.register_agent(each).subscribe("main").publish_to("main")

    def options(self, name):
        return {"id": str(name), "emits": EVENTS, "concurrency": self.scenario.caps[name]}

    async def combine(self, ctx, left, right):
        await self.follow_script(JOIN, ctx, fuel=1)
        await ctx.send(Reply(left.key))

    async def work(self, name, ctx):
        job = ctx.payload
        await self.follow_script(name, ctx, job.fuel)
        match job.duty:
            case "answer":
                await ctx.send(Reply(job.key))
            case "complete":
                ctx.complete()
            case "split":
                await ctx.send(Left(job.key))
                await ctx.send(JOBS[name + 1](job.key, duty="finish the split"))
            case "finish the split":
                await ctx.send(Right(job.key))
        self.unfinished[ctx.trigger.meta.run_id, name] -= job.is_bounded

    async def follow_script(self, name, ctx, fuel):
        for kind, *arguments in self.scenario.scripts[name] if fuel else ():
            match kind, arguments:
                case "send", (to, times):
                    for _ in range(times):
                        await self.send(name, ctx, to, fuel - 1)
                case (("answer" | "split"), (to,)):
                    await self.ask(ctx, JOBS[to](next(self.keys), fuel - 1, kind))
                case "complete", (to,):
                    await self.run_child(ctx, JOBS[to](next(self.keys), fuel - 1, kind))
                case _:
                    await pause(kind, *arguments)

    async def send(self, name, ctx, to, fuel):
        is_bounded = name not in self.scenario.may_wait_for(holding_up(to))
        await ctx.send(JOBS[to](next(self.keys), fuel, is_bounded=is_bounded))
        for hearer in HEARD_BY[to] if is_bounded else ():
            self.unfinished[mailbox := (ctx.trigger.meta.run_id, hearer)] += 1
            if self.unfinished[mailbox] > self.scenario.capacity + 1:
                self.problems.append(f"G24: {name} passed the bound of {hearer}, though there can be no cycle")

    async def ask(self, ctx, job):
        await ctx.emit_and_await(job, Reply, where=lambda reply: reply.payload.key == job.key, timeout=math.inf)

    async def run_child(self, ctx, job):
        try:
            await ctx.execute(job)
        except RunFailedError as error:  # a send in the child may reach a capped agent that waits in the parent
            if not isinstance(error.outcome.error, ConcurrencyDeadlockError):
                raise

    async def play(self):
        latency = self.scenario.latency
        network = AgentNetwork.setup(self.wire, ignore_warnings=WARNING_CODES, max_events=math.inf, idle_timeout=1000)
        store = MemoryStore() if latency is None else FaultyStore(latency=latency)
        async with network.run(capacity=self.scenario.capacity, store=store) as plane:
            async with trio.open_nursery() as nursery:
                for targets in self.scenario.runs:
                    nursery.start_soon(self.play_run, plane, [JOBS[to](next(self.keys), fuel=2) for to in targets])
            assert_nothing_left(plane)

    async def play_run(self, plane, jobs):
        run = await plane.start(jobs[0])
        for job in jobs[1:]:
            await run.publish(job)
        outcome = await run.wait()
        # The idle timeout runs only once every agent has finished, so a deadlocked run never gets this far.
        assert outcome.kind == "idle-timeout", outcome.error


@cases(0.25)
@given(st.binary(min_size=64, max_size=64).map(Scenario.make))
def test_sends_never_deadlock_and_pass_the_bound_only_in_a_cycle(scenario):
    note(repr(scenario))
    world = World(scenario)
    explore(world.play, seed=scenario.seed)
    assert not world.problems, world.problems[0]
