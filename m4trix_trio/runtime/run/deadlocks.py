"""Finding agents that wait for each other in a cycle.

An agent waits for others when it sends to their full mailboxes, awaits a reply that they owe, needs a permit that
they hold, or awaits the child run that they are in. No edges are stored: each agent works out its own when asked.
Only a send can be let through early, so the graph is searched only while some send is waiting.

Permits are shared by all planes of a network, so a search may read a run of another thread. It changes nothing there,
and what it iterates over it copies first.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from ...core.envelope import Envelope


class AgentNode(Protocol):
    """One agent in one run."""

    def blockers(self) -> Iterable["AgentNode"]:
        """Those that it is waiting for."""

    def review_sends(self) -> None:
        """Let through any waiting send of its run that is in a cycle."""


class MailboxView(Protocol):
    """What waiting needs to know of a mailbox."""

    current: Envelope[Any] | None

    @property
    def host(self) -> AgentNode: ...

    def is_full(self) -> bool: ...


def reachable(starts: Iterable[AgentNode]) -> dict[AgentNode, None]:
    """These agents and all that they wait for, directly or not, in a repeatable order."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        for blocker in pending.pop().blockers():
            if blocker not in found:
                found[blocker] = None
                pending.append(blocker)
    return found


class WaitGraph:
    """One for each network."""

    def __init__(self) -> None:
        #: An entry for each agent that has a send waiting.
        self.senders: set[object] = set()

    def check(self, waiter: AgentNode | None) -> None:
        """The agent has begun to wait for someone new, which may have closed a cycle through another's send."""
        if self.senders and waiter is not None:
            for each in reachable([waiter]):
                each.review_sends()
