"""Where history is kept, and how it is read."""

from .history import History
from .interface import ANY, START, AnyHead, ContextHold, EventPage, LatestEvent, Store, StoreKey
from .memory import MemoryStore
from .opening import open_postgres_store, open_sqlite_store
from .sql.store import SqlStore

__all__ = [
    "ANY",
    "START",
    "AnyHead",
    "ContextHold",
    "EventPage",
    "History",
    "LatestEvent",
    "MemoryStore",
    "SqlStore",
    "Store",
    "StoreKey",
    "open_postgres_store",
    "open_sqlite_store",
]
