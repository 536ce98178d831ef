"""Channels and addresses as topics, and the life of the tasks that serve them."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

import msgspec
import trio

from ...core.envelope import new_id
from ...core.errors import TransportError
from ...core.hosting import require_trio
from ...core.scheduling import ungrouped
from ...observe.log import DEFAULT_LOGGER, Log
from ..interface import Listener, Message, Transport
from .connection import COMMAND_SECONDS, Client, Server
from .receiver import Receiver
from .sender import Sender

CLOSE_SECONDS = 2

_encode = msgspec.msgpack.Encoder().encode
_decode_messages = msgspec.msgpack.Decoder(list[Message]).decode
_decode_bytes = msgspec.msgpack.Decoder(list[bytes]).decode


class RedisTransport(Transport):
    needs_name = True

    def __init__(self, sender: Sender, receiver: Receiver) -> None:
        self._sender = sender
        self._receiver = receiver

    def publish(self, message: Message) -> None:
        data = _encode(message)
        for channel in message.event.channels:
            self._sender.send(self._topic(message.network, "channel", channel), data)

    def subscribe(self, network: str, channel: str, listener: Listener[Message]) -> AbstractAsyncContextManager[None]:
        return self._receiver.subscribe(self._topic(network, "channel", channel), _decode_messages, listener)

    def send(self, network: str, address: str, data: bytes) -> None:
        self._sender.send(self._topic(network, "address", address), _encode(data))

    def listen(self, network: str, address: str, listener: Listener[bytes]) -> AbstractAsyncContextManager[None]:
        return self._receiver.subscribe(self._topic(network, "address", address), _decode_bytes, listener)

    def _topic(self, network: str, kind: str, name: str) -> str:
        if self._receiver.closed:
            raise TransportError("The transport is closed. Open the plane inside its `async with` block.")
        return f"{len(network)}:{network}:{kind}:{name}"


async def _try_everything(server: Server, client: Client) -> None:
    """Send and read a message on a topic of its own, so that a Redis that cannot carry events is refused on opening."""
    sender, topic = Sender(server), f"probe:{new_id()}"
    sender.send(topic, _encode(b""))
    sender.close()
    with trio.fail_after(COMMAND_SECONDS):
        await sender.serve(client)
        await Receiver(server).try_commands(client, topic)


@asynccontextmanager
async def open_transport(url: str) -> AsyncIterator[Transport]:
    require_trio()
    server = Server(url)
    if error := await server.use(partial(_try_everything, server)):
        raise error
    transport = RedisTransport(sender := Sender(server), receiver := Receiver(server))
    life = trio.CancelScope(shield=True)  # a cancelled plane still has run ends to tell

    async def serve() -> None:
        with life:
            async with trio.open_nursery() as halves:
                halves.start_soon(server.keep_using, sender.serve, lambda: False)
                halves.start_soon(server.keep_using, receiver.serve, lambda: receiver.closed)

    with ungrouped:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve, name="m4trix redis")
            try:
                yield transport
            finally:
                sender.close()
                receiver.close()
                life.relative_deadline = CLOSE_SECONDS
    if not sender.done:
        Log(DEFAULT_LOGGER).warning(f"{server} did not take the last events, so other planes will miss them.")
