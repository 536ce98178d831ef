"""Networks in asyncio programs, and asyncio libraries in agents.

What you hand to the library runs on Trio. This package only carries calls between the two, and is built from the
public names alone.
"""

from .to_asyncio import call, enter
from .to_trio import call_trio, enter_trio
from .wrappers import Bridge, ContextFeed, EventReader, EventStream, Feed, History, Plane, Run, Session, Store, open

__all__ = [
    "Bridge",
    "ContextFeed",
    "EventReader",
    "EventStream",
    "Feed",
    "History",
    "Plane",
    "Run",
    "Session",
    "Store",
    "call",
    "call_trio",
    "enter",
    "enter_trio",
    "open",
]
