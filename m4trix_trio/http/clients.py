"""Telling anonymous clients apart, for the limit on each user.

A public address is one client. Any other address is most likely a proxy's, which all clients share, so it tells
nothing. Headers such as `X-Forwarded-For` are never read here, since a client can write them: the ASGI server puts the
forwarded address in the scope if it trusts the proxy.
"""

import ipaddress
from functools import lru_cache

from starlette.requests import Request


def client_of(request: Request) -> str | None:
    peer = request.scope.get("client")
    return _public_network(peer[0]) if peer else None


@lru_cache(maxsize=4096)
def _public_network(host: str) -> str | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    if not address.is_global:
        return None
    return address.packed[:8].hex()  # one IPv6 subscriber has a whole /64
