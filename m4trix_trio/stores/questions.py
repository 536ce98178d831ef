"""Questions that runs have asked, as a SQL store or a plane's memory keeps them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

from ..core.envelope import StoredEvent, token_of
from .interface import StoreKey

#: A question's id begins so, which no request's correlation id does.
QUESTION_PREFIX = "q-"


class StoredQuestion(msgspec.Struct, frozen=True, gc=False):
    id: str
    #: The context and the id of the run that no agent started, even if one of its children asks.
    key: StoreKey
    run_id: str
    role: str | None
    event: StoredEvent
    #: For each event that may answer it, by name, the full name of its class.
    expects: dict[str, str]
    #: In microseconds since the epoch.
    asked: int


class QuestionPlace(NamedTuple):
    """Questions are listed in this order."""

    asked: int
    id: str


class Answer(msgspec.Struct, frozen=True, gc=False):
    question_id: str
    name: str
    payload: msgspec.Raw
    by: str | None
    #: Random, or made from an idempotency key, so that an answer whose acknowledgement was lost knows itself.
    nonce: str


class QuestionFilter(msgspec.Struct, frozen=True):
    #: None takes those of every network.
    network: str | None = None
    context_id: str | None = None
    #: With a namespace, only its questions that have no role, and those that have one of these roles.
    namespace: str | None = None
    roles: Sequence[str] = ()

    def allows(self, question: StoredQuestion) -> bool:
        if self.context_id not in (None, question.key.context_id):
            return False
        if self.namespace is None:
            return True
        return question.key.namespace == self.namespace if question.role is None else question.role in self.roles


class QuestionStore(Protocol):
    async def open_questions(
        self, wanted: QuestionFilter, after: QuestionPlace | None, limit: int
    ) -> list[StoredQuestion]:
        """Oldest first."""

    async def question(self, id: str, network: str | None) -> tuple[StoredQuestion, bool] | None:
        """With whether it is open."""

    async def answer(self, answer: Answer) -> bool:
        """Return False if the question is not open, unless an answer with this nonce closed it."""

    async def answer_of(self, id: str) -> Answer | None:
        """The answer, if it has been accepted and its run has not stored it as an event."""


def is_question_id(correlation_id: str | None) -> bool:
    return correlation_id is not None and correlation_id.startswith(QUESTION_PREFIX)


def is_childs_question(event: StoredEvent) -> bool:
    """A child's question is copied into the history of the run that no agent started, where it triggers nobody."""
    stamp = event.stamp
    if stamp.agent_id is None or not is_question_id(stamp.correlation_id):
        return False
    return token_of(stamp.causation_id or "") != token_of(event.event_id)
