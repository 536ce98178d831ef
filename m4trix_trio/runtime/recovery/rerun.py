"""What an invocation that runs again finds of its earlier attempts."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ...core.envelope import Envelope
from ..replies import Request


class Overheard:
    """Stands among a run's requests for one that has not been repeated yet, and keeps what may be its reply."""

    asker = None

    def __init__(self, envelopes: list[Envelope[Any]]) -> None:
        self._envelopes = envelopes

    def offer(self, envelope: Envelope[Any]) -> None:
        self._envelopes.append(envelope)

    def awaits(self, envelope: Envelope[Any]) -> bool:
        return True

    def settle(self, result: object) -> None:
        """Nobody is waiting yet."""

    def pass_to(self, request: Request, id: str) -> None:
        request.resume(id, self._envelopes)


class Rerun:
    """Durable emits are numbered from 0 in each attempt."""

    def __init__(self, attempt: int) -> None:
        self.attempt = attempt
        #: The stored emits by number, name, payload and whether it is a request; and each one's correlation id.
        self.stored: dict[tuple[int, str, bytes, bool], str | None] = {}
        #: How many checkpoints of each name are stored, and have not been repeated.
        self.checkpoints: Counter[str] = Counter()
        #: By the correlation ids of its stored requests.
        self.overheard: dict[str, Overheard] = {}
        #: The number of this attempt's next emit, and the number that the next stored one would be taken to have.
        self.next = self.expected = 0
