"""Sending to Redis, one numbered batch at a time.

A batch is repeated, unchanged, until Redis acknowledges it, and Redis takes each number once. When messages are lost,
because too many were waiting or because Redis forgot them, the next batch breaks the chains of their topics.
"""

from collections import OrderedDict, deque

import msgspec
import trio

from ...core.envelope import new_id
from ...core.scheduling import Alarm
from . import connection
from .connection import PREFIX, SENDERS, Client, Server, keys_of

BATCH_BYTES = 128 * 1024
MAX_WAITING_BYTES = 128 * 1024 * 1024
#: An empty batch this often shows whether Redis still has the last one.
CHECK_SECONDS = 2

_ALWAYS = 2**53


class Sender:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._id = new_id()
        self._waiting: deque[tuple[str, bytes]] = deque()
        self._waiting_bytes = 0
        self._more = Alarm()
        self._closed = False
        self._number = 0
        #: The batch that is not acknowledged yet: for each topic, its data, and the epoch up to which it has a loss.
        self._batch: dict[str, tuple[bytes, int]] | None = None
        self._lost: set[str] = set()
        #: Redis's time at the last acknowledgement, and at the last one for each recent topic.
        self._acknowledged = 0
        self._written: OrderedDict[str, int] = OrderedDict()

    @property
    def done(self) -> bool:
        return not (self._waiting or self._batch or self._lost)

    def send(self, topic: str, data: bytes) -> None:
        if self._waiting_bytes > MAX_WAITING_BYTES:
            self._lost.update(topic for topic, _ in self._waiting)
            self._waiting.clear()
            self._waiting_bytes = 0
        self._waiting.append((topic, data))
        self._waiting_bytes += len(data)
        self._more.ring()

    def close(self) -> None:
        """`serve` returns once everything is sent, and it has signed off."""
        self._closed = True
        self._more.ring()

    async def serve(self, client: Client) -> None:
        while not (self._closed and self.done):
            if self._batch is None:
                self._batch = self._next_batch()
            await self._send_batch(client, self._batch)
            self._batch = None
            if self.done and not self._closed:
                with trio.move_on_after(CHECK_SECONDS):
                    await self._more.wait()
        await client.zrem(SENDERS, [self._id])

    def _next_batch(self) -> dict[str, tuple[bytes, int]]:
        self._number += 1
        messages: dict[str, list[msgspec.Raw]] = {}
        size = 0
        while self._waiting and size < BATCH_BYTES:
            topic, data = self._waiting.popleft()
            messages.setdefault(topic, []).append(msgspec.Raw(data))
            size += len(data)
        self._waiting_bytes -= size
        lost, self._lost = self._lost, set()
        return dict.fromkeys(lost, (b"", _ALWAYS)) | {
            topic: (msgspec.msgpack.encode(some), _ALWAYS * (topic in lost)) for topic, some in messages.items()
        }

    async def _send_batch(self, client: Client, batch: dict[str, tuple[bytes, int]]) -> None:
        async def attempt(knows_of_loss: bool) -> int:
            keys, parts = (
                [*keys_of(batch), SENDERS, f"{PREFIX}sender:{self._id}"],
                (x for pair in batch.values() for x in pair),
            )
            return int(
                await self._server.script(client, "send", keys, self._id, self._number, int(knows_of_loss), *parts)
            )

        if not (now := await attempt(False)):
            for topic in self._written:  # a stream that began after the last acknowledgement has lost nothing
                data, lost_until = batch.get(topic, (b"", 0))
                batch[topic] = data, max(lost_until, self._acknowledged)
            now = await attempt(True)
        self._acknowledged = now
        for topic in batch:
            self._written[topic] = now
            self._written.move_to_end(topic)
        while self._written and next(iter(self._written.values())) < now - connection.KEEP_SECONDS * 1000:
            self._written.popitem(last=False)
