"""A Pydantic model comes back equal, or is refused with its path."""

import dataclasses
import datetime
import decimal
import enum
import math
import pathlib
import subprocess
import sys
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar

import attrs
import msgspec
import pydantic
import pytest
from pydantic import AliasPath, BaseModel, Field, HttpUrl, PrivateAttr, RootModel, SecretStr, create_model
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from m4trix_trio import EventValidationError, Meta, Secret, StoredEvent, event
from m4trix_trio.core.codec import Codec, canonical_json, public_path

T = TypeVar("T")
DAY = datetime.date(2024, 2, 29)


class Item(BaseModel):
    n: int = Field(gt=0)


class Special(Item):
    note: str = ""


class Page(BaseModel, Generic[T]):
    items: list[T]


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Camel(BaseModel, alias_generator=to_camel, extra="forbid"):
    first_name: str

    @pydantic.computed_field
    def initial(self) -> str:
        return self.first_name[0]


class Renamed(BaseModel, extra="forbid"):
    a: int = Field(validation_alias="in", serialization_alias="out")
    b: int = Field(0, validation_alias=AliasPath("deep", 0))
    c: int = Field(0, serialization_alias="C")


class Strict(BaseModel, strict=True, frozen=True):
    day: datetime.date
    pair: tuple[int, decimal.Decimal]


class Open(BaseModel, extra="allow"):
    type: str = ""


class Tree(BaseModel):
    children: list["Tree"] = []


class Point(msgspec.Struct, rename="camel"):
    x_pos: int
    owner: "Mixed | None" = None


@attrs.define
class Size:
    width: int


class Mixed(BaseModel, arbitrary_types_allowed=True):
    points: list[Point] = []
    either: Size | Item | None = None


@pydantic.dataclasses.dataclass
class Checked:
    n: int = Field(1, gt=0, alias="N")


class Doubling(BaseModel):
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def double(cls, n):
        if n == 13:
            raise ValueError("hunter2 is unlucky")
        return 2 * n


class Side(enum.StrEnum):
    LEFT = "left"
    RIGHT = "right"


Flipped = Annotated[Side, pydantic.AfterValidator(lambda side: Side.RIGHT if side is Side.LEFT else Side.LEFT)]


@pydantic.dataclasses.dataclass
class Label:
    text: str


class Hidden(BaseModel):
    skipped: int = Field(0, exclude=True)
    _cache: int = PrivateAttr(0)


class Login(BaseModel):
    ours: Secret
    theirs: SecretStr


class Home(msgspec.Struct, Generic[T], tag=True, rename="camel"):
    the_pet: T
    next_door: "list[Home[T]]" = []


class Shed(msgspec.Struct, tag=True): ...


@dataclasses.dataclass
class Kennel:
    pet: Cat | Dog
    tags: list[str] = dataclasses.field(default_factory=list)


@attrs.frozen
class Basket:
    pet: Pet
    size: int = attrs.field(default=1, validator=attrs.validators.gt(0))


class Pair(NamedTuple):
    pet: Pet
    n: int = 0


class Entry(TypedDict):
    pet: Pet
    other: NotRequired[Pet]


def changed(value, **fields):
    for name, part in fields.items():
        setattr(value, name, part)
    return value


def model_of(declared):
    return create_model("Holder", value=(declared, ...))


def struct_of(declared):
    return msgspec.defstruct("Holder", [("value", declared)])


def encode(declared, value, **options):
    return Codec(declared, "it", **options).encode(value, 10_000)


def refusal(declared, value):
    with pytest.raises(EventValidationError) as raised:
        encode(declared, value)
    return raised.value.issues[0]


KEPT = [
    (Item, Item(n=1)),
    (dict[str, list[Item | None]], {"a": [Item(n=1), None]}),
    (Page[Item], Page[Item](items=[Item(n=1)])),
    (list[Cat | Dog | int], [Dog(), Cat(), 3]),
    (tuple[Pet, ...], (Dog(), Cat(lives=1))),
    (RootModel[list[Item]], RootModel[list[Item]]([Item(n=1)])),
    (Camel, Camel(firstName="Ada")),
    (Page[Renamed], Page[Renamed](items=[{"in": 1, "deep": [2], "c": 3}])),
    (Strict, Strict(day=DAY, pair=(1, decimal.Decimal("0.1234567890123456789012")))),
    (Open, Open(more=[1])),
    (Tree, Tree(children=[Tree(children=[Tree()])])),
    (Mixed, Mixed(points=[Point(1, Mixed(either=Size(2)))], either=Item(n=1))),
    (list[Checked], [Checked(N=2)]),
    (Hidden, Hidden()),
    (HttpUrl, HttpUrl("https://example.com/a")),
    (Page[pathlib.Path], Page[pathlib.Path](items=["a/b"])),
    (Page[set[bytes]], Page[set[bytes]](items=[{b"a"}])),
    (Home[Pet] | Shed, Home(Dog(), [Home(Cat())])),
    (Item | Point, Point(1)),
    (Kennel, Kennel(Dog(), ["a"])),
    (Basket, Basket(Dog())),
    (Pair, Pair(Dog())),
    (Entry, {"pet": Dog()}),
]


@pytest.mark.parametrize(("declared", "value"), KEPT)
def test_a_value_comes_back_equal_alone_and_in_a_struct(declared, value):
    holder = struct_of(declared)
    for cls, sent in (declared, value), (holder, holder(value)):
        snapshot, data, _ = encode(cls, sent)
        codec = Codec(cls, "it")
        assert snapshot == sent == codec.decode(data) == codec.reader.convert(msgspec.json.decode(data))
        assert type(snapshot) is type(sent)
        assert snapshot is not sent


def test_json_has_the_serialization_aliases_and_no_computed_field():
    assert encode(Camel, Camel(firstName="Ada"))[1] == b'{"firstName":"Ada"}'
    assert encode(Renamed, Renamed(**{"in": 1}))[1] == b'{"out":1,"b":0,"C":0}'
    assert encode(list[Checked], [Checked(N=2)])[1] == b'[{"N":2}]'


def test_a_pydantic_dataclass_that_was_stored_under_its_field_names_still_opens():
    assert Codec(Checked, "it").decode(b'{"n":2}') == Checked(N=2)


def test_a_generic_model_made_without_arguments_arrives_as_the_declared_one():
    assert type(encode(Page[Item], Page(items=[Item(n=1)]))[0]) is Page[Item]


def test_a_model_in_an_untyped_field_arrives_in_its_json_form():
    assert encode(dict[str, Any], {"a": Camel(firstName="Ada")})[0] == {"a": {"firstName": "Ada"}}
    assert encode(Open, Open(more=Item(n=1)))[0].more == {"n": 1}


DATE_OR_TEXT, TEXT = model_of(str | datetime.date), model_of(str)


@pytest.mark.parametrize(
    ("declared", "value", "path", "words"),
    [
        (Item, Item.model_construct(n="1"), "$.n", "as an int"),
        (Item, Item.model_construct(), "$.n", "required"),
        (list[Item], [changed(Item(n=1), n=0)], "$[0].n", "greater than 0"),
        (list[Checked], [changed(Checked(), n=0)], "$[0].N", "greater than 0"),
        (Item, Special(n=1), "$", "as an Item"),
        (Page[Item], Page[Item](items=[Special(n=1)]), "$.items[0]", "as an Item"),
        (Doubling, Doubling(n=1), "$.n", "validators"),
        (Flipped, Side.LEFT, "$", "validators"),
        (Label, changed(Label(""), text=Secret("a")), "$.text", "declare Secret"),
        (Hidden, Hidden(skipped=1), "$.skipped", "exclude"),
        (Hidden, changed(Hidden(), _cache=1), "$", "private attributes"),
        (Any, [Hidden(skipped=1)], "$[0].skipped", "exclude"),
        (Page[float | None], Page[float | None](items=[math.nan]), "$.items[0]", "NaN"),
        (Open, Open(more=math.inf), '$["more"]', "NaN"),
        (Open, Open(more={1}), '$["more"]', "as a list"),
        (Page[bytes], Page[bytes](items=[b"\xff"]), "$", "Pydantic cannot write"),
        (Open, Open(more=object()), '$["more"]', "no JSON form"),
        (DATE_OR_TEXT, DATE_OR_TEXT(value=DAY), "$.value", "as a str"),
        (Page[str | datetime.date], Page[str | datetime.date](items=[DAY]), "$.items[0]", "as a str"),
        (list[dict[str, Any] | Item | Special], [Special(n=1)], "$[0]", "union"),
        (TEXT, TEXT(value="\ud800"), "$.value", "surrogate"),
        (TEXT, TEXT(value="a" * 10_000), "$", "max_event_bytes"),
        (TEXT, TEXT.model_construct(value=Secret("a")), "$.value", "declare Secret"),
        (Login, Login(ours=Secret("a"), theirs="b"), "$.theirs", "masked"),
        (Mixed, Mixed(points=[Point("1")]), "$.points[0].xPos", "Expected `int`"),
        (Home[Pet], Home(changed(Cat(), lives="many")), "$.thePet.lives", "integer"),
        (Annotated[int, Field(gt=0)], 0, "$", "greater than 0"),
    ],
)
def test_what_would_change_is_refused(declared, value, path, words):
    issue = refusal(declared, value)
    assert issue.path == path
    assert words in issue.message


def test_a_model_that_contains_itself_or_nests_too_deep_is_refused():
    loop, deep = Tree(), Tree()
    loop.children.append(loop)
    for _ in range(101):
        deep = Tree(children=[deep])
    assert "levels deep" in refusal(Tree, loop).message
    assert "levels deep" in refusal(Tree, deep).message


def test_a_records_own_checks_run_when_it_holds_a_union_of_models():
    with pytest.raises(EventValidationError, match=r"\$\[0\]: 'size' must be > 0"):
        Codec(list[Basket], "it").parse('[{"pet": {"kind": "dog"}, "size": 0}]')


def test_every_issue_of_a_model_is_reported_and_none_shows_a_value_in_public():
    form = create_model("Form", pet=(Pet, ...), by=(dict[str, Item], ...), d=(Doubling, ...), name=(Camel, ...))
    given = {"pet": {"kind": "hunter2"}, "by": {"hunter2": {"n": "hunter2"}}, "d": {"n": 13}, "name": {"hunter2": 1}}
    with pytest.raises(EventValidationError) as raised:
        Codec(form, "it").parse(msgspec.json.encode(given))
    public = {public_path(issue): issue.public_message for issue in raised.value.issues}
    assert public.keys() == {"$.pet", "$.by[...].n", "$.d.n", "$.name[...]", "$.name.firstName"}
    assert public["$.name.firstName"] == "Field required"
    assert "hunter2" not in str(public)


def test_secrets_reach_the_receivers_of_a_transient_event_and_not_its_json():
    sent = [Login(ours=Secret("hunter2"), theirs="hunter2")]
    snapshot, data, copier = encode(list[Login], sent, secrets="keep")
    assert snapshot == copier(snapshot, data) == sent
    assert data == b'[{"ours":"<redacted>","theirs":"**********"}]'


@pytest.mark.parametrize("secret", [Secret, SecretStr, list[SecretStr | None]])
def test_the_wiring_check_is_told_of_a_secret_in_a_model(secret):
    shape = Codec(model_of(secret), "it").shape
    assert (shape.holds_secret, shape.opaque) == (True, [])


def test_only_a_model_that_is_frozen_at_every_depth_is_shared():
    class Listing(BaseModel, frozen=True):
        items: list[int]

    class Private(BaseModel, frozen=True):
        _seen: int = 0

    shared = [Codec(cls, "it").shape.immutable for cls in (Strict, Item, Listing, Private)]
    assert shared == [True, False, False, False]


def test_equal_models_have_one_canonical_form_whatever_the_order_of_their_sets():
    first, second = (Page[set[int]](items=[set(order)]) for order in ([0, 8], [8, 0]))
    drafts = [(each, encode(type(each), each)[1]) for each in (first, second)]
    assert drafts[0][1] != drafts[1][1]
    assert canonical_json(*drafts[0]) == canonical_json(*drafts[1])


def test_an_old_payload_goes_through_upgrade():
    @event("named", upgrade=lambda old: {"fullName": old["name"]})
    class Named(BaseModel, alias_generator=to_camel):
        full_name: str = ""

    for payload in {"name": "Ada"}, {"fullName": "Ada"}:
        assert StoredEvent.of("named", Meta("r", "c", "e", 0, 0), payload).decode(Named).full_name == "Ada"


@event("early")
class Early(BaseModel):
    late: "Late"


class Late(BaseModel): ...


def test_an_event_may_refer_to_a_model_that_is_defined_after_it():
    assert StoredEvent.of("early", Meta("r", "c", "e", 0, 0), {"late": {}}).decode(Early) == Early(late=Late())


def test_a_program_that_does_not_use_pydantic_does_not_import_it():
    program = """
import dataclasses, sys, trio
from m4trix_trio import Context, agent, event, tool

@event("said")
@dataclasses.dataclass
class Said:
    text: object

@tool
def echo(said: Said) -> Said:
    return said

@agent(tools=[echo], params={"text": "a"})
async def parrot(ctx: Context[Said, Said, Said]) -> None:
    ctx.emit(await ctx.tools.execute("echo", {"said": {"text": "b"}}))

trio.run(parrot.invoke, Said((1, 2)))
print([name for name in sys.modules if "pydantic" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
