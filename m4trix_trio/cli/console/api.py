"""What the page can ask for and do. Each handler takes the parameters of its request, which are all text."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import click

from m4trix_trio import AgentNetwork, Principal, QuestionInfo, Schema, UnknownQuestionError
from m4trix_trio.stores import RunQuery, SqlStore, StoreInspector, StoreKey

from ..questions import answer_in
from ..runs import cancel_in
from .drawing import describe_network
from .entries import Json, describe_effect, describe_event, describe_run, describe_whole_run
from .search import search
from .totals import Totals

Given = Mapping[str, str]
Handler = Callable[[Given], Awaitable[object]]

PAGE_RUNS, PAGE_ENTRIES, PAGE_QUESTIONS = 50, 5000, 50
#: A longer value is cut, and the page asks for the whole when it is looked at.
PREVIEW_BYTES = 200


class NotFoundError(Exception):
    pass


class Api:
    def __init__(self, store: SqlStore, name: str, networks: Sequence[AgentNetwork]) -> None:
        self._store, self._name, self._networks = store, name, networks
        self._inspector = StoreInspector(store)
        self._totals = Totals(self._inspector)
        self._inbox = AgentNetwork.setup(lambda net: None).inbox(store)  # with no name, it sees every network's
        reads = self.about, self.runs, self.run, self.entries, self.entry, self.search, self.questions, self.usage
        self.reads: dict[str, Handler] = {each.__name__: each for each in (*reads, self.schemas)}
        self.actions: dict[str, Handler] = {"answer": self.answer, "cancel": self.cancel} if networks else {}

    async def about(self, given: Given) -> Json:
        return {"db": self._name, "networks": [describe_network(each) for each in self._networks]}

    async def runs(self, given: Given) -> Json:
        if "id" in given:
            return {"runs": [describe_run(run) for run in await self._inspector.find_runs(given["id"])]}
        query = RunQuery(
            statuses=given["status"].split(",") if "status" in given else RunQuery().statuses,
            namespace=StoreKey.namespace_of(_principal(given)) if given.keys() & {"principal", "anonymous"} else None,
            context_id=given.get("session"),
            since=_moment(given, "since"),
            children="children" in given,
        )
        until = _moment(given, "until")
        before = given.get("before", None if until is None else self._inspector.cursor_at(until))
        page = await self._store.list_runs(query, before=before, limit=PAGE_RUNS)
        return {"runs": [describe_run(run) for run in page.runs], "cursor": page.cursor}

    async def run(self, given: Given) -> Json:
        if (run := await describe_whole_run(self._store, self._inspector, _key(given), _text(given, "run"))) is None:
            raise NotFoundError(f"There is no run {given['run']!r} in this session. It may have been deleted.")
        return run

    async def entries(self, given: Given) -> Json:
        """The next events and effects of a run. Both lists are empty once the page has all that is stored."""
        key, run_id = _key(given), _text(given, "run")
        events = await self._store.read_run_page(key, run_id, after=given.get("event"), limit=PAGE_ENTRIES)
        if events is None:
            raise NotFoundError("This run's session has been deleted.")
        after = run_id, _number(given, "effect")
        effects = await self._inspector.effects(key, run_id, after=after, limit=PAGE_ENTRIES)
        return {
            "events": [describe_event(each, PREVIEW_BYTES) for each in events],
            "effects": [describe_effect(each, PREVIEW_BYTES) for each in effects],
        }

    async def entry(self, given: Given) -> Json:
        """One event or effect, whole."""
        key, run_id = _key(given), _text(given, "run")
        if "event" in given:
            if event := await self._inspector.event(key, given["event"]):
                return describe_event(event)
        elif found := await self._inspector.effects(key, run_id, after=(run_id, _number(given, "effect") - 1), limit=1):
            return describe_effect(found[0])
        raise NotFoundError("That is no longer stored. Its session may have been deleted.")

    async def search(self, given: Given) -> Json:
        return await search(self._store, self._inspector, _key(given), _text(given, "q"))

    async def usage(self, given: Given) -> Json:
        edges = sorted(_number({"edges": each}, "edges") // 1000 for each in _text(given, "edges").split(","))
        return await self._totals.between(edges, recount="recount" in given)

    async def questions(self, given: Given) -> Json:
        """The oldest open ones: of a role, or of one run, or all."""
        # Listing as someone who has the role lets the store use its index.
        by = Principal("m4trix ui", {"roles": [given["role"]]}) if "role" in given else None
        limit, found = _number(given, "limit") or PAGE_QUESTIONS, list[Json]()
        async for each in self._inbox.questions(by, given.get("session")):
            if "run" in given and (each.run_id, each.principal_id) != (given["run"], given.get("principal")):
                continue
            if len(found) == limit:
                return {"questions": found, "hasMore": True}
            found.append(_describe_question(each))
        return {"questions": found, "hasMore": False}

    async def schemas(self, given: Given) -> Json:
        """The JSON Schema of each event that would answer a question."""
        for network in self._networks:
            with suppress(UnknownQuestionError):
                types = await network.inbox(self._store).answer_types(_text(given, "id"))
                return {name: Schema(cls).json_schema for name, cls in types.items()}
        raise NotFoundError("Another network asked this. To answer it, start the console with that MODULE:NAME.")

    async def answer(self, given: Given) -> Json:
        id = _text(given, "id")
        if not await answer_in(self._store, self._networks, id, _text(given, "json"), given.get("name"), None):
            raise NotFoundError(f"This network has no question {id!r}.")
        return {}

    async def cancel(self, given: Given) -> Json:
        reason = given.get("reason") or "cancelled"
        await cancel_in(self._store, _text(given, "run"), _text(given, "session"), _principal(given), reason)
        return {}


def _describe_question(question: QuestionInfo) -> Json:
    return {
        "id": question.id,
        "run": question.run_id,
        "session": question.context_id,
        "principal": question.principal_id,
        "role": question.of,
        "name": question.name,
        "at": question.asked_at.timestamp() * 1000,
        "expects": question.expects,
        "json": question.event.data.decode(),
    }


def _text(given: Given, name: str) -> str:
    if not given.get(name):
        raise click.ClickException(f"This request needs {name}=.")
    return given[name]


def _number(given: Given, name: str) -> int:
    text = given.get(name, "0")
    if not (text.isdecimal() and len(text) < 19):
        raise click.ClickException(f"{name}= takes a whole number, not {text[:40]!r}.")
    return int(text)


def _moment(given: Given, name: str) -> datetime | None:
    return datetime.fromtimestamp(min(_number(given, name) / 1000, 2**33), UTC) if name in given else None


def _principal(given: Given) -> Principal | None:
    return Principal(given["principal"]) if "principal" in given else None


def _key(given: Given) -> StoreKey:
    return StoreKey.of(_text(given, "session"), _principal(given))
