"""Where history is kept, and how it is read."""

from typing import TYPE_CHECKING

from ..core.lazy import lazy_names
from .forks import ForkCopier
from .history import History
from .interface import ANY, START, AnyHead, ContextHold, EventPage, LatestEvent, Store, StoreKey
from .listing import Listing, list_runs
from .memory import MemoryStore
from .opening import open_postgres_store, open_sqlite_store
from .run_info import RunInfo, RunPage, RunQuery, RunSummary

if TYPE_CHECKING:
    from .inspection import LoggedEffect, PeriodUsage
    from .sql.inspector import StoreInspector
    from .sql.store import SqlStore
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        LoggedEffect=".inspection",
        PeriodUsage=".inspection",
        StoreInspector=".sql.inspector",
        SqlStore=".sql.store",
    )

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
