"""Where history is kept, and how it is read."""

from .history import History
from .interface import ANY, START, AnyHead, ContextHold, EventPage, LatestEvent, Store, StoreKey
from .memory import MemoryStore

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
]
