"""The JSON Schema of a type. msgspec and Pydantic each describe their own parts, which may hold each other."""

from typing import Any

import msgspec

from .records import is_record
from .stand_ins import adapter_for, respelled

#: Marks the place of a part that the other library describes, by its number.
_PART = "$part"


def json_schema(declared: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The schema and its `$defs`. Raises `TypeError` for a class that has no JSON form."""
    return _Parts(declared).describe()


class _Parts:
    def __init__(self, declared: Any) -> None:
        self._records = {declared: respelled(declared)}
        self._adapters: list[Any] = []

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        while True:  # until describing the parts finds no new one
            known = len(self._records)
            roots, definitions = msgspec.json.schema_components(self._records.values(), schema_hook=self._custom)
            model_roots, model_definitions = self._describe_models("")
            if len(self._records) == known:
                break
        suffix = "Model" if definitions.keys() & model_definitions.keys() else ""
        if suffix:
            model_roots, model_definitions = self._describe_models(suffix)
        definitions |= {name + suffix: schema for name, schema in model_definitions.items()}
        parts = {f"record {n}": root for n, root in enumerate(roots)} | model_roots
        return _joined(roots[0], parts), _joined(definitions, parts)

    def _custom(self, cls: Any) -> dict[str, Any]:
        if cls is object:
            return {"description": "Any JSON value."}
        if (adapter := adapter_for(cls)) is None:
            raise TypeError(f"it takes {cls.__name__}")
        if adapter not in self._adapters:
            self._adapters.append(adapter)
        return {_PART: f"model {self._adapters.index(adapter)}"}

    def _instance(self, cls: type) -> dict[str, Any]:
        if not is_record(cls):
            raise TypeError(f"it takes {cls.__name__}")
        if cls not in self._records:
            self._records[cls] = respelled(cls)
        return {_PART: f"record {list(self._records).index(cls)}"}

    def _describe_models(self, suffix: str) -> tuple[dict[str, Any], dict[Any, Any]]:
        if not self._adapters:
            return {}, {}
        from pydantic import PydanticUserError
        from pydantic.json_schema import GenerateJsonSchema

        describe_instance = self._instance

        class Generator(GenerateJsonSchema):
            ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

            def is_instance_schema(self, schema: Any) -> dict[str, Any]:
                return describe_instance(schema["cls"])

        inputs: Any = [(f"model {n}", "validation", each.core_schema) for n, each in enumerate(self._adapters)]
        try:
            roots, definitions = Generator(ref_template=f"#/$defs/{{model}}{suffix}").generate_definitions(inputs)
        except PydanticUserError as error:
            raise TypeError(error.message) from error
        return {key: root for (key, _), root in roots.items()}, definitions


def _joined(node: Any, parts: dict[str, Any]) -> Any:
    if isinstance(node, list):
        return [_joined(item, parts) for item in node]
    if not isinstance(node, dict):
        return node
    part = _joined(parts[node[_PART]], parts) if _PART in node else {}
    return part | {key: _joined(value, parts) for key, value in node.items() if key != _PART}
