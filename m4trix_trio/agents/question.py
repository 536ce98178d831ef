"""What `ctx.ask` returns."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from ..core import checks
from ..core.envelope import Envelope

T = TypeVar("T")


class Question(Generic[T]):
    """A question for someone outside the run. It is open until it is answered, or the scope that asked it ends."""

    def __init__(self, id: str, wait: Callable[[float], Awaitable[Envelope[Any]]]) -> None:
        #: The correlation id of its event, which `plane.answer` takes.
        self.id = id
        self._wait = wait

    def wait(self, timeout: float = math.inf) -> Awaitable[Envelope[T]]:
        """Return the answer, whose `meta.answered_by` is the id of the principal that gave it.

        After `ReplyTimeoutError` the question is still open. Await it, except in a plain tool, whose thread it blocks.
        """
        return self._wait(checks.amount("timeout", timeout, zero=True))

    def __repr__(self) -> str:
        return f"<Question {self.id!r}>"
