"""Runs on a SQL store: who owns each, whose turn it is, and what becomes of one whose plane is gone (G21 to G26).

All of it plugs into a run through `run/hooks.py`.

records    what is stored of a run beside its history
journal    what a run has yet to store beside its events
past       what the earlier attempts of an invocation stored
effects    an invocation's effect log, and holding a rerun to it
reads      history and fold reads that give a rerun what they gave before
stored     a run as it is read back, and what its agents have still to do
owner      this plane's identity in the store, and the writes that it has put off
claim      the log of every run on a SQL store: its events, its claim and its row
probation  finding which run kills its process
hooks      what an agent has finished, and the effect log of its invocation
log        the log of a run that can be recovered, and restoring one
lease      the plane's lease
takeover   taking the runs of planes that are gone, to go on with them or to end them
ownership  the plane's background work, and handing its runs over
"""
