"""Reaching the runs of other planes, over a `Relay`."""
