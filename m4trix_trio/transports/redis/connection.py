"""Connections to Redis, and the script that keeps its streams. No error holds the URL."""

import math
from collections.abc import Awaitable, Callable, Iterable
from importlib import resources
from typing import Any

import trio

from ...core.errors import TransportError
from ...extras import needs_extra
from ...observe.log import DEFAULT_LOGGER, Log
from .url import parse_url

with needs_extra("redis"):
    import coredis
    from coredis.exceptions import AuthorizationError
    from coredis.retry import NoRetryPolicy

Client = coredis.Redis[bytes]

#: The number is that of the format of keys and messages. Planes that differ in it do not hear each other.
PREFIX = "m4trix:1:"
SENDERS = f"{PREFIX}senders"
KEEP_SECONDS = 300
KEEP_BYTES = 64 * 1024 * 1024
COMMAND_SECONDS = 10
#: All that the transport needs of its Redis user, besides `+select` for a database other than 0.
ACL_RULES = (
    f"~{PREFIX}* +eval +time +get +set +del +expire +pexpire +hmget +hset +xadd +xread +xtrim "
    "+zadd +zcount +zrem +zremrangebyscore"
)

_SCRIPT = resources.files(__package__).joinpath("streams.lua").read_bytes()


class Server:
    def __init__(self, url: str) -> None:
        self._place, self._arguments = parse_url(url)
        #: The latest failure, until a batch is sent again.
        self.outage: TransportError | None = None

    def __str__(self) -> str:
        return f"Redis at {self._place}"

    async def use(self, work: Callable[[Client], Awaitable[object]]) -> TransportError | None:
        """Do some work on a new connection, and return its failure."""
        failure = None
        client = coredis.Redis(**self._arguments, retry_policy=NoRetryPolicy(), connect_timeout=COMMAND_SECONDS)
        try:
            with trio.fail_after(COMMAND_SECONDS) as connecting:
                async with client:
                    await _require_primary(client)
                    connecting.deadline = math.inf
                    await work(client)
        except* Exception as errors:
            # Cancelled while it connects, coredis raises an error of its own.
            cause = trio.TooSlowError() if connecting.cancel_called else errors
            failure = TransportError(f"{self} failed: {_explain(cause)}.")
        return failure

    async def keep_using(self, work: Callable[[Client], Awaitable[object]], done: Callable[[], bool]) -> None:
        """Begin the work again after each failure, until it returns or is `done`. An outage is logged once."""
        while not done() and (error := await self.use(work)):
            if not self.outage:
                Log(DEFAULT_LOGGER).warning(f"{error} Runs go on, out of other planes' reach until it is back.")
            self.outage = error
            await trio.sleep(0.1)

    async def script(self, client: Client, action: str, keys: list[str], *arguments: str | bytes | int) -> Any:
        with trio.fail_after(COMMAND_SECONDS):
            result = await client.eval(_SCRIPT, keys, [action, int(KEEP_SECONDS * 1000), KEEP_BYTES, *arguments])
        if action == "send":
            self.outage = None
        return result


def stream_key(topic: str) -> str:
    return f"{PREFIX}stream:{topic}"


def keys_of(topics: Iterable[str]) -> list[str]:
    return [key for topic in topics for key in (stream_key(topic), f"{PREFIX}tip:{topic}")]


async def _require_primary(client: Client) -> None:
    """A replica that allows writes would take every command, and keep the events from the primary's planes."""
    hello: Any = await client.hello()
    if hello[b"mode"] != b"standalone":
        raise TransportError(f"it runs in {hello[b'mode'].decode()} mode. Give the URL of a standalone primary")
    if hello[b"role"] != b"master":
        raise TransportError("it is a replica. Give the URL of its primary")


def _explain(error: BaseException) -> str:
    """The innermost cause, since coredis has the same words for every failure to connect."""
    if isinstance(error, trio.TooSlowError | TimeoutError):
        return f"it did not answer within {COMMAND_SECONDS} s"
    if inner := error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__:
        return _explain(inner)
    # Redis quotes the arguments of a command that it does not know, and those of HELLO hold the password.
    text = str(error).partition(", with args")[0].rstrip(".") or type(error).__name__
    if isinstance(error, AuthorizationError) or "user executing the script" in text or "ACL failure" in text:
        return f"{text}. Its ACL must grant this user: {ACL_RULES}"
    return text
