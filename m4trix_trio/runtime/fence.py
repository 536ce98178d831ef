"""A session's hold on the end of its context.

Every append names the end that the session last knew, and the store checks it in the same transaction. A write
keeps the lock over all its attempts, so the end stays that of the last acknowledged batch. After a write that
failed for good the true end is unknown, so the fence stays broken.
"""

import trio

from ..core.errors import FencedError
from ..stores import StoreKey


class Fence:
    def __init__(self, key: StoreKey, head: str | None) -> None:
        self.key = key
        self.head = head
        self.lock = trio.StrictFIFOLock()
        self.broken = False

    def refusal(self) -> FencedError:
        return FencedError(
            f"This session of context {self.key.context_id!r} was fenced or lost a write, and writes no more. "
            "Open the session again."
        )
