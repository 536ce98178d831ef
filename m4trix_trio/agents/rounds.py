"""Which events are of one round, for a join or a gather that has no key.

Two parts meet at a fork: an ancestor of both, or one of the parts itself. The events between the fork and a part are
that part's branch. The parts are of one round if their branches have no name in common. Had they each come through
a "doc", say, then they would be about two different docs. So they would if one had come through a "pdf" and the other
through a "scan", and the wiring leads from each of those to both parts.

A waiting part is filed under each fork that it could meet another at, so finding a partner searches no other round.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import chain, combinations, islice, product
from typing import Any, NamedTuple

import attrs

from ..core.envelope import Envelope
from ..core.errors import AgentDefinitionError
from .causes import Causes, Node
from .host import Host
from .routes import Routes
from .sets import Sets, any_of


class Branch(NamedTuple):
    """How a part descends from a fork."""

    part_name: str
    between: frozenset[str]
    #: The agent that the fork triggered. None if the part is the fork, or the fork is the root.
    agent_id: str | None = None
    is_fork: bool = False
    #: It descends from a result of the join, or from an earlier plan, and `between` goes back only that far.
    after_result: bool = False


@attrs.define(eq=False)
class Part:
    node: Node
    payload: object
    #: By fork, nearest first.
    branches: dict[Node, Branch]
    #: For a plan, how many parts it needs, and the payloads of those that it has.
    needed: int = 0
    gathered: list[object] = attrs.Factory(list)

    def between(self, fork: Node) -> list[Node]:
        return [each for each in self.node.ancestors if each.name in self.branches[fork].between]


class RoundSets(Sets):
    """The waiting parts, and the rule for which of them may go together."""

    causes: Causes

    def __init__(self, host: Host, names: Collection[str]) -> None:
        super().__init__(host.agent.id)
        self.causes = Causes(host.agent.id, {each.id: each.plan_name for each in host.peers if each.plan_name})
        self._part_names = frozenset(names)
        self._routes = Routes(host.peers, names)
        #: How many parts descend from each fork, by their name and the agent that emitted them.
        self._emitted: Counter[tuple[Node, str, str | None]] = Counter()
        #: The branches that have given a part to a set, by fork and emitting agent, and how many parts each may give.
        self._single: dict[tuple[Node, Branch, str | None], int] = {}
        self._waiting: dict[Part, None] = {}
        self._index: dict[Node, dict[Branch, OrderedDict[Part, None]]] = {}

    def lacking(self) -> str:
        sentence = super().lacking()
        if sentence and len(self._waiting) > 1:
            sentence += " Its waiting parts may be of different rounds. If they belong together, give it a key=."
        return sentence

    def _part(self, envelope: Envelope[Any], *, stop_at: str | None = None) -> Part:
        """Find the event's forks, up to its nearest ancestor of the name `stop_at`."""
        node = self.causes.node(envelope)
        name, between, top, cut = node.name, frozenset[str](), node, False
        branches = {node: Branch(name, between, is_fork=True)}
        for fork in node.ancestors:
            # A branch that comes back to a name from before the fork has begun the next turn of a loop.
            if between.isdisjoint(fork.path) or not self._part_names.isdisjoint(fork.path):
                branches[fork] = Branch(name, between, top.agent_id)
            if fork.name == stop_at and name != stop_at:
                return Part(node, envelope.payload, branches)
            if cut := fork.place < node.last_result or fork.name == stop_at:
                break
            between, top = between | {fork.name}, fork
        branches[self.causes.root] = Branch(name, between, after_result=cut or bool(node.last_result))
        return Part(node, envelope.payload, branches)

    def _fit(self, fork: Node, one: Branch, other: Branch) -> bool:
        """Whether parts that descend from the fork in these two ways are of one round."""
        if one.is_fork or other.is_fork:
            below = other if one.is_fork else one
            return below.between.isdisjoint(fork.path) and below.part_name not in fork.path[:-1]
        if one.after_result or other.after_result:  # only a part from outside may join a later turn of a loop
            return any(not each.after_result and not each.between for each in (one, other))
        return (
            one.between.isdisjoint(other.between)
            and one.part_name not in other.between
            and other.part_name not in one.between
            and not all(
                self._routes.fork_among(each.between, one.part_name, other.part_name, fork.path)
                for each in (one, other)
            )
        )

    def _partners(self, part: Part, names: Collection[str], limit: int) -> list[tuple[Node, Part]]:
        """Waiting parts of this one's round, each with its fork: the oldest `limit` of each branch, nearest first."""
        found: dict[Part, Node] = {}
        for fork, own in part.branches.items():
            queues = [
                islice(queue, limit)
                for branch, queue in self._index.get(fork, {}).items()
                if branch.part_name in names and self._fit(fork, own, branch)
            ]
            for other in sorted(chain(*queues), key=lambda each: each.node.place):
                found.setdefault(other, fork)
        return [(fork, other) for other, fork in found.items()]

    def _file(self, part: Part) -> None:
        self._waiting[part] = None
        for fork, branch in part.branches.items():
            self._index.setdefault(fork, {}).setdefault(branch, OrderedDict())[part] = None

    def _take(self, part: Part) -> None:
        part.node.use()
        if part in self._waiting:
            del self._waiting[part]
            for fork, branch in part.branches.items():
                del self._index[fork][branch][part]
                if not self._index[fork][branch]:
                    del self._index[fork][branch]
                if not self._index[fork]:
                    del self._index[fork]

    def _check_single(self, fork: Node, part: Part, now: int) -> None:
        """Refuse a branch that fans out and is not gathered again, since its parts may overtake or be skipped."""
        for each in part.between(fork):
            if each.siblings.count(now) - each.siblings.used + each.used > 1 and not self.causes.is_gathered(
                each, part.node, now
            ):
                raise self._unknown(f'"{part.node.name}" comes from one of several "{each.name}" with the same cause')

    def _count_in(self, part: Part) -> None:
        """Count a new part, and refuse it if it shows that a set has been made from the first of a series."""
        node = part.node
        self._emitted.update((fork, node.name, node.agent_id) for fork in part.branches if fork is not node)
        for fork, branch in part.branches.items():
            if needed := self._single.get((fork, branch, node.agent_id)):
                self._refuse_series(fork, part, needed, node.place)

    def _check_series(self, fork: Node, part: Part, partner: Part, needed: int, now: int) -> None:
        """Refuse a series now or when it shows, unless the part or its partner comes from outside."""
        if part.node.agent_id and partner.node.agent_id:
            self._single[fork, part.branches[fork], part.node.agent_id] = needed
            self._refuse_series(fork, part, needed, now)

    def _refuse_series(self, fork: Node, part: Part, needed: int, now: int) -> None:
        """Refuse a branch that has emitted a series of parts, by a loop or in one invocation. It may skip some."""
        name, agent_id = part.node.name, part.node.agent_id
        starts = max([1, *(each.siblings.count(now) for each in part.between(fork))])
        if self._emitted[fork, name, agent_id] > starts * needed or self.causes.series_length(part.node) > needed:
            raise self._unknown(f'"{agent_id}" emitted several "{name}", and no cause tells them apart')

    def _check_stored(self, fork: Node, parts: Sequence[Part], now: int, many: Collection[str] = ()) -> None:
        """Refuse a branch whose beginning is lost, unless the run has had only one round, which has `many` parts."""
        lost = [part for part in parts if any(each.unstored for each in part.between(fork))]
        if len(lost) > 1 or (lost and self.causes.has_repeats(now, but_for=many)):
            raise self._unknown(f'"{lost[0].node.name}" comes from a transient event, whose cause is not stored')

    def _unknown(self, why: str) -> AgentDefinitionError:
        return AgentDefinitionError(
            f'"{self.agent_id}" cannot tell which events belong together: {why}. '
            "Give it a key= that returns what the payloads of one round share, such as an id."
        )


class JoinRounds(RoundSets):
    def __init__(self, host: Host, names: list[str]) -> None:
        super().__init__(host, names)
        self._names = names
        self._needed = Counter(names)

    def add(self, envelope: Envelope[Any]) -> Sequence[object] | None:
        part = self._part(envelope)
        self._count_in(part)
        wanted = self._needed - Counter([envelope.name])
        partners = {name: self._partners(part, [name], number + 1) for name, number in wanted.items()}
        for choice in product(*(combinations(partners[name], number) for name, number in wanted.items())):
            members = sorted([part, *(other for _, other in chain(*choice))], key=lambda each: each.node.place)
            pairs = [(self._fork(one, other), one, other) for one, other in combinations(members, 2)]
            if all(fork is not None for fork, _, _ in pairs):
                break
        else:
            self._file(part)
            return None
        for fork, one, other in pairs:
            assert fork is not None
            self._check_stored(fork, [one, other], part.node.place)
            if fork is not one.node:
                for each, partner in (one, other), (other, one):
                    self._check_single(fork, each, part.node.place)
                    self._check_series(fork, each, partner, self._needed[each.node.name], part.node.place)
        for name, chosen in zip(wanted, choice, strict=True):
            self._check_rivals(chosen, partners[name])
        for each in members:
            self._take(each)
        by_name = {name: iter([each.payload for each in members if each.node.name == name]) for name in self._needed}
        return [next(by_name[name]) for name in self._names]

    def _fork(self, one: Part, other: Part) -> Node | None:
        shared = (fork for fork in one.branches if fork in other.branches)
        return next((fork for fork in shared if self._fit(fork, one.branches[fork], other.branches[fork])), None)

    def _check_rivals(self, chosen: Sequence[tuple[Node, Part]], partners: Sequence[tuple[Node, Part]]) -> None:
        """Refuse if another part fits as well. If several agents answer one cause, the first answer is used."""
        fork, last = chosen[-1]
        for rival in partners:
            if rival[0] is fork and rival not in chosen:
                cause = last.node.ancestors[:1]
                if not cause or cause != rival[1].node.ancestors[:1]:
                    raise self._unknown(f'several "{last.node.name}" are waiting, and no cause singles one out')

    def missing(self) -> Counter[str]:
        have = Counter(part.node.name for part in self._waiting)
        rounds = max(-(-have[name] // needed) for name, needed in self._needed.items())
        if have and all(have[name] == rounds * needed for name, needed in self._needed.items()):
            return Counter({any_of(self._needed): have.total()})  # there are enough, but each lacks a partner
        return Counter({f'"{name}"': rounds * needed - have[name] for name, needed in self._needed.items()})


class GatherRounds(RoundSets):
    def __init__(self, host: Host, plan: str, parts: list[str], count: Callable[[Any], int]) -> None:
        super().__init__(host, [plan, *parts])
        self._plan_name, self._names, self._count = plan, parts, count

    def add(self, envelope: Envelope[Any]) -> Sequence[object] | None:
        new = self._part(envelope, stop_at=self._plan_name)
        now = new.node.place
        if envelope.name == self._plan_name:
            plan, new.needed = new, self._count(envelope.payload)
            self._count_in(plan)
            matches = self._partners(plan, self._names, plan.needed)[: plan.needed]
            matches.sort(key=lambda match: match[1].node.place)
        elif plans := self._partners(new, [self._plan_name], 2):
            # An agent that handles a plan may emit the next plan together with that next plan's parts.
            fork, plan = next(
                (each for each in plans if each[0] is plans[0][0] and each[1].node is not each[0]), plans[0]
            )
            if any(at is fork and other is not plan and other.node is not fork for at, other in plans):
                raise self._unknown(f'several "{self._plan_name}" lack parts, and no cause singles one out')
            matches = [(fork, new)]
        else:
            self._file(new)
            return None
        for fork, part in matches:
            self._check_stored(fork, [plan, part], now, self._names)
            self._check_single(fork, plan, now)
            same_invocation = not part.branches[fork].between and part.node.agent_id == plan.node.agent_id
            beside = fork not in (plan.node, self.causes.root) and not same_invocation
            if beside and plan.node.siblings.count(now) > 1:
                raise self._unknown(f'its parts come from an event that caused several "{self._plan_name}"')
            if beside:
                self._check_series(fork, plan, part, 1, now)
        for _, part in matches:
            self._take(part)
            plan.gathered.append(part.payload)
        if len(plan.gathered) < plan.needed:
            if plan is new:
                self._file(plan)
            return None
        self._take(plan)
        return plan.payload, plan.gathered

    def _fit(self, fork: Node, one: Branch, other: Branch) -> bool:
        plan, part = (one, other) if one.part_name == self._plan_name else (other, one)
        if plan.is_fork:
            return True
        if fork.name == self._plan_name and plan.agent_id != part.agent_id:
            return False  # a plan's surplus parts do not go to a plan that it caused
        return super()._fit(fork, one, other)

    def missing(self) -> Counter[str]:
        plans = [each for each in self._waiting if each.node.name == self._plan_name]
        early = any(self._plan_name not in each.node.path for each in self._waiting)
        lacking = sum(plan.needed - len(plan.gathered) for plan in plans)
        return Counter({f'"{self._plan_name}"': int(early), any_of(self._names): lacking})
