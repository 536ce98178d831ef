"""One run beside its model, and the caller that holds it."""

import math
from itertools import count

import trio

from m4trix_trio import (
    ReplyTimeoutError,
    RunCancelledError,
    RunEndedError,
    RunFailedError,
    RunLimitExceededError,
)
from m4trix_trio.stores import StoreKey
from m4trix_trio.testing import model

from ..scenarios import TRANSIENT
from .common import TYPES, brief, is_end, pause
from .outsiders import outsider


class Play:
    """`model` heeds the clock, and `last_model` is the same one as it was last told."""

    def __init__(self, world, id, plan):
        self.world, self.id, self.plan = world, id, plan
        self.ids = {"run_id": id, "context_id": "context"}
        self.values = count(1)
        self.running, self.raised = set(), []
        self.streamed, self.replays = [], []
        self.outcome = self.handle = self.lost_from = None
        self.end_lost = self.writing_end = False
        self.writes = model.Writes(world.scenario.store_timeout)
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
        self.heed_clock()
        return self.last_model

    def heed_clock(self):
        """Trio fires a deadline before it runs anything else at that instant."""
        if trio.current_time() >= self.expires:
            if not self.last_model.ending:
                self.writes.share_allowance(self.expires)
            self.last_model.end(model.Ending("failed", "max-duration"))
            self.expires = math.inf

    def write_failed(self, events):
        if is_end(events[0]):
            self.end_lost = True
        else:
            self.lost_from = brief(events[0]), events[0].meta
            self.model.end(model.Ending("failed", "store-error"))

    def new_request(self, wanted, every=1):
        return model.Request(lambda event: event.name == wanted and event.value % every == 0)

    async def await_reply(self, request, waiting):
        try:
            reply = await waiting
            self.world.saw("a waiter", reply)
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

    async def history(self):
        return await getattr(self.world.store, "inner", self.world.store).read_run(StoreKey.of("context"), self.id)

    async def play(self):
        await pause(*self.plan.delay)
        scenario, limits = self.world.scenario, dict(self.plan.limits)
        self.expires = trio.current_time() + limits.pop("max_duration")
        agents = {str(n): model.Agent(plan.subscribes, plan.listens_to) for n, plan in enumerate(scenario.agents)}
        network = model.Network(agents, self.world.is_terminal, scenario.on_agent_error, scenario.capacity, **limits)
        start, payload = self.new_event(self.plan.start, ("main",))
        self.last_model = model.Run(network, start)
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
                nursery.start_soon(outsider, self, steps)

        if self.plan.held_by == "execute":
            let_outsiders_in(None)
            self.outcome = await plane.execute(payload, **options)
        elif self.plan.held_by == "start":
            let_outsiders_in(await plane.start(payload, **options))
            self.outcome = await self.handle.wait()
        else:
            async with plane.stream(payload, **options) as events:
                let_outsiders_in(events.run)
                try:
                    await self.world.read(events, self.streamed, self.plan.reader_pause)
                finally:  # leaving the stream cancels the run
                    self.writes.share_allowance(trio.current_time())

    async def cancel(self):
        for each in self.plan.cancel_after:
            await pause(*each)
        self.exact = self.handle is not None or self.plan.held_by == "execute"
        self.model.end(model.Ending("cancelled"))
        if not self.writing_end or self.plan.held_by == "start":
            self.writes.share_allowance(trio.current_time())
        elif self.plan.held_by == "execute":
            self.writes.cancel_holder_in_end_write(trio.current_time())
        (self.handle if self.plan.held_by == "start" and self.handle else self.scope).cancel()
