"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from .core.errors import MissingExtraError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports of an extra's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'This needs {error.name}. In your clone of m4trix_trio, run: pip install ".[{extra}]"'
        raise MissingExtraError(message) from None
