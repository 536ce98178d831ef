"""The ledger in SQL tables. Leases are by the database's clock, so the clocks of the servers need not agree."""

from collections import Counter
from collections.abc import Awaitable, Collection, Sequence
from typing import Any

from ...core.batches import Batched
from ...core.envelope import StoredEvent
from ...core.errors import StoreFormatError
from ...core.scheduling import Wakeup
from ..interface import ANY, AnyHead, EventPage, StoreKey
from ..ledger import NOBODY, Claim, ClaimLostError, ContextGlance, Entry, Glance, Log, Record, RunKey, Standing
from ..questions import Answer, QuestionFilter, QuestionPlace, StoredQuestion
from . import questions
from .database import Connection
from .events import SqlLog
from .threads import DatabaseThreads
from .writes import CANCEL, Append, rejoin_lines

POLL_SECONDS = 0.2
#: The kinds of row in a run's log.
_EVENT, _EFFECT, _ANSWER = range(3)

#: True of a lease that holds at the time `?`, which is given twice. A clock that began again has ended every lease.
_HOLDS = "planes.renewed <= ? AND planes.expires > ?"
_OF_RUN = "context = (SELECT id FROM contexts WHERE namespace = ? AND context_id = ?) AND run_id = ?"
_HAS_EVENTS = "EXISTS (SELECT 1 FROM runs WHERE (runs.context, runs.run_id) = (claims.context, claims.run_id))"
_STANDING = (
    f"token, family, run_id, network, owner, recoverable, cancel IS NOT NULL, {_HAS_EVENTS}, coalesce(due, 1) = 0,"
    f" (SELECT expires FROM planes WHERE planes.id = claims.owner AND {_HOLDS}),"
    f" EXISTS (SELECT 1 FROM planes WHERE planes.network = claims.network AND recovers = 1 AND {_HOLDS})"
)
#: The claims of the runs in `given`, whose columns are `_RUN_KEY`.
_GIVEN_CLAIMS = (
    "given CROSS JOIN contexts CROSS JOIN claims WHERE contexts.namespace = given.namespace"
    " AND context_id = given.name AND claims.context = contexts.id AND claims.run_id = given.run"
)
_RUN_KEY = "namespace, name, run"
#: Steps through the index from one owner to the next, so it costs the same however many runs they have.
_OWNERS = (
    "WITH RECURSIVE owners (id) AS ("
    f"SELECT (SELECT owner FROM claims WHERE network = ? AND owner > '{NOBODY}' ORDER BY owner LIMIT 1)"
    " UNION ALL SELECT (SELECT owner FROM claims WHERE network = ? AND owner > owners.id ORDER BY owner LIMIT 1)"
    " FROM owners WHERE id IS NOT NULL)"
)


class SqlLedger:
    poll_seconds = POLL_SECONDS

    def __init__(self, threads: DatabaseThreads, is_read_only: bool) -> None:
        self._threads = threads
        self.is_read_only = is_read_only
        self._find_standing = Batched(self._find_standings)
        self._find_question = Batched(self._find_questions)
        self._store_answer = Batched(self._store_answers)
        self._rejoin_line = Batched(self._rejoin_lines)

    def report_changes(self, listener: Wakeup) -> None:
        """The writes of other processes are found only by polling."""

    def append(
        self, key: StoreKey, events: Sequence[StoredEvent], entry: Entry, expected_head: str | AnyHead | None = ANY
    ) -> Awaitable[str]:
        return self._threads.write(Append(key, events, expected_head, entry.opening is not None, entry))

    # The line, and cancelling

    async def join_line(self, key: StoreKey, entry: Entry) -> bool:
        return bool(await self._threads.write(Append(key, (), ANY, True, entry)))

    async def rejoin_line(self, key: StoreKey, claim: Claim) -> bool:
        if (is_first := await self._rejoin_line((key, claim))) is None:
            raise ClaimLostError("Another plane has taken the run over.")
        return is_first

    async def _rejoin_lines(self, runs: Sequence[tuple[StoreKey, Claim]]) -> list[bool | None]:
        firsts: list[bool | None] = await self._threads.write(lambda db: rejoin_lines(db, runs))
        return firsts

    async def firsts_in_line(self, keys: Collection[StoreKey]) -> dict[StoreKey, Standing]:
        def find(db: Connection) -> dict[StoreKey, Standing]:
            first = "SELECT token FROM claims WHERE context = contexts.id AND place IS NOT NULL ORDER BY place LIMIT 1"
            query = (
                f"SELECT given.namespace, given.name, {_STANDING} FROM given CROSS JOIN contexts CROSS JOIN claims"
                f" WHERE contexts.namespace = given.namespace AND context_id = given.name AND token = ({first})"
            )
            rows = db.with_rows("namespace, name", list(keys), query, *[now := db.now()] * 4)
            return {(key := StoreKey(*row[:2])): _standing(key, row[2:], now) for row in rows}

        return await self._threads.read(find)

    async def standing(self, key: StoreKey, run_id: str) -> Standing | None:
        return await self._find_standing((key, run_id))

    async def _find_standings(self, runs: Sequence[RunKey]) -> list[Standing | None]:
        return await self._threads.read(lambda db: _standings(db, runs))

    async def cancel(self, key: StoreKey, run_id: str, reason: str) -> Standing | None:
        def cancel(db: Connection) -> Standing | None:
            db.execute(f"{CANCEL} AND {_OF_RUN}", reason, *key, run_id)
            return _standings(db, [(key, run_id)])[0]

        standing: Standing | None = await self._threads.write(cancel)
        return standing

    async def cancellations(self, plane: str) -> list[tuple[StoreKey, str, str, str]]:
        # Only `claims_cancelled` has this order. Given `owner = ?`, PostgreSQL may read all of `claims_by_owner`.
        query = (
            "SELECT namespace, context_id, run_id, token, cancel FROM claims CROSS JOIN contexts"
            " WHERE owner BETWEEN ? AND ? AND cancel IS NOT NULL AND contexts.id = claims.context ORDER BY owner"
        )
        rows = await self._threads.read(lambda db: db.in_index_order(query, plane, plane))
        return [(StoreKey(*key), run_id, token, reason) for *key, run_id, token, reason in rows]

    # Questions

    async def open_questions(
        self, wanted: QuestionFilter, after: QuestionPlace | None, limit: int
    ) -> list[StoredQuestion]:
        return await self._threads.read(lambda db: questions.open_questions(db, wanted, after, limit))

    async def question(self, id: str, network: str | None) -> tuple[StoredQuestion, bool] | None:
        found = await self._find_question(id)
        return (found[0], found[2]) if found is not None and network in (None, found[1]) else None

    async def _find_questions(self, ids: Sequence[str]) -> list[tuple[StoredQuestion, str, bool] | None]:
        return list(map((await self._threads.read(lambda db: questions.find_questions(db, ids))).get, ids))

    async def answer(self, answer: Answer) -> bool:
        return await self._store_answer(answer)

    async def _store_answers(self, answers: Sequence[Answer]) -> list[bool]:
        accepted: list[bool] = await self._threads.write(lambda db: questions.store_answers(db, answers))
        return accepted

    async def answer_of(self, id: str) -> Answer | None:
        found = await self._threads.read(lambda db: questions.pending_answers(db, "questions.id = ?", id))
        return found[0][-1] if found else None

    async def answers(self, plane: str) -> list[tuple[StoreKey, str, str, Answer]]:
        is_ours = "owner || '' = ?"  # which no index serves, so the search begins with the few answered questions
        return await self._threads.read(lambda db: questions.pending_answers(db, is_ours, plane))

    # Reading the past

    async def page_as_of(
        self,
        key: StoreKey,
        cursor: str,
        limit: int | None,
        before: str | None,
        after: str | None,
        names: Sequence[str] | None,
    ) -> EventPage:
        return await self._threads.read(lambda db: SqlLog.of(db, key).as_of(cursor).page(limit, before, after, names))

    async def run_as_of(self, key: StoreKey, cursor: str, run_id: str) -> list[StoredEvent]:
        return await self._threads.read(lambda db: SqlLog.of(db, key).as_of(cursor).run(run_id))

    # Following runs from outside

    async def glance(self, runs: Collection[RunKey]) -> dict[RunKey, Glance]:
        def look(db: Connection) -> dict[RunKey, Glance]:
            leased = f"SELECT id FROM planes WHERE planes.id = claims.owner AND {_HOLDS}"
            last = (
                "SELECT event_id FROM events WHERE events.context = claims.context AND events.run_id = claims.run_id"
                " ORDER BY position DESC LIMIT 1"
            )
            query = (
                f"SELECT given.namespace, given.name, given.run, ({leased}), owner <> '{NOBODY}' OR due <= 0, ({last})"
                f" FROM {_GIVEN_CLAIMS}"
            )
            rows = db.with_rows(_RUN_KEY, [(*key, run_id) for key, run_id in runs], query, *[db.now()] * 2)
            return {
                (StoreKey(*key), run_id): Glance(owner or NOBODY, bool(needs_owner and not owner), last_id)
                for *key, run_id, owner, needs_owner, last_id in rows
            }

        return await self._threads.read(look)

    async def glance_at_contexts(self, keys: Collection[StoreKey]) -> dict[StoreKey, ContextGlance]:
        query = (
            "SELECT given.namespace, given.name, generation, size, claims.run_id, owner FROM given CROSS JOIN contexts"
            f" LEFT JOIN claims ON claims.context = contexts.id AND owner <> '{NOBODY}' AND {_HAS_EVENTS}"
            " WHERE contexts.namespace = given.namespace AND context_id = given.name"
        )
        rows = await self._threads.read(lambda db: db.with_rows("namespace, name", list(keys), query))
        found: dict[StoreKey, tuple[str, int, set[tuple[str, str]]]] = {}
        for namespace, name, generation, size, run_id, owner in rows:
            runs = found.setdefault(StoreKey(namespace, name), (generation, size, set()))[2]
            if run_id is not None:
                runs.add((run_id, owner))
        return {
            key: ContextGlance(generation, size, frozenset(runs)) for key, (generation, size, runs) in found.items()
        }

    async def note_clients(self, runs: Collection[RunKey]) -> None:
        def note(db: Connection) -> None:
            # A row that its owner is writing is skipped, and gets the next note.
            free = f"SELECT token FROM claims WHERE token IN (SELECT token FROM {_GIVEN_CLAIMS}){db.skip_locked}"
            update = f"UPDATE claims SET client_seen = ? WHERE token IN ({free})"
            db.with_rows(_RUN_KEY, [(*key, run_id) for key, run_id in runs], update, db.now())

        await self._threads.write(note)

    async def had_client(self, token: str, seconds: float) -> bool:
        query = "SELECT 1 FROM claims WHERE token = ? AND client_seen >= ?"
        return bool(await self._threads.read(lambda db: db.execute(query, token, db.now() - round(seconds * 1000))))

    # Leases

    async def renew(self, plane: str, network: str, seconds: float, recovers: bool) -> bool:
        def renew(db: Connection) -> bool:
            now = db.now()
            expires = now + round(seconds * 1000)
            update = f"UPDATE planes SET renewed = ?, expires = ? WHERE id = ? AND {_HOLDS} RETURNING id"
            if db.execute(update, now, expires, plane, now, now):
                return True
            db.execute("DELETE FROM planes WHERE id = ? OR expires <= ?", plane, now)
            insert = "INSERT INTO planes (id, network, recovers, renewed, expires) VALUES (?, ?, ?, ?, ?)"
            db.execute(insert, plane, network, int(recovers), now, expires)
            return False

        return bool(await self._threads.write(renew, urgent=True))

    async def release_dead(self, plane: str, network: str, recoverable_too: bool) -> None:
        def find(db: Connection) -> list[str]:
            theirs = "SELECT 1 FROM claims WHERE network = ? AND owner = owners.id AND recoverable <= ?"
            leased = f"SELECT 1 FROM planes WHERE planes.id = owners.id AND {_HOLDS}"
            query = f"{_OWNERS} SELECT id FROM owners WHERE id <> ? AND EXISTS ({theirs}) AND NOT EXISTS ({leased})"
            rows = db.execute(query, network, network, plane, network, int(recoverable_too), *[db.now()] * 2)
            return [owner for (owner,) in rows]

        def release(db: Connection) -> None:
            # A frozen owner may hold some rows, and waiting for those would stall every write of this plane.
            theirs = f"SELECT token FROM claims WHERE network = ? AND owner = ? AND recoverable <= ?{db.skip_locked}"
            update = f"UPDATE claims SET owner = '{NOBODY}', deaths = deaths + 1 WHERE token IN ({theirs})"
            for owner in find(db):
                db.execute(update, network, owner, int(recoverable_too))

        if await self._threads.read(find):
            await self._threads.write(release)

    # Taking runs, and letting go of them

    async def available(self, plane: str, network: str, recoverable_too: bool, limit: int, now: int) -> list[str]:
        arm = (
            f"SELECT * FROM (SELECT family FROM claims WHERE network = ? AND owner = '{NOBODY}' AND recoverable = ?"
            " AND due <= ? AND coalesce(refused_by, '') <> ? LIMIT ?) AS arm"
        )
        kinds = range(1 + recoverable_too)
        parameters = [value for kind in kinds for value in (network, kind, now, plane, limit)]
        rows = await self._threads.read(lambda db: db.execute(" UNION ALL ".join([arm] * len(kinds)), *parameters))
        return list({family: None for (family,) in rows})

    async def take(self, plane: str, families: Collection[str]) -> list[Record]:
        def take_whole(db: Connection) -> Sequence[Any]:
            theirs, given = "family IN (SELECT id FROM given)", [(family,) for family in families]
            every = f"SELECT family FROM claims WHERE {theirs}"
            locked = db.with_rows("id", given, f"{every} AND owner IN ('{NOBODY}', ?){db.skip_locked}", plane)
            sizes, free = Counter(db.with_rows("id", given, every)), Counter(locked)
            whole = [family for family, size in sizes.items() if free[family] == size]
            of_context = "(SELECT {} FROM contexts WHERE contexts.id = claims.context)".format
            return db.with_rows(
                "id",
                whole,
                f"UPDATE claims SET owner = ?, fence = fence + 1, due = 0 WHERE {theirs}"
                " RETURNING token, fence, family,"
                f" {of_context('namespace')}, {of_context('context_id')}, run_id, network, recoverable, deaths, cancel,"
                f" start, progress, {_HAS_EVENTS}",
                plane,
            )

        def take(db: Connection) -> list[Record]:
            rows = db.at_once(lambda: take_whole(db))
            return [Record(row[:2], row[2], StoreKey(*row[3:5]), *row[5:]) for row in rows]

        records: list[Record] = await self._threads.write(take)
        return records

    async def logs(self, tokens: Collection[str]) -> dict[str, Log]:
        def read(db: Connection) -> dict[str, Log]:
            logs = {token: Log([], [], []) for token in tokens}
            of_table = (
                "SELECT claims.token, {1}, position, body FROM given CROSS JOIN claims CROSS JOIN {0}"
                " WHERE claims.token = given.run AND {0}.context = claims.context AND {0}.run_id = claims.run_id"
            ).format
            query = (
                f"{of_table('events', _EVENT)} UNION ALL {of_table('effects', _EFFECT)}"
                f" UNION ALL SELECT token, {_ANSWER}, 0, answer FROM {questions.ANSWERS_OF_RUNS}"
            )
            for token, kind, position, body in sorted(db.with_rows("run", [(token,) for token in tokens], query)):
                if kind == _EVENT:
                    logs[token].events.append(body)
                elif kind == _EFFECT:
                    logs[token].effects.append((position, body))
                else:
                    logs[token].answers.append(questions.decode_answer(body))
            return logs

        try:
            return await self._threads.read(read)
        except StoreFormatError:
            # A damaged row must not hold up the other runs. Its own run gets a body that is no event, and is refused.
            if len(tokens) == 1:
                return {token: Log([b""], [], []) for token in tokens}
            return {token: (await self.logs([token]))[token] for token in tokens}

    async def owned(self, plane: str, network: str) -> set[Claim]:
        query = "SELECT token, fence FROM claims WHERE network = ? AND owner = ?"
        return set(await self._threads.read(lambda db: db.execute(query, network, plane), urgent=True))

    async def release(self, plane: str, families: Collection[Claim]) -> None:
        retaken = "SELECT 1 FROM claims WHERE token = given.id AND claims.fence > given.fence"
        held = f"SELECT id FROM given WHERE NOT EXISTS ({retaken})"
        update = f"UPDATE claims SET owner = '{NOBODY}' WHERE family IN ({held}) AND owner = ?"
        await self._threads.write(
            lambda db: db.at_once(lambda: db.with_rows("id, fence", list(families), update, plane))
        )

    async def refuse(self, plane: str, family: str, reason: str) -> None:
        def refuse(db: Connection) -> None:
            update = f"UPDATE claims SET owner = '{NOBODY}', refused_by = ? WHERE family = ? AND owner = ?"
            rows = db.execute(f"{update} RETURNING context, run_id", plane, family, plane)
            update = "UPDATE runs SET error = ? WHERE (context, run_id) IN (SELECT context, run_id FROM given)"
            db.with_rows("context, run_id", rows, update, reason)

        await self._threads.write(refuse)

    async def hand_over(self, plane: str, network: str, keep: Collection[str]) -> None:
        def hand_over(db: Connection) -> None:
            """There may be too many to name in one condition, so those that it keeps step aside meanwhile."""
            kept, aside = [(family,) for family in keep], f"{plane} keeps"
            move = "UPDATE claims SET owner = ? WHERE owner = ? AND"
            db.with_rows("id", kept, f"{move} family IN (SELECT id FROM given)", aside, plane)
            db.execute(f"{move} network = ? AND recoverable = 1", NOBODY, plane, network)
            db.execute(f"{move} network = ?", plane, aside, network)

        await self._threads.write(hand_over)

    async def leave(self, plane: str, network: str) -> None:
        def leave(db: Connection) -> None:
            db.execute(f"UPDATE claims SET owner = '{NOBODY}' WHERE network = ? AND owner = ?", network, plane)
            db.execute("DELETE FROM planes WHERE id = ?", plane)

        await self._threads.write(leave)


def _standings(db: Connection, runs: Sequence[RunKey]) -> list[Standing | None]:
    query = f"SELECT given.namespace, given.name, {_STANDING} FROM {_GIVEN_CLAIMS}"
    rows = db.with_rows(_RUN_KEY, [(*key, run_id) for key, run_id in runs], query, *[now := db.now()] * 4)
    found = (_standing(StoreKey(*row[:2]), row[2:], now) for row in rows)
    return list(map({(each.key, each.run_id): each for each in found}.get, runs))


def _standing(key: StoreKey, row: Sequence[Any], now: int) -> Standing:
    token, family, run_id, network, owner, *flags, expires, can_be_taken = row
    left = 0 if expires is None else (expires - now) / 1000
    is_recoverable, is_cancelled, has_events, is_due = map(bool, flags)
    return Standing(
        key,
        token,
        family,
        run_id,
        network,
        owner,
        is_recoverable,
        is_cancelled,
        has_events,
        is_due,
        left,
        bool(can_be_taken),
    )
