"""Serving the browser's client, `client.js`."""

import hashlib
from importlib.resources import files

from .exchange import Exchange

_SCRIPT = files(__package__).joinpath("client.js").read_bytes()
_ETAG = f'"{hashlib.sha256(_SCRIPT).hexdigest()[:16]}"'


async def send_client_script(exchange: Exchange) -> None:
    """A browser asks each time whether it has changed, so a page never has an older client than its server."""
    headers = {"etag": _ETAG, "cache-control": "no-cache"}
    if _ETAG in exchange.request.headers.get("if-none-match", ""):
        await exchange.respond(304, b"", headers)
    else:
        await exchange.respond(200, _SCRIPT, {**headers, "content-type": "text/javascript; charset=utf-8"})
