"""Making one call of a store for all who ask at about the same time."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import Generic, TypeVar

from .scheduling import Alarm

A = TypeVar("A")
R = TypeVar("R")

MAX_BATCH = 256


class Batched(Generic[A, R]):
    """The first in line calls on behalf of all who are waiting then. If it fails or is cancelled, the next one does.

    So the call must be repeatable.
    """

    def __init__(self, call: Callable[[Sequence[A]], Awaitable[Sequence[R]]]) -> None:
        self._call = call
        self._line: OrderedDict[Alarm, tuple[A, list[R]]] = OrderedDict()

    async def __call__(self, argument: A) -> R:
        line, alarm, result = self._line, Alarm(), list[R]()
        line[alarm] = argument, result
        try:
            while not result and next(iter(line)) is not alarm:
                await alarm.wait()
            if not result:
                await self._call_for_all()
        finally:
            line.pop(alarm, None)
            if line:
                next(iter(line)).ring()
        return result[0]

    async def _call_for_all(self) -> None:
        batch = dict(islice(self._line.items(), MAX_BATCH))
        results = await self._call([argument for argument, _ in batch.values()])
        for (alarm, (_, result)), each in zip(batch.items(), results, strict=True):
            result.append(each)
            self._line.pop(alarm, None)
            alarm.ring()
