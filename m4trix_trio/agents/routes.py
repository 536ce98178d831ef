"""Where the wiring lets branches part, as the types that agents hear and emit show."""

from collections.abc import Collection, Iterable
from itertools import permutations

from .agent import Agent


class Routes:
    def __init__(self, agents: Iterable[Agent], part_names: Collection[str]) -> None:
        self._agents = tuple(agents)
        self._part_names = part_names
        self._reached: dict[tuple[str, tuple[str, ...]], list[set[str]]] = {}

    def fork_among(self, names: Iterable[str], one: str, other: str, before: tuple[str, ...]) -> bool:
        """Whether one of these events has a listener that leads to the part `one`, and another that leads to `other`.

        A route ends at a part, or when it loops back to one of the names `before`.
        """
        for name in names:
            if (reached := self._reached.get((name, before))) is None:
                reached = [self._reach(each, {name, *before}) for each in self._listeners(name)]
                self._reached[name, before] = reached
            if any(one in first and other in second for first, second in permutations(reached, 2)):
                return True
        return False

    def _listeners(self, name: str) -> list[Agent]:
        """A join needs several events, so no one event leads through it."""
        return [each for each in self._agents if name in each.listens_to and not each.is_join]

    def _reach(self, agent: Agent, ends: set[str]) -> set[str]:
        names: set[str] = set()
        agents = [agent]
        while agents:
            for name in {spec.name for spec in agents.pop().all_emits.values()} - names:
                names.add(name)
                if name not in ends and name not in self._part_names:
                    agents += self._listeners(name)
        return names
