"""Declaring events."""

import types
import typing
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from . import checks
from .aliases import DEFINE_THE_NAME, unaliased
from .codec import Codec, to_json
from .errors import EventDefinitionError, EventValidationError, ReservedEventNameError
from .models import adapter_of, is_pydantic_class
from .records import is_record

T = TypeVar("T")

RESERVED_PREFIX = "m4trix:"
_SPEC = "__m4trix_event__"

#: Every declared class, by its event's name and its own full name. A stored question names its answers' classes so.
_DECLARED: "weakref.WeakValueDictionary[tuple[str, str], type]" = weakref.WeakValueDictionary()

Upgrade = Callable[[dict[str, Any]], Any]


class EventSpec:
    """What `@event` was told about a class."""

    def __init__(self, cls: type, name: str, *, transient: bool = False, upgrade: Upgrade | None = None) -> None:
        self.type = cls
        self.name = name
        self.transient = transient
        self.upgrade = upgrade
        self.reserved = name.startswith(RESERVED_PREFIX)

    @cached_property
    def codec(self) -> Codec:
        """Built on demand, because a recursive type resolves only once its class has a name."""
        try:
            return Codec(self.type, self.name, secrets="keep" if self.transient else "redact")
        except (NameError, TypeError) as error:
            remedy = f" {DEFINE_THE_NAME}." if isinstance(error, NameError) else ""
            message = f'{self.type.__name__} cannot be the event "{self.name}": {error}.{remedy}'
            raise EventDefinitionError(message) from error

    @cached_property
    def _keys(self) -> set[str] | None:
        """The keys that the class reads, or None if it keeps any."""
        if is_pydantic_class(self.type):
            return adapter_of(self.type).keys
        info: Any = msgspec.inspect.type_info(self.codec.reader.type)
        return {field.encode_name for field in info.fields} | {getattr(info, "tag_field", "")}

    def decode(self, data: bytes) -> Any:
        """Decode a stored payload, through `upgrade` if it no longer fits or has a key that would be lost."""
        if self.upgrade is None:
            return self.codec.decode(data)
        plain = msgspec.json.decode(data)
        if not isinstance(plain, dict) or self._keys is None or plain.keys() <= self._keys:
            with suppress(EventValidationError):
                return self.codec.decode(data)
        try:
            upgraded = to_json(self.upgrade(plain))
        except Exception as error:
            message = f'The upgrade of "{self.name}" failed on a stored payload with {type(error).__name__}.'
            raise EventValidationError(message, event_name=self.name) from error
        return self.codec.decode(upgraded)

    def redecode(self, snapshot: object, data: bytes) -> Any:
        """`decode`, as a `Copier`."""
        return self.decode(data)


def event(name: str, *, transient: bool = False, upgrade: Upgrade | None = None) -> Callable[[type[T]], type[T]]:
    """Declare a msgspec Struct, a Pydantic model, an attrs class or a dataclass as the payload of the event `name`.

    A transient event is never stored, and gives way in a full mailbox. `upgrade` maps a stored
    payload that no longer fits, as a dict, to today's shape.
    """
    if isinstance(name, type):
        raise EventDefinitionError(f'@event needs a name. Write @event("some-name") above {name.__name__}.')
    if checks.label("An event's name", name).startswith(RESERVED_PREFIX):
        raise ReservedEventNameError(f'"{name}" begins with "{RESERVED_PREFIX}", which is reserved. Rename it.')
    if upgrade is not None:
        checks.plain_function("upgrade", upgrade)
    return lambda cls: declare(cls, name, transient=transient, upgrade=upgrade)


def declare(cls: type[T], name: str, *, transient: bool = False, upgrade: Upgrade | None = None) -> type[T]:
    """`@event` without the check of the name, for the runtime's own events."""
    if not is_record(cls):
        raise EventDefinitionError(
            f'{cls!r} cannot be the event "{name}". Use a msgspec Struct, a Pydantic model, an attrs class or a '
            "dataclass, with @event above any other decorator."
        )
    if _SPEC in vars(cls):
        raise EventDefinitionError(f'{cls.__name__} is already the event "{spec_of(cls).name}". Subclass it.')
    spec = EventSpec(cls, name, transient=transient, upgrade=upgrade)
    try:
        spec.codec  # noqa: B018
    except EventDefinitionError as error:
        if not isinstance(error.__cause__, NameError):
            raise
    setattr(cls, _SPEC, spec)
    _DECLARED[name, full_name(cls)] = cls
    return cls


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def declared_spec(name: str, class_name: str) -> EventSpec | None:
    """The spec of the class that has this full name. If that has moved, that of the only class for this event."""
    if (cls := _DECLARED.get((name, class_name))) is not None:
        return find_spec(cls)
    others = [cls for (other, _), cls in _DECLARED.items() if other == name]
    return find_spec(others[0]) if len(others) == 1 else None


def find_spec(cls: object) -> EventSpec | None:
    """The spec of exactly this class. A subclass would lose its own fields under its parent's."""
    return cls.__dict__.get(_SPEC) if isinstance(cls, type) else None


def spec_of(cls: object) -> EventSpec:
    if spec := find_spec(cls):
        return spec
    if not isinstance(cls, type):
        raise EventDefinitionError(f"Expected an event class, and got a value of type {type(cls).__name__}.")
    raise EventDefinitionError(f'{cls.__name__} is not an event. Put @event("some-name") on the class itself.')


def event_name(event_type: type) -> str:
    """The name that `@event` gave this class."""
    return spec_of(event_type).name


def own_spec(cls: object) -> EventSpec:
    """The spec of an event that users may publish and agents may hear."""
    spec = spec_of(cls)
    if spec.reserved:
        raise ReservedEventNameError(
            f'"{spec.name}" belongs to the runtime: nothing else publishes it, and it triggers no agent. '
            "Read it from a stream or a subscription."
        )
    return spec


def outside_spec(payload: object) -> EventSpec:
    """The spec of a payload that comes from outside the network."""
    if (spec := type(payload).__dict__.get(_SPEC)) is None:
        given = f"The class {payload.__name__}" if isinstance(payload, type) else f"A {type(payload).__name__}"
        raise EventValidationError(
            f'{given} is not an event\'s payload. Pass an instance of a class that has @event("some-name") on it.',
            reason="undeclared",
        )
    return own_spec(spec.type) if spec.reserved else spec


def members(annotation: object) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    try:
        annotation = unaliased(annotation)
    except NameError as error:
        raise EventDefinitionError(f"A type cannot be resolved: {error}. {DEFINE_THE_NAME}.") from None
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(member for part in typing.get_args(annotation) for member in members(part))
    return (annotation,)


def specs_by_name(annotation: object) -> dict[str, EventSpec]:
    """The events of a union, or the one event."""
    if spec := find_spec(annotation):
        return {spec.name: spec}
    return {spec.name: spec for spec in map(spec_of, members(annotation))}


def listed(specs: Iterable[EventSpec]) -> str:
    return ", ".join(f'"{spec.name}"' for spec in specs)
