"""The `m4trix` command. It is built from the public names alone."""

from .main import main

__all__ = ["main"]
