"""Where history is kept, and how it is read."""

from .forks import ForkCopier
from .history import History
from .inspection import LoggedEffect, PeriodUsage
from .interface import ANY, START, AnyHead, ContextHold, EventPage, LatestEvent, Store, StoreKey
from .listing import Listing, list_runs
from .memory import MemoryStore
from .opening import open_postgres_store, open_sqlite_store
from .run_info import RunInfo, RunPage, RunQuery, RunSummary
from .sql.inspector import StoreInspector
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
    "LoggedEffect",
    "MemoryStore",
    "PeriodUsage",
    "RunInfo",
    "RunPage",
    "RunQuery",
    "RunSummary",
    "SqlStore",
    "Store",
    "StoreInspector",
    "StoreKey",
    "list_runs",
    "open_postgres_store",
    "open_sqlite_store",
]
