"""Agents: how they are defined, what an invocation can do, and running one alone."""
