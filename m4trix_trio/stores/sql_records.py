"""The records of runs, as a group of appends changes them. Changing a record is also the test of its fence."""

from collections.abc import Sequence

from ..core.errors import ContextExpiredError, FencedError
from .interface import StoreKey
from .ledger import Claim, Entry
from .sql import Connection
from .sql_log import SqlLog

_HELD = "runs.token = given.token AND runs.fence = given.fence"


class Records:
    def __init__(self, db: Connection, entries: Sequence[Entry]) -> None:
        self._db = db
        self._opened: list[tuple[object, ...]] = []
        going_on = [(*each.claim, each.progress) for each in entries if each.progress and not each.opening]
        ended = [each.claim for each in entries if each.progress is None]
        parents = [each.opening.parent for each in entries if each.opening and each.opening.parent]
        select = f"SELECT runs.token, runs.fence FROM given CROSS JOIN runs WHERE {_HELD}"
        update = f"UPDATE runs SET progress = given.progress FROM given WHERE {_HELD} RETURNING runs.token, runs.fence"
        delete = "DELETE FROM runs WHERE (token, fence) IN (SELECT token, fence FROM given) RETURNING token, fence"
        self._held: set[Claim] = {
            *db.over("token, fence", parents, select + db.for_update),
            *db.over("token, fence, progress", going_on, update),
            *db.over("token, fence", ended, delete),
        }

    def admits(self, entry: Entry) -> bool:
        claim = entry.opening.parent if entry.opening else entry.claim
        return claim is None or claim in self._held

    def refusal(self, key: StoreKey, entry: Entry) -> Exception:
        query = "SELECT 1 FROM events WHERE context = ? AND event_id > ? AND event_id < ? LIMIT 1"
        token = entry.claim[0]
        if entry.opening or self._db.execute(query, SqlLog.of(self._db, key).id, token, f"{token}."):
            return FencedError("Another plane has taken the run over.")
        return ContextExpiredError(f"Context {key.context_id!r} was deleted while this run was live in it.")

    def open(self, entry: Entry, context: int, run_id: str) -> None:
        """The entry's events are new to the store."""
        if (opening := entry.opening) is not None:
            row = *entry.claim, context, run_id, opening.network, opening.family, opening.owner, opening.charter
            self._opened.append((*row, entry.progress))

    def save(self) -> None:
        columns = "token, fence, context, run_id, network, family, owner, charter, progress"
        self._db.over(columns, self._opened, f"INSERT INTO runs ({columns}, deaths) SELECT *, 0 FROM given")
