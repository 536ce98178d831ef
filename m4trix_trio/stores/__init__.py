"""Where history is kept, and how it is read."""

from .forks import ForkCopier
from .history import History
from .interface import ANY, START, AnyHead, ContextHold, EventPage, LatestEvent, Store, StoreKey
from .listing import Listing, list_runs
from .memory import MemoryStore
from .opening import open_postgres_store, open_sqlite_store
from .run_info import RunInfo, RunPage, RunQuery, RunSummary
from .sql.store import SqlStore

__all__ = [
    "ANY",
    "START",
    "AnyHead",
    "ContextHold",
    "EventPage",
    "ForkCopier",
    "History",
    "LatestEvent",
    "Listing",
    "MemoryStore",
    "RunInfo",
    "RunPage",
    "RunQuery",
    "RunSummary",
    "SqlStore",
    "Store",
    "StoreKey",
    "list_runs",
    "open_postgres_store",
    "open_sqlite_store",
]
