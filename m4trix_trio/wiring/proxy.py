"""Declarations that a channel is connected to the outside."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal

import attrs

from ..core import checks

#: Whether events come in through a proxy, go out through it, or both.
Direction = Literal["inbound", "outbound", "both"]

__all__ = ["Direction", "Proxy", "custom", "sse"]


@attrs.frozen
class Proxy:
    """A channel's link to the outside. The wiring check counts it as a reader, a source or both."""

    kind: str
    config: Mapping[str, Any] = attrs.field(hash=False, repr=False)
    direction: Direction


def sse() -> Proxy:
    """The channel may be streamed as Server-Sent Events."""
    return custom("sse")


def custom(kind: str, config: Mapping[str, Any] | None = None, direction: Direction = "outbound") -> Proxy:
    """The channel is bridged by code of your own, which finds its `config` here."""
    if not isinstance(config, Mapping | None):
        raise checks.refuse("A proxy's config", "a mapping", type(config))
    return Proxy(
        checks.label("A proxy's kind", kind),
        MappingProxyType(dict(config or {})),
        checks.choice("direction", direction, ("inbound", "outbound", "both")),
    )
