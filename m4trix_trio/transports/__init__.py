"""How events reach the subscribers of other planes."""

from .interface import Listener, Message, Transport
from .memory import MemoryTransport

__all__ = ["Listener", "MemoryTransport", "Message", "Transport"]
