"""What `ends_on` declares."""

from collections.abc import Callable
from typing import Any

import msgspec

from .envelope import Envelope
from .events import EventSpec


class TerminalEvent(msgspec.Struct, frozen=True):
    """An event that completes a run, if `when` accepts its envelope."""

    spec: EventSpec
    when: Callable[[Envelope[Any]], object] | None

    @property
    def event_type(self) -> type:
        """The event's class."""
        return self.spec.type
