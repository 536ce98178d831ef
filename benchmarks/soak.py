"""Many runs that end in every way, to show that nothing is left behind: `python benchmarks/soak.py [RUNS]`.

After a warm-up that fills every bounded table, the runs go in rounds, on a virtual clock. The planes are idle between
rounds, so each measurement sees only what was kept. A quarter of the work goes to a plane whose store fails.
"""

import argparse
import gc
import logging
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import trio
import trio.testing

from m4trix_trio import (
    AgentNetwork,
    Context,
    ContextBusyError,
    Envelope,
    NetworkSetup,
    Plane,
    ReplyTimeoutError,
    RunCancelledError,
    RunEndedError,
    RunFailed,
    RunFailedError,
    agent,
    event,
    proxy,
)
from m4trix_trio.stores import MemoryStore, Store, StoreKey
from m4trix_trio.testing import FaultyStore, InjectedFault, check_history

LANES, ROUNDS, LEAST_WARM_UP, SAMPLE_EVERY = 100, 20, 5000, 50
TICK = 1 / 8
#: What the bounded tables hold differs a little from round to round. The allowance is the same for any number of runs.
SPARE_MIB, SPARE_BLOCKS = 8, 15_000
MIB = 1024 * 1024

#: All but `forked`, and those that need a SQL store.
ENDINGS = {
    "completed": ["terminal-event", "agent"],
    "failed": ["agent-error", "invalid-emit", "idle-timeout", "max-duration", "store-error"],
    "failed limit-exceeded": ["depth", "events", "tokens", "cost"],
    "cancelled": ["by-hand", "caller-cancelled", "stream-closed", "interrupted", "drained", "plane-closed"],
}
EXPECTED = {f"{status} {detail}" for status, details in ENDINGS.items() for detail in details}
EXPECTED |= {"cancelled client-abort", "cancelled client-cancel"}
AT_REST = "active_runs", "mailboxes", "pending_events", "subscribers", "waiters"


@event("job")
class Job(msgspec.Struct, frozen=True):
    plan: str


@event("token", transient=True)
class Token(msgspec.Struct, frozen=True):
    n: int


@event("note")
class Note(msgspec.Struct, frozen=True):
    n: int


@event("ask")
class Ask(msgspec.Struct, frozen=True):
    answered: bool


@event("answer")
class Answer(msgspec.Struct, frozen=True): ...


@event("done")
class Done(msgspec.Struct, frozen=True): ...


PLANS = ["finish", "complete", "raise", "fail", "invalid", "deep", "many", "tokens", "cost", "idle", "hang"]
PLANS += ["finish"] * 8 + ["complete"] * 4
PLANS += ["talk", "ask", "ask-in-vain", "recall", "child", "children", "slow"]


@agent
async def worker(ctx: Context[Job, Job | Token | Note | Ask | Done]) -> None:
    match ctx.payload.plan:
        case "complete":
            return ctx.complete()
        case "raise":
            raise ValueError("It went wrong on purpose.")
        case "fail":
            return ctx.fail("It gave up on purpose.")
        case "invalid":
            ctx.emit(Note("one"))  # type: ignore[arg-type]
        case "deep":
            return ctx.emit(ctx.payload)
        case "many":
            for n in range(100):
                ctx.emit(Note(n))
        case "tokens":
            ctx.report_usage(input_tokens=101)
        case "cost":
            ctx.report_usage(cost_usd=1.5)
        case "idle":
            return
        case "hang":
            await trio.sleep_forever()
        case "talk":
            for n in range(6):
                ctx.emit(Token(n))
            ctx.emit(Note(0))
            await ctx.flush()
        case "ask" | "ask-in-vain" as plan:
            await ctx.emit_and_await(Ask(answered=plan == "ask"), Answer, timeout=1)
        case "recall":
            await ctx.history.context(limit=5)
        case "child":
            await ctx.execute(Job(random.choice(["finish", "raise", "hang"])))
        case "children":
            await ctx.execute_many([Job("slow"), Job("fail"), Job("finish")], limit=2)
        case "slow":
            await trio.sleep(1)
    ctx.emit(Done())


@agent(concurrency=4)
async def helper(ctx: Context[Ask | Token | Note, Answer]) -> None:
    if ctx.payload == Ask(answered=True):
        await trio.sleep(0.25)
        ctx.emit(Answer())


def wire(net: NetworkSetup) -> None:
    client = net.create_channel("client").proxy(proxy.sse())
    net.create_channel("ends")
    for each in worker, helper:
        net.register_agent(each).subscribe(net.main_channel).publish_to(net.main_channel, client)
    net.ends_on(Done)


def make_network() -> AgentNetwork:
    silent = logging.Logger("soak", logging.CRITICAL)
    limits: Any = {"max_depth": 3, "max_events": 8, "max_tokens": 100, "max_cost_usd": 1}
    return AgentNetwork.setup(wire, logger=silent, idle_timeout=2, max_duration=4, **limits)


class Memory(NamedTuple):
    resident_mib: float
    #: Python's own count, which shows a leak long before the pages do.
    blocks: int


def measure() -> Memory:
    gc.collect()
    if (statm := Path("/proc/self/statm")).exists():
        resident = int(statm.read_text().split()[1]) * resource.getpagesize()
    else:  # the peak will do, which macOS gives in bytes
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Memory(resident / MIB, sys.getallocatedblocks())


def count_tasks() -> int:
    return trio.lowlevel.current_statistics().tasks_living


def any_job() -> Job:
    return Job(random.choice(PLANS))


async def executing(plane: Plane) -> None:
    await plane.execute(any_job())


async def starting(plane: Plane) -> None:
    await (await plane.start(any_job())).wait()


async def streaming(plane: Plane) -> None:
    async with plane.stream(any_job()) as events:
        async for _ in events:
            pass


async def giving_up(plane: Plane) -> None:
    with trio.move_on_after(random.choice([0, 0.125, 0.25, 1])):
        await random.choice([executing, starting, streaming, reading_slowly, asking])(plane)


async def leaving(plane: Plane) -> None:
    async with plane.stream(any_job()) as events:
        await anext(events)


async def cancelling(plane: Plane) -> None:
    run = await plane.start(any_job())
    await trio.sleep(random.choice([0, 0.25]))
    run.cancel("by-hand")
    await run.wait()


async def reading_slowly(plane: Plane) -> None:
    async with plane.stream(Job("talk"), channel="client") as events:
        async for _ in events:
            await trio.sleep(0.25)


async def replaying(plane: Plane) -> None:
    run = await plane.start(any_job())
    async with (await plane.attach(run.id, context_id=run.context_id)).events() as events:
        async for _ in events:
            await trio.sleep(0.125)


async def asking(plane: Plane) -> None:
    run = await plane.start(Job("idle"))
    with suppress(ReplyTimeoutError):
        await run.publish_and_await(Ask(answered=random.random() < 0.7), Answer, timeout=1)
    await run.publish(Done())


async def crowding(plane: Plane) -> None:
    context_id = f"{random.getrandbits(64):x}"

    async def arrive(on_busy: Any) -> None:
        with suppress(ContextBusyError, RunFailedError, RunCancelledError), trio.move_on_after(1.5):
            await plane.execute(Job("slow"), context_id=context_id, on_busy=on_busy)

    async with trio.open_nursery() as nursery:
        for on_busy in random.choices(["parallel", "queue", "reject", "interrupt"], k=3):
            nursery.start_soon(arrive, on_busy)
            await trio.sleep(0.125)
    # Otherwise the store would remember the name, up to a bound that takes longer to fill than a warm-up.
    await plane.store.delete_context(StoreKey.of(context_id))


async def bridging(plane: Plane) -> None:
    bridge = plane.bridge("client", trigger_events=[Job], reconnect_window=0.5)
    async with bridge.start(bridge.decode_trigger(b'{"plan": "slow"}')) as feed:
        if random.random() < 0.5:
            await bridge.cancel(feed.run, "client-cancel")


CALLERS = [executing] * 18 + [starting, streaming, giving_up] * 2
CALLERS += [leaving, cancelling, reading_slowly, replaying, asking, crowding, bridging]


class Soak:
    def __init__(self) -> None:
        self.network = make_network()
        self.clock = trio.testing.MockClock()
        self.faulty = FaultyStore(latency=TICK / 2, failure_rate=0.25, lost_ack_rate=0.1, read_failure_rate=0.1)
        #: Each plane, and its store without the faults.
        self.planes: list[tuple[Plane, Store]] = []
        self.endings: Counter[str] = Counter()
        self.runs = self.sampled = 0
        #: The first example of each kind of problem, so that they take no memory themselves.
        self.problems: dict[str, str] = {}

    async def run(self, runs: int) -> None:
        trio.lowlevel.spawn_system_task(self.tick)
        async with AsyncExitStack() as stack:
            for store, inner in (sound := MemoryStore(), sound), (self.faulty, self.faulty.inner):
                self.planes.append((await stack.enter_async_context(self.network.run(store=store, capacity=2)), inner))
            began, tasks = time.monotonic(), count_tasks()
            await self.round(max(runs // 10, LEAST_WARM_UP), tasks)
            warm, warm_up = measure(), self.runs
            print(f"Warmed up with {warm_up:,} runs.\n{'runs':>10} {'seconds':>8} {'resident MiB':>13} {'blocks':>10}")
            rounds, now = max(1, min(ROUNDS, runs // 1000)), warm
            for number in range(rounds + 1):
                if number:
                    await self.round(warm_up + runs * number // rounds, tasks)
                    now = measure()
                seconds = time.monotonic() - began
                print(f"{self.runs - warm_up:10,} {seconds:8.0f} {now[0]:13.1f} {now[1]:10,}", flush=True)
        mib, blocks = now.resident_mib - warm.resident_mib, now.blocks - warm.blocks
        if mib > SPARE_MIB or blocks > SPARE_BLOCKS:
            self.problems["Memory grew after warm-up"] = f"by {mib:.1f} MiB and {blocks:,} blocks"
        if missing := EXPECTED - self.endings.keys():
            self.problems["An ending never occurred"] = ", ".join(sorted(missing))
        if not self.sampled:
            self.problems["No history was checked"] = "every sample was empty"

    async def tick(self) -> None:
        """Time moves in steps, so that many timers fall due at once. That is faster, and makes them race."""
        while True:
            await trio.testing.wait_all_tasks_blocked()
            self.clock.jump(TICK)

    async def round(self, until: int, tasks: int) -> None:
        await self.close_planes_early()
        async with trio.open_nursery() as readers:
            for plane, store in self.planes:
                await readers.start(self.watch, plane, store)
                await readers.start(self.lag, plane)
            async with trio.open_nursery() as lanes:
                for _ in range(LANES):
                    lanes.start_soon(self.lane, until)
            await trio.sleep(30)  # the runs that nobody waits for end meanwhile
            readers.cancel_scope.cancel()
        for plane, _ in self.planes:
            if any(getattr(statistics := plane.statistics(), name) for name in AT_REST):
                self.problems.setdefault("Statistics are not back at zero", str(statistics))
        if extra := count_tasks() - tasks:
            self.problems.setdefault("Tasks remain", f"{extra} more than before the first run")

    async def lane(self, until: int) -> None:
        (sound, _), (faulty, _) = self.planes
        while self.runs < until:
            if random.random() < 1 / 4:
                with suppress(RunFailedError, RunEndedError, InjectedFault):
                    await random.choice(CALLERS)(faulty)
            else:
                with suppress(RunFailedError):
                    await random.choice(CALLERS)(sound)

    async def watch(self, plane: Plane, store: Store, task_status: trio.TaskStatus[None]) -> None:
        """Count each run by its end, which goes out on every channel, and check some histories."""
        ends: AsyncIterator[Envelope[Any]]
        async with plane.subscribe("ends") as ends:
            task_status.started()
            async for end in ends:
                if isinstance(end.payload, RunFailed):
                    self.count("failed", end.payload.error.kind, end.payload.error.limit)
                else:
                    self.count(end.name.removeprefix("m4trix:run."), end.payload.reason)
                if self.runs % SAMPLE_EVERY == 0:
                    history = await store.read_run(StoreKey.of(end.meta.context_id), end.meta.run_id)
                    self.sampled += bool(history)
                    for violation in check_history(history, network=self.network):
                        self.problems.setdefault(f"A history breaks {violation.guarantee}", violation.message)

    async def lag(self, plane: Plane, task_status: trio.TaskStatus[None]) -> None:
        """A subscriber that falls behind, and leaves with events unread."""
        task_status.started()
        while True:
            async with plane.subscribe("client") as events:
                for _ in range(10):
                    await anext(events)
                    await trio.sleep(1)

    async def close_planes_early(self) -> None:
        async with self.network.run(store=MemoryStore()) as plane:
            drained = await plane.start(Job("hang"))
            await plane.drain(1)
        with trio.move_on_after(1):
            async with self.network.run(store=MemoryStore()) as plane:
                closed = await plane.start(Job("hang"))
        for run in drained, closed:
            outcome = await run.wait()
            self.count(outcome.status, outcome.kind or outcome.reason)

    def count(self, *words: str | None) -> None:
        self.runs += 1
        self.endings[" ".join(filter(None, words))] += 1


def main() -> int:
    parser = argparse.ArgumentParser(description="Check that many runs, ending in every way, leave nothing behind.")
    parser.add_argument("runs", nargs="?", type=int, default=1_000_000, help="how many runs follow the warm-up")
    if (runs := parser.parse_args().runs) < 1:
        parser.error("runs must be at least 1")
    random.seed(0)
    gc.freeze()  # what was imported need not be looked through at every collection
    soak = Soak()
    trio.run(soak.run, runs, clock=soak.clock)
    print("\nEndings, with those of the warm-up:")
    for ending in sorted(EXPECTED | soak.endings.keys()):
        print(f"{soak.endings[ending]:10,}  {ending}")
    print(f"\n{soak.faulty.faults:,} store faults were injected, and {soak.sampled:,} histories were checked.")
    for problem, example in soak.problems.items():
        print(f"{problem}: {example}", file=sys.stderr)
    return 1 if soak.problems else 0


if __name__ == "__main__":
    sys.exit(main())
