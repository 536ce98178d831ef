"""The rules of one context's turns and endings on a SQL store (G25, G26), sharing no code with the runtime.

Tell a `Line` what the store commits, in that order, whichever plane wrote it. It says what may be committed next.
"""

from dataclasses import dataclass
from typing import Literal

Arrival = Literal["has the turn", "waits", "refused"]


@dataclass
class _Unfinished:
    takes_turns: bool
    is_recoverable: bool
    is_cancelled: bool = False
    has_ending: bool = False


class Line:
    def __init__(self) -> None:
        #: In order of arrival.
        self.unfinished: dict[str, _Unfinished] = {}
        #: How each run has ended: "completed", "cancelled", or the kind of its failure.
        self.ends: dict[str, str] = {}

    def arrive(self, run: str, on_busy: str, *, is_recoverable: bool = False) -> Arrival:
        """G25: a context is busy while any run of it is unfinished, even one that only waits."""
        is_busy = bool(self.unfinished)
        if is_busy and on_busy == "reject":
            return "refused"
        if on_busy == "interrupt":
            for ahead in self.unfinished:
                self.cancel(ahead)
        self.unfinished[run] = _Unfinished(on_busy != "parallel", is_recoverable)
        return "waits" if is_busy and on_busy != "parallel" else "has the turn"

    def may_write(self, run: str) -> bool:
        """G25: no event is stored while an earlier arrival is unfinished, unless the run is parallel."""
        return run in self.unfinished and (not self.unfinished[run].takes_turns or run == next(iter(self.unfinished)))

    def withdraw(self, run: str) -> None:
        """The run leaves before it has stored an event."""
        del self.unfinished[run]

    def cancel(self, run: str) -> None:
        """G25: a cancellation counts unless the run's ending was stored first."""
        if run in self.unfinished and not self.unfinished[run].has_ending:
            self.unfinished[run].is_cancelled = True

    def store_ending(self, run: str) -> None:
        """The store has the run's ending, and its run-end event will follow its agents' cleanup."""
        self.unfinished[run].has_ending = True

    def may_end(self, run: str, how: str, *, owner_was_lost: bool) -> bool:
        """G26: a run ends once, and is abandoned only if it has lost its plane and cannot go on without."""
        if (state := self.unfinished.get(run)) is None:
            return False
        if state.is_cancelled:
            return how in ("cancelled", "store-error")
        return how != "abandoned" or (owner_was_lost and not state.is_recoverable)

    def end(self, run: str, how: str) -> None:
        del self.unfinished[run]
        self.ends[run] = how
