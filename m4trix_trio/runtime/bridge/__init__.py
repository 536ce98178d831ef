"""Runs in wire form, for a proxy's code. `bridge.py` is the part to read first."""

from .bridge import Bridge
from .plan import BridgeOptions, BridgePlan

__all__ = ["Bridge", "BridgeOptions", "BridgePlan"]
