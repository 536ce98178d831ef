"""A fold's state, stored as an event."""

import math
from typing import Any

import msgspec

from ..core.codec import to_json
from ..core.envelope import Envelope, StoredEvent
from ..core.errors import EventValidationError, FoldCompactionError
from ..stores.forks import CHECKPOINT_PREFIX as PREFIX
from .fold import Fold


class Checkpoint(msgspec.Struct):
    """`through` is the cursor of the read that `state` was made from."""

    fold: str
    version: int
    through: str
    state: msgspec.Raw


def is_fold_checkpoint(event: StoredEvent | Envelope[Any]) -> bool:
    """Whether an event of history is a fold's checkpoint, which no agent emitted and no reader gets."""
    return event.name.startswith(PREFIX)


def checkpoint_name(fold: Fold[Any]) -> str:
    return f"{PREFIX}{fold.name}@{fold.version}"


def encode_checkpoint(fold: Fold[Any], through: str, state: object) -> bytes:
    try:
        data = fold.codec.encode(state, math.inf)[1]
    except EventValidationError as error:
        message = f'The compacted state of fold "{fold.name}" cannot be stored, at {error.issues[0]}.'
        raise FoldCompactionError(message, fold=fold.name, reason="invalid-state") from error
    return to_json(Checkpoint(fold.name, fold.version, through, msgspec.Raw(data)))


def decode_checkpoint(fold: Fold[Any], event: StoredEvent) -> tuple[str, Any] | None:
    """Its cursor and state, or None if it is not one that this fold can restore."""
    try:
        checkpoint = msgspec.json.decode(event.data, type=Checkpoint)
        if (checkpoint.fold, checkpoint.version) == (fold.name, fold.version):
            return checkpoint.through, fold.codec.decode(bytes(checkpoint.state))
    except (msgspec.DecodeError, EventValidationError):
        pass
    return None
