"""Runs that outlive their plane (G21 to G23). All of it plugs into a run through `run/hooks.py`.

records    what is stored of a run beside its history
stored     a run as it is read back, and what its agents have still to do
owner      this plane's identity in the store, and the writes that it has put off
hooks      what an agent has finished, and what of its work is a repeat
log        writing a run's progress with its events, and restoring a run
takeover   the plane's lease, and taking the runs of planes that are gone
"""
