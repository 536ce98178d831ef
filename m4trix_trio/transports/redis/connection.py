"""Connections to Redis, and the script that keeps its streams. No error holds the URL."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

import trio

from ...core.errors import ArgumentError, TransportError
from ...extras import needs_extra
from ...observe.log import DEFAULT_LOGGER, Log

with needs_extra("redis"):
    import coredis
    from coredis.retry import NoRetryPolicy

Client = coredis.Redis[bytes]

#: The number is that of the format of keys and messages. Planes that differ in it do not hear each other.
PREFIX = "m4trix:1:"
SENDERS = f"{PREFIX}senders"
KEEP_SECONDS = 300
KEEP_BYTES = 64 * 1024 * 1024
COMMAND_SECONDS = 10

_SCRIPT = resources.files(__package__).joinpath("streams.lua").read_bytes()


class Server:
    def __init__(self, url: str) -> None:
        self._url = url
        self._place = _place_of(url)
        self._down = False

    def __str__(self) -> str:
        return f"Redis at {self._place}"

    async def use(self, work: Callable[[Client], Awaitable[object]]) -> TransportError | None:
        """Do some work on a new connection, and return its failure."""
        failure = None
        try:
            client = coredis.Redis.from_url(self._url, retry_policy=NoRetryPolicy(), connect_timeout=COMMAND_SECONDS)
            async with client:
                await work(client)
        except* Exception as errors:
            error: Exception = errors
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            failure = TransportError(f"{self} failed: {str(error) or type(error).__name__}")
        return failure

    async def keep_using(self, work: Callable[[Client], Awaitable[object]], done: Callable[[], bool]) -> None:
        """Begin the work again after each failure, until it returns or is `done`. An outage is logged once."""
        while not done() and (error := await self.use(work)):
            if not self._down:
                Log(DEFAULT_LOGGER).warning(f"{error}. Runs go on, out of other planes' reach until it is back.")
            self._down = True
            await trio.sleep(0.1)

    async def script(self, client: Client, action: str, keys: list[str], *arguments: str | bytes | int) -> Any:
        with trio.fail_after(COMMAND_SECONDS):
            result = await client.eval(_SCRIPT, keys, [action, int(KEEP_SECONDS * 1000), KEEP_BYTES, *arguments])
        self._down &= action != "send"
        return result


def stream_key(topic: str) -> str:
    return f"{PREFIX}stream:{topic}"


def keys_of(topics: Iterable[str]) -> list[str]:
    return [key for topic in topics for key in (stream_key(topic), f"{PREFIX}tip:{topic}")]


def _place_of(url: str) -> str:
    """A password with a bare "/", "?" or "#" would spill into the other parts, which errors do quote."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("redis", "rediss", "unix") and "@" not in parts.path + parts.query + parts.fragment:
            return f"{parts.hostname}:{parts.port or 6379}" if parts.hostname else parts.path
    raise ArgumentError(
        'That is no Redis URL. Write redis://:password@host:port, with any "@", "/", "?" or "#" in the password '
        "percent-encoded."
    )
