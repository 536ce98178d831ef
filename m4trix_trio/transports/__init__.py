"""How planes hear each other's events, and reach each other's runs."""

from .interface import Listener, Message, Relay, Transport
from .memory import MemoryTransport
from .opening import open_redis_transport

__all__ = ["Listener", "MemoryTransport", "Message", "Relay", "Transport", "open_redis_transport"]
