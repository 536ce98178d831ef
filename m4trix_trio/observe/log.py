"""Logging that cannot harm a run."""

import logging
from contextlib import suppress
from typing import Any, Protocol

DEFAULT_LOGGER = logging.getLogger("m4trix_trio")


class Logger(Protocol):
    """The part of `logging.Logger` that a network uses."""

    def warning(self, message: str, /) -> object: ...

    def error(self, message: str, /, *, exc_info: Any) -> object: ...


class Log:
    """A logger whose own failures are ignored, since there is nowhere left to report them."""

    def __init__(self, logger: Logger) -> None:
        self.logger = logger

    def warning(self, message: str) -> None:
        with suppress(Exception):
            self.logger.warning(message)

    def error(self, message: str, error: BaseException | None) -> None:
        with suppress(Exception):
            self.logger.error(message, exc_info=error)

    def report(self, message: str, error: BaseException | None) -> None:
        """An error if there is an exception to show, and otherwise a warning."""
        self.warning(message) if error is None else self.error(message, error)
