"""Rewriting a JSON Schema in the part of the language that model providers accept.

The result takes every value that the original does. Where providers cannot be told a rule it takes more, and
whoever reads the value still checks that rule.
"""

import re
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

#: Once this many nodes are written, references stay references, since writing them out can double at each level.
MAX_INLINED = 2000

_HOLD_ONE = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_HOLD_ONE |= {"additionalItems", "unevaluatedItems", "unevaluatedProperties", "contentSchema"}
_HOLD_LIST = {"anyOf", "oneOf", "allOf", "prefixItems"}
_HOLD_NAMED = {"properties", "patternProperties", "dependentSchemas"}
_DROPPED = {"$defs", "definitions", "$schema", "$id", "$ref", "discriminator"}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def json_type(value: object) -> str:
    return _TYPES.get(type(value), "object")


def portable(schema: Node) -> Node:
    """It has one object at its root, `items` in each array and a `type` in each enum. Only recursion needs `$ref`."""
    writer = _Writer(schema)
    root = _as_one_object(writer.write(schema, ("#",)))
    definitions: Node = {}
    while pending := [(pointer, name) for pointer, name in writer.names.items() if name not in definitions]:
        for pointer, name in pending:
            definitions[name] = writer.write(writer.find(pointer), (pointer,))
    return root | {"$defs": definitions} if definitions else root


class _Writer:
    def __init__(self, document: Node) -> None:
        self._document = document
        self._written = 0
        #: The name in `$defs` of each reference that is kept.
        self.names: dict[str, str] = {}

    def find(self, pointer: str) -> Any:
        """A reference that leads nowhere in this document stands for any value."""
        start, *steps = pointer.split("/")
        node: Any = self._document if start == "#" else {}
        try:
            for step in steps:
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            return {}
        return node if isinstance(node, dict) else {}

    def write(self, node: Any, inside: tuple[str, ...]) -> Any:
        """`inside` has the references that are being written out."""
        if not isinstance(node, dict):
            return node
        self._written += 1
        if isinstance(node.get("items"), list):  # a tuple, as drafts before 2020 spell it
            node = node | {"prefixItems": node["items"], "items": node.get("additionalItems", {})}
        made = {key: self._part(key, part, inside) for key, part in node.items() if key not in _DROPPED}
        if isinstance(tag := node.get("discriminator"), dict) and "propertyName" in tag:
            for member in made.get("oneOf", ()):  # Pydantic needs the tag even where it has a default
                member |= _both(member, {"required": [tag["propertyName"]]})
        if isinstance(pointer := node.get("$ref"), str):
            if pointer in inside or self._written > MAX_INLINED:
                return {"$ref": f"#/$defs/{self._name(pointer)}"} | made
            made = _both(self.write(self.find(pointer), (*inside, pointer)), made)
        return _plainer(made)

    def _part(self, key: str, part: Any, inside: tuple[str, ...]) -> Any:
        if key in _HOLD_LIST and isinstance(part, list):
            return [self.write(each, inside) if isinstance(each, dict) else {} for each in part]
        if key in _HOLD_NAMED and isinstance(part, dict):
            return {name: self.write(each, inside) if isinstance(each, dict) else {} for name, each in part.items()}
        return self.write(part, inside) if key in _HOLD_ONE else part

    def _name(self, pointer: str) -> str:
        if pointer not in self.names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", pointer.rpartition("/")[2].strip("#")) or "Root"
            while name in self.names.values():
                name += "_"
            self.names[pointer] = name
        return self.names[pointer]


def _plainer(node: Node) -> Node:
    for part in node.pop("allOf", ()):
        node = _both(part, node)
    if "oneOf" in node:
        node.setdefault("anyOf", node.pop("oneOf"))
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if node.get("enum") and "type" not in node:
        kinds = dict.fromkeys(map(json_type, values := node.pop("enum")))
        members = [{"type": kind, "enum": [each for each in values if json_type(each) == kind]} for kind in kinds]
        node |= members[0] if len(members) == 1 else {"anyOf": members}
    if "array" in types_of(node) and not isinstance(node.get("items"), dict):
        if node.get("items") is False:
            node.setdefault("maxItems", len(node.get("prefixItems", ())))
        node["items"] = any_of(node.get("prefixItems", []) if node.get("items") is False else [])
    return node


def types_of(node: Node) -> list[str]:
    """Empty if the node does not say. Schemas written by hand often have `properties` and no `type`."""
    declared = node.get("type", "object" if "properties" in node else [])
    return declared if isinstance(declared, list) else [declared]


def any_of(members: list[Any]) -> Any:
    distinct = [each for index, each in enumerate(members) if each not in members[:index]]
    return {"anyOf": distinct} if len(distinct) > 1 else distinct[0] if distinct else {}


def _both(first: Node, second: Node) -> Node:
    """The rules of both, and those of the second where they have the same keyword."""
    made = first | second
    if "properties" in first and "properties" in second:
        made["properties"] = dict(first["properties"])
        for name, part in second["properties"].items():
            made["properties"][name] = _both(made["properties"].get(name, {}), part)
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        made["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    return made


def _as_one_object(root: Node) -> Node:
    """A union becomes an object with the properties of all its members, whose description says what goes together."""
    members = [_as_one_object(each) for each in root.get("anyOf", ()) if "object" in (types_of(each) or ["object"])]
    root = {key: part for key, part in root.items() if key not in ("anyOf", "enum", "not")}
    if members:
        names = dict.fromkeys(name for each in members for name in each["properties"])
        choices = {name: [each["properties"][name] for each in members if name in each["properties"]] for name in names}
        needs = [each.get("required", []) for each in members]
        shared = [name for name in needs[0] if all(name in each for each in needs)]
        root = _both({"properties": {name: any_of(each) for name, each in choices.items()}, "required": shared}, root)
        if all(len(each) > len(shared) for each in needs):
            advice = f"Give {' or '.join('(' + ', '.join(each) + ')' for each in needs)}."
            root["description"] = f"{root.get('description', '')} {advice}".strip()
    return root | {"type": "object", "properties": root.get("properties", {})}
