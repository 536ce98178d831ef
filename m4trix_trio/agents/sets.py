"""What a join or a gather has collected in one run, and how it does so when it has a key."""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ..core.envelope import Envelope
from .causes import Causes

Key = Callable[[Any], Hashable]


def any_of(names: Iterable[str]) -> str:
    return " or ".join(f'"{name}"' for name in names)


class Sets(ABC):
    """What one agent has collected in one run."""

    #: The run's tree of causes, if the sets need it.
    causes: Causes | None = None

    def __init__(self, agent_id: str) -> None:
        self.agent_id = agent_id

    @abstractmethod
    def add(self, envelope: Envelope[Any]) -> Sequence[object] | None:
        """Return the function's arguments, if this event completes a set."""

    @abstractmethod
    def missing(self) -> Counter[str]:
        """How many more of each event its open sets need. Keys are payload values, so they are left out."""

    def lacking(self) -> str:
        parts = " and ".join(f"{number} of {what}" for what, number in self.missing().items() if number > 0)
        return parts and f'"{self.agent_id}" still lacks {parts}.'


class KeyedJoin(Sets):
    def __init__(self, agent_id: str, key: Key, names: list[str]) -> None:
        super().__init__(agent_id)
        self.key = key
        self._names = names
        self._needed = Counter(names)
        self._waiting: dict[Hashable, dict[str, deque[object]]] = {}

    def add(self, envelope: Envelope[Any]) -> Sequence[object] | None:
        key = self.key(envelope.payload)
        queues = self._waiting.get(key) or self._waiting.setdefault(key, {name: deque() for name in self._needed})
        queues[envelope.name].append(envelope.payload)
        if any(len(queues[name]) < needed for name, needed in self._needed.items()):
            return None
        parts = [queues[name].popleft() for name in self._names]
        if not any(queues.values()):
            del self._waiting[key]
        return parts

    def missing(self) -> Counter[str]:
        missing: Counter[str] = Counter()
        for queues in self._waiting.values():
            rounds = max(-(-len(queues[name]) // needed) for name, needed in self._needed.items())
            missing.update({f'"{name}"': rounds * needed - len(queues[name]) for name, needed in self._needed.items()})
        return missing


class KeyedGather(Sets):
    def __init__(self, agent_id: str, key: Key, plan: str, parts: list[str], count: Callable[[Any], int]) -> None:
        super().__init__(agent_id)
        self.key = key
        self._plan_name, self._part_names, self._count = plan, parts, count
        #: For each key, the plans that lack parts, by event id: the payload, the number needed, and the parts so far.
        self._plans: dict[Hashable, OrderedDict[str, tuple[object, int, list[object]]]] = {}
        #: The parts that have no plan yet, by key and, if a plan that has fired triggered them, by that plan's id.
        self._early: dict[tuple[Hashable, str | None], deque[object]] = {}
        self._seen: set[tuple[Hashable, str | None]] = set()
        #: For each key and trigger, the last plan that was emitted for it.
        self._siblings: dict[tuple[Hashable, str | None], str] = {}

    def add(self, envelope: Envelope[Any]) -> Sequence[object] | None:
        key, meta = self.key(envelope.payload), envelope.meta
        plans, cause = self._plans.setdefault(key, OrderedDict()), meta.causation_id
        if envelope.name == self._plan_name:
            needed = self._count(envelope.payload)
            self._seen.add((key, plan_id := meta.event_id))
            self._siblings[key, cause] = plan_id
            parts: list[object] = []
            for early in self._early.get((key, cause)), self._early.get((key, None)):
                while early and len(parts) < needed:
                    parts.append(early.popleft())
            plans[plan_id] = envelope.payload, needed, parts
        else:
            # Of a plan's parts, any beyond its count must not go to the next plan.
            surplus = (key, cause) in self._seen
            choices = [self._siblings.get((key, cause)), cause] if surplus else [next(iter(plans), None)]
            if (plan_id := next((each for each in choices if each and each in plans), "")) == "":
                self._early.setdefault((key, cause if surplus else None), deque()).append(envelope.payload)
                return None
            plans[plan_id][2].append(envelope.payload)
        plan, needed, parts = plans[plan_id]
        if len(parts) < needed:
            return None
        del plans[plan_id]
        return plan, parts

    def missing(self) -> Counter[str]:
        parts = sum(needed - len(got) for plans in self._plans.values() for _, needed, got in plans.values())
        return Counter(
            {
                f'"{self._plan_name}"': sum(bool(early) and not cause for (_, cause), early in self._early.items()),
                any_of(self._part_names): parts,
            }
        )
