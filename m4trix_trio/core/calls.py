"""Calling users' functions."""

import inspect
from collections.abc import Callable
from typing import Any


async def called(function: Callable[..., Any], *arguments: object) -> Any:
    """The result of a function that may be plain or async."""
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result
