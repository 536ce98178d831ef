"""Reading every subscribed topic with one blocking command.

A subscription stands at an entry, and takes only the entry that names that one as its predecessor. Any other, or a
tip that has moved on with nothing there to read, means that something was lost.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import trio

from ...core.errors import TransportError
from ...core.scheduling import Pacer, pacing_clock
from ..interface import Listener
from .connection import COMMAND_SECONDS, Client, Server, keys_of, stream_key

LOOK_SECONDS = 1
SUBSCRIBE_SECONDS = 5
_ENTRIES_AT_ONCE = 16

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
        self._waiting = trio.CancelScope()

    @asynccontextmanager
    async def subscribe(
        self, topic: str, decode: Callable[[bytes], Sequence[Any]], listener: Listener[Any]
    ) -> AsyncIterator[None]:
        """`decode` makes the messages of an entry."""
        self._subscriptions[subscription := _Subscription(topic, decode, listener)] = None
        self._next_look = 0
        self._waiting.cancel()
        try:
            with trio.move_on_after(SUBSCRIBE_SECONDS):
                await subscription.placed.wait()
            if not subscription.placed.is_set():
                raise TransportError(f"{self._server} cannot be reached, so other planes cannot be heard. Try again.")
            yield
        finally:
            self._remove(subscription)

    def close(self) -> None:
        for subscription in list(self._subscriptions):
            self._fail(subscription, "The transport was closed. Open the plane inside its `async with` block.")

    async def serve(self, client: Client) -> None:
        self._next_look = 0
        while True:
            self._waiting = trio.CancelScope()
            behind = await self._look(client) if trio.current_time() >= self._next_look else []
            topics: dict[str, list[_Subscription]] = {}
            for subscription in self._subscriptions:
                if subscription.placed.is_set():
                    topics.setdefault(stream_key(subscription.topic), []).append(subscription)
            after = {key: "{}-{}".format(*min(each.id for each in some)) for key, some in topics.items()}
            with self._waiting, trio.fail_after(COMMAND_SECONDS if after else float("inf")):
                if not after:
                    await trio.sleep_forever()
                found = await client.xread(after, _ENTRIES_AT_ONCE, None if behind else LOOK_SECONDS * 1000) or {}
            if self._waiting.cancelled_caught:
                continue
            for subscription in behind:
                if stream_key(subscription.topic).encode() not in found:
                    self._lose(subscription)
            for key, entries in found.items():
                for entry in entries:
                    await self._deliver(topics[key.decode()], _parsed(entry.identifier), entry.field_values)

    async def _look(self, client: Client) -> list[_Subscription]:
        """Place new subscriptions at their topics' tips, and return the others that are not there."""
        self._next_look = trio.current_time() + LOOK_SECONDS
        subscriptions = list(self._subscriptions)
        topics = dict.fromkeys(each.topic for each in subscriptions)
        tips = dict(zip(topics, await self._server.script(client, "look", keys_of(topics)), strict=True))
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
