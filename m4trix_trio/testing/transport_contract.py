"""The transport contract. Each case uses a fresh network name, so one server can serve them all."""

import math
from typing import Any

import trio

from ..core.envelope import new_id
from ..transports import Message, Relay, Transport
from .contract import AWKWARD_PAYLOAD, Case, Opener, expect, new_event, run_contract

#: The cases of the transport contract, each an async function of a transport.
TRANSPORT_CONTRACT: list[Case[Transport]] = []

_LAST = "last"
_PATIENCE_SECONDS = 5


def run_transport_contract(open_transport: Opener[Transport]) -> None:
    """Run every case, each in its own `trio.run`, and raise one `AssertionError` that lists the failures.

    `open_transport` returns a transport, or an async context manager that gives one.
    """
    run_contract(TRANSPORT_CONTRACT, open_transport)


def _case(case: Case[Transport]) -> Case[Transport]:
    TRANSPORT_CONTRACT.append(case)
    return case


class _Inbox:
    def __init__(self) -> None:
        self._send, self._receive = trio.open_memory_channel[Any](math.inf)

    def receive(self, message: object) -> None:
        self._send.send_nowait(message)

    def fail(self, error: Exception) -> None:
        self._send.send_nowait(error)

    @property
    def unread(self) -> int:
        return self._send.statistics().current_buffer_used

    async def next(self) -> Any:
        with trio.move_on_after(_PATIENCE_SECONDS):
            if isinstance(message := await self._receive.receive(), Exception):
                raise message
            return message
        raise AssertionError("a message never arrived")

    async def payloads(self) -> list[object]:
        """All up to the marker, whose arrival shows that nothing else is on its way."""
        payloads = []
        while (payload := (await self.next()).event.payload) != _LAST:
            payloads.append(payload)
        return payloads


def _publish(transport: Transport, network: str, channels: str, *payloads: object) -> None:
    for payload in payloads:
        transport.publish(Message(network, "sender", new_event(payload=payload, channels=channels)))


@_case
async def a_message_arrives_as_it_was_sent(transport: Transport) -> None:
    sent, inbox = Message(new_id(), "sender", new_event(payload=AWKWARD_PAYLOAD, channels="ab")), _Inbox()
    async with transport.subscribe(sent.network, "a", inbox):
        transport.publish(sent)
        expect(await inbox.next(), sent, "the message")


@_case
async def each_subscriber_gets_a_burst_once_and_in_order(transport: Transport) -> None:
    network, first, second = new_id(), _Inbox(), _Inbox()
    async with transport.subscribe(network, "a", first), transport.subscribe(network, "a", second):
        _publish(transport, network, "a", *range(2000), _LAST)
        expect([await first.payloads(), await second.payloads()], [list(range(2000))] * 2, "the payloads")


@_case
async def a_message_reaches_each_of_its_channels_and_no_other(transport: Transport) -> None:
    network, a, b = new_id(), _Inbox(), _Inbox()
    async with transport.subscribe(network, "a", a), transport.subscribe(network, "b", b):
        for position, channels in enumerate(["a", "ab", "b", "c", ""]):
            _publish(transport, network, channels, position)
        _publish(transport, network, "ab", _LAST)
        expect([await a.payloads(), await b.payloads()], [[0, 1], [1, 2]], "the payloads")


@_case
async def networks_do_not_hear_each_other(transport: Transport) -> None:
    network, inbox = new_id(), _Inbox()
    async with transport.subscribe(network, "a", inbox):
        _publish(transport, new_id(), "a", 0)
        _publish(transport, network, "a", 1, _LAST)
        expect(await inbox.payloads(), [1], "the payloads")


@_case
async def a_subscription_gets_only_what_is_published_while_it_is_open(transport: Transport) -> None:
    network, steady, brief = new_id(), _Inbox(), _Inbox()
    async with transport.subscribe(network, "a", steady):
        _publish(transport, network, "a", 0, _LAST)
        await steady.payloads()
        async with transport.subscribe(network, "a", brief):
            _publish(transport, network, "a", 1, _LAST)
            expect(await brief.payloads(), [1], "the brief subscription")
        _publish(transport, network, "a", 2, _LAST)
        expect([await steady.payloads(), await steady.payloads()], [[1], [2]], "the steady subscription")
        expect(brief.unread, 0, "the messages after leaving")


@_case
async def a_relay_passes_on_to_those_at_the_address_once_and_in_order(transport: Transport) -> None:
    if not isinstance(transport, Relay):
        return
    network, here, there, channel = new_id(), _Inbox(), _Inbox(), _Inbox()
    sent = [b"", b"\x00\xff", *(b"%d" % n for n in range(500))]
    async with (
        transport.listen(network, "a", here),
        transport.listen(network, "b", there),
        transport.subscribe(network, "a", channel),
    ):
        transport.send(new_id(), "a", b"of another network")
        for data in sent:
            transport.send(network, "a", data)
        expect([await here.next() for _ in sent], sent, "the data")
        expect([there.unread, channel.unread], [0, 0], "the data elsewhere")


@_case
async def an_error_in_the_block_comes_out_as_itself(transport: Transport) -> None:
    error, raised = KeyError("from the block"), None
    try:
        async with transport.subscribe(new_id(), "a", _Inbox()):
            raise error
    except Exception as caught:
        raised = caught
    expect(raised, error, "the error")
