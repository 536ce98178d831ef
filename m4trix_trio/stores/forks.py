"""What becomes of a context's events when they are copied into a fork."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from ..core.codec import to_json
from ..core.envelope import Meta, StoredEvent, place_of, token_of
from ..core.events import spec_of
from ..core.lifecycle import RUN_END_NAMES, RunCancelled

CHECKPOINT_PREFIX = "m4trix:fold.checkpoint:"


class ForkCopier:
    """For a store's `fork_context`: give `copy` each event in order, and store what it returns, and then `ends()`.

    `move_cursor` turns a cursor of the source into the fork's cursor at the same event, and returns any other as it is.
    """

    def __init__(self, context_id: str, move_cursor: Callable[[str], str]) -> None:
        self._context_id = context_id
        self._move_cursor = move_cursor
        #: The last event so far of each run that has not ended.
        self._unfinished: dict[str, StoredEvent] = {}
        #: A run's end goes to every channel, and these are all that the history shows.
        self._channels: dict[str, None] = {}

    def copy(self, event: StoredEvent) -> StoredEvent:
        """The event with the fork's context id. A fold's checkpoint also gets the fork's cursor."""
        data = self._moved_checkpoint(event.data) if event.name.startswith(CHECKPOINT_PREFIX) else event.data
        stamp = msgspec.structs.replace(event.stamp, context_id=self._context_id)
        copy = msgspec.structs.replace(event, data=data, stamp=stamp)
        self._channels.update(dict.fromkeys(event.channels))
        if event.name in RUN_END_NAMES:
            self._unfinished.pop(stamp.run_id, None)
        elif token_of(event.event_id) and place_of(event.event_id):  # else no plane wrote it
            self._unfinished[stamp.run_id] = copy
        return copy

    def ends(self) -> list[StoredEvent]:
        """An end for each run that the fork cuts short. Nothing will go on with it there, so it is cancelled."""
        name, data, ends = spec_of(RunCancelled).name, to_json(RunCancelled("forked")), []
        for last in self._unfinished.values():
            old, event_id = last.meta, f"{token_of(last.event_id)}-{place_of(last.event_id) + 1}"
            meta = Meta(old.run_id, self._context_id, event_id, old.ts, 0, principal_id=old.principal_id)
            ends.append(StoredEvent(name, data, tuple(self._channels), meta))
        return ends

    def _moved_checkpoint(self, data: bytes) -> bytes:
        with suppress(msgspec.DecodeError, KeyError):  # a fold passes over a checkpoint that it cannot read
            fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
            cursor = self._move_cursor(msgspec.json.decode(fields["through"], type=str))
            return to_json({**fields, "through": cursor})
        return data


def between_generations(source: str, fork: str) -> Callable[[str], str]:
    """`move_cursor` for our stores, in which a copy has the position of its original."""
    return lambda cursor: fork + cursor.removeprefix(source) if cursor.startswith(f"{source}:") else cursor
