"""Plays a scenario on the real plane and on the model, in step.

Everything that gives an event its place is synchronous, so each actor tells the model what it is about to do
and then does it, with no checkpoint between. The schedule decides the order, and the model what must follow.
"""

import math
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import count

import msgspec
import trio

from m4trix_trio import (
    AgentNetwork,
    EmitValidationError,
    ReplyTimeoutError,
    RunCancelledError,
    RunEndedError,
    RunFailedError,
    RunLimitExceededError,
    RunTimeoutError,
    Usage,
    agent,
    event,
)
from m4trix_trio.stores import MemoryStore, StoreKey
from m4trix_trio.testing import FaultyStore, InjectedFault, check_history, model
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import assert_nothing_left

from .scenarios import CHANNELS, NAMES, TRANSIENT

IDLE_TIMEOUT = 1000
END_GRACE = 3


def payload_type(name):
    mutable = [("scratch", list[int], msgspec.field(default_factory=list))] * (name == "b")
    return event(name, transient=name in TRANSIENT)(msgspec.defstruct(name, [("n", int), *mutable], frozen=True))


TYPES = {name: payload_type(name) for name in NAMES}


class ScriptError(Exception):
    pass


EXPECTED_ERRORS = (ScriptError, InjectedFault, EmitValidationError, RunLimitExceededError, RunTimeoutError)


async def pause(kind, amount):
    if kind == "sleep":
        await trio.sleep(amount)
    else:
        for _ in range(amount):
            await trio.lowlevel.checkpoint()


def brief(item):
    """What the model and the plane must agree on, for an event of either."""
    if isinstance(item, model.Event):
        return item.name, item.value, item.depth
    payload = msgspec.json.decode(item.data)
    return item.name, payload.get("n", payload.get("agentId")), item.meta.depth


class WatchedStore(FaultyStore):
    """Knows what was acknowledged, and tells the model when a write has failed for good."""

    def __init__(self, world, **faults):
        super().__init__(**faults)
        self.world, self.acknowledged, self.attempts, self.writing = world, set(), Counter(), set()

    async def append(self, key, events, **conditions):
        first = events[0].meta
        play = self.world.plays[first.run_id]
        self.attempts[first] += 1
        self.world.expect(self.attempts[first] <= 3, "G4: a fourth attempt")
        self.world.expect(first.run_id not in self.writing, "G4: two writes of one run at once")
        self.writing.add(first.run_id)
        try:
            cursor = await super().append(key, events, **conditions)
        except Exception:
            if self.attempts[first] == 3:
                play.write_failed(events)
            raise
        finally:
            self.writing.remove(first.run_id)
            if not is_end(events[0]):
                play.last_busy = trio.current_time()
        self.acknowledged.update(each.meta for each in events)
        return cursor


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
            store_timeout=math.inf,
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
            await self.plays[ctx.trigger.meta.run_id].invoke(name, plan, ctx)
        finally:
            self.inside[name] -= 1

    def expect(self, condition, problem):
        """An assertion that no error policy can swallow."""
        if not condition:
            self.problems.append(problem)

    def warning(self, message):
        pass

    def error(self, message, exc_info):
        self.logged.append(exc_info)

    def saw(self, envelope, replayed=False):
        if (
            isinstance(self.store, WatchedStore)
            and envelope.name not in TRANSIENT
            and not (is_end(envelope) or replayed)
        ):
            self.expect(
                envelope.meta in self.store.acknowledged, f"G4: {brief(envelope)} was seen before it was stored"
            )
        if envelope.name == "b":
            self.expect(envelope.payload.scratch == [], "G19: another receiver's change shows")
            envelope.payload.scratch.append(1)

    async def play(self):
        tasks = trio.lowlevel.current_statistics().tasks_living
        heard = []
        try:
            async with self.network.run(capacity=self.scenario.capacity) as self.plane:
                async with self.plane.subscribe("left") as events, trio.open_nursery() as subscribers:
                    subscribers.start_soon(self.read, events, heard)
                    async with trio.open_nursery() as nursery:
                        for play in self.plays.values():
                            nursery.start_soon(play.play)
                    await self.plane.drain(math.inf)
                assert_nothing_left(self.plane)
        finally:
            assert not self.problems, self.problems
        assert trio.lowlevel.current_statistics().tasks_living == tasks, "G14: a task remains"
        for play in self.plays.values():
            await play.judge([each for each in heard if each.meta.run_id == play.id])
        assert [error for error in self.logged if not isinstance(error, EXPECTED_ERRORS)] == []
        if all(play.exact for play in self.plays.values()):
            assert self.plane.statistics().dropped_events == sum(play.model.dropped for play in self.plays.values())

    async def read(self, events, into, pace=("steps", 0), replayed=False):
        async for envelope in events:
            self.saw(envelope, replayed)
            if is_end(envelope):
                self.expect(not self.plays[envelope.meta.run_id].running, "G14: the end came before an agent's exit")
            into.append(envelope)
            await pause(*pace)


def is_end(event):
    return event.name.startswith("m4trix:run.")


class Play:
    """One run: its holder, its agents' scripts and its outsiders."""

    def __init__(self, world, id, plan):
        self.world, self.id, self.plan = world, id, plan
        self.ids = {"run_id": id, "context_id": "context"}
        self.values = count(1)
        self.running, self.raised = set(), []
        self.streamed, self.replays = [], []
        self.outcome = self.handle = self.lost_from = None
        self.end_lost = False
        #: False if it was cancelled while it was starting, when the model cannot know how far it got.
        self.exact = True
        self.last_busy = 0

    def expect(self, condition, problem):
        self.world.expect(condition or not self.exact, f"{self.id}: {problem}")

    def new_event(self, name, channels, correlation=None):
        value = next(self.values)
        return model.Event(name, value, channels, name in TRANSIENT, correlation), TYPES[name](value)

    @property
    def model(self):
        """Trio fires a deadline before it runs anything else at that instant."""
        if trio.current_time() >= self.expires:
            self._model.end(model.Ending("failed", "max-duration"))
            self.expires = math.inf
        return self._model

    def write_failed(self, events):
        if is_end(events[0]):
            self.end_lost = True
        else:
            self.lost_from = brief(events[0]), events[0].meta
            self.model.end(model.Ending("failed", "store-error"))

    # The holder

    async def play(self):
        await pause(*self.plan.delay)
        scenario, limits = self.world.scenario, dict(self.plan.limits)
        self.expires = trio.current_time() + limits.pop("max_duration")
        agents = {str(n): model.Agent(plan.subscribes, plan.listens_to) for n, plan in enumerate(scenario.agents)}
        network = model.Network(agents, self.world.is_terminal, scenario.on_agent_error, scenario.capacity, **limits)
        start, payload = self.new_event(self.plan.start, ("main",))
        self._model = model.Run(network, start)
        self.last_busy = trio.current_time()
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as self.scope:
                if self.plan.cancel_after:
                    nursery.start_soon(self.cancel)
                try:
                    await self.hold(nursery, payload, {**self.ids, **self.plan.limits})
                except (RunFailedError, RunCancelledError) as error:
                    self.outcome = error.outcome
            self.ended_at = trio.current_time()

    async def hold(self, nursery, payload, options):
        plane = self.world.plane

        def let_outsiders_in(handle):
            self.handle = handle
            for steps in self.plan.outsiders:
                nursery.start_soon(self.outsider, steps)

        if self.plan.held_by == "execute":
            let_outsiders_in(None)
            self.outcome = await plane.execute(payload, **options)
        elif self.plan.held_by == "start":
            let_outsiders_in(await plane.start(payload, **options))
            self.outcome = await self.handle.wait()
        else:
            async with plane.stream(payload, **options) as events:
                let_outsiders_in(events.run)
                await self.world.read(events, self.streamed, self.plan.reader_pause)

    async def cancel(self):
        for each in self.plan.cancel_after:
            await pause(*each)
        self.exact = self.handle is not None or self.plan.held_by == "execute"
        self.model.end(model.Ending("cancelled"))
        (self.handle if self.plan.held_by == "start" and self.handle else self.scope).cancel()

    # Agents

    async def invoke(self, name, plan, ctx):
        current = self.model.mailboxes[name].current
        self.expect(
            current and brief(current) == brief(ctx.trigger), f"G1: {name} got {brief(ctx.trigger)}, not {current}"
        )
        self.expect(name not in self.running, "G2: two invocations at once")
        self.world.saw(ctx.trigger)
        if current is None or not self.exact:
            return
        self.running.add(name)
        raised, invalid, began = False, False, 0
        try:
            for step in plan.scripts[ctx.payload.n % len(plan.scripts)]:
                raised = step == ("raise",) and not invalid
                if raised:
                    self.raised.append(ScriptError())
                    raise self.raised[-1]
                invalid |= step == ("invalid",)
                began = began if self.model.ending else trio.current_time()
                await self.agent_step(name, plan, ctx, *step)
        except trio.Cancelled:
            ending, in_grace = self.model.ending, trio.current_time() < began + END_GRACE
            self.expect(ending and not (ending.spared == name and in_grace), f"G13: {name} was cancelled too early")
            raise
        finally:
            if plan.cleanup:
                with trio.CancelScope(shield=True):
                    await trio.sleep(plan.cleanup)
            self.running.remove(name)
            self.last_busy = trio.current_time()
            self.model.leave(name, raised=raised)

    async def agent_step(self, name, plan, ctx, kind, *arguments):
        ending = self.model.ending
        admitted = [brief(each) for each in self.model.order if not each.transient]
        match kind, arguments:
            case "emit", (event_name, times):
                for _ in range(times):
                    event, payload = self.new_event(event_name, plan.publishes)
                    fate, over_limit = self.model.emit(name, event), True
                    with suppress(RunLimitExceededError):
                        ctx.emit(payload)
                        over_limit = False
                    self.expect(over_limit == (fate == "over-limit"), f"G12: the emit of {event} was not {fate}")
            case "ask", (event_name, wanted, every):
                request = self.new_request(wanted, every)
                event, payload = self.new_event(event_name, plan.publishes, request)
                self.model.emit(name, event)
                where = lambda reply: reply.payload.n % every == 0  # noqa: E731
                await self.await_reply(request, ctx.emit_and_await(payload, TYPES[wanted], where=where, timeout=2))
            case "usage", (tokens, cost):
                self.model.report_usage(tokens, cost)
                ctx.report_usage(input_tokens=tokens, cost_usd=cost)
            case "complete", ():
                self.model.complete(name)
                ctx.complete()
            case "fail", ():
                self.model.fail()
                self.raised.append(ScriptError())
                ctx.fail(self.raised[-1])
            case "invalid", ():
                self.model.emit_invalid(name)
                with suppress(EmitValidationError):
                    ctx.emit(TYPES["a"]("not a number"))
            case "read", ():
                history = [brief(each) for each in await ctx.history.run()]
                self.expect(history[: len(admitted)] == admitted, "G5: a read missed an earlier event")
            case "flush", ():
                await ctx.flush()
                history = await self.history()
                self.expect(len(history) >= len(admitted), "G7: flush returned before the events were stored")
            case (("sleep" | "steps"), (amount,)):
                await pause(kind, amount)
                self.expect(not amount or not ending or ending.spared == name, f"G13: {name} went on after the end")

    def new_request(self, wanted, every=1):
        return model.Request(lambda event: event.name == wanted and event.value % every == 0)

    async def await_reply(self, request, waiting):
        try:
            reply = await waiting
            self.world.saw(reply)
            self.expect(
                request.reply and brief(request.reply) == brief(reply), f"G11: got {reply}, not {request.reply}"
            )
        except ReplyTimeoutError:
            self.expect(request.reply is None, f"G11: a timeout, though {request.reply} came")
        except (RunEndedError, RunLimitExceededError):
            self.expect(self.model.ending or self.model.idle, "G11: the run has not ended")
            self.expect(request.reply is None or self.lost_from, f"G13: {request.reply} never reached its waiter")
        finally:
            request.waiting = False

    # Outsiders

    async def outsider(self, steps):
        for kind, *arguments in steps:
            match kind, arguments:
                case "publish", (name, channels):
                    await self.publish(name, channels)
                case "impatient", (name, channels, patience):
                    await self.publish_impatiently(name, channels, patience)
                case "reply", (name, channels):
                    await self.publish(name, channels, *await self.last_request())
                case "ask", (name, channels, wanted):
                    request = self.new_request(wanted)
                    event, payload = self.new_event(name, channels, request)
                    self.model.publish(event)
                    ask = self.world.plane.publish_and_await
                    await self.await_reply(
                        request, ask(payload, TYPES[wanted], channel=channels, timeout=math.inf, **self.ids)
                    )
                    return  # the wait may have lasted until the idle timeout
                case "replay", (channel,) if self.handle:
                    self.replays.append((channel, read := []))
                    async with self.handle.events(channel) as events:
                        await self.world.read(events, read, replayed=True)
                    return
                case (("sleep" | "steps"), (amount,)):
                    await pause(kind, amount)

    async def last_request(self):
        """The newest stored request, as the model and as the plane name it."""
        in_model = {each.value: each.correlation for each in self.model.order}
        for each in reversed(await self.history()):
            if each.meta.correlation_id and (request := in_model.get(each.payload.get("n"))):
                return request, each.meta.correlation_id
        return None, None

    async def publish(self, name, channels, request=None, correlation_id=None, announce=None):
        event, payload = self.new_event(name, channels, request)
        publish = self.model.publish(event)
        if announce:
            announce(publish)
        try:
            await self.world.plane.publish(payload, channel=channels, correlation_id=correlation_id, **self.ids)
            fate = "admitted"
            self.last_busy = trio.current_time()
            self.expect(name in TRANSIENT or brief(event) in map(brief, await self.history()), "G6: not stored yet")
        except RunLimitExceededError:
            fate = "over-limit"
        except RunEndedError:
            fate = publish.fate if self.lost_from else "ended"
        finally:
            self.model.withdraw(publish)
        self.expect(fate == publish.fate, f"G6: {event} was {fate}, not {publish.fate}")

    async def publish_impatiently(self, name, channels, patience):
        async def give_up(publish):
            await pause(*patience)
            publish.cancelled = True
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            await self.publish(name, channels, announce=partial(nursery.start_soon, give_up))

    async def history(self):
        return await getattr(self.world.store, "inner", self.world.store).read_run(StoreKey.of("context"), self.id)

    # Afterwards

    async def judge(self, heard_on_left):
        history = await self.history()
        assert check_history(history, network=self.world.network, **self.plan.limits) == []
        if not self.exact:
            return
        end = heard_on_left[-1]
        self.judge_ending(end)
        order = self._model.order
        durable = [brief(each) for each in order if not each.transient]
        stored = [brief(each) for each in history if not is_end(each)]
        if self.lost_from:
            assert stored == durable[: len(stored)], "G1"
            acknowledged = sum(each.meta in self.world.store.acknowledged for each in history if not is_end(each))
            order = order[: [n for n, each in enumerate(order) if not each.transient][acknowledged]]
        else:
            assert stored == durable, "G1: history"
            assert self.end_lost or history[-1].meta == end.meta, "G13: history lacks its end"

        def on(channel):
            return [brief(each) for each in order if each.is_lifecycle or channel is None or channel in each.channels]

        assert list(map(brief, heard_on_left[:-1])) == on("left"), "G9: the subscription"
        if self.streamed:
            expected = [*on(None), brief(end)]
            cut = len(self.streamed) if self.scope.cancel_called else None
            assert list(map(brief, self.streamed)) == expected[:cut], "G9: the stream"
        for channel, read in self.replays if not self.lost_from else ():
            seen = list(map(brief, read[:-1]))
            assert (seen, read[-1]) == ([each for each in on(channel) if each[0] != "t" or each in seen], end), (
                "G9: a replay"
            )
        raised_to_caller = (self.outcome and self.outcome.error) or (self.handle and self.handle.outcome.error)
        assert all(error in self.world.logged or error is raised_to_caller for error in self.raised), (
            "G17: a silent error"
        )

    def judge_ending(self, end):
        error = getattr(end.payload, "error", None)
        actual = end.name.removeprefix("m4trix:run."), error and error.kind, error and error.limit
        if actual[1] == "idle-timeout":
            assert (self._model.ending, self._model.idle, self._model.line) == (None, True, []), "G15: it was not idle"
            assert self.ended_at - self.last_busy >= IDLE_TIMEOUT - 0.001, "G15: too early"
        else:
            ending = self.model.ending
            assert ending, f"G13: nothing should have ended it with {actual}"
            assert actual == (ending.status, ending.kind, ending.limit), "G13: the ending"
        usage = end.payload.usage or Usage()
        assert (usage.total_tokens, usage.cost_usd) == (self._model.tokens, float(self._model.cost)), "G12: usage"
        assert self.outcome is None or self.outcome.end == end.payload, "G13: the outcome is not the run-end event"
