"""Printing what models and users wrote, so that it stays text."""

import os
import re
import sys

#: Control characters but for tab and line feed, and those that reverse the direction of a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def as_text(text: str) -> str:
    """With each unsafe character as a JSON escape, so that JSON stays the same JSON."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_line(text: str, width: int | None = None) -> str:
    if width is not None and len(text) > width:
        text = text[: width - 3] + "..."
    return as_text(text).replace("\n", "\\n").replace("\t", "\\t")


def discard_stdout() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def note(text: str, width: int | None = None) -> None:
    print(as_line(text, width), file=sys.stderr, flush=True)
