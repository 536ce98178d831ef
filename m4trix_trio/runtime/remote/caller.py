"""Asking another plane about its run."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import trio

from ...agents.host import Expectation
from ...core.codec import Draft
from ...core.envelope import Envelope, new_id
from ...core.errors import ReplyTimeoutError
from ...core.events import listed
from ...core.outcome import Outcome
from ...stores import StoreKey
from ...wiring.routes import Route
from ..live import ended_error
from ..readers import Reader
from .following import Following
from .link import Link
from .messages import Cancel, Follow, Publish, Question, Wait

if TYPE_CHECKING:
    from ..services import Services


class RemoteRun:
    """A run, and the plane that has just said that it has it. `on_end` is told the outcome whenever that comes."""

    def __init__(
        self, link: Link, services: Services, owner: str, key: StoreKey, run_id: str, on_end: Callable[[Outcome], None]
    ) -> None:
        self._link = link
        self._services = services
        self._owner = owner
        self._run = key, run_id
        self._on_end = on_end

    async def cancel(self, reason: str) -> None:
        await self._ask(Cancel(*self._run, reason))

    async def wait(self) -> None:
        ended = await self._ask(Wait(*self._run))
        self._on_end(self._services.routes.outcome(ended.end, ended.terminal))

    async def publish(self, route: Route, draft: Draft, correlation_id: str | None) -> None:
        await self._ask(Publish(*self._run, route.name, not route.durable, draft[1], route.channels, correlation_id))

    async def request(self, route: Route, draft: Draft, expectation: Expectation, reader: Reader) -> Envelope[Any]:
        """The owner passes on what has the request's id, in order. `where` is our caller's, so it is tried here."""
        correlation_id = new_id()
        with trio.move_on_after(expectation.timeout):
            async with self.followed_by(reader, correlation_id=correlation_id):
                await self.publish(route, draft, correlation_id)
                await anext(reader, None)  # the request itself
                async for envelope in reader:
                    if (reply := expectation.accept(envelope)) is not None:
                        return reply
            raise ended_error(self._run[1])
        raise ReplyTimeoutError(
            f'The request "{route.name}" got no {listed(expectation.specs.values())} from the run\'s plane within '
            f"{expectation.timeout:g} s. Emit the reply while handling the request, or raise timeout=.",
            expectation.timeout,
        )

    @asynccontextmanager
    async def followed_by(
        self, reader: Reader, *, holds: bool = False, correlation_id: str | None = None
    ) -> AsyncIterator[tuple[str, int] | None]:
        """As `HeldRun.followed_by`, or None if the run has ended."""
        question = Follow(*self._run, reader.channel, correlation_id, holds)
        following: Following = self._link.followings.get((self._owner, question)) or Following(
            self._link, self._services, self._owner, question
        )
        with following.joined_by(reader, self._on_end):
            position = following.position
            await following.answered.wait()
            if not (position := position or following.began) and following.error is not None:
                raise following.error
            yield position

    async def _ask(self, question: Question) -> Any:
        with self._link.call(question, self._owner) as call:
            return await call.answer()
