"""The live events of another plane's run, sent once for all the readers here that want the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import trio

from ...core.errors import RunHandedOverError, RunUnavailableError
from ...core.outcome import Outcome
from ..readers import Reader
from .link import Link
from .messages import Answer, Began, Ended, Events, Follow

if TYPE_CHECKING:
    from ..services import Services


class Following:
    def __init__(self, link: Link, services: Services, owner: str, question: Follow) -> None:
        self._services = services
        self._readers: dict[Reader, Callable[[Outcome], None]] = {}
        self.answered = trio.Event()
        #: The run's token, and the place after which events were sent: at first, and now.
        self.began: tuple[str, int] | None = None
        self.position: tuple[str, int] | None = None
        self.error: Exception | None = None
        self._open = ExitStack()
        call = self._open.enter_context(link.call(question, owner))
        link.followings[owner, question] = self
        self._open.callback(link.followings.pop, (owner, question))
        call.divert(self._take)

    @contextmanager
    def joined_by(self, reader: Reader, on_end: Callable[[Outcome], None]) -> Iterator[None]:
        self._readers[reader] = on_end
        try:
            yield
        finally:
            del self._readers[reader]
            if not self._readers:
                self._open.close()

    def _take(self, answer: Answer | Exception) -> None:
        self.answered.set()
        try:
            if isinstance(answer, Began):
                self.began = self.position = answer.token, answer.delivered
                return
            if isinstance(answer, Events) and self.position is not None:
                for envelope in map(self._services.routes.decode, answer.events):
                    self.position = self.position[0], envelope.seq
                    for reader in self._readers:
                        reader.push(envelope)
                return
            if isinstance(answer, Ended):
                outcome = self._services.routes.outcome(answer.end, answer.terminal)
                for on_end in self._readers.values():
                    on_end(outcome)
        except Exception as error:  # this plane's class does not fit the event
            answer = error
        if isinstance(answer, RunUnavailableError) and self._services.keeper is not None:
            answer = RunHandedOverError("The run's plane has stopped answering, so it will be recovered. Attach again.")
        self.error = answer if isinstance(answer, Exception) else None
        self._open.close()
        for reader in self._readers:
            reader.finish(self.error)
