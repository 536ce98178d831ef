"""Runs that survive the death of their process. `docs/recovery.md` says what is repeated."""
