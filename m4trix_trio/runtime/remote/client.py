"""Finding a run in another plane, and asking that plane about it."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

import attrs
import trio

from ...agents.host import Expectation
from ...core.codec import Draft
from ...core.envelope import Envelope, new_id
from ...core.errors import ReplyTimeoutError, RunHandedOverError, RunUnavailableError
from ...core.events import listed
from ...core.outcome import Outcome
from ...stores import StoreKey
from ...wiring.routes import Route, Routes
from ..handles.locator import ROUND_SECONDS, Position
from ..run.endings import ended_error
from ..run.environment import RunEnvironment
from ..run.readers import Reader
from .messages import Answer, Began, Cancel, Ended, Events, Follow, Locate, Publish, Question, Wait
from .rpc import BEAT_SECONDS, EVERYONE, SILENT_BEATS, Call, Link, cut_off

REMEMBERED_OWNERS = 10_000
OnEnd = Callable[[Outcome], None]


class Client:
    """One plane's view of the others."""

    def __init__(self, link: Link, env: RunEnvironment, runs_move: bool) -> None:
        """`runs_move` says that the store gives a dead plane's runs to another, to go on with them or to end them."""
        self.link = link
        self.env = env
        self._runs_move = runs_move
        self._followings: dict[tuple[str, Follow], _Following] = {}
        #: Where runs were last found.
        self._owners: OrderedDict[Locate, str] = OrderedDict()

    def patience(self, *, again: bool) -> float:
        return (1 if again else SILENT_BEATS) * BEAT_SECONDS

    @contextmanager
    def search(self, key: StoreKey, run_id: str, on_end: OnEnd) -> Iterator["_Search"]:
        with self.link.call(question := Locate(key, run_id), None) as call:
            yield _Search(self, call, self._owners.get(question), on_end)
        if call.peer is not None:
            self._owners[question] = call.peer
            self._owners.move_to_end(question)
            if len(self._owners) > REMEMBERED_OWNERS:
                self._owners.popitem(last=False)

    def following(self, owner: str, question: Follow) -> "_Following":
        """A run's events are sent once for all the readers here that want the same."""
        if (key := (owner, question)) not in self._followings:
            stack = ExitStack()
            call = stack.enter_context(self.link.call(question, owner))
            stack.callback(self._followings.pop, key)
            self._followings[key] = following = _Following(self.env.routes, self._runs_move, stack.close)
            call.divert(following.take)
            return following
        return self._followings[key]


@attrs.frozen
class _Search:
    client: Client
    call: Call
    last_owner: str | None
    on_end: OnEnd

    async def ask(self, *, everyone: bool) -> "RunElsewhere | None":
        link, question = self.client.link, self.call.question
        if address := EVERYONE if everyone else self.last_owner:
            with trio.move_on_after(ROUND_SECONDS):
                await link.ready.wait()
                link.ask(self.call, address)
                await self.call.answer()
        owner = self.call.peer
        return None if owner is None else RunElsewhere(self.client, owner, (question.key, question.run_id), self.on_end)

    def transport_error(self) -> Exception | None:
        return cut_off(self.call.question) if trio.current_time() - self.client.link.heard_at > BEAT_SECONDS else None


@attrs.frozen
class RunElsewhere:
    """A run, and the plane that has just said that it has it. `on_end` is told the outcome whenever that comes."""

    _client: Client
    _owner: str
    _run: tuple[StoreKey, str]
    _on_end: OnEnd

    async def cancel(self, reason: str) -> None:
        await self._ask(Cancel(*self._run, reason))

    async def wait(self) -> Outcome:
        ended = await self._ask(Wait(*self._run))
        self._on_end(outcome := self._client.env.routes.outcome(ended.end, ended.terminal))
        return outcome

    async def publish(self, route: Route, draft: Draft, correlation_id: str | None) -> None:
        await self._ask(Publish(*self._run, route.name, not route.durable, draft[1], route.channels, correlation_id))

    async def request(self, route: Route, draft: Draft, expectation: Expectation) -> Envelope[Any]:
        """The owner passes on what has the request's id, in order. `where` is our caller's, so it is tried here."""
        correlation_id, reader = new_id(), Reader(self._client.env.pacing_clock, None)
        with trio.move_on_after(expectation.timeout):
            async with self.follow(reader, is_client=False, correlation_id=correlation_id):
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
    async def follow(
        self, reader: Reader, *, is_client: bool, correlation_id: str | None = None
    ) -> AsyncIterator[Position | None]:
        following = self._client.following(self._owner, Follow(*self._run, reader.channel, correlation_id, is_client))
        with following.joined_by(reader, self._on_end):
            position = following.position
            await following.answered.wait()
            if not (position := position or following.began) and following.error is not None:
                raise following.error
            yield position

    async def _ask(self, question: Question) -> Any:
        with self._client.link.call(question, self._owner) as call:
            return await call.answer()


class _Following:
    """The live events of another plane's run, for the readers here."""

    def __init__(self, routes: Routes, runs_move: bool, close_call: Callable[[], None]) -> None:
        self._routes = routes
        self._runs_move = runs_move
        self._close_call = close_call
        self._readers: dict[Reader, OnEnd] = {}
        self.answered = trio.Event()
        #: The position from which events were sent, and the one that they have reached.
        self.began: Position | None = None
        self.position: Position | None = None
        self.error: Exception | None = None

    @contextmanager
    def joined_by(self, reader: Reader, on_end: OnEnd) -> Iterator[None]:
        self._readers[reader] = on_end
        try:
            yield
        finally:
            del self._readers[reader]
            if not self._readers:
                self._close_call()

    def take(self, answer: Answer | Exception) -> None:
        self.answered.set()
        try:
            if isinstance(answer, Began):
                self.began = self.position = answer.token, answer.delivered
                return
            if isinstance(answer, Events) and self.position is not None:
                for envelope in map(self._routes.decode, answer.events):
                    self.position = self.position[0], envelope.seq
                    for reader in self._readers:
                        reader.push(envelope)
                return
            if isinstance(answer, Ended):
                outcome = self._routes.outcome(answer.end, answer.terminal)
                for on_end in self._readers.values():
                    on_end(outcome)
        except Exception as error:  # this plane's class does not fit the event
            answer = error
        if isinstance(answer, RunUnavailableError) and self._runs_move:
            answer = RunHandedOverError("The run's plane has stopped answering, so it will be recovered. Attach again.")
        self.error = answer if isinstance(answer, Exception) else None
        self._close_call()
        for reader in self._readers:
            reader.finish(self.error)
