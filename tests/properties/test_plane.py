"""A stateful test of the plane: starts, turns, cancellations and time, against a small ledger."""

import math
import queue
import threading
from dataclasses import dataclass, field

import trio
import trio.testing
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from m4trix_trio import M4trixError, Principal
from m4trix_trio.stores import MemoryStore
from m4trix_trio.testing import check_history
from tests.kit import CANCELLED, COMPLETED, FAILED, Done, Note, Start, names, network_of

from .budget import cases

IDLE_TIMEOUT = 10
PRINCIPALS = {"anonymous": None, "ada": Principal("ada")}
keys = st.tuples(st.sampled_from(list(PRINCIPALS)), st.sampled_from(["x", "x", "y"]))
run_ids = st.sampled_from("123456")


class Opaque:
    """A store that yields to the scheduler, and gives runs no hold."""

    def __init__(self):
        inner = MemoryStore()
        self.read_run, self.read_context = inner.read_run, inner.read_context
        self.append = lambda *args, **conditions: inner.append(*args, **conditions)


@dataclass
class Call:
    """A call of `plane.start`, and what the ledger says has become of it."""

    key: tuple
    run_id: str
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    result: object = "waiting"
    expected: str = "waiting"
    idle_since: float = 0
    history: list = field(default_factory=list)


class PlaneMachine(RuleBasedStateMachine):
    """The plane runs in a thread of its own, on a clock that moves only when a rule moves it."""

    def __init__(self):
        super().__init__()
        self.clock, self.calls, self.now, self.draining, self.thread = trio.testing.MockClock(), [], 0, False, None

    @initialize(make_store=st.sampled_from([MemoryStore, Opaque]))
    def open(self, make_store):
        self.network, ready = network_of(store=make_store(), idle_timeout=IDLE_TIMEOUT), queue.Queue()

        async def main():
            async with trio.open_nursery() as self.nursery, self.network.run() as self.plane:
                ready.put(trio.lowlevel.current_trio_token())
                await trio.sleep_forever()

        self.thread = threading.Thread(target=lambda: trio.run(main, clock=self.clock), daemon=True)
        self.thread.start()
        self.token = ready.get(timeout=30)

    def teardown(self):
        if self.thread:
            self.token.run_sync_soon(self.nursery.cancel_scope.cancel)
            self.thread.join(30)
            assert not self.thread.is_alive(), "G16: the cancelled plane never closed"

    def do(self, function):
        """Call a function in the plane's thread, let everything settle, and return its result or its error's name."""

        async def call():
            try:
                result = function()
                return await result if hasattr(result, "__await__") else result
            except M4trixError as error:
                return type(error).__name__
            finally:
                await trio.testing.wait_all_tasks_blocked()

        return trio.from_thread.run(call, trio_token=self.token)

    # The ledger

    def those(self, state, key=None):
        return [call for call in self.calls if call.expected == state and key in (None, call.key)]

    def begin(self, call):
        call.expected, call.idle_since, call.history = "live", self.now, ["start"]

    def end(self, call, name):
        call.expected = "ended"
        call.history.append(name)

    def next_turns(self):
        for call in self.those("waiting"):
            if not self.those("live", call.key):
                self.begin(call)

    def ids(self, key):
        return {"context_id": key[1], "principal": PRINCIPALS[key[0]]}

    # The rules

    @rule(key=keys, run_id=run_ids, on_busy=st.sampled_from(["parallel", "queue", "queue", "reject", "interrupt"]))
    def start(self, key, run_id, on_busy):
        call, ahead = Call(key, run_id), self.those("live", key) + self.those("waiting", key)

        async def start():
            with call.scope:
                try:
                    call.result = await self.plane.start(Start(), run_id=run_id, on_busy=on_busy, **self.ids(key))
                except M4trixError as error:
                    call.result = type(error).__name__

        if self.draining:
            call.expected = "PlaneClosedError"
        elif run_id in [other.run_id for other in ahead + self.those("ended", key)]:
            call.expected = "DuplicateRunError"
        elif ahead and on_busy == "reject":
            call.expected = "ContextBusyError"
        elif on_busy == "parallel":
            self.begin(call)
        elif on_busy == "interrupt":
            for other in self.those("waiting", key):
                other.expected = "RunCancelledError"
            for other in self.those("live", key):
                self.end(other, CANCELLED)
        self.calls.append(call)
        self.next_turns()
        self.do(lambda: self.nursery.start_soon(start))

    @rule(key=keys, run_id=run_ids, payload=st.sampled_from([Note(), Done()]))
    def publish(self, key, run_id, payload):
        call = next(
            (call for call in self.those("live", key) + self.those("ended", key) if call.run_id == run_id), None
        )
        expected = "UnknownRunError" if call is None else "RunEndedError" if call.expected == "ended" else None
        if expected is None:
            call.history.append(type(payload).__name__.lower())
            call.idle_since = self.now
            if payload == Done():
                self.end(call, COMPLETED)
        self.next_turns()
        assert self.do(lambda: self.plane.publish(payload, run_id=run_id, **self.ids(key))) == expected

    @precondition(lambda self: self.those("live"))
    @rule(choice=st.integers(0, 9))
    def cancel_a_run(self, choice):
        call = self.those("live")[choice % len(self.those("live"))]
        self.end(call, CANCELLED)
        self.next_turns()
        self.do(call.result.cancel)

    @precondition(lambda self: self.those("waiting"))
    @rule(choice=st.integers(0, 9))
    def give_up_waiting(self, choice):
        call = self.those("waiting")[choice % len(self.those("waiting"))]
        call.expected = "gone"
        self.do(call.scope.cancel)

    @rule(seconds=st.sampled_from([4, 6]))
    def time_passes(self, seconds):
        self.now += seconds
        for call in self.those("live"):
            if self.now - call.idle_since >= IDLE_TIMEOUT:
                self.end(call, FAILED)
        self.next_turns()
        self.do(lambda: self.clock.jump(seconds))

    @precondition(lambda self: len(self.calls) > 6)
    @rule()
    def drain(self):
        self.draining = True
        self.do(lambda: self.nursery.start_soon(self.plane.drain, math.inf))

    @invariant()
    def the_plane_agrees_with_the_ledger(self):
        async def histories():
            begun = [call for call in self.calls if call.history]
            return [(call, await self.plane.history(run_id=call.run_id, **self.ids(call.key)).run()) for call in begun]

        for call in self.calls:
            state = call.result if isinstance(call.result, str) else "ended" if call.result.outcome else "live"
            assert state == call.expected.replace("gone", "waiting")
        for call, history in self.do(histories):
            assert (names(history), check_history(history, network=self.network)) == (call.history, [])
        counts = self.do(self.plane.statistics)
        expected = [len(self.those(state)) for state in ("live", "waiting", "ended")]
        assert [counts.active_runs, counts.waiters, counts.remembered_runs] == expected


TestPlane = PlaneMachine.TestCase
TestPlane.settings = cases(0.04, stateful_step_count=25)
