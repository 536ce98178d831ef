"""Where a run is: live in this plane, live in another, or ended.

No record says which plane to ask, so none can be out of date: they are all asked. History is read between the
askings, since the run may end meanwhile.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import trio

from ..core.envelope import StoredEvent, token_of
from ..core.errors import RunUnavailableError, UnknownRunError
from ..core.lifecycle import RUN_END_NAMES
from ..core.outcome import Outcome
from ..stores import StoreKey
from ..stores.run_pages import read_run_page
from .holder import HeldRun
from .live import ended_error
from .remote.caller import RemoteRun
from .remote.link import BEAT_SECONDS, EVERYONE, SILENT_BEATS, Call, Link, cut_off
from .remote.messages import Locate

if TYPE_CHECKING:
    from .services import Services

ROUND_SECONDS = 0.25


class Locator:
    """It keeps what it learns, if that is the run itself or its outcome."""

    __slots__ = ("_is_stored", "_outcome", "id", "key", "live", "services")

    def __init__(self, services: Services, key: StoreKey, run_id: str, known: HeldRun | Outcome | None) -> None:
        self.services = services
        self.key = key
        self.id = run_id
        self.live = known if isinstance(known, HeldRun) else None
        self._outcome = known if isinstance(known, Outcome) else None
        self._is_stored = False

    @property
    def outcome(self) -> Outcome | None:
        if self.live is None:
            return self._outcome
        return None if self.live.handed_over else self.live.outcome

    @property
    def may_be_elsewhere(self) -> bool:
        return self.live is None and self._outcome is None and self.services.reaches_others

    def open_here(self) -> HeldRun:
        if self.outcome is not None:
            raise ended_error(self.id)
        if self.live is None:
            raise self.unavailable() if self._is_stored else self._unknown()
        return self.live

    async def look_here(self) -> bool:
        """Return whether this plane has the run, or its outcome is known."""
        registry = self.services.registry
        # A run that is still starting may yet turn out to repeat the id of the one that is meant.
        if (starting := registry.live.get(self.key, {}).get(self.id)) and await starting.begun():
            self.live = starting
        else:
            self._outcome = self._outcome or registry.remembered.get((self.key, self.id))
        return self.live is not None or self._outcome is not None

    async def read_page(self, **which: Any) -> list[StoredEvent] | None:
        return await read_run_page(self.services.store, self.key, self.id, **which)

    async def read_last(self) -> StoredEvent | None:
        """Read the run's last stored event, and learn its outcome if that is its end."""
        page = await self.read_page(backward=True, limit=1)
        self._is_stored = bool(page)
        if not page:
            return None
        if self.live is None and self._outcome is None and page[0].name in RUN_END_NAMES:
            self._outcome = self.services.routes.outcome(page[0], await self._terminal_event(page))
        return page[0]

    async def _terminal_event(self, newest: list[StoredEvent]) -> StoredEvent | None:
        """The event that the run's end names. Little is stored after it, so it is looked for from the end."""
        name = getattr(self.services.routes.decode(newest[0]).payload, "event", None)
        page: list[StoredEvent] | None = newest
        while name is not None and page:
            if found := next((event for event in page if event.name == name), None):
                return found
            page = await self.read_page(after=page[-1].event_id, backward=True, limit=16)
        return None

    async def find(self, *, patient: bool = False, again: bool = False) -> RemoteRun | None:
        """Return the run on another plane, or None if it is live here or has ended. If that is known, it does not wait.

        A recovering plane first waits out the owner's lease, and if it is `patient`, for as long as the run is
        unfinished. If it looks `again`, it asks only briefly.
        """
        remote = await self._search(patient, again) if self.live is None and self._outcome is None else None
        if self.live is not None and self.live.handed_over and self.live.outcome is not None:
            raise self.live.ended_error()
        return remote

    def unavailable(self) -> RunUnavailableError:
        why = (
            "no plane that is running it answers. Its process has stopped, or is cut off from the transport."
            if self.services.link
            else "this plane is not running it. Another plane has it, or its process stopped."
        )
        return RunUnavailableError(f"Run {self.id!r} has no end in its history, and {why}")

    async def _search(self, patient: bool, again: bool) -> RemoteRun | None:
        link, keeper, question = self.services.link, self.services.keeper, Locate(self.key, self.id)
        patience, is_first = (1 if again else SILENT_BEATS) * BEAT_SECONDS if link else 0, True
        deadline = trio.current_time() + patience
        with link.call(question, None) if link else nullcontext() as call:
            owner = link and call and await _ask(link, call, link.owners.get((self.key, self.id)))
            while not owner:
                last = await self.read_last()
                if await self.look_here():
                    return None
                if link and call and (owner := await _ask(link, call, EVERYONE)):
                    break
                if last is None:
                    raise self._unknown()
                left = keeper and await keeper.takeover.prospect(token_of(last.event_id))
                # With no record left it has just ended, or never had one. One more round tells which.
                if keeper and (is_first or left == 0 or (patient and left)):
                    deadline = max(deadline, trio.current_time() + (left or 0) + patience + 4 * ROUND_SECONDS)
                elif trio.current_time() >= deadline:
                    is_deaf = link and trio.current_time() - link.heard_at > BEAT_SECONDS
                    raise cut_off(question) if is_deaf else self.unavailable()
                is_first = False
                if not link:
                    await trio.sleep(ROUND_SECONDS)
        assert link is not None
        link.found(question, owner)
        return RemoteRun(link, self.services, owner, self.key, self.id, self._learn)

    def _learn(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def _unknown(self) -> UnknownRunError:
        return UnknownRunError(
            f"There is no run {self.id!r} in context {self.key.context_id!r} here. Check the ids and principal=; "
            "only start, execute and stream begin a run."
        )


async def _ask(link: Link, call: Call, address: str | None) -> str | None:
    """The call stays open between rounds, so a slow answer still counts."""
    if address is not None:
        with trio.move_on_after(ROUND_SECONDS):
            await link.ready.wait()
            link.ask(call, address)
            await call.answer()
    return call.peer
