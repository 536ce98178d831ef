"""Reading a Redis URL. Whatever would be ignored is refused, and no error quotes the URL, which may hold a password."""

import ssl
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from ...core.errors import ArgumentError

_OPTIONS = "db", "username", "password", "client_name"
_TLS_OPTIONS = "ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_check_hostname", "ssl_cert_reqs"


def parse_url(url: str) -> tuple[str, dict[str, Any]]:
    """Return the server's address, which is safe to show, and the arguments of `coredis.Redis`."""
    parts, port = _split(url)
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    if not query.keys() <= {*_OPTIONS, *(_TLS_OPTIONS if parts.scheme == "rediss" else ())}:
        raise ArgumentError(
            f"The Redis URL has an option that does not apply. The options are {', '.join(_OPTIONS)}. "
            f"For TLS, begin the URL with rediss://, which also takes {', '.join(_TLS_OPTIONS)}."
        )
    database = query.get("db") or ("" if parts.scheme == "unix" else parts.path.strip("/")) or "0"
    if not database.isdecimal():
        raise ArgumentError("The Redis URL's database is not a number. Write it as in redis://host:6379/1.")
    arguments: dict[str, Any] = {
        "db": int(database),
        "username": unquote(parts.username or "") or query.get("username"),
        "password": unquote(parts.password or "") or query.get("password"),
        "client_name": query.get("client_name"),
    }
    if parts.scheme == "unix":
        return parts.path, {**arguments, "unix_socket_path": unquote(parts.path)}
    if parts.scheme == "rediss":
        arguments["ssl_context"] = _tls_context(query)
    return f"{parts.hostname}:{port}", {**arguments, "host": parts.hostname, "port": port}


def _split(url: str) -> tuple[SplitResult, int]:
    """A password with a bare "/", "?" or "#" would spill into the other parts, which errors do quote."""
    try:
        parts = urlsplit(url)
        has_address = parts.path and not parts.hostname if parts.scheme == "unix" else parts.hostname
        spills = "@" in parts.path + parts.query or "#" in url
        if parts.scheme in ("redis", "rediss", "unix") and has_address and not spills:
            return parts, parts.port or 6379
    except ValueError:
        pass  # its text may quote the password
    raise ArgumentError(
        "That is no Redis URL. Write redis://:password@host:port, with the password percent-encoded, as by "
        'urllib.parse.quote(password, safe="").'
    )


def _tls_context(query: dict[str, str]) -> ssl.SSLContext:
    """It checks the server's certificate and host name, unless the URL says not to."""
    verifies = _choice(query, "ssl_cert_reqs", yes="required", no="none")
    context = ssl.create_default_context()
    context.check_hostname = _choice(query, "ssl_check_hostname", yes="true", no="false") and verifies
    context.verify_mode = ssl.CERT_REQUIRED if verifies else ssl.CERT_NONE
    try:
        files = "ssl_ca_certs"
        if (authorities := query.get("ssl_ca_certs")) is not None:
            context.load_verify_locations(**{"capath" if Path(authorities).is_dir() else "cafile": authorities})
        files = "ssl_certfile and ssl_keyfile"
        if "ssl_certfile" in query or "ssl_keyfile" in query:
            # With no password at all, OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(query.get("ssl_certfile", ""), query.get("ssl_keyfile"), password="")
    except OSError as error:
        raise ArgumentError(
            f"The Redis URL's {files} could not be loaded: {error}. Give the path of an unencrypted PEM file."
        ) from None
    return context


def _choice(query: dict[str, str], name: str, *, yes: str, no: str) -> bool:
    if (value := query.get(name, yes).lower()) not in (yes, no):
        raise ArgumentError(f'The Redis URL\'s {name} must be "{yes}" or "{no}".')
    return value == yes
