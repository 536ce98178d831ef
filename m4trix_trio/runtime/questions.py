"""Listing questions and answering them, for a plane (G28). On a store without claims, the plane also keeps them."""

import bisect
import hashlib
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import Self, TypeVar

import attrs
import msgspec
import trio

from ..core import checks
from ..core.bad_fields import parse_listing_issues
from ..core.envelope import StoredEvent, new_id
from ..core.errors import ArgumentError, EventValidationError, Issue, QuestionClosedError, UnknownQuestionError
from ..core.events import EventSpec, declared_spec, outside_spec
from ..core.hosting import checkpoint
from ..core.principal import Principal
from ..stores import Listing, Store, StoreKey
from ..stores.ledger import usable_ledger
from ..stores.questions import Answer, QuestionFilter, QuestionPlace, QuestionStore, StoredQuestion
from ..wiring.routes import Routes

T = TypeVar("T")

PAGE_QUESTIONS = 200
#: A plane that keeps its own questions can tell this many closed ones from unknown ones.
REMEMBERED_QUESTIONS = 10_000
_CURSOR = re.compile(r"([0-9]{1,18})\.([!-~]{1,200})")


@attrs.frozen
class QuestionInfo:
    """An open question. `run_id` and `context_id` are those of the run that no agent started, even if a child asks."""

    id: str
    run_id: str
    context_id: str
    principal_id: str | None
    #: The role that may answer. With none, the run's principal may.
    of: str | None
    #: The name of its event.
    name: str
    asked_at: datetime
    #: The names of the events that answer it.
    expects: tuple[str, ...]
    event: StoredEvent = attrs.field(repr=False)
    #: For each name in `expects`, the full name of the class that the asker gave.
    _classes: Mapping[str, str] = attrs.field(factory=dict, repr=False, eq=False)

    def decode(self, event_type: type[T]) -> T:
        """Return the typed payload of the question."""
        return self.event.decode(event_type)

    def answer_type(self, name: str) -> type | None:
        """Return the class of the answer that has this name in `expects`, or None if this program has none."""
        spec = declared_spec(name, self._classes[name]) if name in self._classes else None
        return None if spec is None else spec.type

    @classmethod
    def _of(cls, stored: StoredQuestion) -> Self:
        ids = stored.id, stored.run_id, stored.key.context_id, stored.key.principal_id
        asked_at = datetime.fromtimestamp(stored.asked / 1_000_000, UTC)
        return cls(*ids, stored.role, stored.event.name, asked_at, tuple(stored.expects), stored.event, stored.expects)


@attrs.frozen
class QuestionPage:
    """Some open questions, oldest first."""

    questions: list[QuestionInfo]
    #: Pass it as `after` for the next page. None after the last.
    cursor: str | None


class QuestionDesk(msgspec.Struct, frozen=True):
    store: QuestionStore
    routes: Routes
    #: A network with no name sees the questions of all.
    network: str | None
    max_event_bytes: float
    #: Called after an answer is accepted.
    on_answer: Callable[[], None]

    def list(self, by: Principal | None, context_id: str | None) -> Listing[QuestionInfo]:
        context_id = None if context_id is None else checks.identifier("context_id", context_id)
        wanted = self._filter(by, context_id)

        async def read(after: QuestionPlace | None) -> tuple[Iterable[QuestionInfo], QuestionPlace | None]:
            page = await self.store.open_questions(wanted, after, PAGE_QUESTIONS)
            return map(QuestionInfo._of, page), _order(page[-1]) if len(page) == PAGE_QUESTIONS else None

        return Listing(read)

    def filter_for_client(self, principal: Principal | None, context_id: str | None) -> QuestionFilter:
        """A client with no principal is anonymous, not trusted: it has only the questions of its own context."""
        if principal is not None:
            return self._filter(principal, context_id and checks.identifier("context_id", context_id))
        if context_id is None:
            raise ArgumentError("An anonymous client has questions only in its own context. Give context_id=.")
        key = StoreKey.of(context_id)
        return QuestionFilter(self.network, key.context_id, key.namespace)

    async def page(self, wanted: QuestionFilter, after: str | None, limit: int) -> QuestionPage:
        """A cursor holds a place in the order, so it stays good when its question is closed or deleted."""
        await checkpoint()
        place = None
        if after is not None:
            if not (match := _CURSOR.fullmatch(after)):
                raise _invalid("$.after", "Expected the cursor that came with the page before")
            place = QuestionPlace(int(match[1]), match[2])
        found = await self.store.open_questions(wanted, place, limit + 1)
        cursor = f"{found[limit - 1].asked}.{found[limit - 1].id}" if len(found) > limit else None
        return QuestionPage([QuestionInfo._of(each) for each in found[:limit]], cursor)

    async def find(self, id: str, wanted: QuestionFilter, *, even_if_closed: bool = False) -> StoredQuestion:
        await checkpoint()
        found = await self.store.question(checks.identifier("A question's id", id), self.network)
        if found is None or not wanted.allows(found[0]):
            raise UnknownQuestionError(f"There is no question {id!r} for this principal. See plane.questions().")
        if not (found[1] or even_if_closed):
            raise _closed(id)
        return found[0]

    async def answer(self, id: str, payload: object, by: Principal | None) -> None:
        spec = outside_spec(payload)
        data = spec.codec.encode(payload, self.max_event_bytes)[1]
        await self._store(await self.find(id, self._filter(by)), spec.name, data, by, spec)

    async def answer_raw(self, id: str, data: object, name: str | None, by: Principal | None) -> None:
        await self.answer_found(await self.find(id, self._filter(by)), data, name, by)

    async def answer_found(
        self, question: StoredQuestion, data: object, name: str | None, by: Principal | None, key: str | None = None
    ) -> None:
        if name is None and len(question.expects) > 1:
            raise _wrong_type(question, "Give the answer's name, since there are several")
        name = next(iter(question.expects)) if name is None else name
        spec = self._expected(question, name, None)
        payload = parse_listing_issues(spec.codec, data, self.max_event_bytes)
        await self._store(question, name, spec.codec.encode(payload, self.max_event_bytes)[1], by, spec, key)

    async def answer_types(self, id: str) -> dict[str, type]:
        question = await self.find(id, self._filter(None))
        return {name: self._expected(question, name, None).type for name in question.expects}

    async def reply(self, key: StoreKey, id: str, name: str, data: bytes, spec: EventSpec) -> None:
        """An event that is published into a run with a question's id is an answer by the run's principal."""
        by = None if key.principal_id is None else Principal(key.principal_id)
        await self._store(
            await self.find(id, QuestionFilter(self.network, key.context_id, key.namespace)), name, data, by, spec
        )

    def _filter(self, by: Principal | None, context_id: str | None = None) -> QuestionFilter:
        if by is None:
            return QuestionFilter(self.network, context_id)
        namespace, roles = StoreKey.namespace_of(by), by.claims.get("roles", ())
        roles = [roles] if isinstance(roles, str | Mapping) or not isinstance(roles, Collection) else roles
        texts = [role for role in roles if isinstance(role, str) and role == checks.encodable(role)]
        return QuestionFilter(self.network, context_id, namespace, texts)

    def _expected(self, question: StoredQuestion, name: str, given: EventSpec | None) -> EventSpec:
        if name not in question.expects:
            raise _wrong_type(question, f'"{checks.encodable(name)[:80]}" does not answer it')
        if (spec := declared_spec(name, question.expects[name]) or self.routes.specs.get(name) or given) is None:
            raise EventValidationError(
                f'This program has no class for "{name}", so it cannot check the answer. '
                f"Import {question.expects[name]}.",
                event_name=name,
                reason="undeclared",
            )
        return spec

    async def _store(
        self,
        question: StoredQuestion,
        name: str,
        data: bytes,
        by: Principal | None,
        spec: EventSpec,
        key: str | None = None,
    ) -> None:
        """With an idempotency key, a repeat of the accepted answer has its nonce, and so is accepted too."""
        for reader in {self._expected(question, name, spec), self.routes.specs.get(name, spec)} - {spec}:
            reader.decode(data)  # the asker's class, and the network's, may not be the caller's
        who = None if by is None else by.id
        nonce = (
            new_id() if key is None else hashlib.sha256(repr((question.id, key, who, name, data)).encode()).hexdigest()
        )
        if not await self.store.answer(Answer(question.id, name, msgspec.Raw(data), who, nonce)):
            raise _closed(question.id)
        self.on_answer()


class Inbox:
    """What `network.inbox` gives: the questions in a SQL store, for a program that runs no agent."""

    def __init__(self, desk: QuestionDesk) -> None:
        self._desk = desk

    def questions(self, by: Principal | None = None, context_id: str | None = None) -> Listing[QuestionInfo]:
        """As `Plane.questions`."""
        return self._desk.list(by, context_id)

    async def answer_types(self, id: str) -> dict[str, type]:
        """The class of each event that would answer this open question, by the event's name."""
        return await self._desk.answer_types(id)

    async def answer(self, id: str, payload: object, by: Principal | None = None) -> None:
        """As `Plane.answer`. The run goes on in a plane that is open, or in the next that opens with `recover`."""
        await self._desk.answer(id, payload, by)

    async def answer_raw(self, id: str, data: object, by: Principal | None = None, *, name: str | None = None) -> None:
        """As `Plane.answer_raw`."""
        await self._desk.answer_raw(id, data, name, by)


def inbox_of(store: Store, routes: Routes, network: str | None, max_event_bytes: float) -> Inbox:
    if (ledger := usable_ledger(store, recover=True)) is None:
        raise ArgumentError(
            f"An inbox needs an open SQL store, not a {type(store).__name__}. On any other, use plane.questions()."
        )
    return Inbox(QuestionDesk(ledger, routes, network, max_event_bytes, lambda: None))


def _invalid(path: str, message: str) -> EventValidationError:
    issue = Issue(path, message)
    return EventValidationError(f"The request is not valid at {issue}.", issues=[issue])


def _closed(id: str) -> QuestionClosedError:
    return QuestionClosedError(f"The question {id!r} has been answered, or is no longer being asked.")


def _wrong_type(question: StoredQuestion, problem: str) -> EventValidationError:
    expected = ", ".join(f'"{name}"' for name in question.expects)
    message = f'The question "{question.event.name}" expects {expected}. {problem}.'
    issues = [Issue("$.name", f"Expected one of: {expected}")]
    return EventValidationError(message, event_name=question.event.name, reason="undeclared", issues=issues)


class QuestionsInMemory:
    """The `QuestionStore` and the `QuestionKeeper` of a plane whose store has no claims."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[StoredQuestion, Callable[[Answer], None]]] = {}
        self._in_order: list[StoredQuestion] = []
        self._answered: dict[str, Answer] = {}
        #: Each with the nonce of its answer, if it had one.
        self._closed: OrderedDict[str, tuple[StoredQuestion, str | None]] = OrderedDict()

    def note_question(self, question: StoredQuestion, on_answer: Callable[[Answer], None]) -> None:
        self._open[question.id] = question, on_answer
        bisect.insort(self._in_order, question, key=_order)

    def note_closed(self, id: str, nonce: str | None = None) -> None:
        self._answered.pop(id, None)
        if (found := self._open.pop(id, None)) is not None:
            del self._in_order[bisect.bisect_left(self._in_order, _order(found[0]), key=_order)]
            self._closed[id] = found[0], nonce
            if len(self._closed) > REMEMBERED_QUESTIONS:
                self._closed.popitem(last=False)

    def note_all_closed(self, ids: Collection[str]) -> None:
        for id in ids:
            self.note_closed(id)

    async def open_questions(
        self, wanted: QuestionFilter, after: QuestionPlace | None, limit: int
    ) -> list[StoredQuestion]:
        first, found = 0 if after is None else bisect.bisect_right(self._in_order, after, key=_order), []
        for index in range(first, len(self._in_order)):
            if wanted.allows(question := self._in_order[index]):
                found.append(question)
                if len(found) == limit:
                    break
        return found

    async def question(self, id: str, network: str | None) -> tuple[StoredQuestion, bool] | None:
        if id in self._open:
            return self._open[id][0], True
        return (self._closed[id][0], False) if id in self._closed else None

    async def answer(self, answer: Answer) -> bool:
        if (found := self._open.get(id := answer.question_id)) is not None:
            self.note_closed(id, answer.nonce)
            self._answered[id] = answer
            found[1](answer)
        has_won = id in self._closed and self._closed[id][1] == answer.nonce
        await trio.lowlevel.cancel_shielded_checkpoint()
        return has_won

    async def answer_of(self, id: str) -> Answer | None:
        return self._answered.get(id)


def _order(question: StoredQuestion) -> QuestionPlace:
    return QuestionPlace(question.asked, question.id)
