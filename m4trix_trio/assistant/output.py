"""Typed output: what a model is told of the types, and finding the one that its answer fits."""

import re
import typing
from collections.abc import Hashable, Sequence
from functools import lru_cache
from types import UnionType
from typing import Any

import msgspec

from m4trix_trio import ArgumentError, EventValidationError, Schema

from .model import OutputTool

_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL)
_ANY_FIELDS = "final_result"


class OutputMismatchError(Exception):
    """Its text tells the model every problem."""


class Output:
    def __init__(self, declared: object) -> None:
        is_union = typing.get_origin(declared) in (typing.Union, UnionType)
        members = typing.get_args(declared) if is_union else (declared,)
        self.allows_text = str in members
        records = [each for each in members if each is not str]
        names = [re.sub(r"[^A-Za-z0-9_-]", "_", getattr(each, "__name__", ""))[:50] for each in records]
        if len(set(names)) < len(names):
            raise ArgumentError("Two classes of output= have the same name, so a model cannot choose. Rename one.")
        self._schemas: dict[str, Schema[Any]] = dict(zip(names, map(Schema, records), strict=True))
        self.tools = [
            OutputTool(
                f"{_ANY_FIELDS}_{kind}" if len(records) > 1 else _ANY_FIELDS,
                kind,
                schema.json_schema.get("description") or f"Give your final answer, as a {kind}.",
                schema.json_schema,
            )
            for kind, schema in self._schemas.items()
        ]

    def kind_called(self, tool_name: str) -> str | None:
        return next((each.kind for each in self.tools if tool_name in (each.name, each.kind)), None)

    def read_text(self, text: str) -> tuple[str, str]:
        """The kind and the JSON of an answer in text: the bare value, or for a union `{"result": {"kind", "data"}}`."""
        if self.allows_text:
            return "", text
        data = fenced[1] if not text.lstrip().startswith("{") and (fenced := _FENCED.search(text)) else text
        try:
            value = msgspec.json.decode(data)
        except (msgspec.DecodeError, RecursionError):
            raise OutputMismatchError(f"That is not JSON. {self._ask_again()}") from None
        chosen = value.get("result", value) if isinstance(value, dict) and len(self._schemas) > 1 else None
        if isinstance(chosen, dict) and chosen.keys() == {"kind", "data"} and str(chosen["kind"]) in self._schemas:
            return self.check(chosen["kind"], msgspec.json.encode(chosen["data"]).decode())
        problems = {kind: self._problems(kind, data) for kind in self._schemas}
        fitting = [kind for kind, found in problems.items() if not found]
        if len(fitting) > 1 and isinstance(value, dict):  # a class ignores the keys that it lacks
            fitting = [kind for kind in fitting if value.keys() <= self._schemas[kind].json_schema["properties"].keys()]
        if len(fitting) == 1:
            return fitting[0], data
        if not all(problems.values()):
            raise OutputMismatchError(f"That could be more than one kind of answer. {self._ask_again()}")
        raise self._mismatch([f"as {kind}, {problem}" for kind, found in problems.items() for problem in found])

    def check(self, kind: str, data: str) -> tuple[str, str]:
        if problems := self._problems(kind, data := data.strip() or "{}"):
            raise self._mismatch(problems)
        return kind, data

    def value(self, kind: str, data: str) -> Any:
        return self._schemas[kind].parse(data) if kind else data

    def _problems(self, kind: str, data: str) -> list[str]:
        try:
            self._schemas[kind].parse(data)
        except EventValidationError as error:
            return [str(issue) for issue in error.issues]
        return []

    def _mismatch(self, problems: Sequence[str]) -> OutputMismatchError:
        return OutputMismatchError(
            "".join(["That answer is not valid:\n", *(f"- {each}\n" for each in problems)]) + self._ask_again()
        )

    def _ask_again(self) -> str:
        schemas = msgspec.json.encode({each.kind: each.schema for each in self.tools}).decode()
        form = ', as {"result": {"kind": NAME, "data": VALUE}}' * (len(self.tools) > 1)
        names = " or ".join(each.name for each in self.tools)
        return f"Answer again by calling {names}, or else with nothing but JSON{form}. The schemas are {schemas}"


def output_of(declared: object) -> Output:
    if not isinstance(declared, Hashable):
        raise ArgumentError(f"output= takes a class, or a union such as A | B, not {declared!r}.")
    return _cached_output(declared)


_cached_output = lru_cache(maxsize=256)(Output)
