"""A run as the store has it, made ready to go on in this plane's network, or refused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from ...core.codec import canonical_json
from ...core.envelope import Envelope, Meta, StoredEvent, now_ms, place_of, token_of
from ...core.errors import M4trixError
from ...core.events import RESERVED_PREFIX
from ...core.lifecycle import RunEnd
from ...core.principal import Principal
from ...folds.checkpoints import is_fold_checkpoint
from ...stores import StoreKey
from ...stores.ledger import Record
from ...wiring.routes import Routes
from ...wiring.setup import Binding
from . import records
from .records import PLACES_PER_OWNER, Charter, Hearing, Progress
from .rerun import Overheard, Rerun


class MisfitError(M4trixError):
    """Says why this network cannot go on with a run."""


def check_wiring(described: msgspec.Raw, present: dict[str, Hearing]) -> None:
    """Agents may have been added, and may hear more. Whatever was heard must still be."""
    for id, before in msgspec.json.decode(described, type=dict[str, Hearing]).items():
        if (now := present.get(id)) is None:
            raise MisfitError(f'this network has no agent "{id}"')
        if lost := set(before.channels) - set(now.channels):
            raise MisfitError(f'agent "{id}" no longer subscribes to "{min(lost)}"')
        if now.events and (lost := set(before.events or ["every event"]) - set(now.events)):
            raise MisfitError(f'agent "{id}" no longer listens to "{min(lost)}"')


class TakenRun:
    def __init__(self, record: Record, history: Sequence[bytes | str]) -> None:
        self.record = record
        self.charter = msgspec.json.decode(record.charter, type=Charter)
        self.progress = msgspec.json.decode(record.progress, type=Progress)
        self.events = [_in_parts(StoredEvent.from_json(event)) for event in history]
        self.limits = records.read_limits(self.charter.limits)
        #: Where this owner's places begin.
        self.base = record.claim[1] * PLACES_PER_OWNER
        id = self.events[0].stamp.principal_id
        self.principal = None if id is None else Principal(id, msgspec.json.decode(self.charter.claims))
        self.children: dict[tuple[StoreKey, str], TakenRun] = {}
        self.queues: dict[Binding, list[Envelope[Any]]] = {}
        self.reruns: dict[tuple[str, int], Rerun] = {}
        self.terminal: Envelope[Any] | None = None

    @property
    def counted(self) -> int:
        return sum(not event.name.startswith(RESERVED_PREFIX) for event in self.events)

    def ending(self, routes: Routes) -> RunEnd | None:
        if self.progress.ending is None:
            return None
        name, data = self.progress.ending
        payload: RunEnd = routes.specs[name].decode(bytes(data))
        return payload

    def end_event(self, name: str, data: bytes, channels: tuple[str, ...]) -> StoredEvent:
        first, id = self.events[0].stamp, f"{self.record.claim[0]}-{self.base + 1}"
        return StoredEvent(
            name, data, channels, Meta(first.run_id, first.context_id, id, now_ms(), 0, principal_id=first.principal_id)
        )

    def family(self) -> Iterator[TakenRun]:
        pending = [self]
        while pending:
            yield (run := pending.pop())
            pending += run.children.values()

    def fit(self, routes: Routes) -> None:
        """Work out what each agent has still to do."""
        progress, envelopes = self.progress, []
        for event in self.events:
            if is_fold_checkpoint(event):
                continue
            try:
                envelopes.append(envelope := routes.decode(event))
                is_published = event.channels and not event.name.startswith(RESERVED_PREFIX)
                listeners = routes.named(event.name, event.channels).listeners if is_published else ()
            except M4trixError as error:  # its text may quote the payload, and so stays with the cause
                raise MisfitError(f'its stored "{event.name}" no longer fits its class or its channels') from error
            for binding in listeners:
                if event.seq > progress.done.get(binding.agent.id, 0):
                    self.queues.setdefault(binding, []).append(envelope)
        if (ending := self.ending(routes)) is not None:
            self.queues.clear()
            self.terminal = envelopes[-1] if getattr(ending, "event", None) == envelopes[-1].name else None
        if self.queues:
            progress.strikes += self.record.deaths > progress.deaths
            self._prepare_reruns(envelopes)
        progress.deaths = self.record.deaths

    def _prepare_reruns(self, envelopes: list[Envelope[Any]]) -> None:
        emits: dict[tuple[str | None, int], list[Envelope[Any]]] = {}
        correlated: dict[str | None, list[Envelope[Any]]] = {}
        for each in envelopes:
            correlated.setdefault(each.stamp.correlation_id, []).append(each)
            if not each.name.startswith(RESERVED_PREFIX):
                emits.setdefault((each.stamp.agent_id, place_of(each.stamp.causation_id or "")), []).append(each)
        checkpoints = list(filter(is_fold_checkpoint, self.events))
        for binding, queue in self.queues.items():
            id = binding.agent.id
            # If the agent now hears more, the event that it had in hand need not be the first.
            for trigger in (each for each in queue if each is queue[0] or (id, each.seq) in emits):
                underway = self.progress.begun(id, trigger.seq)
                underway.attempt += 1
                rerun = self.reruns[id, trigger.seq] = Rerun(underway.attempt)
                cause = id, trigger.event_id
                rerun.checkpoints.update(
                    each.name for each in checkpoints if (each.stamp.agent_id, each.stamp.causation_id) == cause
                )
                for emit in emits.get((id, trigger.seq), ()):
                    number, asked = underway.jumps.get(emit.seq, rerun.expected), emit.stamp.correlation_id
                    is_request = asked != trigger.stamp.correlation_id
                    rerun.stored[number, emit.name, canonical_json(emit.payload, emit.data), is_request] = asked
                    rerun.expected = number + 1
                    if is_request and asked is not None:
                        rerun.overheard[asked] = Overheard(correlated[asked][1:])


def _in_parts(event: StoredEvent) -> StoredEvent:
    """As the runtime holds an event: the run's token and its place, where history has one id."""
    meta = event.meta
    stamp = msgspec.structs.replace(meta, event_id=token_of(meta.event_id))
    return StoredEvent(event.name, event.data, event.channels, stamp, place_of(meta.event_id), (meta.ts + 0.5) / 1000)
