"""Which of a store's waiting writes share a commit, and which commits may be under way together. It does no I/O.

- Appends that lock the same context land in the order that they were asked for. They are never in two commits at once,
  so a store does not deadlock with itself.
- Any other work has a commit to itself, after all that was asked for earlier and before all that is asked for later.
- A short append does not share a commit with a bulk one, and only one bulk commit is under way at a time. So where the
  database takes two commits at once, a short append waits for a flood only behind other work.
"""

from collections import deque
from typing import Any

from ...core.scheduling import Alarm
from .writes import Append

MAX_GROUP_WRITES = 256
#: A group of fewer writes than this is not worth splitting between two commits.
MIN_SPLIT_WRITES = 16
#: An append of more events or bytes than this is bulk.
SHORT_EVENTS, SHORT_BYTES = 32, 256 * 1024


def _is_bulk(append: Append) -> bool:
    return len(append.events) > SHORT_EVENTS or sum([len(event.data) for event in append.events]) > SHORT_BYTES


class Call:
    __slots__ = ("done", "is_bulk", "locks", "result", "wanted", "work")

    def __init__(self, work: Any) -> None:
        self.work = work
        self.done = Alarm()
        self.wanted = True
        self.result: Any = None
        #: None if the work is no append, and so may lock anything.
        self.locks: tuple[object, ...] | None = work.locks if type(work) is Append else None
        self.is_bulk = type(work) is Append and _is_bulk(work)


class WriteQueue:
    def __init__(self, commits_at_once: int) -> None:
        self._commits_at_once = commits_at_once
        self._waiting: deque[Call] = deque()
        self._under_way: list[list[Call]] = []

    @property
    def is_empty(self) -> bool:
        return not self._waiting and not self._under_way

    @property
    def has_short_append(self) -> bool:
        """Whether one is next, or under way."""
        firsts = [group[0] for group in (*self._under_way, self._waiting) if group]
        return any(call.locks and not call.is_bulk for call in firsts)

    def add(self, call: Call, *, first: bool) -> None:
        (self._waiting.appendleft if first else self._waiting.append)(call)

    def begin(self) -> list[Call]:
        """The writes of a commit that may begin now, if there is one. Pass them to `end` afterwards."""
        waiting, under_way = self._waiting, self._under_way
        if not waiting or len(under_way) == self._commits_at_once:
            return []
        if under_way and not (under_way[0][0].locks and waiting[0].locks):  # only appends go side by side
            return []
        group = self._take_appends() if waiting[0].locks else [waiting.popleft()]
        if group:
            under_way.append(group)
        return group

    def end(self, group: list[Call]) -> None:
        self._under_way.remove(group)

    def _take_appends(self) -> list[Call]:
        """The oldest append that may go decides whether the commit is bulk."""
        waiting, busy = self._waiting, [call for group in self._under_way for call in group]
        blocked = {lock for call in busy for lock in call.locks or ()}
        is_bulk = False if busy and busy[0].is_bulk else None
        share = max((len(waiting) + len(busy)) / self._commits_at_once, MIN_SPLIT_WRITES)
        group, passed = list[Call](), list[Call]()
        while waiting and (locks := waiting[0].locks) and len(group) < share:
            call = waiting.popleft()
            if is_bulk in (None, call.is_bulk) and blocked.isdisjoint(locks):
                group.append(call)
                is_bulk = call.is_bulk
            else:
                passed.append(call)
                blocked.update(locks)
            if len(group) + len(passed) == MAX_GROUP_WRITES:
                break
        waiting.extendleft(reversed(passed))
        return group
