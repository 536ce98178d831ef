"""Reading every subscribed topic with one blocking command.

A subscription stands at an entry, and takes only the entry that names that one as its predecessor. Any other, or a
tip that has moved on with nothing there to read, means that something was lost.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import trio

from ...core.envelope import new_id
from ...core.errors import TransportError
from ...core.scheduling import Pacer, pacing_clock
from ..interface import Listener
from .connection import COMMAND_SECONDS, PREFIX, SENDERS, Client, Server, keys_of, stream_key
from .sender import CHECK_SECONDS

LOOK_SECONDS = 1
SUBSCRIBE_SECONDS = 5
ROLL_CALL_SECONDS = 3 * CHECK_SECONDS
_ENTRIES_AT_ONCE = 16
_RING = "redis.call('XADD', KEYS[1], 'MAXLEN', 1, '*', 'ring', '') redis.call('EXPIRE', KEYS[1], 60)"

_Id = tuple[int, ...]


class _Subscription:
    id: _Id
    tag: bytes

    def __init__(self, topic: str, decode: Callable[[bytes], Sequence[Any]], listener: Listener[Any]) -> None:
        self.topic = topic
        self.decode = decode
        self.listener = listener
        self.placed = trio.Event()
        self.open = True


class Receiver:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._subscriptions: dict[_Subscription, None] = {}
        self._next_look = 0.0
        self.closed = False
        #: A stream of its own ends a blocking read. Cancelling one would cost coredis a place in its pool for good.
        self._bell, self._rung_at = f"{PREFIX}bell:{new_id()}", "0-0"
        self._has_new = trio.Event()
        #: Redis's time at the last look, and at the last one before an outage whose roll has not been called yet.
        self._looked_at = self._cut_off_at = 0

    @asynccontextmanager
    async def subscribe(
        self, topic: str, decode: Callable[[bytes], Sequence[Any]], listener: Listener[Any]
    ) -> AsyncIterator[None]:
        """`decode` makes the messages of an entry."""
        self._subscriptions[subscription := _Subscription(topic, decode, listener)] = None
        self._next_look = 0
        self._has_new.set()
        try:
            with trio.move_on_after(SUBSCRIBE_SECONDS):
                await subscription.placed.wait()
            if not subscription.placed.is_set():
                cause = self._server.outage or "Try again."
                raise TransportError(f"{self._server} cannot be reached, so other planes cannot be heard. {cause}")
            yield
        finally:
            self._remove(subscription)

    def close(self) -> None:
        """`serve` returns. Cancelled while it connects, coredis would log an error."""
        self.closed = True
        self._has_new.set()
        for subscription in list(self._subscriptions):
            self._fail(subscription, "The transport was closed. Open the plane inside its `async with` block.")

    async def try_commands(self, client: Client, topic: str) -> None:
        """Use each command and kind of key that `serve` does, apart from the script, which the sender shares."""
        await client.eval(_RING, [self._bell])
        await client.xread({stream_key(topic): "0-0", self._bell: "0-0"}, 1)
        await client.zcount(SENDERS, 0, 0)

    async def serve(self, client: Client) -> None:
        self._cut_off_at = self._cut_off_at or self._looked_at
        witnesses = [each for each in self._subscriptions if each.placed.is_set()]
        behind = await self._look(client)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._ring_for_new, client)
            if self._cut_off_at:
                nursery.start_soon(self._call_roll, client, witnesses, self._looked_at)
            while not self.closed:
                await self._read(client, behind)
                behind = await self._look(client) if trio.current_time() >= self._next_look else []
            nursery.cancel_scope.cancel()

    async def _read(self, client: Client, behind: list[_Subscription]) -> None:
        topics: dict[str, list[_Subscription]] = {}
        for subscription in self._subscriptions:
            if subscription.placed.is_set():
                topics.setdefault(stream_key(subscription.topic), []).append(subscription)
        after = {key: "{}-{}".format(*min(each.id for each in some)) for key, some in topics.items()}
        with trio.fail_after(COMMAND_SECONDS):
            block = None if behind else LOOK_SECONDS * 1000
            found = await client.xread({**after, self._bell: self._rung_at}, _ENTRIES_AT_ONCE, block) or {}
        for ring in found.pop(self._bell.encode(), ()):
            self._rung_at = "{}-{}".format(*_parsed(ring.identifier))
        for subscription in behind:
            if stream_key(subscription.topic).encode() not in found:
                self._lose(subscription)
        for key, entries in found.items():
            for entry in entries:
                await self._deliver(topics[key.decode()], _parsed(entry.identifier), entry.field_values)

    async def _ring_for_new(self, client: Client) -> None:
        while True:
            await self._has_new.wait()
            self._has_new = trio.Event()
            await client.eval(_RING, [self._bell])

    async def _call_roll(self, client: Client, witnesses: list[_Subscription], back_at: int) -> None:
        """A sender that was there before an outage and has not come back took what it could not send with it."""
        await trio.sleep(ROLL_CALL_SECONDS)
        if await client.zcount(SENDERS, self._cut_off_at - 2000 * CHECK_SECONDS, back_at):
            for each in witnesses:
                self._lose(each)
        self._cut_off_at = 0

    async def _look(self, client: Client) -> list[_Subscription]:
        """Place new subscriptions at their topics' tips, and return the others that are not there."""
        self._next_look = trio.current_time() + LOOK_SECONDS
        subscriptions = list(self._subscriptions)
        topics = dict.fromkeys(each.topic for each in subscriptions)
        self._looked_at, *ends = await self._server.script(client, "look", keys_of(topics))
        tips = dict(zip(topics, ends, strict=True))
        for each in subscriptions:
            if not each.placed.is_set():
                each.id, each.tag = _parsed(tips[each.topic][0]), tips[each.topic][1]
                each.placed.set()
        return [each for each in subscriptions if each.tag != tips[each.topic][1]]

    async def _deliver(self, subscriptions: list[_Subscription], id: _Id, fields: Any) -> None:
        takers = []
        for each in subscriptions:
            if each.open and id > each.id:
                if fields[b"after"] == each.tag:
                    each.id, each.tag = id, fields[b"tag"]
                    takers.append(each)
                else:
                    self._lose(each)
        try:
            messages = takers[0].decode(fields[b"data"]) if takers else ()
        except ValueError:
            for each in takers:
                self._fail(each, f"{self._server} holds a message that no plane of this version sent.")
            return
        pacer = Pacer(pacing_clock())
        with trio.CancelScope(shield=True):  # a connection that fails now must not cut the entry short
            for message in messages:
                for each in takers:
                    if each.open:
                        each.listener.receive(message)
                if pacer.due():
                    await pacer.pause()

    def _lose(self, subscription: _Subscription) -> None:
        self._fail(
            subscription,
            f"Events of other planes may have been missed: {self._server} lost its data, or a plane was cut off from "
            "it or fell behind for too long. Subscribe again, and read history for the gap.",
        )

    def _fail(self, subscription: _Subscription, message: str) -> None:
        if subscription.open:
            self._remove(subscription)
            subscription.listener.fail(TransportError(message))

    def _remove(self, subscription: _Subscription) -> None:
        subscription.open = False
        self._subscriptions.pop(subscription, None)


def _parsed(id: Any) -> _Id:
    return tuple(map(int, id.split(b"-")))
