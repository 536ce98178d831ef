"""Running a scenario under many schedules, on a virtual clock."""

import inspect
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import trio
import trio.testing

from ..core import checks
from ..core.errors import ArgumentError, M4trixError
from ..runtime.network import DEFAULT_STORES
from .restarts import Restarts
from .waits import describe_waits, error_in_flight

#: The virtual clock jumps to the next deadline, so it gets this far only if there is no other.
_HORIZON_SECONDS = 1e9
#: While a worker thread is busy, the virtual clock stands still for up to this much real time.
_THREAD_PATIENCE_SECONDS = 10
MAX_STEPS = 250_000


class StuckError(M4trixError, AssertionError):
    """The scenario can never finish. The message says what each task is waiting for."""


def explore(
    async_fn: Callable[[], Awaitable[object]],
    *,
    schedules: int | None = None,
    seed: int | None = None,
    restarts: bool = False,
    max_steps: float = MAX_STEPS,
) -> None:
    """Run a scenario on a virtual clock under 100 schedules, or `schedules`, and raise its first failure.

    The failure has a note with its seed. `explore(async_fn, seed=that)` runs that one schedule again; with
    `schedules` too, it is the first of them. The seed also seeds the `random` module. A scenario that can never
    finish, or takes over `max_steps` task steps, raises `StuckError`.

    With `restarts`, and then under 10 schedules, each plane recovers on a SQL store in memory, and its runs are
    interrupted and run again at their effects. A run that diverges raises `DivergedError`.

    Call this outside `trio.run`, and from one thread at a time.
    """
    if inspect.iscoroutine(async_fn):
        async_fn.close()
    checks.function("The scenario", async_fn)
    checks.instance("restarts", restarts, bool)
    if schedules is None:
        schedules = 1 if seed is not None else 10 if restarts else 100
    if type(schedules) is not int or schedules < 1:
        raise checks.refuse("schedules", "a whole number of at least 1", schedules)
    if seed is not None and type(seed) is not int:
        raise checks.refuse("seed", "a whole number", seed)
    checks.count("max_steps", max_steps)
    if trio.lowlevel.in_trio_run():
        raise ArgumentError("explore() calls trio.run itself. Call it from a plain `def` test.")
    for each in range(seed or 0, (seed or 0) + schedules):
        restarter = Restarts(each) if restarts else None
        try:
            with _seeded(each):
                scenario = partial(_call, async_fn)
                _Schedule(max_steps).run(scenario if restarter is None else partial(restarter.run, scenario))
        except BaseException as error:
            name = getattr(async_fn, "__name__", "scenario")
            if restarter is not None:
                error.add_note(restarter.describe())
            options = f"restarts=True, seed={each}" if restarts else f"seed={each}"
            error.add_note(f"Found with seed={each}. To replay it: explore({name}, {options})")
            raise


async def _call(async_fn: Callable[[], Awaitable[object]]) -> None:
    if not inspect.isawaitable(scenario := async_fn()):
        raise ArgumentError("The scenario must be an `async def` function.")
    await scenario


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """It sets private names of Trio's scheduler."""
    scheduler: Any = trio._core._run
    before = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate(), random.getstate()
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(seed)
    random.seed(f"scenario {seed}")
    try:
        yield
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before[0]
        scheduler._r.setstate(before[1])
        random.setstate(before[2])


class _Schedule(trio.abc.Instrument):
    def __init__(self, max_steps: float) -> None:
        self._max_steps = max_steps
        self._clock = trio.testing.MockClock(autojump_threshold=0)
        self._patience = trio.CancelScope(deadline=_HORIZON_SECONDS)
        self._steps = 0
        #: Each makes a call for a worker thread, which is blocked meanwhile: in `ctx.sleep`, for example.
        self._calls_of_threads: set[trio.lowlevel.Task] = set()
        self._stuck: StuckError | None = None

    def run(self, async_fn: Callable[[], Awaitable[object]]) -> None:
        try:
            trio.run(self._main, async_fn, clock=self._clock, instruments=[self])
        except BaseException as error:
            if self._stuck is None or isinstance(error, KeyboardInterrupt):
                raise
        if self._stuck is not None:
            raise self._stuck

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        if getattr(task.coro, "__qualname__", None) == "Run.run_system":  # what `trio.from_thread.run` starts
            self._calls_of_threads.add(task)

    def task_exited(self, task: trio.lowlevel.Task) -> None:
        self._calls_of_threads.discard(task)
        self._wait_for_busy_threads()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._steps += 1
        if self._steps == self._max_steps:
            self._patience.cancel()
        elif self._steps == 2 * self._max_steps:
            self._give_up()
        self._wait_for_busy_threads()

    def _wait_for_busy_threads(self) -> None:
        is_busy = trio.testing.active_thread_count() > len(self._calls_of_threads)
        threshold = _THREAD_PATIENCE_SECONDS if is_busy else 0
        if threshold != self._clock.autojump_threshold:
            self._clock.autojump_threshold = threshold

    async def _main(self, async_fn: Callable[[], Awaitable[object]]) -> None:
        with trio.CancelScope() as scope:
            trio.lowlevel.spawn_system_task(self._watch, trio.lowlevel.current_task(), scope)
            DEFAULT_STORES.set({})
            try:
                await async_fn()
            except trio.Cancelled as cancelled:
                if self._stuck is not None:  # it may have got stuck while it was cleaning up after an error
                    self._stuck.__cause__ = self._stuck.__cause__ or cancelled.__context__
                raise

    async def _watch(self, scenario: trio.lowlevel.Task, scope: trio.CancelScope) -> None:
        with self._patience:
            await trio.sleep_forever()
        why = (
            f"is still going after max_steps={self._max_steps:,}"
            if self._steps >= self._max_steps
            else "can never go on"
        )
        self._stuck = StuckError("\n  ".join([f"The scenario {why}:", *describe_waits(scenario)]))
        self._stuck.__cause__ = error_in_flight(scenario)
        scope.cancel()
        await trio.sleep(_HORIZON_SECONDS)
        self._give_up()

    def _give_up(self) -> None:
        """A shield keeps it from unwinding. Only an error from the clock makes `trio.run` abandon its tasks."""

        def broken() -> float:
            raise StuckError

        self._clock.current_time = broken  # type: ignore[method-assign]
