"""The tree of causes of one run, as one join sees it.

What the tree says about an event depends only on the events before the join's trigger, however far history has
been read. A join that is rebuilt after a restart therefore decides as it did before. The one exception is
`series_length`, which looks ahead, and only brings forward an error that a later trigger would raise.

An event keeps only its nearest ancestor of each name, so its cost is bounded by the number of event types, even in a
long loop.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs

from ..core.envelope import Envelope, StoredEvent, place_of
from ..stores import START, History


@attrs.define(eq=False)
class Siblings:
    """The events of one name and one cause."""

    places: list[int] = attrs.Factory(list)
    #: How many of them have led to a complete set.
    used: int = 0

    def count(self, until: int) -> int:
        return bisect_right(self.places, until)


@attrs.define(eq=False)
class Node:
    """An event, or the root, which stands for the cause of whatever comes from outside."""

    name: str
    place: int = 0
    agent_id: str | None = None
    #: The nearest ancestor of each name, nearest first. The root is left out.
    ancestors: tuple[Node, ...] = ()
    #: The names on the path from the root to this event, with each finished turn of a loop cut out.
    path: tuple[str, ...] = ()
    siblings: Siblings = attrs.Factory(Siblings)
    #: It was transient, so history has neither its name nor its cause.
    unstored: bool = False
    #: The place of the last event that the join itself emitted, among this event and its ancestors.
    last_result: int = 0
    used: bool = False
    #: By name, the places of the plans among this event and its descendants.
    plans: dict[str, list[int]] = attrs.Factory(dict)

    def count_plans(self, name: str, until: int) -> int:
        return bisect_right(self.plans.get(name, ()), until)

    def use(self) -> None:
        """Note that this event is in a complete set."""
        for each in self, *self.ancestors:
            each.siblings.used += not each.used
            each.used = True


class Causes:
    def __init__(self, agent_id: str, plan_names: Mapping[str, str]) -> None:
        """`plan_names` has the plan of each gather in the network, by the gather's id."""
        self._plan_names = plan_names
        self.root = Node("")
        self._agent_id = agent_id
        self._nodes: dict[str, Node] = {}
        self._siblings: dict[tuple[Node, str], Siblings] = {}
        self._requests: dict[str, Node] = {}
        #: The places of the first two events of each name.
        self._first_places: dict[str, list[int]] = {}
        #: How many events each agent has emitted, by their cause and name.
        self._series: Counter[tuple[Node, str, str | None]] = Counter()
        self._place = 0
        #: Whatever was emitted at once with an event up to this place has been read.
        self._whole_until = 0
        self._cursor: str | None = None

    async def read_all(self, history: History) -> list[StoredEvent]:
        """Take in the run's history, and return it."""
        self._cursor = (await history.context(limit=1)).head
        self._add_all(events := await history.run())
        return events

    async def catch_up(self, history: History, trigger: Envelope[Any]) -> None:
        """Take in what came before the trigger, and what was emitted at once with it. No event is read twice."""
        place = place_of(trigger.event_id)
        if place > self._place + 1 or (trigger.stamp.agent_id is not None and place > self._whole_until):
            self._whole_until = max(place, self._place)
            page = await history.context(after=self._cursor or START)
            self._cursor = page.head or self._cursor
            self._add_all(event for event in page.events if event.stamp.run_id == trigger.stamp.run_id)

    def has_repeats(self, until: int, but_for: Collection[str]) -> bool:
        """Whether some name had come twice by this place. If not, the run can have had only one round."""
        return any(bisect_right(at, until) > 1 for name, at in self._first_places.items() if name not in but_for)

    def series_length(self, node: Node) -> int:
        """How many events of this name its agent emitted for the same cause, as far as history has been read."""
        return self._series[node.ancestors[0] if node.ancestors else self.root, node.name, node.agent_id]

    def is_gathered(self, ancestor: Node, node: Node, until: int) -> bool:
        """Whether a gather between the two events has brought `ancestor` and its siblings back to one result."""
        cause = ancestor.ancestors[0] if ancestor.ancestors else self.root
        return any(
            ancestor.count_plans(plan, until) == 0 and cause.count_plans(plan, until) <= 1
            for each in (node, *node.ancestors)
            if each.place > ancestor.place and (plan := self._plan_names.get(each.agent_id or ""))
        )

    def node(self, event: Envelope[Any] | StoredEvent) -> Node:
        """The event's node, which is added if it is new."""
        if (node := self._nodes.get(event_id := event.event_id)) is not None:
            return node
        name, stamp, cause = event.name, event.stamp, self._cause(event)
        self._place = place = place_of(event_id) or self._place + 1
        line = () if cause is self.root else (cause, *(each for each in cause.ancestors if each.name != cause.name))
        path = cause.path[: cause.path.index(name)] if name in cause.path else cause.path
        siblings = self._siblings.setdefault((cause, name), Siblings())
        siblings.places.append(place)
        self._series[cause, name, stamp.agent_id] += 1
        node = self._nodes[event_id] = Node(name, place, stamp.agent_id, line, (*path, name), siblings)
        node.last_result = place if stamp.agent_id == self._agent_id else cause.last_result
        if stamp.correlation_id is not None:
            self._requests.setdefault(stamp.correlation_id, node)
        if len(first_places := self._first_places.setdefault(name, [])) < 2:
            first_places.append(place)
        if name in self._plan_names.values():
            for each in node, *line, self.root:
                each.plans.setdefault(name, []).append(place)
        return node

    def _add_all(self, events: Iterable[StoredEvent]) -> None:
        for event in events:
            self.node(event)

    def _cause(self, event: Envelope[Any] | StoredEvent) -> Node:
        cause_id = event.stamp.causation_id
        if not self._nodes:  # the cause of a child's start event is in another run
            return self.root
        if cause_id is None:  # a reply from outside is caused by its request
            request = self._requests.get(event.stamp.correlation_id or "")
            return request if request is not None and request.agent_id is not None else self.root
        if cause_id not in self._nodes:
            self._nodes[cause_id] = Node(cause_id, place_of(cause_id), unstored=True)
        return self._nodes[cause_id]
