"""Running a command, and telling its errors in one line."""

import io
import logging
import sys

import click

from m4trix_trio import FencedError, M4trixError, RunFailedError
from m4trix_trio.assistant import ModelError

from .commands import commands
from .models import what_the_provider_said
from .terminal import as_line, discard_stdout, note


class _OneLine(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.getMessage()} {record.exc_info[1] if record.exc_info else ''}".strip())


def main() -> None:
    """Run the command, and tell any error of ours in one line."""
    if sys.stdout is None:
        sys.exit("m4trix: Standard output is closed.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("m4trix_trio").addHandler(_OneLine())
    try:
        commands.main(prog_name="m4trix", standalone_mode=False)
        sys.stdout.flush()
    except click.UsageError as error:
        error.show()
        sys.exit(error.exit_code)
    except (Exception, BaseExceptionGroup, KeyboardInterrupt) as raised:
        sys.exit(_tell(raised))


def _tell(error: BaseException) -> int:
    """Return the exit status."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, KeyboardInterrupt | click.Abort):
        return 130
    if isinstance(error, BrokenPipeError):
        discard_stdout()  # or Python complains as it flushes at exit
        return 141
    if not isinstance(error, M4trixError | click.ClickException | OSError):
        raise error
    if isinstance(error, RunFailedError) and isinstance(error.__cause__, M4trixError):
        error = error.__cause__
    if isinstance(error, FencedError):
        note("m4trix: Another command wrote to this session, so this turn was not saved whole. Resume it again.")
        return 1
    said = what_the_provider_said(error) if isinstance(error, ModelError) else ""
    note(f"m4trix: {error}" + (f" ({as_line(said, 300)})" if said else ""))
    return 1
