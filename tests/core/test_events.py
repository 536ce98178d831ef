import dataclasses
import json
import pickle
from typing import Any

import attrs
import msgspec
import pytest

import m4trix_trio
from m4trix_trio import (
    ArgumentError,
    EventDefinitionError,
    EventValidationError,
    M4trixError,
    Meta,
    ReservedEventNameError,
    RunFailedError,
    StoredEvent,
    event,
)
from m4trix_trio.core import errors
from tests.kit import Done, Start, finisher, network_of, on


@event("tree")
class Tree(msgspec.Struct, frozen=True):
    children: "tuple[Tree, ...]" = ()


@event("with-attrs")
@attrs.define
class WithAttrs:
    n: int = attrs.field(validator=attrs.validators.ge(0))


@event("with-dataclass")
@dataclasses.dataclass(frozen=True)
class WithDataclass:
    n: int


@attrs.define
class Private:
    _n: int


@pytest.mark.parametrize("payload", [Tree((Tree(),)), WithAttrs(1), WithDataclass(1)])
async def test_structs_attrs_classes_and_dataclasses_are_events(payload):
    @on(type(payload), emits=[type(payload)])
    async def echo(ctx):
        ctx.emit(ctx.payload)

    assert await echo.invoke(payload) == [payload]


async def test_a_recursive_type_has_the_nesting_limit():
    tree = Tree()
    for _ in range(100):
        tree = Tree((tree,))
    async with network_of().run() as plane:
        with pytest.raises(EventValidationError, match="200 levels"):
            await plane.start(tree)


@pytest.mark.parametrize(
    ("declared", "says"), [(Private, "private field"), (WithAttrs | WithDataclass, "union"), (msgspec.Raw, "Raw")]
)
def test_a_class_that_cannot_make_the_round_trip_is_refused_at_once(declared, says):
    with pytest.raises(EventDefinitionError, match=says):
        event("box")(msgspec.defstruct("Box", [("v", declared)]))


@pytest.mark.parametrize(
    ("declare", "error"),
    [
        (lambda: event("m4trix:mine"), ReservedEventNameError),
        (lambda: event(""), ArgumentError),
        (lambda: event("two\nlines"), ArgumentError),
        (lambda: event(Private), EventDefinitionError),
        (lambda: event("plain")(type("Plain", (), {})), EventDefinitionError),
        (lambda: event("again")(Start), EventDefinitionError),
    ],
)
def test_a_bad_declaration_is_refused(declare, error):
    with pytest.raises(error):
        declare()


async def test_a_subclass_of_an_event_is_not_that_event():
    class Extended(Start, frozen=True):
        more: int = 0

    with pytest.raises(EventValidationError, match="Extended is not an event"):
        await finisher.invoke(Extended())


def test_upgrade_maps_an_old_stored_payload():
    @event("person", upgrade=lambda old: {"name": old["first"]})
    class Person(msgspec.Struct):
        name: str = ""

    def decoded(payload: Any, cls=Person):
        return StoredEvent.of("person", Meta("r", "c", "e", 0, 0), payload).decode(cls)

    assert decoded({"first": "Ada"}) == decoded({"name": "Ada"}) == Person("Ada")
    with pytest.raises(EventValidationError, match="upgrade"):
        decoded({"name": 5})
    with pytest.raises(EventValidationError, match='This is a "person" event'):
        decoded({}, Done)


async def test_the_wire_form_is_camel_case_and_leaves_out_what_is_absent():
    async with network_of(finisher).run() as plane:
        envelope = (await plane.execute(Start(1), context_id="c", run_id="r")).event
        last = (await plane.history("c").context()).events[1]
    meta = envelope.meta
    assert json.loads(envelope.to_json()) == {
        "name": "done",
        "meta": {
            "runId": "r",
            "contextId": "c",
            "eventId": meta.event_id,
            "ts": meta.ts,
            "depth": 1,
            "causationId": meta.causation_id,
            "agentId": "finisher",
        },
        "payload": {"n": 1},
    }
    assert StoredEvent.from_json(json.dumps(json.loads(last.to_json()), indent=2)) == last


async def test_every_error_is_exported_derives_from_the_base_and_survives_pickling():
    for name, value in vars(errors).items():
        if isinstance(value, type) and issubclass(value, Exception) and not name.startswith("_"):
            assert name in m4trix_trio.__all__
            assert issubclass(value, M4trixError)
    async with network_of(finisher).run(max_events=1) as plane:
        with pytest.raises(RunFailedError) as raised:
            await plane.execute(Start())
    assert pickle.loads(pickle.dumps(raised.value)).outcome.limit == "events"
