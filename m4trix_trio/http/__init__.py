"""A network as resumable Server-Sent Events. Needs the `http` extra, and is built from the public names alone."""

from m4trix_trio import AuthError, needs_extra

with needs_extra("http"):
    from .app import ExposedNetwork
    from .options import expose

__all__ = ["AuthError", "ExposedNetwork", "expose"]
