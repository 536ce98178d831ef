"""Seeing through the aliases that a `type` statement makes."""

import typing
from typing import Any

#: The remedy for a name in an annotation that does not exist when the annotation is read.
DEFINE_THE_NAME = "Define or import that name at module level, and not under TYPE_CHECKING"


def unaliased(declared: Any) -> Any:
    """The type that an alias names, with its arguments filled in. Anything else is returned as it is."""
    alias = typing.get_origin(declared) or declared
    if type(alias).__name__ != "TypeAliasType":  # typing and typing_extensions each have a class of this name
        return declared
    try:
        value = alias.__value__
    except NameError as error:
        raise NameError(f"the type alias {alias.__name__} cannot be read, as {error}", name=error.name) from None
    arguments = dict(zip(alias.__type_params__, typing.get_args(declared), strict=False))
    if isinstance(value, typing.TypeVar):
        value = arguments.get(value, Any)
    elif arguments and (parameters := getattr(value, "__parameters__", ())):
        value = value[tuple(arguments.get(parameter, Any) for parameter in parameters)]
    return unaliased(value)
