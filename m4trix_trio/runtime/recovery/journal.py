"""What a run has to store beside its events, until it is written.

Each note is made at a place in the run's order. A write carries only the notes that its events reach, so the store
never says more than history can bear out, and always has all that came before whatever it has.
"""

from collections import deque
from typing import NamedTuple

from ...core.usage import Usage
from ...stores.ledger import Rest
from ...stores.questions import StoredQuestion
from . import records
from .records import EffectRecord, Progress

#: These matter only to a rerun, so those of an invocation that finishes in the same write are left out.
_ONLY_FOR_RERUNS = ("emit", "read", "usage", "request")


class Finished(NamedTuple):
    agent_id: str
    trigger: int


class Spent(NamedTuple):
    usage: Usage
    is_own: bool


class Closed(NamedTuple):
    question_id: str


class Rested(NamedTuple):
    """The run has begun to wait or has woken, with this much of its `max_duration` left."""

    is_waiting: bool
    rest: Rest
    time_left: float


Note = Finished | Spent | EffectRecord | StoredQuestion | Closed | Rested | None


class Batch:
    """The notes of one write, but for those that went into the run's progress."""

    def __init__(self) -> None:
        self.effects: list[tuple[int, bytes]] = []
        self.asked: list[StoredQuestion] = []
        self.closed: list[str] = []
        self.rest: Rest | None = None


class Journal:
    def __init__(self, progress: Progress, first_position: int = 0) -> None:
        self.progress = progress
        #: How many notes have been made, and how many are stored.
        self.made = self.stored = 0
        self._notes: deque[tuple[int, Note]] = deque()
        #: The notes up to this one need a write of their own. Later ones can wait for the next.
        self._urgent = self._taken = 0
        self._position = first_position

    @property
    def needs_write(self) -> bool:
        return self._taken < self._urgent

    def add(self, place: int, note: Note) -> int:
        """Return what `stored` must reach for this note to be stored."""
        self._notes.append((place, note))
        self.made += 1
        return self.made

    def hasten(self) -> None:
        self._urgent = self.made

    def take(self, through: int | None) -> Batch | None:
        """Take the notes up to a place, or with None all, and bring `progress` up to there."""
        notes = []
        while self._notes and (through is None or self._notes[0][0] <= through):
            notes.append(self._notes.popleft()[1])
        self._taken += len(notes)
        finished, batch = {note for note in notes if type(note) is Finished}, None
        for note in notes:
            if isinstance(note, Finished):
                self.progress.finish(*note)
            elif isinstance(note, Spent):
                self.progress.spend(note.usage, is_own=note.is_own)
            elif isinstance(note, EffectRecord):
                if note.kind not in _ONLY_FOR_RERUNS or (note.agent, note.trigger) not in finished:
                    self._position += 1
                    (batch := batch or Batch()).effects.append((self._position, records.encode(note)))
            elif isinstance(note, StoredQuestion):
                self.progress.note_question()
                (batch := batch or Batch()).asked.append(note)
            elif isinstance(note, Closed):
                (batch := batch or Batch()).closed.append(note.question_id)
            elif isinstance(note, Rested):
                self.progress.rest(note.is_waiting, note.rest.holds_turn, note.time_left)
                (batch := batch or Batch()).rest = note.rest
        return batch

    def confirm(self) -> None:
        """The write that had the notes last taken is stored."""
        self.stored = self._taken
