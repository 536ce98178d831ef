"""Counting what a bridge has open, in all and for each user."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from ..core.errors import TooManyRunsError


class Quota:
    """A user of None is nobody in particular, and counts only toward the total."""

    def __init__(self, what: str, most: float, most_per_user: float) -> None:
        self._what = what
        self._most = most
        self._most_per_user = most_per_user
        self._total = 0
        self._by_user: dict[Hashable, int] = {}

    def acquire(self, user: Hashable) -> None:
        own = self._by_user.get(user, 0)
        if own >= self._most_per_user:
            message = f"This user has max_runs_per_user={self._most_per_user} {self._what}. Try again when one ends."
            raise TooManyRunsError(message, per_user=True)
        if self._total >= self._most:
            raise TooManyRunsError(f"There are max_runs={self._most} {self._what}. Try again later.")
        self._total += 1
        if user is not None:
            self._by_user[user] = own + 1

    @contextmanager
    def held_by(self, user: Hashable) -> Iterator[None]:
        self.acquire(user)
        try:
            yield
        finally:
            self.release(user)

    def release(self, user: Hashable) -> None:
        self._total -= 1
        if user is not None and (own := self._by_user.pop(user) - 1):
            self._by_user[user] = own
