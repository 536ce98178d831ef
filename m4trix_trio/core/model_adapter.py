"""Reading and writing one Pydantic type. This module is imported only when such a type is met.

Pydantic's own serializer writes. The validator is built from a copy of Pydantic's core schema, changed so
that it reads what was written: a field also goes by its serialization alias, and a Struct, an attrs class
or a `Secret`, which Pydantic knows only as an instance, is handed back to the codec.
"""

import json
import math
import typing
from functools import cached_property
from typing import Any

import msgspec
import pydantic
from pydantic_core import SchemaValidator, core_schema

from .codec import Codec, issues_from, to_json
from .errors import Issue
from .models import InvalidModel, is_model, is_pydantic_secret
from .records import field_names, is_record
from .secret import Secret

#: The keys under which a core schema holds the schemas that validate its parts.
_PARTS = {"schema", "fields", "choices", "steps", "definitions", "items_schema", "keys_schema", "values_schema"}
_PARTS |= {"extras_schema", "lax_schema", "strict_schema", "json_schema", "python_schema", "arguments_schema"}
#: The kinds of core schema that add nothing mutable to a value. A validator function may return anything.
_IMMUTABLE = {"none", "bool", "int", "float", "decimal", "str", "bytes", "date", "time", "datetime", "timedelta"}
_IMMUTABLE |= {"uuid", "literal", "enum", "tuple", "frozenset", "nullable", "union", "tagged-union", "default"}
_IMMUTABLE |= {"definitions", "definition-ref", "model-fields", "model-field", "dataclass-args", "dataclass-field"}
#: The keys of a core schema that say what JSON it takes.
_OUTLINE = ("type", "expected", "gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")
#: What an error's message may be filled in with and still quote no value.
_HARMLESS = {*_OUTLINE, "actual_length", "field_type", "class_name", "class", "discriminator", "max_digits"}


class ModelAdapter:
    """With `forbid_extra`, a model that does not say what to do with an unknown key refuses it."""

    def __init__(self, declared: Any, *, forbid_extra: bool) -> None:
        self.declared = declared
        self.immutable = True
        self.holds_secret = is_pydantic_secret(declared)
        #: The classes in it that Pydantic knows only as instances.
        self.foreign: list[type] = []
        #: Equal for two types with the same JSON form.
        self.outline: list[object] = []
        self._forbid_extra = forbid_extra
        self._keys: dict[type, set[str]] = {}
        self._adapter = _type_adapter(declared)
        self.core_schema = self._adapter.core_schema
        # Without the last argument, each model in the schema would be read by its class's unchanged validator.
        self._validator = SchemaValidator(self._rewrite(self.core_schema, None, True), None, False)

    @property
    def keys(self) -> set[str] | None:
        """The keys that the class reads, or None if it keeps any."""
        config = getattr(self.declared, "model_config", None) or getattr(self.declared, "__pydantic_config__", {})
        keeps_any = config.get("extra") == "allow" or issubclass(self.declared, pydantic.RootModel)
        return None if keeps_any else self._keys.get(self.declared, set())

    @cached_property
    def codec(self) -> Codec:
        """For a value in an untyped field, which is checked by its own class."""
        return Codec(self.declared, self.declared.__name__)

    def write(self, value: object) -> bytes:
        """Computed fields are left out. A value of the wrong type is written, and refused when it is read back."""
        try:
            return self._adapter.dump_json(value, by_alias=True, round_trip=True, warnings=False, fallback=_plain)
        except ValueError as error:
            if "Circular reference detected" in str(error):  # also its words for a value that is too deep
                raise RecursionError from None
            raise

    def sortable(self, value: object) -> object:
        """The value's fields, in which sets are still sets, for msgspec to put in order."""
        if (names := field_names(value)) is None:
            return msgspec.Raw(self.write(value))
        return {name: getattr(value, name) for name in names}

    def read(self, plain: object) -> Any:
        """Make a value from what JSON decoded to. It is read as JSON, in which a strict model takes a date's text."""
        return self._validate(self._validator.validate_json, msgspec.json.encode(plain), plain)

    def convert(self, value: object) -> Any:
        """Make a value from Python values, which may include instances."""
        return self.read(value) if _is_plain(value) else self._validate(self._validator.validate_python, value, value)

    def has_declared_types(self, value: object) -> bool:
        """Check an instance's fields without running its validators again."""
        try:
            self._adapter.dump_python(value, round_trip=True, warnings="error")
        except ValueError:
            return False
        return True

    def _validate(self, validate: Any, source: object, value: object) -> Any:
        try:
            return validate(source, by_alias=True)
        except pydantic.ValidationError as error:
            issues = [issue for each in error.errors() for issue in self._issues(each, value)]
        raise InvalidModel(list(dict.fromkeys(issues)))  # not chained, because Pydantic's error quotes the input

    def _issues(self, error: Any, value: object) -> list[Issue]:
        path, context = self._path(error, value), error.get("ctx", {})
        if isinstance(inner := context.get("error"), InvalidModel):
            return inner.issues_at(path)
        is_pydantics_own = "url" in error
        return [Issue(path, error["msg"], private=not (is_pydantics_own and context.keys() <= _HARMLESS))]

    def _path(self, error: Any, value: Any) -> str:
        """Pydantic's location also names the members of unions, which are not in the value and are left out."""
        path, fields = "$", set[str]().union(*self._keys.values())
        for left, step in zip(reversed(range(len(error["loc"]))), error["loc"], strict=True):
            if isinstance(value, list | tuple) and isinstance(step, int):
                path, value = f"{path}[{step}]", value[step] if -len(value) <= step < len(value) else None
            elif isinstance(value, dict) and (step in value or (error["type"] == "missing" and not left)):
                path += f".{step}" if step in fields else f"[{json.dumps(str(step))}]"
                value = value.get(step)
        return path

    def _rewrite(self, node: Any, owner: Any, from_json: bool) -> Any:
        """Copy a core schema, and note its facts. `owner` is the class whose fields it describes."""
        if isinstance(node, list | tuple):
            return type(node)(self._rewrite(item, owner, from_json) for item in node)
        if not isinstance(node, dict):
            return node
        if not isinstance(kind := node.get("type"), str):  # fields by name, or a union's members by tag
            return {key: self._rewrite(part, owner, from_json) for key, part in node.items()}
        self._note(node, from_json)
        if kind == "is-instance" and (node["cls"] is Secret or is_record(node["cls"])):
            return core_schema.no_info_plain_validator_function(_ForeignReader(node["cls"]).read, ref=node.get("ref"))
        owner = node.get("cls", owner)
        # What a validator function hands on, or Pydantic's branch for Python input takes, is not JSON.
        from_json &= kind not in ("function-before", "function-wrap", "chain")
        node = node | {
            key: self._rewrite(part, owner, from_json and key != "python_schema")
            for key, part in node.items()
            if key in _PARTS
        }
        if kind in ("model-fields", "typed-dict"):
            node["fields"] = {name: self._aliased(name, field, owner) for name, field in node["fields"].items()}
        elif kind == "dataclass-args":
            node["fields"] = [self._aliased(field["name"], field, owner) for field in node["fields"]]
        elif kind in ("model", "dataclass") and self._forbid_extra:
            node["config"] = {"extra_fields_behavior": "forbid"} | node.get("config", {})
        return node

    def _aliased(self, name: str, field: dict[str, Any], owner: Any) -> dict[str, Any]:
        alias, written = field.get("validation_alias", name), field.get("serialization_alias", name)
        paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
        # A dataclass in an untyped field is written by msgspec, which knows no aliases.
        for key in (written, name) if field["type"] == "dataclass-field" else (written,):
            paths = paths if [key] in paths else [*paths, [key]]
        self._keys.setdefault(owner, set()).update(path[0] for path in paths)
        self.outline.append(written)
        return field if paths == [[name]] else field | {"validation_alias": paths}

    def _note(self, node: dict[str, Any], from_json: bool) -> None:
        kind, cls = node["type"], node.get("cls")
        self.outline.append([node.get(key) for key in _OUTLINE] + [each.value for each in node.get("members", ())])
        if kind in ("model", "dataclass"):
            frozen = node.get("frozen") or getattr(cls, "model_config", {}).get("frozen", False)
            is_open = node.get("config", {}).get("extra_fields_behavior") == "allow"
            self.immutable &= frozen and not is_open and not getattr(cls, "__private_attributes__", None)
        else:
            self.immutable &= kind in _IMMUTABLE
        if kind == "is-instance":
            self.holds_secret |= cls is Secret or is_pydantic_secret(cls)
            if from_json or is_record(cls):
                self.foreign.append(node["cls"])


class _ForeignReader:
    """Reads a class of the codec's inside a model. Its codec is built late, since the class may hold that model."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self._cls, self._cls.__name__)

    def read(self, value: object) -> Any:
        if isinstance(value, self._cls):
            return value
        try:
            return self._codec.reader.convert(value)
        except msgspec.ValidationError as error:
            raise InvalidModel(issues_from(error)) from None


def _type_adapter(declared: Any) -> pydantic.TypeAdapter[Any]:
    bare = typing.get_args(declared)[0] if typing.get_origin(declared) is typing.Annotated else declared
    has_config = is_model(bare) or is_record(typing.get_origin(bare) or bare) or typing.is_typeddict(bare)
    config = None if has_config else pydantic.ConfigDict(arbitrary_types_allowed=True)
    try:
        if is_model(bare):
            bare.model_rebuild()
        adapter = pydantic.TypeAdapter(declared, config=config)
        adapter.rebuild()
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from error
    return adapter


def _plain(value: object) -> Any:
    return msgspec.json.decode(to_json(value))


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(part) for key, part in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))
