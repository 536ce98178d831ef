"""Tools for testing networks, stores and transports. They need no particular test runner."""

from . import model
from .faulty_store import FaultyStore, InjectedFault
from .history import Violation, check_history
from .schedules import StuckError, explore
from .store_contract import STORE_CONTRACT, run_store_contract
from .transport_contract import TRANSPORT_CONTRACT, run_transport_contract

__all__ = [
    "STORE_CONTRACT",
    "TRANSPORT_CONTRACT",
    "FaultyStore",
    "InjectedFault",
    "StuckError",
    "Violation",
    "check_history",
    "explore",
    "model",
    "run_store_contract",
    "run_transport_contract",
]
