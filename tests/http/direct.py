"""Requests made straight to the ASGI app, so that no server or client mends or refuses them first."""

import json
from typing import NamedTuple

import trio

from m4trix_trio import AgentNetwork, proxy
from m4trix_trio.wiring.check import WARNING_CODES
from tests.http.kit import frames
from tests.kit import Answer, Bag, Done, Note, Start, Token, Work, on

#: The errors of `docs/http.md` that a request's own form can cause.
REFUSALS = {
    400: {"invalid_request"},
    403: {"origin_not_allowed"},
    404: {"not_found", "context_not_found", "run_not_found"},
    405: {"method_not_allowed"},
    409: {"run_ended"},
    413: {"payload_too_large"},
}


@on(Start, Bag, Answer)
async def closer(ctx):
    ctx.emit(Note(1))
    ctx.emit(Token())
    ctx.emit(Note(2))
    ctx.emit(Done())


def closing(**options):
    """A run that begins with Work stays open until it is given an Answer or a Bag."""

    def wire(net):
        net.register_agent(closer).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))
        net.register_agent(on(Work)(ignore)).subscribe("main")
        net.ends_on(Done)

    async def ignore(ctx): ...

    return AgentNetwork.setup(wire, ignore_warnings=WARNING_CODES, **options)


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return [
            json.loads(frame["data"])
            for frame in frames(self.body.decode().replace(": ping\n\n", ""))
            if "data" in frame
        ]

    def is_refusal(self, *statuses):
        return self.status in (statuses or REFUSALS) and self.json["error"] in REFUSALS[self.status]


async def call(app, body=b"", *, method="POST", path="/", query=b"", headers=(), patience=30, send=None, **scope):
    """`body` is bytes, or an iterable of chunks. Header values are bytes. `send` is awaited with each message."""
    scope = {"type": "http", "method": method, "path": path, "query_string": query, "server": ("127.0.0.1", 80)} | scope
    scope["headers"] = [(name.encode(), value) for name, value in dict(headers).items()]
    chunks, sent = [body] if isinstance(body, bytes) else body, []

    def messages():
        for chunk in chunks:
            yield {"type": "http.request", "body": chunk, "more_body": True}
        yield {"type": "http.request"}

    async def receive():
        await trio.lowlevel.checkpoint()
        return next(incoming, None) or await trio.sleep_forever()

    async def record(message):
        sent.append(message)
        if send is not None:
            await send(message)

    incoming = messages()
    with trio.fail_after(patience):
        await app(scope, receive, record)
    start, *rest = sent
    assert not rest[-1]["more_body"]
    given = {name.decode(): value.decode("latin-1") for name, value in start["headers"]}
    return Response(start["status"], given, b"".join(each["body"] for each in rest))
