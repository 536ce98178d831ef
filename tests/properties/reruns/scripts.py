"""Scripts, and the agents that follow them.

A script is a list of actions. Its agent keeps all that it has seen, such as results, answers and reads, and puts a
digest of that in each event that it emits. It ends by listing those events. So a history that mixes two attempts, or a
rerun that was given another past, has an event that is not on the list or lacks one that is.
"""

import json
import zlib
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import msgspec
import trio
from hypothesis import strategies as st

from m4trix_trio import ContextFold, ReplyTimeoutError, StepError, ToolContext, agent, event, tool

NAMES = "go", "note", "job", "request", "reply", "question", "answer", "child", "done", "tick"
EVENTS = Go, Note, Job, Request, Reply, Question, Answer, Child, Done, Tick = [
    event(name, transient=name == "tick")(msgspec.defstruct(name, [("path", str), ("value", object, None)]))
    for name in NAMES
]
#: Longer than a lease, so that a restart falls within it.
LONG = 12
#: Equal calls that are made side by side.
TWINS = "tool", "tool", "child", "child"
PLAIN = ["emit", "same", "job", "tick", "flush", "work", "random", "fold", "history", "compact", "usage", "request"]
PLAIN += ["ask", "late", "nap", "sleep", "twins"]


def scripts(*more):
    def nest(inner):
        action = st.one_of(
            st.sampled_from([*PLAIN, *more]),
            st.tuples(st.sampled_from(["step", "retried", "failing", "tool", "child"]), inner),
            st.tuples(st.sampled_from(["race", "limited"]), st.lists(inner, min_size=2, max_size=3)),
        )
        return st.lists(action, min_size=1, max_size=3)

    return nest(nest(st.lists(st.sampled_from([*PLAIN, *more]), max_size=2)))


class Result(NamedTuple):
    """What a script has seen, and the path and value of each note that it has emitted."""

    seen: int
    notes: list[tuple[str, int]]


class Agents:
    """`world` gives random values, checks what is run against the model, and gets the questions."""

    def __init__(self, script, world):
        self.script, self.world, self.bodies = script, world, {}
        self.count = ContextFold("count", state=int, initial=lambda: 0)
        self.count.on(Note)(lambda count, _: count + 1)

        @tool
        async def work(ctx: ToolContext[Note], path: str) -> Result:
            """Follow a script."""
            world.on_work(ctx.idempotency_key)
            await ctx.step("inner", self.random, ctx)
            result = await self.follow(self.callers[ctx.run_id], self.bodies[path], f"{path} {ctx.idempotency_key}:")
            return Result(world.random(), result.notes)

        self.callers = {}
        options = {"emits": EVENTS, "folds": [self.count], "tools": [work]}
        self.all = [
            agent(id=each.__name__, listens_to=[trigger], **options)(each)
            for each, trigger in [(self.lead, Go), (self.lead_child, Child), (self.clerk, Request), (self.crew, Job)]
        ]

    async def lead(self, ctx):
        self.world.on_invocation("lead", ctx)
        self.callers[ctx.trigger.meta.run_id] = ctx
        await self.finish(ctx, await self.follow(ctx, self.script, ""))

    async def lead_child(self, ctx):
        self.callers[ctx.trigger.meta.run_id] = ctx
        path = ctx.payload.path
        await self.finish(ctx, await self.follow(ctx, self.bodies[path], f"{path} {ctx.trigger.meta.run_id}:"))

    async def finish(self, ctx, result):
        seen = await ctx.step("last", self.random, ctx)
        await ctx.sleep(3)  # for the crew
        ctx.emit(Done("", Result(seen, result.notes)._asdict() | {"notes": list(map(list, result.notes))}))

    async def clerk(self, ctx):
        self.world.on_invocation("clerk", ctx)
        ctx.emit(Reply(ctx.payload.path, await ctx.step("reply", self.random, ctx)))

    async def crew(self, ctx):
        self.world.on_invocation("crew", ctx)

    async def random(self, ctx) -> int:
        self.world.on_work(ctx.idempotency_key)
        await trio.sleep(self.world.random() % 3 / 1000)
        return self.world.random()

    async def follow(self, ctx, script, path) -> Result:
        seen, notes = 0, []
        for index, action in enumerate([*script, "emit"]):
            here = f"{path}/{index}"
            if action in ("emit", "same"):
                notes.append(note := (here, seen) if action == "emit" else ("same", 0))
                ctx.emit(Note(*note))
                continue
            value = await (
                self.plain(ctx, action, here) if action in (*PLAIN, "vary") else self.nested(ctx, *action, here)
            )
            if isinstance(value, Result):
                value, notes = value.seen, notes + value.notes
            seen = zlib.crc32(repr((seen, value)).encode())
        return Result(seen, notes)

    async def plain(self, ctx, action, path):
        match action:
            case "vary":
                return self.world.random()
            case "random":
                return await ctx.step(path, self.random, ctx)
            case "job" | "tick":
                ctx.emit((Job if action == "job" else Tick)(path))
            case "flush":
                await ctx.flush()
            case "work":
                await trio.sleep(0.01)
            case "fold":
                return await ctx.read(self.count)
            case "history":
                page = await ctx.history.context(limit=2, names=[Note])
                return len(await ctx.history.run()), [each.event_id for each in page.events]
            case "compact":
                return await ctx.compact(self.count, lambda count: count + 100 * self.world.random())
            case "usage":
                ctx.report_usage(input_tokens=1, model="model")
            case "request":
                return (await ctx.emit_and_await(Request(path), Reply, timeout=1000)).payload.value
            case "nap" | "sleep":
                await ctx.sleep(LONG if action == "sleep" else 0.01)
            case "ask" | "late":
                question = ctx.ask(Question(path), Answer, of=(role := "managers" if action == "late" else None))
                if action == "late":
                    with self.world.expecting(ReplyTimeoutError):
                        await question.wait(timeout=LONG)
                    await ctx.step(path, self.random, ctx)  # so the timeout is stored before anyone answers
                self.world.on_question(question.id, role)
                return self.world.on_answer(question.id, (await question.wait()).payload.value)
            case "twins":
                return await self.gather([lambda kind=kind: self.nested(ctx, kind, [], path) for kind in TWINS])

    async def nested(self, ctx, kind, body, path):
        async def step() -> Result:
            number = self.world.on_work(ctx.idempotency_key)
            result = await self.follow(ctx, body, f"{path}.{number}")
            if kind == "failing":
                raise ValueError(json.dumps([self.world.random(), result.notes]))
            if kind == "retried" and not number:
                raise ValueError
            return Result(self.world.random(), result.notes)

        self.bodies[path] = body
        if kind == "tool":
            return await ctx.tools.execute("work", {"path": path}, tool_call_id="call_0")
        if kind == "child":
            return (await ctx.execute(Child(path))).result(Done).value["seen"]
        if kind in ("race", "limited"):
            branch = self.racer if kind == "race" else partial(self.nested, kind="step")
            branches = [partial(branch, ctx, body=each, path=f"{path}|{n}") for n, each in enumerate(body)]
            return await self.gather(branches, trio.CapacityLimiter(1) if kind == "limited" else None)
        try:
            return await ctx.step(path, step, retries=int(kind == "retried"))
        except StepError as error:
            if error.error_name != "ValueError":
                raise
            seen, notes = json.loads(str(error).partition("ValueError: ")[2])
            return Result(seen, list(map(tuple, notes)))

    async def racer(self, ctx, body, path):
        """Only effects have an order that a rerun keeps, so a branch whose place counts ends with one."""
        result = await self.follow(ctx, body, path)
        await ctx.step(path, self.random, ctx)
        return result

    async def gather(self, branches, limiter=None):
        """In order of completion. But who gets a limiter first is chance, so behind one in the order given."""
        results = []

        async def run(index):
            async with limiter or nullcontext():
                results.append((index, await branches[index]()))

        async with trio.open_nursery() as nursery:
            for index in range(len(branches)):
                nursery.start_soon(run, index)
        results = sorted(results) if limiter else results
        notes = [note for _, each in results if isinstance(each, Result) for note in each.notes]
        return Result(zlib.crc32(repr(results).encode()), notes)
