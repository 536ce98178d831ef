"""The ledger in SQL tables. Leases are by the database's clock, so those of the servers need not agree."""

from collections import Counter
from collections.abc import Collection, Sequence

from ...core.envelope import StoredEvent
from ...core.errors import StoreFormatError
from ..interface import ANY, StoreKey
from ..ledger import Claim, Entry, Record
from .database import Connection
from .threads import DatabaseThreads
from .writes import Append

NOBODY = ""
#: A lease's row outlives it by this long, in case its plane was only frozen and begins another run.
_LINGER_MS = 7 * 86_400_000


class SqlLedger:
    def __init__(self, threads: DatabaseThreads) -> None:
        self._threads = threads

    async def append(self, key: StoreKey, events: Sequence[StoredEvent], entry: Entry) -> None:
        await self._threads.write(Append(key, events, ANY, entry.opening is not None, entry))

    async def renew(self, plane: str, network: str, seconds: float) -> bool:
        def renew(db: Connection) -> bool:
            now = db.now()
            expires = now + round(seconds * 1000)
            if db.execute(
                "UPDATE planes SET expires = ? WHERE id = ? AND expires > ? RETURNING id", expires, plane, now
            ):
                return True
            db.execute(
                "INSERT INTO planes (id, network, expires) VALUES (?, ?, ?)"
                " ON CONFLICT (id) DO UPDATE SET expires = excluded.expires",
                *(plane, network, expires),
            )
            db.execute(
                "DELETE FROM planes WHERE expires < ?"
                " AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.network = planes.network AND owner = planes.id)",
                now - _LINGER_MS,
            )
            return False

        return bool(await self._threads.write(renew, urgent=True))

    async def abandoned(self, plane: str, network: str) -> list[str]:
        def find(db: Connection) -> list[str]:
            gone = db.execute(
                "SELECT id FROM planes WHERE network = ? AND expires <= ? AND id <> ?", network, db.now(), plane
            )
            query = "SELECT context, family FROM given CROSS JOIN runs WHERE network = ? AND owner = given.id"
            # The oldest contexts come first, and neighbours share the pages of the indexes.
            return list({family: None for _, family in sorted(db.with_rows("id", [*gone, (NOBODY,)], query, network))})

        return await self._threads.read(find)

    async def take(self, plane: str, families: Collection[str]) -> list[Record]:
        def take(db: Connection) -> list[Record]:
            # A frozen owner may hold some rows, and waiting for those would stall every write of this plane.
            theirs, skipping = "family IN (SELECT id FROM given)", db.for_update and f"{db.for_update} SKIP LOCKED"
            given, every = [(family,) for family in families], f"SELECT family FROM runs WHERE {theirs}"
            leased = "SELECT 1 FROM planes WHERE planes.id = runs.owner AND planes.id <> ? AND expires > ?"
            locked = Counter(db.with_rows("id", given, f"{every} AND NOT EXISTS ({leased}){skipping}", plane, db.now()))
            whole = [
                family for family, size in Counter(db.with_rows("id", given, every)).items() if locked[family] == size
            ]
            rows = db.with_rows(
                "id",
                whole,
                "UPDATE runs SET owner = ?, fence = fence + 1,"
                f" deaths = deaths + CASE WHEN owner IN (?, ?) THEN 0 ELSE 1 END WHERE {theirs}"
                " RETURNING token, fence, family, context, run_id, deaths, charter, progress",
                *(plane, plane, NOBODY),
            )
            query = "SELECT id, namespace, context_id FROM contexts WHERE id IN (SELECT id FROM given)"
            keys = {id: StoreKey(*key) for id, *key in db.with_rows("id", [(row[3],) for row in rows], query)}
            return [Record(row[:2], row[2], keys[row[3]], *row[4:]) for row in rows]

        records: list[Record] = await self._threads.write(take)
        return records

    async def histories(self, tokens: Collection[str]) -> dict[str, list[bytes | str]]:
        query = (
            "SELECT runs.token, position, body FROM given CROSS JOIN runs CROSS JOIN events"
            " WHERE runs.token = given.id AND events.context = runs.context AND events.run_id = runs.run_id"
        )
        histories: dict[str, list[bytes | str]] = {token: [] for token in tokens}
        try:
            rows = await self._threads.read(lambda db: db.with_rows("id", [(token,) for token in tokens], query))
        except StoreFormatError:
            # A damaged row must not hold up the other runs. Its own run gets a body that is no event, and is refused.
            if len(tokens) == 1:
                return {token: [b""] for token in tokens}
            return {token: (await self.histories([token]))[token] for token in tokens}
        for token, _, body in sorted(rows):
            histories[token].append(body)
        return histories

    async def owned(self, plane: str, network: str) -> set[Claim]:
        query = "SELECT token, fence FROM runs WHERE network = ? AND owner = ?"
        return set(await self._threads.read(lambda db: db.execute(query, network, plane), urgent=True))

    async def release(self, plane: str, network: str, families: Collection[Claim] | None) -> None:
        def release(db: Connection) -> None:
            if families is None:
                db.execute("UPDATE runs SET owner = ? WHERE network = ? AND owner = ?", NOBODY, network, plane)
                db.execute("DELETE FROM planes WHERE id = ?", plane)
                return
            retaken = "SELECT 1 FROM runs WHERE token = given.id AND runs.fence > given.fence"
            held = f"SELECT id FROM given WHERE NOT EXISTS ({retaken})"
            update = f"UPDATE runs SET owner = ? WHERE family IN ({held}) AND owner = ?"
            db.with_rows("id, fence", list(families), update, NOBODY, plane)

        await self._threads.write(release)

    async def prospect(self, network: str, token: str) -> tuple[str, float] | None:
        def look(db: Connection) -> tuple[str, float] | None:
            expires = "coalesce((SELECT expires FROM planes WHERE id = owner), 0)"
            rows = db.execute(f"SELECT family, {expires} FROM runs WHERE token = ? AND network = ?", token, network)
            return (rows[0][0], max(rows[0][1] - db.now(), 0) / 1000) if rows else None

        return await self._threads.read(look)
