"""Tools for testing networks, stores and transports. They need no particular test runner."""

from .store_contract import STORE_CONTRACT, run_store_contract
from .transport_contract import TRANSPORT_CONTRACT, run_transport_contract

__all__ = ["STORE_CONTRACT", "TRANSPORT_CONTRACT", "run_store_contract", "run_transport_contract"]
