"""Plays a scenario on the real plane and on the model, in step.

Everything that gives an event its place is synchronous, so each actor tells the model what it is about to do
and then does it, with no checkpoint between. The schedule decides the order, and the model what must follow.
"""
