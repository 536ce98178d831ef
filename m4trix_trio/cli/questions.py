"""Listing and answering stored questions. Neither opens a plane, so no run is taken over or run."""

import sys
from collections.abc import Sequence
from contextlib import suppress

import attrs
import click
import msgspec

from m4trix_trio import AgentNetwork, EventValidationError, Principal, QuestionInfo, UnknownQuestionError
from m4trix_trio.stores import Store

from .database import Database
from .runs import print_json
from .terminal import as_line, note

PAYLOAD_SHOWN = 200


@attrs.frozen
class Filters:
    context_id: str | None
    principal: str | None
    anonymous: bool
    role: str | None
    name: str | None

    def take(self, question: QuestionInfo) -> bool:
        is_theirs = question.principal_id is None if self.anonymous else self.principal in (None, question.principal_id)
        return is_theirs and self.role in (None, question.of) and self.name in (None, question.name)


async def print_questions(db: Database, filters: Filters, limit: int, as_json: bool) -> None:
    """A missing file has no questions, and is not made."""
    if db.is_missing:
        return
    nameless = AgentNetwork.setup(lambda net: None)  # which sees the questions of every network
    # Listing as someone who has the role lets the store use its index.
    by = None if filters.role is None else Principal("m4trix questions", {"roles": [filters.role]})
    async with db.open(read_only=True) as store:
        count = 0
        async for question in nameless.inbox(store).questions(by, filters.context_id):
            if not filters.take(question):
                continue
            if limit and count == limit:
                sys.stdout.flush()
                note(f"These are the oldest {limit}. To list all, give --limit 0.")
                return
            (_print_fields if as_json else _print_line)(question)
            count += 1


async def answer(
    db: Database, networks: Sequence[AgentNetwork], id: str, data: str | bytes, name: str | None, by: Principal | None
) -> None:
    async with db.open(read_only=True), db.open() as store:  # the first refuses a store that does not exist
        if not await answer_in(store, networks, id, data, name, by):
            whose = "" if by is None else f" that {by.id!r} may answer"
            raise click.ClickException(
                f"This network has no question {id!r} in {db}{whose}. `m4trix questions` lists them."
            )
    print(f"The answer to {as_line(id)} is stored.")


async def answer_in(
    store: Store, networks: Sequence[AgentNetwork], id: str, data: str | bytes, name: str | None, by: Principal | None
) -> bool:
    """Return False if none of the networks has the question."""
    for network in networks:
        with suppress(UnknownQuestionError):
            try:
                await network.inbox(store).answer_raw(id, data, by, name=name)
            except EventValidationError as error:
                raise click.ClickException(f"{_faults(error)} The question is still open.") from None
            return True
    return False


def _faults(error: EventValidationError) -> str:
    if error.reason == "undeclared" or not error.issues:
        return str(error)
    return f"The answer is not valid at {'; '.join(map(str, error.issues))}."


def _print_fields(question: QuestionInfo) -> None:
    fields = attrs.asdict(question, recurse=False)
    print_json({"payload": msgspec.Raw(fields.pop("event").data), **fields})


def _print_line(question: QuestionInfo) -> None:
    columns = question.id, question.of, question.context_id, question.principal_id, question.name
    print(
        f"{question.asked_at.astimezone():%Y-%m-%d %H:%M:%S}",
        *(as_line(each or "-") for each in columns),
        as_line(question.event.data.decode(), PAYLOAD_SHOWN),
        sep="  ",
    )
