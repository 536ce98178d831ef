"""Where history is kept, and how it is read."""

from .history import History
from .interface import ANY, START, AnyHead, ContextHold, EventPage, LatestEvent, Store, StoreKey
from .memory import MemoryStore
from .sqlite import open_sqlite_store

__all__ = [
    "ANY",
    "START",
    "AnyHead",
    "ContextHold",
    "EventPage",
    "History",
    "LatestEvent",
    "MemoryStore",
    "Store",
    "StoreKey",
    "open_sqlite_store",
]
