"""One script played by a series of processes, in step with the models."""

import logging
import random
import re
from collections import Counter
from contextlib import contextmanager, suppress

import msgspec
import trio

from m4trix_trio import (
    AgentNetwork,
    DuplicateRunError,
    M4trixError,
    Principal,
    QuestionClosedError,
    UnknownQuestionError,
)
from m4trix_trio.core.envelope import place_of
from m4trix_trio.runtime.recovery.records import EffectRecord, Progress
from m4trix_trio.stores import StoreKey
from m4trix_trio.stores.ledger import Record
from m4trix_trio.stores.sql.writes import Append
from m4trix_trio.testing import check_history, effect_model, model
from m4trix_trio.wiring.check import WARNING_CODES
from tests.recovery.kit import Process, new_disk

from .scripts import Agents, Answer, Done, Go

QUIET = logging.getLogger("recovery property")
QUIET.disabled = True
OWNER, MANAGER = Principal("ada"), Principal("max", {"roles": ["managers"]})
#: A rerun may be held up for this long by its probation. Its own limiter may keep it from a sleep for any time.
SLACK = 8
#: No script takes this long.
PATIENCE = 1500


class Stoppable(Process):
    """It dies, or is drained, at a half-call. While its run is quiet, the renewals of its lease are not counted."""

    def __init__(self, disk, stops_at, is_drained, on_commit):
        super().__init__(disk, None, on_commit)
        self.stops_at, self.is_drained, self.must_stop = stops_at, is_drained, trio.Event()
        self.began = self.last_append = trio.current_time()
        self.counted = 0

    async def write(self, work, urgent=False):
        if isinstance(work, Append):
            self.last_append = trio.current_time()
        return await super().write(work, urgent)

    def _half_call(self):
        if trio.current_time() < self.last_append + 0.05:
            if self.counted == self.stops_at:
                self.must_stop.set() if self.is_drained else self.kill()
            self.counted += 1
        super()._half_call()


class Play:
    def __init__(self, script, how="crash"):
        """`how` is "crash", "deploy", or "unload", which is a crash of a plane that unloads each run that waits."""
        self.how, self.faults, self.keys, self.finished = how, [], {}, {}
        heard = {"lead": "go", "clerk": "request", "crew": "job"}
        self.record = model.Record(model.Network({id: model.Agent(listens_to=[name]) for id, name in heard.items()}))
        self.effects, self.scope_of, self.questions = effect_model.Effects(), {}, {}
        self.verdict, self.seen_deaths, self.deaths, self.decided = None, 0, None, False
        self.has_ended = trio.Event()
        self.slack = PATIENCE if "limited" in str(script) else SLACK

        def wire(net):
            for each in Agents(script, self).all:
                net.register_agent(each).subscribe("main").publish_to("main")
            net.ends_on(Done)

        self.network = AgentNetwork.setup(wire, name="generated", logger=QUIET, ignore_warnings=WARNING_CODES)

    def check(self, rule, actual, expected=True):
        """An exception here would pass for a failure of the agent or the store."""
        if actual != expected and not self.process.dead:
            self.faults.append((rule, actual, expected))

    # What the agents call

    def random(self):
        return random.getrandbits(30)

    def on_invocation(self, agent, ctx):
        if ctx.trigger.meta.run_id == "run":
            invocation = model.Event(ctx.trigger.name, ctx.payload.path), ctx.attempt
            self.check("G21: the next invocation", invocation, self.record.next_invocation(agent))
        key = self.keys.setdefault((agent, ctx.trigger.meta.event_id), ctx.idempotency_key)
        self.check("G21: the same key", ctx.idempotency_key, key)

    def on_work(self, key):
        self.check("G22: finished work runs again", self.effects.may_run(self.scope_of.get(key)))
        return self.effects.next_try(self.scope_of.get(key))

    @contextmanager
    def expecting(self, error):
        with suppress(error):
            yield
            self.check(f"G27: {error.__name__} is raised", False)

    def on_question(self, id, role):
        if id not in self.questions:
            self.questions[id] = effect_model.Question(OWNER.id, role)
            self.outside.start_soon(self.answer, id)

    def on_answer(self, id, value):
        self.check("G28: the first answer counts", value, self.questions[id].answer)
        return value

    async def answer(self, id):
        await trio.sleep(0.5)
        while id not in [each.id async for each in self.desk.questions()]:  # noqa: ASYNC110  It polls, as people do.
            await trio.sleep(5)
        for by in *random.sample([OWNER, MANAGER, Principal("eve")], 3), None:
            expected = self.questions[id].offer(value := self.random(), by and by.id, by and by.claims.get("roles", ()))
            try:
                await self.desk.answer(id, Answer("", value), by=by)
                fate = "accepted"
            except (QuestionClosedError, UnknownQuestionError) as error:
                fate = "closed" if isinstance(error, QuestionClosedError) else "unknown"
            if fate != expected and not self.decided:
                self.faults.append(("G28: who may answer", fate, expected))

    # What the store calls

    def committed(self, work, result):
        for taken in result if isinstance(result, list) else ():
            if isinstance(taken, Record) and taken.run_id == "run":
                self.record.take()
                self.deaths = taken.deaths
        if isinstance(work, Append) and work.entry is not None:
            for _, body in work.entry.effects:
                self.effect_stored(work.entry.run_id, msgspec.json.decode(body, type=EffectRecord))
            if work.entry.run_id == "run":
                self.run_stored(work)

    def effect_stored(self, run_id, effect):
        if effect.kind == "attempt":
            return
        id = self.scope_of[effect.key] = run_id, effect.scope, effect.key
        if effect.state is None:
            self.check(f"G22: a {effect.kind} begins once", self.effects.begin(id, effect.deadline))
            return
        self.check(f"G22: a {effect.kind} ends once", self.effects.end(id, effect.state))
        if (effect.kind, effect.state) in (("sleep", "succeeded"), ("wait", "failed")):
            self.check(
                f"G27: a {effect.kind} ends on time, not at {effect.at}",
                self.effects.is_on_time(id, effect.at + 0.002, self.process.began, self.slack),
            )

    def run_stored(self, work):
        self.check("G23: one owner", self.record.accepts(work.entry.claim[1]))
        if self.deaths is not None and not self.decided:
            self.verdict = self.record.resume(after_death=self.deaths > self.seen_deaths)
            self.seen_deaths, self.deaths = self.deaths, None
        for each in work.events:
            self.record.store(model.Event(each.name, each.payload.get("path")))
        progress = msgspec.json.decode(work.entry.progress or b"{}", type=Progress)
        self.decided |= progress.ending is not None or work.entry.progress is None
        self.record.is_waiting = progress.is_waiting
        for name, place in progress.done.items():
            if name in self.record.network.agents and self.finished.get(name) != place:
                self.record.finish(name)
                self.finished[name] = place
        if work.entry.progress is None:
            self.has_ended.set()

    # Playing

    async def play(self, stops):
        """Return each run's history, and how many half-calls the first process made."""
        with new_disk() as disk:
            async with (
                Process(disk).running(self.network, recover=False) as self.desk,
                trio.open_nursery() as self.outside,
            ):
                counts = [await self.serve(disk, stops_at) for stops_at in [*stops, None]]
                self.outside.cancel_scope.cancel()
            store = Process(disk).store
            keys = await store.list_contexts(StoreKey.namespace_of(OWNER))
            histories = [(await store.read_context(key)).events for key in keys]
            assert not self.faults, f"{self.faults[0]}, with a {self.how} at {stops}"
            assert self.has_ended.is_set(), f"The run never ended, with a {self.how} at {stops}"
            assert not disk.unfinished(), f"A claim is left, with a {self.how} at {stops}"
        for events in histories:
            assert check_history(events, network=self.network) == [], check_history(events, network=self.network)
            assert len({place_of(each.event_id) for each in events}) == len(events)
        return histories, counts[0]

    async def serve(self, disk, stops_at):
        self.process = process = Stoppable(disk, stops_at, self.how == "deploy", self.committed)
        self.deaths = None

        async def stop_at_the_end():
            with trio.move_on_after(PATIENCE):
                await self.has_ended.wait()
            await trio.sleep(0.1)
            process.must_stop.set()

        with process.scope, suppress(ConnectionError, M4trixError):
            async with process.running(self.network, unload_after=0.1 if self.how == "unload" else 60) as plane:
                with suppress(DuplicateRunError):
                    await plane.start(Go(""), run_id="run", context_id="chat", principal=OWNER)
                self.outside.start_soon(stop_at_the_end)
                await process.must_stop.wait()
                await plane.drain(0)
        if not self.has_ended.is_set() or disk.unfinished():
            await trio.sleep(11 if process.dead else 1)
        return process.counted


def shape(histories):
    """Which events there are, and what the runs used, but not the values that may differ between undisturbed runs."""
    return Counter(
        (each.name, re.sub(r" \w+:", "", each.payload.get("path", "")), str(each.payload.get("usage")))
        for events in histories
        for each in events
    )


def unaccounted(events):
    """The notes that a completed run lists and its history lacks."""
    stored = Counter((each.payload["path"], each.payload["value"]) for each in events if each.name == "note")
    (done,) = [each for each in events if each.name == "done"]
    return list(Counter(map(tuple, done.payload["value"]["notes"])) - stored)
