"""What a `StoreInspector` gives, beside runs and events."""

import hashlib

import attrs
import msgspec

from ..core.usage import ModelUsage


class LoggedEffect(msgspec.Struct, frozen=True, gc=False):
    """A line of a run's effect log: the beginning of something that an agent did, or with a `state` an end of it.

    `kind` is "step", "tool", "child", "request", "question", "wait", "sleep", "emit", "compaction", "read" or "usage".
    Or it is "attempt": the invocation began again, for the time that `number` says.
    """

    #: The invocation: its agent, and the number that ends the id of its trigger.
    agent: str
    trigger: int
    kind: str
    scope: str = ""
    key: str = ""
    #: The number that ends the id of the event that it published, or else 0.
    event: int = 0
    #: In seconds since the epoch, as is `deadline`.
    at: float = 0.0
    name: str = ""
    input: msgspec.Raw = msgspec.Raw(b"null")
    number: int = 0
    deadline: float | None = None
    #: "succeeded", "failed", "retried" or "cancelled". After the last two it may end again.
    state: str | None = None
    value: msgspec.Raw = msgspec.Raw(b"null")
    run_id: str = ""
    #: It grows along a run's log, with gaps.
    position: int = 0

    @property
    def id(self) -> str:
        """What a beginning and its ends share, within their invocation."""
        return hashlib.sha256(repr((self.scope, self.key)).encode()).hexdigest()[:32]

    @property
    def parent_id(self) -> str | None:
        """The `id` of the step or the tool call that it was done in."""
        return self.scope.partition("/")[0] or None


@attrs.define
class PeriodUsage:
    """The runs that started in one period, children included, and what they used."""

    #: How many runs have each status.
    runs: dict[str, int] = attrs.Factory(dict)
    #: Under None is what was reported with no model.
    by_model: dict[str | None, ModelUsage] = attrs.Factory(dict)
