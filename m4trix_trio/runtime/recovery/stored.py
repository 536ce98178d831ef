"""A run as the store has it, made ready to go on in this plane's network, or refused."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from ...core.envelope import PLACES_PER_OWNER, Envelope, Meta, StoredEvent, now_ms, place_of, token_of
from ...core.errors import M4trixError
from ...core.events import RESERVED_PREFIX
from ...core.lifecycle import RunCancelled, RunEnd, RunFailed
from ...core.principal import Principal
from ...core.usage import Usage
from ...folds.checkpoints import is_fold_checkpoint
from ...stores.ledger import Log, Record
from ...stores.questions import is_childs_question, is_question_id
from ...wiring.routes import Routes
from ...wiring.setup import Binding
from ..run.hooks import Restored
from ..run.questions import StoredQuestions
from ..run.replies import Exchange
from . import records
from .past import Rerun
from .records import AgentWiring, EffectRecord, Progress, StartRecord, Trial


class IncompatibleRunError(M4trixError):
    """Says why this network cannot go on with a run."""


def check_wiring(described: msgspec.Raw, present: dict[str, AgentWiring]) -> None:
    """Agents may have been added, and may hear more. Whatever was heard must still be."""
    for id, before in msgspec.json.decode(described, type=dict[str, AgentWiring]).items():
        if (now := present.get(id)) is None:
            raise IncompatibleRunError(f'this network has no agent "{id}"')
        if lost := set(before.channels) - set(now.channels):
            raise IncompatibleRunError(f'agent "{id}" no longer subscribes to "{min(lost)}"')
        if now.events and (lost := set(before.events or ["every event"]) - set(now.events)):
            raise IncompatibleRunError(f'agent "{id}" no longer listens to "{min(lost)}"')


class TakenRun:
    """A claim that this plane has taken, with all that it takes to end the run. That needs none of its history."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.children: list[TakenRun] = []
        #: Where this owner's places begin.
        self.base = record.claim[1] * PLACES_PER_OWNER
        #: Why its record cannot be read, if it cannot. It can be ended all the same.
        self.damage: Exception | None = None
        try:
            self.start = msgspec.json.decode(record.start, type=StartRecord)
            self.progress = msgspec.json.decode(record.progress, type=Progress)
        except msgspec.DecodeError as error:
            self.start, self.progress, self.damage = StartRecord(), Progress(), error
        self.channels = self.start.channels

    @property
    def usage(self) -> Usage | None:
        """With that of its unfinished descendants."""
        total, pending = None, [self]
        while pending:
            progress = (run := pending.pop()).progress
            total = total if progress.usage is None else progress.usage.merged(total)
            pending += run.children if progress.ending is None else ()
        return total

    def adopt(self, child: TakenRun) -> None:
        self.children.append(child)

    def family(self) -> Iterator[TakenRun]:
        """Itself and its descendants, parents first."""
        pending = [self]
        while pending:
            yield (run := pending.pop())
            pending += run.children

    def decided_end(self, routes: Routes) -> RunEnd | None:
        if self.progress.ending is None:
            return None
        name, data = self.progress.ending
        payload: RunEnd = routes.specs[name].decode(bytes(data))
        return payload

    def end_as_part_of(self, ancestor: TakenRun, end: RunEnd) -> RunEnd:
        return RunCancelled("caller-cancelled") if self is not ancestor and isinstance(end, RunCancelled) else end

    def cause(self, end: RunEnd) -> str | None:
        return self.progress.cause or (f"{end.error.name}: {end.error.message}" if isinstance(end, RunFailed) else None)

    def end_event(self, name: str, data: bytes, channels: tuple[str, ...]) -> StoredEvent:
        record, id = self.record, f"{self.record.claim[0]}-{self.base + 1}"
        meta = Meta(record.run_id, record.key.context_id, id, now_ms(), 0, principal_id=record.key.principal_id)
        return StoredEvent(name, data, channels, meta)


class StoredRun:
    """A taken run with its history, ready to go on."""

    def __init__(self, taken: TakenRun, log: Log, children: Sequence[StoredRun], routes: Routes) -> None:
        if taken.damage is not None:
            raise taken.damage
        self.taken, self.record, self.start, self.progress = taken, taken.record, taken.start, taken.progress
        self.events = [_in_parts(StoredEvent.from_json(event)) for event in log.events]
        #: Whether the release with format version 2 began it, and so stored no effects.
        self.is_format_2 = not self.start.channels
        #: The questions of invocations that will not run again.
        self.orphaned_questions: list[str] = []
        self._questions = StoredQuestions(False, False, {}, log.answers, set())
        #: Whether it was only waiting, so that none of its invocations was interrupted at work.
        self.was_waiting = self.progress.is_waiting
        self.limits = records.read_limits(self.start.limits)
        id = self.record.key.principal_id
        self.principal = None if id is None else Principal(id, msgspec.json.decode(self.start.claims))
        self.children = {(child.record.key, child.record.run_id): child for child in children}
        self.queues: dict[Binding, list[Envelope[Any]]] = {}
        self.reruns: dict[tuple[str, int], Rerun] = {}
        self.requests: dict[str | None, Exchange] = {}
        self.terminal: Envelope[Any] | None = None
        self.ending = taken.decided_end(routes)
        #: How the last owner tried it, if it was a suspect.
        self.trial: Trial | None = None
        self._find_remaining_work(routes, log.effects)

    def restored(self) -> Restored:
        first, last, progress = self.events[0].name, self.events[-1].name, self.progress
        counted = sum(not event.name.startswith(RESERVED_PREFIX) for event in self.events)
        deadline = progress.deadline or self.start.deadline
        left = math.inf if deadline is None else deadline - records.wall_clock()
        if progress.is_waiting:
            left = math.inf if progress.time_left is None else progress.time_left
        questions = self._questions._replace(was_waiting=progress.is_waiting, needs_turn=not progress.holds_turn)
        counts = self.taken.base, counted, self.taken.usage, progress.own_usage
        work = self.queues, self.requests, questions if any(questions) else None
        return Restored(first, last, *counts, left, *work, progress.traceparent)

    def forget_history(self) -> None:
        """The run has what it needs of it."""
        self.events, self.queues = [], {}

    def _find_remaining_work(self, routes: Routes, effects: Sequence[tuple[int, bytes | str]]) -> None:
        published: Exchange = []
        for event in self.events:
            if is_fold_checkpoint(event):
                continue
            if is_childs_question(event):
                self._questions.copied.add(event.stamp.correlation_id or "")
                continue
            try:
                envelope = routes.decode(event)
                if event.channels and not event.name.startswith(RESERVED_PREFIX):
                    route = routes.named(event.name, event.channels)
                else:
                    route = routes.checkpoint(event.name)  # which has no listeners
            except M4trixError as error:  # its text may quote the payload, and so stays with the cause
                message = f'its stored "{event.name}" no longer fits its class or its channels'
                raise IncompatibleRunError(message) from error
            published.append((route, envelope))
            for binding in route.listeners:
                if event.seq > self.progress.done.get(binding.agent.id, 0):
                    self.queues.setdefault(binding, []).append(envelope)
        if (ending := self.ending) is not None:
            self.queues.clear()
            self.terminal = last if getattr(ending, "event", None) == (last := published[-1][1]).name else None
        self.trial = self.progress.take_over(
            self.record.deaths, self.record.claim[1], was_at_work=bool(self.queues) and not self.progress.is_waiting
        )
        if self.progress.has_asked:
            self._find_answers(published)
        if self.queues:
            self._prepare_reruns(published, effects)

    def _find_answers(self, published: Exchange) -> None:
        """A question is the first event with its id, and its answer is the only one that no agent emitted."""
        stored, asked, answers = {each.seq for _, each in published}, set(), {}
        for _, each in published:
            if (id := each.stamp.correlation_id) is None or not is_question_id(id):
                continue
            if each.stamp.agent_id is None:
                answers[id] = each
            elif id not in asked and place_of(each.stamp.causation_id or "") not in stored:
                self.orphaned_questions.append(id)
            asked.add(id)
        self._questions = self._questions._replace(answers=answers)

    def _prepare_reruns(self, published: Exchange, effects: Sequence[tuple[int, bytes | str]]) -> None:
        emits: dict[tuple[str | None, int], dict[int, Envelope[Any]]] = {}
        exchanges: dict[str | None, Exchange] = {}
        for route, each in published:
            exchanges.setdefault(each.stamp.correlation_id, []).append((route, each))
            if not each.name.startswith(RESERVED_PREFIX):
                emits.setdefault((each.stamp.agent_id, place_of(each.stamp.causation_id or "")), {})[each.seq] = each
        recorded: dict[tuple[str, int], list[tuple[int, EffectRecord]]] = {}
        for position, body in effects:
            if (record := _decode_effect(body)).kind != "attempt":
                recorded.setdefault((record.agent, record.trigger), []).append((position, record))
        for binding, queue in self.queues.items():
            # If the agent now hears more, the event that it had in hand need not be the first.
            for trigger in queue:
                name = binding.agent.id, trigger.seq
                if trigger is queue[0] or name in emits or name in recorded:
                    unfinished = self.progress.begun(*name)
                    rerun = Rerun(unfinished.next_attempt(), trigger, recorded.get(name, ()), emits.get(name, {}))
                    self.reruns[name] = rerun
                    self.requests |= {id: exchanges[id] for id in rerun.requests.values()}
                    if self.is_format_2:
                        rerun.note_format_2(unfinished.reported, self._checkpoints_of(name[0], trigger.event_id))

    def _checkpoints_of(self, agent_id: str, trigger_id: str) -> Counter[str]:
        own = (each for each in self.events if (each.stamp.agent_id, each.stamp.causation_id) == (agent_id, trigger_id))
        return Counter(each.name for each in own if is_fold_checkpoint(each))


_decode_effect = msgspec.json.Decoder(EffectRecord).decode


def _in_parts(event: StoredEvent) -> StoredEvent:
    """As the runtime holds an event: the run's token and its place, where history has one id."""
    meta = event.meta
    stamp = msgspec.structs.replace(meta, event_id=token_of(meta.event_id))
    return StoredEvent(event.name, event.data, event.channels, stamp, place_of(meta.event_id), (meta.ts + 0.5) / 1000)
