"""What a store keeps about each run, beside its events."""

from typing import Literal

import msgspec

from ..core.lifecycle import FailureKind
from ..core.usage import Usage

RunStatus = Literal["running", "waiting", "completed", "failed", "cancelled"]


class RunSummary(msgspec.Struct, frozen=True, gc=False):
    """What a run says of itself. The store adds its ids and times."""

    status: RunStatus
    kind: FailureKind | None = None
    parent_id: str | None = None
    usage: Usage | None = None
    own_usage: Usage | None = None
    #: The private cause of a failure, with its traceback.
    error: str | None = None
