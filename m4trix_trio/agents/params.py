"""Structuring an agent's params from config, with every issue and its path.

cattrs walks the value and collects the errors. Its own hooks would turn "false" into True, 1.9 into
1 and "abc" into a list of letters, so the leaves go to msgspec.
"""

import copy
import decimal
import enum
import typing
from collections import abc
from contextlib import suppress
from functools import cache
from typing import Any

import cattrs
import cattrs.cols
import cattrs.gen
import msgspec
from cattrs.v import format_exception
from typing_extensions import TypedDict, is_protocol

from ..core.aliases import DEFINE_THE_NAME, unaliased
from ..core.errors import AgentParamsError, Issue
from ..core.events import members
from ..core.models import InvalidModel, adapter_of, is_model, is_pydantic_class
from ..core.records import field_names, is_record, map_parts, set_field
from ..core.secret import Secret
from ..core.stand_ins import is_pydantic_type

_SEQUENCES: dict[Any, Any] = {list: list, tuple: tuple, set: set, frozenset: frozenset}
_SEQUENCES |= {abc.Sequence: tuple, abc.MutableSequence: list, abc.Set: frozenset}


def structure_params(agent_id: str, declared: Any, given: object) -> Any:
    """Return `given` as a new, checked value of the declared type."""
    try:
        declared = unaliased(declared)
        if given is None and (is_record(declared) or typing.is_typeddict(declared)):
            given = {}
        return _converter().structure(given, declared)
    except Exception as error:
        issues = _issues(error)
    listing = "".join(f"\n  {issue}" for issue in issues)
    name = getattr(declared, "__name__", declared)
    raise AgentParamsError(f'The params of agent "{agent_id}" do not fit {name}:{listing}', issues)


def _issues(error: Exception) -> list[Issue]:
    causes: list[BaseException] = []

    def describe(cause: BaseException, declared: Any) -> str:
        causes.append(cause)
        if isinstance(cause, NameError):
            return f"Its type cannot be resolved: {cause}. {DEFINE_THE_NAME}"
        return str(cause) if isinstance(cause, ValueError | TypeError) else format_exception(cause, declared)

    issues = []
    for line, cause in zip(cattrs.transform_error(error, format_exception=describe), causes, strict=True):
        message, _, path = line.rpartition(" @ $")
        issues += cause.issues_at("$" + path) if isinstance(cause, InvalidModel) else [Issue("$" + path, message)]
    return issues


@cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(forbid_extra_keys=True, structure_fallback_factory=lambda _: _leaf)
    for scalar in str, int, float, bool, bytes, decimal.Decimal, enum.Enum:
        converter.register_structure_hook(scalar, _leaf)
    converter.register_structure_hook(Secret, lambda value, _: value if isinstance(value, Secret) else Secret(value))
    converter.register_structure_hook_func(lambda declared: is_record(_origin(declared)), _record)
    converter.register_structure_hook_func(_is_union_of_records, _first_fit)
    converter.register_structure_hook_func(lambda declared: _origin(declared) is typing.Literal, _leaf)
    converter.register_structure_hook_func(lambda declared: _origin(declared) in _SEQUENCES, _sequence)
    converter.register_structure_hook_func(lambda declared: _origin(declared) is typing.Annotated, _constrained)
    converter.register_structure_hook_func(is_pydantic_type, _pydantic)
    converter.register_structure_hook_func(
        lambda declared: unaliased(declared) is not declared,
        lambda value, declared: converter.structure(value, unaliased(declared)),
    )
    return converter


def _origin(declared: Any) -> Any:
    return typing.get_origin(declared) or declared


def _leaf(value: object, declared: Any) -> Any:
    """A type that config cannot spell, such as a client, only has to be an instance."""
    return value if is_protocol(_origin(declared)) else msgspec.convert(value, declared, strict=False)


def _pydantic(value: object, declared: Any) -> Any:
    made = adapter_of(declared, forbid_extra=True).convert(value)
    # Pydantic takes an instance as it is, though `model_construct` or an assignment may have spoilt it.
    if made is value and is_model(type(made)) and not adapter_of(type(made)).has_declared_types(made):
        raise TypeError("A field does not have its declared type. Make the model with its constructor")
    return _unshared(made)


def _unshared(value: object) -> Any:
    """Containers and Pydantic's records are copied. Any other object may be a client, and is kept."""
    is_data = is_pydantic_class(type(value)) or isinstance(value, msgspec.Struct | list | tuple | dict | set)
    return map_parts(value, _unshared) if is_data else value


def _constrained(value: object, declared: Any) -> Any:
    base, *notes = typing.get_args(declared)
    value = _converter().structure(value, base)
    return _leaf(value, declared) if any(isinstance(note, msgspec.Meta) for note in notes) else value


def _sequence(value: object, declared: Any) -> Any:
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError(f"Expected `array`, got `{type(value).__name__}`")
    arguments: Any = typing.get_args(declared) or (Any, ...)
    if _origin(declared) is tuple and arguments[-1] is not ...:
        return _leaf(value, declared)
    as_list: Any = list[arguments[0]]
    return _SEQUENCES[_origin(declared)](cattrs.cols.list_structure_factory(as_list, _converter())(value, as_list))


def _is_union_of_records(declared: Any) -> bool:
    options = [member for member in members(declared) if member is not type(None)]
    return len(options) > 1 and any(is_record(_origin(member)) for member in options)


def _first_fit(value: object, declared: Any) -> Any:
    for member in members(declared):
        with suppress(Exception):
            return _converter().structure(value, member)
    raise TypeError(f"It fits no member of `{declared}`")


def _record(value: Any, declared: Any) -> Any:
    cls = _origin(declared)
    if isinstance(value, cls):
        return _instance(value)
    if not isinstance(value, abc.Mapping):
        raise TypeError(f"Expected `object`, got `{type(value).__name__}`")
    if not issubclass(cls, msgspec.Struct):
        return cattrs.gen.make_dict_structure_fn(declared, _converter())(dict(value), declared)
    fields = msgspec.structs.fields(declared)
    keys = {field.encode_name: field.type if field.required else typing.NotRequired[field.type] for field in fields}
    checked = _structure_keys(cls, keys, dict(value))
    return cls(**{field.name: checked[field.encode_name] for field in fields if field.encode_name in checked})


def _instance(record: Any) -> Any:
    """A constructor checks nothing, so the fields are checked here. It does not run again, nor do its converters."""
    hints = typing.get_type_hints(type(record), include_extras=True)
    keys = {name: hints.get(name, Any) for name in field_names(record) or ()}
    checked = _structure_keys(type(record), keys, {name: getattr(record, name) for name in keys})
    record = copy.copy(record)
    for name, value in checked.items():
        set_field(record, name, value)
    return record


def _structure_keys(cls: type, keys: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    checked: dict[str, Any] = _converter().structure(given, TypedDict(cls.__name__, keys))  # type: ignore[operator]
    return checked
