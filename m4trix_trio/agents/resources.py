"""Live objects that agents find by type."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..core import checks
from ..core.errors import ArgumentError, ResourceError

ResourceOptions = Iterable[object] | Mapping[Any, object]


class Resources:
    """A mapping answers for exactly its keys. A list also answers for its objects' base classes."""

    def __init__(self, given: ResourceOptions) -> None:
        self._listed: list[object] = []
        self._by_type: dict[Any, object] = {}
        if isinstance(given, Mapping):
            if any(isinstance(key, str) for key in given):
                raise ArgumentError("The keys of resources must be types, such as {Database: db}, not strings.")
            self._by_type.update(given)
        elif isinstance(given, Iterable) and not isinstance(given, str | bytes):
            self._listed.extend(given)
            self._by_type.update((type(resource), resource) for resource in self._listed)
            if len(self._by_type) < len(self._listed):
                raise ArgumentError("Two resources have the same type. Pass a mapping with a different key for each.")
        else:
            raise checks.refuse("resources", "a list of objects, or a mapping from type to object", type(given))

    def get(self, wanted: Any) -> Any:
        if wanted not in self._by_type:
            self._by_type[wanted] = self._search(wanted)
        return self._by_type[wanted]

    def _search(self, wanted: Any) -> object:
        name = getattr(wanted, "__name__", repr(wanted))
        try:
            found = [resource for resource in self._listed if isinstance(resource, wanted)]
        except TypeError:  # a Protocol or a NewType, which only a mapping can name
            found = []
        if len(found) != 1:
            problem = f"{len(found)} resources are a {name}" if found else f"There is no resource of type {name}"
            raise ResourceError(f"{problem}. Pass resources={{{name}: ...}} to network.run() or invoke().")
        return found[0]
