"""Finding the run that kills its process, without blaming those that only ran beside it (G23).

A run that two deaths in a row have interrupted is a suspect. Suspects go on a batch at a time, and each notes in the
store that it is in the newest batch, or that no other suspect is at work. After another death, those that were in the
newest batch go first, in smaller batches. A run fails only once its process has died while it was the only suspect at
work. No suspect waits for long, since the next batch begins after a while whatever the last is doing.
"""

import math
from typing import Protocol

import trio

from ...core.scheduling import Wakeup
from .records import SUSPECT_STRIKES, Trial

#: Suspects are divided into at most this many batches.
BATCHES = 32
#: How long a batch has to itself: this at first, four times as long after each further death, and at most that.
FIRST_SECONDS, MOST_SECONDS = 1.0, 600.0
#: For the suspects of one takeover to arrive, and between looks at whether a batch has got through.
STEP_SECONDS = 0.05


class Suspect(Protocol):
    @property
    def strikes(self) -> int:
        """0 once the interrupted work has got through, or the run has stopped."""

    @property
    def was_newest(self) -> bool: ...

    async def note_trial(self, trial: Trial | None) -> None:
        """Return once it is stored."""


class Probation:
    def __init__(self) -> None:
        self._waiting: dict[Suspect, trio.Event] = {}
        self._at_work: list[Suspect] = []
        self._has_suspects = Wakeup()
        self._has_culprit = False

    async def wait_for_turn(self, suspect: Suspect) -> None:
        if not self._has_culprit:
            self._has_suspects.set()
            await self._waiting.setdefault(suspect, trio.Event()).wait()

    def note_culprit(self) -> None:
        """A run has been found guilty, so all other suspects may go on at once."""
        self._has_culprit = True

    async def serve(self) -> None:
        batch: list[Suspect] = []
        while True:
            await self._has_suspects.wait()
            await trio.sleep(STEP_SECONDS)
            size = 1
            while waiting := [each for each in self._waiting if each.strikes]:
                await self._note(batch, None)
                self._at_work = [each for each in self._at_work if each.strikes]
                if newest := [each for each in waiting if each.was_newest]:
                    batch = newest[: math.ceil(len(newest) / BATCHES)]
                else:
                    batch = waiting[: (size := max(size, math.ceil(len(waiting) / BATCHES)))]
                if self._has_culprit:
                    batch = waiting
                await self._note(batch, "alone" if len(batch) == 1 and not self._at_work else "newest")
                self._at_work += batch
                for each in batch:
                    self._waiting.pop(each).set()
                strikes = max(each.strikes for each in batch)
                with trio.move_on_after(min(FIRST_SECONDS * 4 ** (strikes - SUSPECT_STRIKES), MOST_SECONDS)):
                    while any(each.strikes for each in batch) and not self._has_culprit:  # noqa: ASYNC110
                        await trio.sleep(STEP_SECONDS)
            while self._waiting:
                self._waiting.popitem()[1].set()

    async def _note(self, suspects: list[Suspect], trial: Trial | None) -> None:
        async with trio.open_nursery() as nursery:
            for each in suspects:
                nursery.start_soon(each.note_trial, trial)
