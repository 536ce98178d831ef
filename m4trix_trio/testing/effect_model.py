"""The rules for effects, deadlines and questions, stated a second time, and sharing no code with the runtime.

Tell it what the store has committed, and it says what an agent or an outsider may do next. The numbers are those of the
guarantees in `docs/semantics.md`.
"""

from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Literal


class Effects:
    """What the store has of the effects of a run and its children. Each is known by a key of the caller's choosing."""

    def __init__(self) -> None:
        self._deadlines: dict[Hashable, float | None] = {}
        self._finished: set[Hashable] = set()
        self._retries = Counter[Hashable]()

    def begin(self, key: Hashable, deadline: float | None) -> bool:
        """G22: return whether this is allowed. An effect begins once, however many attempts come to it."""
        is_new = key not in self._deadlines
        self._deadlines.setdefault(key, deadline)
        return is_new

    def end(self, key: Hashable, state: str) -> bool:
        """G22: return whether this is allowed. After "retried" or "cancelled" it is still unfinished."""
        is_allowed = key in self._deadlines and self.may_run(key)
        self._retries[key] += state == "retried"
        if state in ("succeeded", "failed"):
            self._finished.add(key)
        return is_allowed

    def may_run(self, key: Hashable) -> bool:
        """G22: a finished step or tool call never runs again."""
        return key not in self._finished

    def next_try(self, key: Hashable) -> int:
        """G22: a rerun goes on with the try that was interrupted. The first is 0."""
        return self._retries[key]

    def is_on_time(self, key: Hashable, now: float, owned_since: float, slack: float) -> bool:
        """G27: a wait runs out at the deadline that it first had, or else as soon as the run has a plane again."""
        deadline = self._deadlines[key]
        return deadline is not None and deadline <= now <= max(deadline, owned_since) + slack


@dataclass
class Question:
    """G28: who may answer, and which answer counts."""

    principal: str | None
    role: str | None
    answer: object = None

    def offer(self, answer: object, by: str | None, roles: Collection[str]) -> Literal["accepted", "closed", "unknown"]:
        """With no `by`, the caller is trusted."""
        if by is not None and not (by == self.principal if self.role is None else self.role in roles):
            return "unknown"
        if self.answer is not None:
            return "closed"
        self.answer = answer
        return "accepted"
