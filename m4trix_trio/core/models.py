"""Recognizing Pydantic's types and values without importing Pydantic.

Only `adapter_of` imports it, and only for a type that the user made with it.
"""

import dataclasses
import enum
import sys
import typing
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import attrs
import msgspec

from .errors import Issue
from .secret import Secret

if TYPE_CHECKING:
    from .model_adapter import ModelAdapter

#: The attribute in which a model with `extra="allow"` keeps its undeclared fields.
EXTRA = "__pydantic_extra__"


class InvalidModel(ValueError):
    """What Pydantic refused, with paths that start at the model. Its text quotes no value."""

    def __init__(self, issues: list[Issue]) -> None:
        super().__init__(issues[0].public_message)
        self.issues = issues

    def issues_at(self, path: str) -> list[Issue]:
        """The issues, for a model that stands at `path`."""
        return [msgspec.structs.replace(issue, path=path + issue.path[1:]) for issue in self.issues]


def is_model(cls: object) -> bool:
    """Whether this is a subclass of `BaseModel`."""
    return isinstance(cls, type) and hasattr(cls, "__pydantic_root_model__")


def is_pydantic_dataclass(cls: object) -> bool:
    origin = typing.get_origin(cls) or cls
    return isinstance(origin, type) and dataclasses.is_dataclass(origin) and "__pydantic_validator__" in vars(origin)


def is_pydantic_class(cls: object) -> bool:
    """Whether Pydantic reads and writes this class: a model, its kind of dataclass, or a type such as `HttpUrl`."""
    if "pydantic" not in sys.modules:
        return False
    if is_model(cls) or is_pydantic_dataclass(cls):
        return True
    return (
        isinstance(cls, type)
        and hasattr(cls, "__get_pydantic_core_schema__")
        and not (
            issubclass(cls, Secret | msgspec.Struct | enum.Enum) or dataclasses.is_dataclass(cls) or attrs.has(cls)
        )
    )


def is_pydantic_note(note: object) -> bool:
    """Whether Pydantic acts on this part of an `Annotated`: a `Field`, a validator or a constraint."""
    return "pydantic" in sys.modules and (
        type(note).__module__.partition(".")[0] in ("pydantic", "annotated_types")
        or hasattr(note, "__get_pydantic_core_schema__")
    )


def is_pydantic_secret(cls: object) -> bool:
    """Whether this is `SecretStr` or one of its kind."""
    return hasattr(cls, "get_secret_value") and is_pydantic_class(cls)


def adapter_of(declared: Any, *, forbid_extra: bool = False) -> "ModelAdapter":
    """Raises `NameError` while a forward reference is unresolved, and `TypeError` if Pydantic refuses the type."""
    # Unions are equal whatever the order of their members, which matters to Pydantic, so only classes are cached.
    return (_cached_adapter if isinstance(declared, type) else _new_adapter)(declared, forbid_extra)


def _new_adapter(declared: Any, forbid_extra: bool) -> "ModelAdapter":
    from .model_adapter import ModelAdapter

    return ModelAdapter(declared, forbid_extra=forbid_extra)


_cached_adapter = lru_cache(maxsize=1024)(_new_adapter)
