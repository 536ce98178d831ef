"""Opening the Redis transport. Its driver is imported only then."""

from contextlib import AbstractAsyncContextManager

from ..core import checks
from .interface import Transport


def open_redis_transport(url: str) -> AbstractAsyncContextManager[Transport]:
    """Join the planes of all servers that use this Redis. It needs the `redis` extra.

    It raises `TransportError` with the cause if Redis cannot carry events now: it is out of reach, is a cluster or a
    replica, or its ACL forbids the transport's keys or commands. After that it reconnects by itself.
    """
    from .redis.transport import open_transport

    if not isinstance(url, str):
        raise checks.refuse("url", "a string", type(url))
    return open_transport(url)
