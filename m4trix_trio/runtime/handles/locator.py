"""Where a run is, and one way to reach it wherever that is.

All planes are asked for a run, since what the store says of its owner may be out of date. History is read between the
askings, since the run may end meanwhile.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import msgspec
import trio

from ...agents.host import Expectation
from ...core.codec import Draft
from ...core.envelope import Envelope, StoredEvent, place_of
from ...core.errors import RunHandedOverError, RunUnavailableError, TransportError, UnknownRunError
from ...core.lifecycle import RUN_END_NAMES
from ...core.outcome import Outcome
from ...stores import StoreKey
from ...stores.questions import is_question_id
from ...stores.run_pages import read_run_page
from ...wiring.routes import Route
from ..lookout import Lookout
from ..questions import QuestionDesk
from ..run.endings import ended_error, left_error
from ..run.environment import RunEnvironment, RunSpec
from ..run.hooks import RunClaim
from ..run.readers import Reader
from ..run.run import LiveRun
from ..run_table import RunRef, RunTable

ROUND_SECONDS = 0.25
#: One who watches a run asks again this often for an owner that does not answer, or for a run that is to come here.
RETRY_SECONDS = 2.0

#: A run's token, and the place after which a reader gets every event.
Position = tuple[str, int]


class RunAccess(Protocol):
    """A run that is here, elsewhere or ended."""

    def wait(self) -> Awaitable[Outcome]: ...

    def cancel(self, reason: str) -> Awaitable[None]: ...

    def publish(self, route: Route, draft: Draft, correlation_id: str | None) -> Awaitable[None]: ...

    def request(self, route: Route, draft: Draft, expectation: Expectation) -> Awaitable[Envelope[Any]]: ...

    def follow(self, reader: Reader, *, is_client: bool) -> AbstractAsyncContextManager[Position | None]:
        """Push its live events to the reader. Gives None if it has ended. A client keeps a bridge's run alive."""


class RunHere:
    def __init__(self, run: LiveRun) -> None:
        self.run = run
        self.publish, self.request = run.publish, run.request

    @property
    def outcome(self) -> Outcome | None:
        return None if self.run.state.is_leaving else self.run.outcome

    async def wait(self) -> Outcome:
        outcome = await self.run.finished()
        if self.run.state.is_leaving:
            await trio.lowlevel.checkpoint_if_cancelled()  # whatever stopped the plane may stop this task too
            raise left_error(self.run.spec.id)
        return outcome

    async def cancel(self, reason: str) -> None:
        if self.run.state.is_leaving:
            raise left_error(self.run.spec.id)
        self.run.cancel(reason)

    @asynccontextmanager
    async def follow(self, reader: Reader, *, is_client: bool) -> AsyncIterator[Position | None]:
        if self.run.outcome is not None:
            await self.wait()
            yield None
            return
        with self.run.readers.including(reader, is_client=is_client):
            yield self.run.spec.token, self.run.delivered


class EndedRun(msgspec.Struct, frozen=True):
    outcome: Outcome

    async def wait(self) -> Outcome:
        return self.outcome

    async def cancel(self, reason: str) -> None:
        """Too late."""

    def publish(self, *arguments: object) -> NoReturn:
        raise ended_error(self.outcome.run_id)

    request = publish

    def follow(self, reader: Reader, *, is_client: bool) -> AbstractAsyncContextManager[None]:
        return nullcontext()


def known_here(table: RunTable, key: StoreKey, run_id: str) -> RunHere | EndedRun | None:
    if (run := table.find_live(key, run_id)) and run.state.has_started and not table.is_moving_on(run):
        return RunHere(run)
    return EndedRun(outcome) if (outcome := table.remembered.get((key, run_id))) else None


async def find_here(table: RunTable, key: StoreKey, run_id: str) -> RunHere | EndedRun | None:
    """A run that is still starting may yet turn out to repeat the id of the one that is meant, so this waits for it."""
    if (run := table.find_live(key, run_id)) and await run.started() and not table.is_moving_on(run):
        return RunHere(run)
    return EndedRun(outcome) if (outcome := table.remembered.get((key, run_id))) else None


class Search(Protocol):
    """Asking other planes for one run. An answer that comes late counts in the next round."""

    async def ask(self, *, everyone: bool) -> RunAccess | None:
        """Ask all planes, or only the one that last had the run, and wait one round for an answer."""

    def transport_error(self) -> Exception | None:
        """The error to raise if the silence is the transport's fault."""


class OtherPlanes(Protocol):
    def patience(self, *, again: bool) -> float:
        """How long a plane may be silent before it counts as gone."""

    def search(
        self, key: StoreKey, run_id: str, on_end: Callable[[Outcome], None]
    ) -> AbstractContextManager[Search]: ...


class Prospect(NamedTuple):
    """What the store says of an unfinished run that is not here, if it is going on or will."""

    #: The seconds left of its owner's lease, or 0 if it has no living owner.
    lease_left: float
    #: Whether a caller should wait for this plane to take it once that has run out.
    may_come_here: bool


class PlaneOwnership(Protocol):
    """A plane's part in a store that it may share with others."""

    def new_claim(self, spec: RunSpec) -> RunClaim: ...

    def note_answer(self) -> None:
        """An answer has been stored, perhaps for a run that this plane has or should load."""

    async def prospect(self, key: StoreKey, run_id: str) -> Prospect | None:
        """If the run's owner is gone, this also takes the run."""

    async def cancel(self, key: StoreKey, run_id: str, reason: str) -> bool:
        """Store a cancellation, and return True. Return False if the store has no such unfinished run."""

    async def clear_dead_from_line(self, key: StoreKey) -> bool:
        """Take the run that has the context's turn if its owner is gone. Return whether the line may have changed."""

    async def close(self) -> None: ...


class Services(msgspec.Struct, frozen=True, eq=False):
    """What a plane's handles share."""

    env: RunEnvironment
    table: RunTable
    others: OtherPlanes | None
    ownership: PlaneOwnership | None
    lookout: Lookout | None
    questions: QuestionDesk
    #: Runs a synchronous call's work, which is described in the second argument. The plane waits for it as it closes.
    start_errand: Callable[[Callable[[], Awaitable[None]], str], None]


class Locator:
    """Finds one run. It keeps what it learns, if that is the run's outcome, or the run while it is here."""

    def __init__(self, services: Services, key: StoreKey, run_id: str, known: RunHere | EndedRun | None) -> None:
        self.services = services
        self.key = key
        self.id = run_id
        self._here: RunRef | None = None
        self._ended: EndedRun | None = None
        self._is_stored = False
        self._keep(known)

    @property
    def known(self) -> RunHere | EndedRun | None:
        run = None if self._here is None else self._here.run
        return self._ended if run is None or self.services.table.is_moving_on(run) else RunHere(run)

    @property
    def lookout_if_open(self) -> Lookout | None:
        """With one, a run that has moved or is out of reach can be found again."""
        return None if self.services.table.is_closing else self.services.lookout

    @property
    def outcome(self) -> Outcome | None:
        return None if (known := self.known) is None else known.outcome

    def check_reachable(self) -> None:
        """Without a transport or a SQL store, a run that is not known here cannot be written to."""
        if self.known is None and self.services.others is None and self.services.ownership is None:
            raise self._unavailable() if self._is_stored else self._unknown()

    async def look_here(self) -> bool:
        self._keep(await find_here(self.services.table, self.key, self.id))
        return self.known is not None

    async def read_page(self, **which: Any) -> list[StoredEvent] | None:
        return await read_run_page(self.services.env.store, self.key, self.id, **which)

    async def read_last(self) -> StoredEvent | None:
        """Read the run's last stored event, and learn its outcome if that is its end."""
        page = await self.read_page(backward=True, limit=1)
        self._is_stored = bool(page)
        if page and self.known is None and page[0].name in RUN_END_NAMES:
            self._learn(self.services.env.routes.outcome(page[0], await self._terminal_event(page)))
        return page[0] if page else None

    async def find(self, *, again: bool = False) -> RunAccess:
        """A recovering plane first waits out the owner's lease. If it looks `again`, it asks only briefly."""
        if self.known is not None:
            return self.known
        others, ownership, is_first = self.services.others, self.services.ownership, True
        patience = 0 if others is None else others.patience(again=again)
        deadline = trio.current_time() + patience
        with nullcontext() if others is None else others.search(self.key, self.id, self._learn) as search:
            if search and (remote := await search.ask(everyone=False)):
                return remote
            while True:
                last = await self.read_last()
                await self.look_here()
                if found := self.known or (search and await search.ask(everyone=True)):
                    return found
                if last is None:
                    raise self._unknown()
                prospect = await ownership.prospect(self.key, self.id) if ownership else None
                if prospect and await self.look_here():
                    continue
                if prospect and prospect.may_come_here and (is_first or not prospect.lease_left):
                    deadline = trio.current_time() + prospect.lease_left + patience + 4 * ROUND_SECONDS
                elif ownership and not prospect and is_first:  # it may have just ended, and one more round tells
                    pass
                elif trio.current_time() >= deadline:
                    raise (search and search.transport_error()) or self._unavailable()
                is_first = False
                if search is None:
                    await trio.sleep(ROUND_SECONDS)

    async def reach(self) -> RunAccess | None:
        """`find`, for a reader. On a SQL store it asks once, and gives None if the run can only be read there."""
        if self.services.lookout is None or self.known is not None:
            return await self.find()
        last = await self.read_last()
        await self.look_here()
        if (found := self.known or await self._ask_others()) is None and last is None:
            raise self._unknown()
        return found

    async def watch(self, beyond: float = math.inf, *, is_client: bool = False) -> RunAccess | None:
        """Wait until the run can be reached or has ended. Or give None once it has stored an event `beyond` a place.

        It takes a run whose owner is gone, and leaves one that needs no owner yet where it is.
        """
        lookout, ownership, retry = self.services.lookout, self.services.ownership, math.inf
        assert lookout is not None
        with lookout.watching((self.key, self.id), is_client=is_client) as watch:
            while not await self.look_here():
                if self.services.table.is_closing:
                    raise left_error(self.id)
                if watch.has_looked:
                    if (glance := watch.glance) is None:
                        return await self.find()
                    if glance.owner and (remote := await self._ask_others()):
                        return remote
                    if place_of(glance.last_event_id or "") > beyond:
                        return None
                    prospect = await ownership.prospect(self.key, self.id) if glance.is_orphan and ownership else None
                    if glance.is_orphan and prospect is None and beyond == math.inf:  # no plane would take it
                        return await self.find()
                    may_change = self.services.others if glance.owner else prospect and prospect.may_come_here
                    retry = RETRY_SECONDS if may_change else math.inf
                await watch.news.wait(retry)
        return self.known

    async def wait(self) -> Outcome:
        again = False
        while True:
            access = self.known or (self.lookout_if_open and await self.watch()) or await self.find(again=again)
            try:
                return await access.wait()
            except (RunUnavailableError, TransportError) as error:  # it may have ended meanwhile, or have a new owner
                again = isinstance(error, RunUnavailableError)
            except RunHandedOverError:
                if self.lookout_if_open is None:
                    raise
            del access  # it may be a run that has left

    def publish(self, route: Route, draft: Draft, correlation_id: str | None) -> Awaitable[None]:
        if correlation_id is not None and is_question_id(correlation_id):
            return self.services.questions.reply(self.key, correlation_id, route.name, draft[1], route.spec)
        run = None if self._here is None else self._here.run
        if run is not None and run.claim is None:  # it is here, and cannot leave
            return run.publish(route, draft, correlation_id)
        return self._publish_where_it_is(route, draft, correlation_id)

    async def _publish_where_it_is(self, route: Route, draft: Draft, correlation_id: str | None) -> None:
        """A run that turns out to have left has not stored the event, so it is sent to the run's next owner."""
        while True:
            try:
                return await (self.known or await self.find_to_write()).publish(route, draft, correlation_id)
            except RunHandedOverError:
                if self.lookout_if_open is None:
                    raise
            await trio.sleep(ROUND_SECONDS)

    async def find_to_write(self) -> RunAccess:
        self.check_reachable()
        return await self.find()

    def cancel_soon(self, reason: str) -> None:
        self.check_reachable()
        store_it = partial(self.services.start_errand, partial(self.cancel, reason), f"cancel run {self.id!r}")
        if (known := self.known) is None:
            store_it()
        elif isinstance(known, RunHere):
            if known.run.state.is_leaving:
                raise left_error(self.id)
            if self._here is not None and known.run.outcome is None:
                self._here.call_if_left(store_it)  # another plane may have taken it, and this one not know yet
            known.run.cancel(reason)

    async def cancel(self, reason: str) -> None:
        """Return once the cancellation is stored, or on a store without claims once the run's plane has it."""
        ownership = self.services.ownership
        if ownership and self.outcome is None and await ownership.cancel(self.key, self.id, reason):
            if run := self.services.table.find_live(self.key, self.id):
                run.cancel(reason)
        else:
            await (await self.find()).cancel(reason)

    async def _terminal_event(self, newest: list[StoredEvent]) -> StoredEvent | None:
        """The event that the run's end names. Little is stored after it, so it is looked for from the end."""
        name = getattr(self.services.env.routes.decode(newest[0]).payload, "event", None)
        page: list[StoredEvent] | None = newest
        while name is not None and page:
            if found := next((event for event in page if event.name == name), None):
                return found
            page = await self.read_page(after=page[-1].event_id, backward=True, limit=16)
        return None

    async def _ask_others(self) -> RunAccess | None:
        if (others := self.services.others) is None:
            return None
        with others.search(self.key, self.id, self._learn) as search:
            return await search.ask(everyone=False) or await search.ask(everyone=True)

    def _keep(self, found: RunHere | EndedRun | None) -> None:
        if isinstance(found, RunHere):
            self._here = self.services.table.ref(found.run)
        elif found is not None:
            self._here, self._ended = None, found

    def _learn(self, outcome: Outcome) -> None:
        if self.known is None:
            self._keep(EndedRun(outcome))

    def _unavailable(self) -> RunUnavailableError:
        why = (
            "no plane that is running it answers. Its process has stopped, or is cut off from the transport."
            if self.services.others
            else "this plane is not running it. Another plane has it, or its process stopped."
        )
        return RunUnavailableError(f"Run {self.id!r} has no end in its history, and {why}")

    def _unknown(self) -> UnknownRunError:
        return UnknownRunError(
            f"There is no run {self.id!r} in context {self.key.context_id!r} here. Check the ids and principal=; "
            "only start, execute and stream begin a run."
        )
