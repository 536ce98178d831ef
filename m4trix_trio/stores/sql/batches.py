"""Making one call of the database for all who ask at about the same time."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

import trio

A = TypeVar("A")
R = TypeVar("R")

MAX_BATCH = 256


class Batched(Generic[A, R]):
    """Callers take turns, and each calls on behalf of all who are waiting then. So the call must be repeatable."""

    def __init__(self, call: Callable[[Sequence[A]], Awaitable[Sequence[R]]]) -> None:
        self._call = call
        self._lock = trio.StrictFIFOLock()
        self._waiting: dict[int, tuple[A, list[R]]] = {}

    async def __call__(self, argument: A) -> R:
        result: list[R] = []
        self._waiting[id(result)] = argument, result
        try:
            async with self._lock:
                if not result:
                    batch = [each for _, each in zip(range(MAX_BATCH), self._waiting.values(), strict=False)]
                    results = await self._call([argument for argument, _ in batch])
                    for (_, waiter), each in zip(batch, results, strict=True):
                        waiter.append(each)
                        self._waiting.pop(id(waiter), None)
        finally:
            self._waiting.pop(id(result), None)
        return result[0]
