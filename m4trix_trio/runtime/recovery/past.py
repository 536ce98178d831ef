"""What the earlier attempts of one invocation stored, scope by scope, for its rerun to be compared with."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ...agents.scopes import Effect, Kind, Normalize, Outcome, Past
from ...core.codec import canonical_json
from ...core.envelope import Envelope
from ...core.errors import M4trixError
from .records import EffectRecord

#: A rerun may leave these out, or add to them, and contradict nothing.
OPTIONAL: tuple[Kind, ...] = ("read", "usage")


class StoredEffect:
    def __init__(self, record: EffectRecord, position: int, event: Envelope[Any] | None) -> None:
        self.record = record
        self.name = record.name if event is None else event.name
        #: For an event, as today's class would write it.
        self.input = bytes(record.input) if event is None else canonical_json(event.payload, event.data)
        self.order = (record.after, position)
        self.retries = self.cancellations = 0
        self.outcome: Outcome | None = None

    @property
    def must_be_repeated(self) -> bool:
        """One that its scope gave up on need not be, unless it published something."""
        was_given_up = self.cancellations and self.outcome is None and not self.record.event
        return self.record.kind not in OPTIONAL and not was_given_up

    def add_end(self, record: EffectRecord, position: int) -> None:
        self.retries += record.state == "retried"
        self.cancellations += record.state == "cancelled"
        if record.state == "succeeded" or record.state == "failed":
            self.outcome = Outcome(record.state, bytes(record.value), position)

    def as_past(self, clock_offset: float) -> Past:
        record = self.record
        deadline = math.inf if record.deadline is None else record.deadline + clock_offset
        return Past(record.key, deadline, record.event, self.retries, self.cancellations, self.outcome)

    def __str__(self) -> str:
        return describe(self.record.kind, self.name)


def describe(kind: Kind, name: str) -> str:
    """For a public error, so it quotes no value."""
    if kind in ("sleep", "wait"):
        return "a sleep" if kind == "sleep" else "a wait for an answer"
    return f'the {"tool call" if kind == "tool" else "child run" if kind == "child" else kind} "{name}"'


class ScopePast:
    def __init__(self, effects: Iterable[StoredEffect]) -> None:
        in_order = sorted(effects, key=lambda each: each.order)
        #: What this attempt has yet to repeat.
        self.unrepeated = OrderedDict.fromkeys(each for each in in_order if each.must_be_repeated)
        ended = (each.outcome.position for each in self.unrepeated if each.outcome is not None)
        #: The positions of their outcomes that no task has been given yet, in order.
        self.ungiven = OrderedDict.fromkeys(sorted(ended))
        self._unindexed: dict[tuple[Kind, str], list[StoredEffect]] = {}
        self._index: dict[tuple[Kind, str, bytes], dict[int, StoredEffect]] = {}
        self._twins: set[tuple[Kind, str, bytes]] = set()
        for each in in_order:
            self._unindexed.setdefault((each.record.kind, each.name), []).append(each)

    def find(self, effect: Effect, normalize: Normalize | None, *, in_any_order: bool) -> StoredEffect | None:
        """Take the stored effect that this one repeats."""
        self._build_index(effect.kind, effect.name, normalize)
        equal = self._index.get((effect.kind, effect.name, effect.input), {})
        return equal.pop(next(iter(equal), 0) if in_any_order else effect.number, None)

    def is_ambiguous(self, effect: Effect) -> bool:
        """Whether equal effects of two tasks are involved, in this attempt or an earlier one, and any is stored."""
        identity = effect.kind, effect.name, effect.input
        return identity in self._twins or (effect.is_twin and identity in self._index)

    def _build_index(self, kind: Kind, name: str, normalize: Normalize | None) -> None:
        """Only the rerun knows today's class for a tool's arguments or a child's start, so this waits until it asks."""
        numbers = Counter[bytes]()
        for each in sorted(self._unindexed.pop((kind, name), ()), key=lambda each: each.record.number):
            input = each.input
            if normalize is not None:
                with suppress(M4trixError):
                    input = normalize(input)
            number = max(each.record.number, numbers[input])
            numbers[input] = number + 1
            self._index.setdefault((kind, name, input), {})[number] = each
            if each.record.is_twin:
                self._twins.add((kind, name, input))


class Rerun:
    """An invocation that an earlier owner may have begun."""

    def __init__(
        self,
        attempt: int,
        trigger: Envelope[Any],
        records: Iterable[tuple[int, EffectRecord]],
        emits: Mapping[int, Envelope[Any]],
    ) -> None:
        """An emit with no record was made in the invocation's own scope."""
        self.attempt = attempt
        begun: dict[tuple[str, str], StoredEffect] = {}
        unrecorded, by_scope = dict(emits), dict[str, list[StoredEffect]]()
        for position, record in records:
            if record.state is None:
                effect = begun[record.scope, record.key] = StoredEffect(record, position, emits.get(record.event))
                by_scope.setdefault(record.scope, []).append(effect)
                unrecorded.pop(record.event, None)
            elif (found := begun.get((record.scope, record.key))) is not None:
                found.add_end(record, position)
        for seq, event in unrecorded.items():
            kind: Kind = "emit" if event.stamp.correlation_id == trigger.stamp.correlation_id else "request"
            record = EffectRecord("", 0, kind, event=seq, after=seq)  # only format 2 left a request with no record
            by_scope.setdefault("", []).append(StoredEffect(record, 0, event))
        self.scopes = {id: ScopePast(effects) for id, effects in by_scope.items()}
        published = [(each.record.kind, emits.get(each.record.event)) for scope in by_scope.values() for each in scope]
        #: By the place of its event, the correlation id of each request and each question.
        self.requests, self.questions = (
            {event.seq: event.stamp.correlation_id or "" for kind, event in published if event and kind == wanted}
            for wanted in ("request", "question")
        )
        #: For a run that format 2 began: how many usage reports are stored, and how many checkpoints of each name.
        self.old_reports, self.old_checkpoints = 0, Counter[str]()

    def note_format_2(self, reports: int, checkpoints: Counter[str]) -> None:
        self.old_reports, self.old_checkpoints = reports, checkpoints

    def repeats_format_2(self, effect: Effect) -> bool:
        if effect.kind == "usage" and self.old_reports:
            self.old_reports -= 1
            return True
        if effect.kind == "compaction" and self.old_checkpoints[effect.name]:
            self.old_checkpoints[effect.name] -= 1
            return True
        return False
