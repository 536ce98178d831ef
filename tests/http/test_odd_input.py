"""Input at the edge of what a header, a body or a bridge's message can hold."""

import math
import sys
from decimal import Decimal

import msgspec
import pytest

from m4trix_trio import EventValidationError, Principal, event
from m4trix_trio.http import expose
from tests.http.direct import call, closing
from tests.http.kit import by_header
from tests.kit import Bag, Start, Work, names, stored


@event("price")
class Price(msgspec.Struct, frozen=True):
    amount: Decimal


async def resume(context_id, as_sent, how):
    """Resume a run of this context after its start event, with the context's id in these bytes."""
    app = expose(closing(), channel="client", trigger_events=[Start], auth=by_header)
    async with app.open() as plane:
        outcome = await plane.execute(Start(), context_id=context_id, run_id="run", principal=Principal("ada"))
        id, headers = b"%s/run/%s" % (as_sent, outcome.event.meta.causation_id.encode()), {"authorization": b"ada"}
        if how == "header":
            return await call(app, headers={**headers, "last-event-id": id})
        return await call(app, headers=headers, query=b"lastEventId=" + id)


@pytest.mark.parametrize("how", ["header", "query"])
async def test_a_last_event_id_is_read_as_utf_8_like_the_other_ids(how):
    assert (await resume("é", "é".encode(), how)).status == 200
    assert (await resume("Ã©", "é".encode(), how)).is_refusal(404)


async def test_a_last_event_id_that_is_not_utf_8_is_not_mended_into_another_id():
    assert (await resume("\ufffd", b"%ff", "query")).is_refusal(404)


async def test_deep_json_is_invalid_even_if_on_request_makes_it_too_deep_to_encode():
    def wrapped(request, data):
        for _ in range(100 * sys.getrecursionlimit() * bool(data)):
            data = [data]
        return {"value": data}

    app = expose(closing(), channel="client", trigger_events=[Bag], on_request=wrapped)
    async with app.open():
        assert (await call(app, b"[]")).status == 200
        assert (await call(app, b"[[]]")).is_refusal(400)


@pytest.mark.parametrize(
    ("message", "path"),
    [
        ({"payload": object()}, "$.payload"),
        ({"payload": "\ud800"}, "$.payload"),
        ({"payload": '{"value": 1}'}, "$.payload"),
        ({"payload": {"value": math.nan}}, "$.payload.value"),
        ({"payload": {"value": {1: 2}}}, "$.payload.value"),
        ({"correlationId": ""}, "$.correlationId"),
        ({"correlationId": "x" * 1025}, "$.correlationId"),
    ],
)
async def test_a_bridge_refuses_a_message_that_it_cannot_publish_as_it_is(message, path):
    async with closing().run() as plane:
        run = await plane.start(Work())
        with pytest.raises(EventValidationError) as refusal:
            await plane.bridge("client", inbound_events=[Bag]).publish(run, {"name": "bag", **message})
        assert (refusal.value.issues[0].path, names(await stored(plane, run))) == (path, ["work"])
        run.cancel()


async def test_a_named_payload_keeps_every_digit_of_a_decimal():
    async with closing().run() as plane:
        bridge = plane.bridge("client", trigger_events=[Price, Start])
        price = bridge.decode_trigger('{"name": "price", "payload": {"amount": 0.12345678901234567890123}}')
    assert price == Price(Decimal("0.12345678901234567890123"))
