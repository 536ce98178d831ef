"""Reading events from annotations, and squaring them with options."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable
from typing import Any, Never, NoReturn

from ..core.aliases import unaliased
from ..core.errors import AgentDefinitionError
from ..core.events import members

if sys.version_info >= (3, 14):
    from annotationlib import Format

    #: `inspect.signature`, which leaves a name that an annotation lacks for `resolve` to report.
    signature_of = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature_of = inspect.signature

Events = Iterable[type] | type

_UNSPECIFIED = (Any, object, Never, NoReturn, None, type(None))


def name_of(function: object) -> str:
    return getattr(innermost(function), "__name__", type(function).__name__)


def innermost(function: Any) -> Any:
    return innermost(function.func) if isinstance(function, functools.partial) else function


def resolve(hint: object, function: Callable[..., object]) -> Any:
    """Evaluate one annotation of a function, whatever becomes of its others. It may raise `NameError`."""
    holder = type("Holder", (), {"__annotations__": {"hint": hint}})
    names = getattr(inspect.unwrap(innermost(function)), "__globals__", {})
    hint = typing.get_type_hints(holder, names, {}, include_extras=True)["hint"]
    return hint if (target := unaliased(hint)) is hint else resolve(target, function)


def specified(hint: object, length: int) -> list[Any]:
    """The arguments of a generic annotation, with None for each that says nothing."""
    arguments = (*typing.get_args(hint), *[None] * length)[:length]
    return [None if argument in _UNSPECIFIED else argument for argument in map(unaliased, arguments)]


def as_list(items: object) -> list[Any]:
    """Several things, a union of types, or just one."""
    # An alias and a `Union[...]` can be iterated too, so they are taken apart first.
    found = members(items)
    if len(found) == 1 and isinstance(found[0], Iterable) and not isinstance(found[0], str):
        return [member for item in found[0] for member in members(item)]
    return list(found)


def agreed(name: str, option: str, given: object, annotated: object) -> list[Any]:
    """The types that an option and an annotation give. Either may be None, but they may not differ."""
    listed = None if given is None else as_list(given)
    if annotated is None:
        return listed or []
    declared = list(members(annotated))
    if listed is not None and (odd := set(listed) ^ set(declared)):
        differences = ", ".join(sorted(map(name_of, odd)))
        raise AgentDefinitionError(
            f"The annotation of {name} and its {option} disagree about {differences}. Make them the same, or drop one."
        )
    return declared


def agreed_emits(name: str, emits: Events | None, replies: Events, annotated: object) -> tuple[list[Any], list[Any]]:
    """The events that are emitted as usual, and those that only answer requests."""
    answers = as_list(replies)
    given = as_list(emits) if emits is not None else [] if annotated is None else list(members(annotated))
    every = agreed(name, "emits= and replies=", given + answers, annotated)
    return [cls for cls in every if cls not in answers], answers
