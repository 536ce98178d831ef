"""Questions, and what a waiting or recoverable run stores beside its events, in SQL tables.

A question is open, then answered, and closed once its run has stored the answer as an event or has stopped waiting.
Whoever answers locks the run's claim first, as its owner's writes do. So a run is never left asleep with an answer.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from ...core.envelope import StoredEvent
from ..interface import StoreKey
from ..ledger import Entry
from ..questions import Answer, QuestionFilter, QuestionPlace, StoredQuestion
from .database import Connection, Select

OPEN, ANSWERED, CLOSED = range(3)
#: Stands for NULL in `given`, where a column of nothing but NULLs would have no type.
_NEVER = -1
#: Written so that the index by run is used, and not the one of all answered questions.
_IS_ANSWERED = f"state < {CLOSED} AND state > {OPEN}"
#: The answered questions of the runs whose tokens are `given.run`. For a join, SQLite may read all into a Bloom filter.
ANSWERS_OF_RUNS = f"questions WHERE token IN (SELECT run FROM given) AND {_IS_ANSWERED}"
_COLUMNS = "id, namespace, context_id, run_id, role, body, expects, asked"

_encode = msgspec.json.Encoder().encode


def write_waits_and_effects(db: Connection, entries: Sequence[Entry]) -> None:
    """Their claims are locked, and exist."""
    of_claim = "given CROSS JOIN claims WHERE claims.token = given.token"
    db.with_rows(
        "token, position, body",
        [(entry.claim[0], *effect) for entry in entries for effect in entry.effects],
        "INSERT INTO effects (context, run_id, position, body)"
        f" SELECT context, run_id, position, body FROM {of_claim} ON CONFLICT DO NOTHING",
    )
    db.with_rows(
        "token, id, namespace, name, root, role, body, expects, asked",
        [(entry.claim[0], *_row(question)) for entry in entries for question in entry.asked],
        "INSERT INTO questions (id, token, network, namespace, context_id, run_id, role, body, expects, asked, state)"
        f" SELECT id, given.token, network, namespace, name, root, role, body, expects, asked, {OPEN} FROM {of_claim}"
        " ON CONFLICT DO NOTHING",
    )
    close = f"UPDATE questions SET state = {CLOSED}, answer = NULL WHERE"
    db.with_rows("id", [(id,) for entry in entries for id in entry.closed], f"{close} id IN (SELECT id FROM given)")
    db.with_rows(
        "token",
        [entry.claim[:1] for entry in entries if entry.closes_all],
        f"{close} state < {CLOSED} AND token IN (SELECT token FROM given)",
    )
    has_answer = f"SELECT 1 FROM questions WHERE questions.token = given.token AND {_IS_ANSWERED}"
    db.with_rows(
        "token, due, holds_turn",
        [
            (entry.claim[0], _NEVER if rest.due is None else rest.due, int(rest.holds_turn))
            for entry in entries
            if (rest := entry.rest) is not None
        ],
        f"UPDATE claims SET due = CASE WHEN cancel IS NULL AND NOT EXISTS ({has_answer})"
        f" THEN nullif(given.due, {_NEVER}) ELSE 0 END, place = CASE holds_turn WHEN 1 THEN coalesce(place, 0) END"
        " FROM given WHERE claims.token = given.token",
    )


def _row(question: StoredQuestion) -> tuple[object, ...]:
    described = question.role or "", question.event.to_json(), _encode(question.expects), question.asked
    return question.id, *question.key, question.run_id, *described


def _question(row: Sequence[Any]) -> StoredQuestion:
    id, namespace, context_id, run_id, role, body, expects, asked = row
    event, key = StoredEvent.from_json(body), StoreKey(namespace, context_id)
    return StoredQuestion(id, key, run_id, role or None, event, msgspec.json.decode(expects), asked)


def open_questions(
    db: Connection, wanted: QuestionFilter, after: QuestionPlace | None, limit: int
) -> list[StoredQuestion]:
    """One select for each role, so that each reads a range of an index."""
    arms: list[dict[str, str]] = [{}]
    if wanted.namespace is not None:
        arms = [{"role": role} for role in set(wanted.roles) if role]
        arms.append({"namespace": wanted.namespace})
    since, rows = (0, "") if after is None else (after.asked, after.id), []
    for arm in arms:
        text = f"state = {OPEN}" + " AND role = ''" * ("namespace" in arm)
        condition = (text, ()) if wanted.network is None else (f"{text} AND network = ?", (wanted.network,))
        if wanted.context_id is None:
            rows += _in_range(db, arm, condition, since, limit)
        else:
            rows += _in_context(db, {"context_id": wanted.context_id, **arm}, condition, since, limit)
    return [_question(row) for row in sorted(rows, key=lambda row: (row[-1], row[0]))[:limit]]


def _in_range(
    db: Connection, equal: dict[str, str], condition: Select, since: tuple[int, str], limit: int
) -> list[Any]:
    """The column in `equal`, if any, is worded as a range, in an order that only its own index has.

    Given an equality, a planner may walk all open questions in the hope that the value is common.
    """
    order, start = ", ".join([*equal, "asked", "id"]), (*equal.values(), *since)
    end = "".join(f" AND {column} <= ?" for column in equal)
    return db.in_index_order(
        f"SELECT {_COLUMNS} FROM questions WHERE {condition[0]} AND ({order}) > ({', '.join('?' * len(start))}){end}"
        f" ORDER BY {order} LIMIT ?",
        *(*condition[1], *start, *equal.values(), limit),
    )


def _in_context(
    db: Connection, equal: dict[str, str], condition: Select, since: tuple[int, str], limit: int
) -> list[Any]:
    """A context has few questions. The inner LIMIT keeps a planner from trying the indexes of all open ones instead."""
    theirs = f"SELECT * FROM questions WHERE {' AND '.join(f'{column} = ?' for column in equal)} LIMIT {2**62}"
    return db.execute(
        f"SELECT {_COLUMNS} FROM ({theirs}) AS theirs WHERE {condition[0]} AND (asked, id) > (?, ?)"
        " ORDER BY asked, id LIMIT ?",
        *(*equal.values(), *condition[1], *since, limit),
    )


def find_questions(db: Connection, ids: Sequence[str]) -> dict[str, tuple[StoredQuestion, str, bool]]:
    """Each with its network, and whether it is open."""
    query = f"SELECT {_COLUMNS}, network, state FROM questions WHERE id IN (SELECT id FROM given)"
    rows = db.with_rows("id", [(id,) for id in ids], query)
    return {row[0]: (_question(row[:-2]), row[-2], row[-1] == OPEN) for row in rows}


def store_answers(db: Connection, answers: Sequence[Answer]) -> list[bool]:
    """Return whether each was accepted. A run that is ending, or will be abandoned, accepts none."""
    accepted = {nonce for (nonce,) in db.at_once(lambda: _store_first_answers(db, answers))}
    return [each.nonce in accepted for each in answers]


def _store_first_answers(db: Connection, answers: Sequence[Answer]) -> Sequence[Any]:
    """Return the nonce of each question's answer."""
    firsts = {each.question_id: (each.question_id, _encode(each), each.nonce) for each in reversed(answers)}
    columns, rows, theirs = "id, answer, nonce", list(firsts.values()), "id IN (SELECT id FROM given)"
    asking = f"SELECT token FROM questions WHERE {theirs} AND state = {OPEN}"
    db.with_rows(columns, rows, f"UPDATE claims SET due = 0 WHERE token IN ({asking})")
    is_asking = (
        "SELECT 1 FROM claims WHERE claims.token = questions.token AND decided = 0 AND cancel IS NULL"
        " AND (recoverable = 1 OR EXISTS (SELECT 1 FROM planes WHERE planes.id = owner AND expires > ?))"
    )
    db.with_rows(
        columns,
        rows,
        f"UPDATE questions SET state = {ANSWERED}, answer = given.answer, nonce = given.nonce FROM given"
        f" WHERE questions.id = given.id AND state = {OPEN} AND EXISTS ({is_asking})",
        db.now(),
    )
    return db.with_rows(columns, rows, f"SELECT nonce FROM questions WHERE {theirs}")


def pending_answers(db: Connection, condition: str, *parameters: object) -> list[tuple[StoreKey, str, str, Answer]]:
    """The key, run id and token of the run that asked, and the answer."""
    rows = db.execute(
        "SELECT contexts.namespace, contexts.context_id, claims.run_id, claims.token, answer"
        f" FROM questions CROSS JOIN claims CROSS JOIN contexts WHERE state = {ANSWERED}"
        f" AND claims.token = questions.token AND contexts.id = claims.context AND {condition}",
        *parameters,
    )
    return [(StoreKey(*key), run_id, token, decode_answer(answer)) for *key, run_id, token, answer in rows]


decode_answer = msgspec.json.Decoder(Answer).decode
