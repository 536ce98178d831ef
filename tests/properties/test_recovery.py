"""Generated runs are crashed before and after every store call, in step with the model's `Record`."""

import logging
from collections import Counter, deque
from contextlib import suppress
from itertools import chain

import msgspec
import trio
from hypothesis import example, given
from hypothesis import strategies as st

from m4trix_trio import AgentNetwork, DuplicateRunError, M4trixError, agent, event, gather
from m4trix_trio.core.envelope import place_of
from m4trix_trio.stores.ledger import Record
from m4trix_trio.stores.sql.writes import Append
from m4trix_trio.testing import check_history, explore, model
from m4trix_trio.wiring.check import WARNING_CODES
from tests.recovery.kit import Process, new_disk

from .budget import cases

#: Each payload is the path of steps that led to it, so no two events of a run are alike.
NAMES = "s0", "s1", "s2", "s3", "ask", "reply", "leaf", "child", "done", "tick"
TYPES = {
    name: event(name, transient=name == "tick")(msgspec.defstruct(name, [("path", str)], frozen=True)) for name in NAMES
}
QUIET = logging.getLogger("recovery property")
QUIET.disabled = True
IDS = {"run_id": "run", "context_id": "chat"}


@st.composite
def scenarios(draw):
    """Agent n hears s<n>, and may emit any later one. Each invocation ends with a leaf, and the last ends the run."""
    plain = ["tick", "sleep", "flush", "ask", "usage", "child"]
    scripts = [draw(st.lists(st.sampled_from(plain + list(NAMES[n + 1 : 4])), max_size=4 - n // 2)) for n in range(4)]
    ending = draw(st.sampled_from(["done", "complete", "fail", "raise", "idle"]))
    return scripts, ending, draw(st.booleans()), draw(st.lists(st.integers(0, 25), max_size=2))


class Play:
    def __init__(self, scripts, ending, fickle):
        self.scripts, self.ending, self.fickle = scripts, ending, fickle
        hearing = {name: model.Agent(listens_to=[name]) for name in (*NAMES[:4], "ask")}
        self.record = model.Record(model.Network({**hearing, "end": model.Agent(listens_to=["s0", "leaf"])}))
        self.keys, self.finished, self.faults = {}, {}, []
        self.verdict, self.seen_deaths, self.decided = None, 0, False
        emits = list(TYPES.values())
        agents = [agent(id=name, listens_to=[TYPES[name]], emits=emits)(self.step) for name in hearing]
        agents.append(agent(id="child", listens_to=[TYPES["child"]], emits=emits)(self.child))
        agents.append(gather(TYPES["s0"], TYPES["leaf"], count=lambda _: self.leaves(0), emits=emits)(self.end))

        def wire(net):
            for each in agents:
                net.register_agent(each).subscribe("main").publish_to("main")
            net.ends_on(TYPES["done"])

        self.network = AgentNetwork.setup(wire, name="generated", logger=QUIET, ignore_warnings=WARNING_CODES)

    def leaves(self, n):
        return 1 + sum(self.leaves(int(step[1])) for step in self.scripts[n] if step in TYPES and step[1].isdigit())

    def check(self, actual, expected):
        if actual != expected and not self.process.dead:
            self.faults.append((actual, expected))

    async def step(self, ctx):
        name, path, numbers = ctx.trigger.name, ctx.payload.path, iter(range(99))
        self.check((model.Event(name, path), ctx.attempt), self.record.next_invocation(name))
        self.check(ctx.idempotency_key, self.keys.setdefault((name, ctx.trigger.meta.event_id), ctx.idempotency_key))

        def announce(kind, value):
            if not self.record.repeats(name, number := next(numbers), model.Event(kind, value)):
                self.unstored.setdefault(name, deque()).append((number, kind, value))
            return TYPES[kind](value)

        if name == "ask":
            await trio.sleep(0.01)
            ctx.emit(announce("reply", path))
            return
        for index, step in enumerate(self.scripts[int(name[1])]):
            here = f"{path}/{index}"
            if step == "sleep":
                await trio.sleep(0.01)
            elif step == "flush":
                await ctx.flush()
            elif step == "usage":
                ctx.report_usage(input_tokens=1, model="own")
            elif step == "tick" and self.fickle and ctx.attempt == 1:  # what follows changes its number
                ctx.emit(announce("reply", f"{here} at first"))
            elif step == "tick":
                ctx.emit(TYPES["tick"](here))
            elif step == "ask":
                self.check((await ctx.emit_and_await(announce("ask", here), TYPES["reply"])).payload.path, here)
            elif step == "child":
                self.check((await ctx.execute(TYPES["child"](here))).event.payload.path, here)
            else:
                ctx.emit(announce(step, here))
        ctx.emit(announce("leaf", path))

    async def child(self, ctx):
        ctx.report_usage(output_tokens=10, model="child")
        await trio.sleep(0.01)
        ctx.emit(TYPES["done"](ctx.payload.path))

    async def end(self, ctx, plan, leaves):
        if self.ending == "done":
            ctx.emit(TYPES["done"](" ".join(sorted(leaf.path for leaf in leaves))))
        elif self.ending == "complete":
            ctx.complete()
        elif self.ending == "fail":
            ctx.fail("on purpose")
        elif self.ending == "raise":
            raise ValueError

    def committed(self, work, result):
        """Tell the model what the store now has of the main run."""
        for taken in result if isinstance(result, list) else ():
            if isinstance(taken, Record) and taken.run_id == "run":
                self.record.take()
                self.deaths = taken.deaths
        if not isinstance(work, Append) or work.key.context_id != "chat":
            return
        self.check(self.record.accepts(work.entry.claim[1]), True)
        if self.deaths is not None and not self.decided:
            self.verdict = self.record.resume(after_death=self.deaths > self.seen_deaths)
            self.seen_deaths, self.deaths = self.deaths, None
        for each in work.events:
            stored, by = model.Event(each.name, each.payload.get("path")), None
            if (name := each.meta.agent_id) not in (None, "end"):
                # An exception here would pass for a failure of the store.
                number, *announced = self.unstored[name].popleft() if self.unstored.get(name) else [None]
                self.check([stored.name, stored.value], announced)
                by = name, number
            self.record.store(stored, by)
        progress = msgspec.json.decode(work.entry.progress or b"{}")
        self.decided |= "ending" in progress
        for name, place in progress.get("done", {}).items():
            if name in self.record.network.agents and self.finished.get(name) != place:
                self.check(list(self.unstored.get(name, ())), [])
                self.record.finish(name)
                self.finished[name] = place

    async def play(self, deaths):
        """Return the histories once the run has ended, and whether the first process lived to see that."""
        with new_disk() as disk:
            for number, dies_at in enumerate([*deaths, None]):
                self.process, self.unstored, self.deaths = Process(disk, dies_at, self.committed), {}, None
                with self.process.scope, suppress(ConnectionError, M4trixError):
                    async with self.process.running(self.network, idle_timeout=3) as plane:
                        with suppress(DuplicateRunError):
                            await plane.start(TYPES["s0"](""), **IDS)
                if number == 0:
                    survived = not self.process.dead
                await trio.sleep(11)
            store = Process(disk).store
            histories = [(await store.read_context(key)).events for key in await store.list_contexts()]
            assert (self.faults, disk.unfinished()) == ([], 0)
        for events in histories:
            assert check_history(events, network=self.network) == []
            assert len({place_of(each.event_id) for each in events}) == len(events)
            assert events[-1].name.startswith("m4trix:run.")
        return histories, survived


def summary(histories):
    """Which events each run has, in whatever order."""
    return sorted(sorted(msgspec.json.encode([e.name, e.payload], order="sorted") for e in run) for run in histories)


@cases(1 / 80)
@example(([["tick", "s3", "flush", "sleep"], [], [], []], "done", True, [17]), 0)
@given(scenarios(), st.integers(0, 1000))
def test_a_run_crashed_at_any_store_call_ends_as_an_undisturbed_one(scenario, seed):
    scripts, ending, fickle, later_deaths = scenario

    async def crash_everywhere():
        undisturbed = summary((await Play(scripts, ending, False).play([]))[0])
        for half_call in range(1000):
            play = Play(scripts, ending, fickle)
            histories, survived = await play.play([half_call, *later_deaths])
            (end,) = [events[-1] for events in histories if events[0].name == "s0"]
            assert bool(play.verdict) == (b"crash-loop" in end.data)
            if not fickle and not play.verdict:
                events, expected = Counter(chain(*summary(histories))), Counter(chain(*undisturbed))
                difference = f"extra {list(events - expected)}, missing {list(expected - events)}"
                assert summary(histories) == undisturbed, f"G22: {difference}, with a death at {half_call}"
            if survived:
                return
        raise AssertionError("the run never finished")

    explore(crash_everywhere, seed=seed, max_steps=10**7)
