"""Which pages may use the app.

A browser sends its user's cookies with a request from any page, even the GET of an `<img>`. So a request that
comes from a browser must show that its page is ours or is allowed. Other clients have no page, and pass.
"""

import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.requests import Request

from m4trix_trio import ArgumentError

from .refusals import Refusal

#: Many scripts call themselves Mozilla, as PowerShell does. A browser also names its engine, or says nothing more.
_BROWSER = re.compile(r"Mozilla/[\d.]*$|Mozilla.*(Gecko|Trident|WebKit)")
_PREFETCH_HEADERS = "sec-purpose", "purpose", "x-purpose", "x-moz"


def refuse_prefetch(request: Request) -> None:
    """A browser may fetch a link that its user never follows. It throws a refusal away, and asks again if they do."""
    if any(request.headers.get(name, "").lower().startswith(("prefetch", "preview")) for name in _PREFETCH_HEADERS):
        raise Refusal(403, "prefetch_refused", {"cache-control": "no-store"})


def origin_of(url: str) -> str:
    try:
        parts = urlsplit(url.lower())
    except ValueError:
        return "null"
    return f"{parts.scheme}://{parts.netloc}" if parts.netloc else "null"


def _is_local(host: str) -> bool:
    try:
        return host == "localhost" or host.endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_proxied(request: Request, host: str) -> bool:
    """Whether a reverse proxy sent this request on. A page could add `X-Forwarded-For` itself, so that is not enough.

    A page cannot change `Host` or `Connection`. A browser that connects directly names the server's own port, unless
    a tunnel is in between, and always asks for keep-alive.
    """
    port, server_port = _port_in(host), (request.scope.get("server") or ["", None])[1]
    if (port or "80") == str(server_port):
        return False
    is_kept_alive = request.headers.get("connection", "").lower() == "keep-alive"
    return not is_kept_alive or (not port and "x-forwarded-for" in request.headers)


def _port_in(host: str) -> str:
    return host.rpartition("]")[2].partition(":")[2]


class Origins:
    def __init__(self, allowed: Iterable[str]) -> None:
        self._allowed = {each.lower().rstrip("/") for each in ([allowed] if isinstance(allowed, str) else allowed)}
        for origin in self._allowed - {"*"}:
            if origin != origin_of(origin) or origin == "null":
                raise ArgumentError(
                    f'allowed_origins takes origins such as "https://example.com", or "*", not {origin!r}.'
                )

    def check(self, request: Request) -> dict[str, str]:
        """Return the headers that let an allowed page read the response, or refuse the request."""
        headers = request.headers
        page = headers.get("origin") or headers.get("referer")
        origin = page and origin_of(page)
        if origin and (origin in self._allowed or "*" in self._allowed):
            named = origin in self._allowed
            return {
                "access-control-allow-origin": origin if named else "*",
                "access-control-expose-headers": "X-Context-Id, X-Run-Id",
                "vary": "Origin",
            } | ({"access-control-allow-credentials": "true"} if named else {})
        if not self._is_ours(request, origin):
            raise Refusal(403, "origin_not_allowed", message="This page's origin is not among allowed_origins.")
        return {}

    def _is_ours(self, request: Request, origin: str | None) -> bool:
        # A browser sends this header only over HTTPS or to localhost, and no page can change it.
        if (site := request.headers.get("sec-fetch-site")) is not None:
            return site in ("same-origin", "none")
        is_browser = _BROWSER.match(request.headers.get("user-agent", "")) is not None
        if origin is None:
            return not is_browser
        page_host, host = origin.partition("://")[2], request.headers.get("host", "").lower()
        if _is_proxied(request, host):
            # nginx's `$host` leaves the port out. Cookies go to every port of a host in any case.
            return bool(host) and host in (page_host, page_host.removesuffix(f":{_port_in(page_host)}"))
        # Another site can point its own name at 127.0.0.1, and so become the same origin as a local server.
        server = (request.scope.get("server") or [""])[0]
        is_rebound = is_browser and _is_local(server) and not _is_local(urlsplit(origin).hostname or "")
        return page_host == host and not is_rebound
