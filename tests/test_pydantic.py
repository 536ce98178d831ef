"""Pydantic models in a running network: events, tools, params and fold states."""

import json
from typing import Annotated

import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr

from m4trix_trio import (
    AgentFactory,
    AgentNetwork,
    AgentParamsError,
    ContextFold,
    FoldCompactionError,
    NetworkWiringError,
    RunFailedError,
    SegmentedFold,
    ToolDefinitionError,
    ToolError,
    agent,
    event,
    proxy,
    tool,
)
from m4trix_trio.core.events import spec_of
from m4trix_trio.stores import open_sqlite_store
from tests.agents.kit import both_ways, using
from tests.core.test_pydantic import Camel, Cat, Checked, Dog, Doubling, Item, Mixed, Page, Pet, Point, Renamed, Tree
from tests.folds.kit import noting, scripted
from tests.http.kit import events_in, exposed
from tests.kit import Done, Note, network_of, stored


@event("order")
class Order(BaseModel):
    customer: Camel
    codes: Renamed | None = None
    pets: list[Pet] = []


@event("checked")
@pydantic.dataclasses.dataclass(frozen=True)
class CheckedEvent:
    n: int = Field(gt=0, alias="N")


ORDER = Order(customer=Camel(firstName="Ada"), codes={"in": 1}, pets=[Dog()])


@pytest.mark.parametrize("payload", [ORDER, CheckedEvent(N=1)])
async def test_an_event_is_read_back_from_sqlite(tmp_path, payload):
    @agent(listens_to=type(payload), emits=Done)
    async def clerk(ctx):
        assert ctx.payload == payload
        ctx.emit(Done())

    async with open_sqlite_store(tmp_path / "db") as store, network_of(clerk).run(store=store) as plane:
        outcome = await plane.execute(payload)
    async with open_sqlite_store(tmp_path / "db") as store, network_of(clerk).run(store=store) as plane:
        assert (await stored(plane, outcome))[0].decode(type(payload)) == payload


async def test_no_receiver_can_change_what_another_sees():
    seen = []

    async def spoil(ctx):
        seen.append(len(ctx.payload.pets))
        ctx.payload.pets.clear()
        if len(seen) == 2:
            ctx.emit(Done())

    agents = [agent(id=name, listens_to=Order, emits=Done)(spoil) for name in "ab"]
    async with network_of(*agents).run() as plane:
        await plane.execute(ORDER)
    assert (seen, len(ORDER.pets)) == ([1, 1], 1)


async def test_a_refused_emit_puts_no_value_in_the_run_end():
    @event("doubled")
    class Doubled(BaseModel):
        by: dict[str, Doubling]

    @agent(listens_to=Order, emits=[Doubled, Done])
    async def clerk(ctx):
        ctx.emit(Doubled(by={"hunter2": Doubling.model_construct(n=13)}))

    async with network_of(clerk).run() as plane:
        with pytest.raises(RunFailedError):
            await plane.execute(ORDER, context_id="c", run_id="r")
        end = (await plane.history("c", run_id="r").run())[-1].data
    assert b"$.by[...].n" in end
    assert b"hunter2" not in end


def test_a_durable_event_with_a_secretstr_fails_the_wiring_check():
    @event("login")
    class Login(BaseModel):
        password: SecretStr

    @agent(listens_to=Login, emits=Done)
    async def door(ctx): ...

    with pytest.raises(NetworkWiringError, match="holds a Secret"):
        network_of(door)


def test_two_definitions_of_an_event_are_told_apart_by_their_fields():
    def outline(name, **fields):
        return spec_of(event("twice")(pydantic.create_model(name, **fields))).codec.shape.outline

    assert outline("A", n=int) == outline("B", n=int)
    assert outline("A", n=int) not in (outline("A", n=str), outline("A", m=int))


class Options(BaseModel, frozen=True):
    fast: bool = False


class Search(msgspec.Struct):
    options: Options = Options()


@tool
async def adopt(
    pet: Pet,
    who: Camel,
    twice: Doubling,
    days: Annotated[int, Field(gt=0, description="How long")] = 1,
    limit: int = Field(5, le=9),
    options: Options = Options(),  # noqa: B008
) -> Page[Camel] | Cat:
    return Page[Camel](items=[Camel(firstName=f"{who.first_name} {pet.kind} {twice.n} {days} {limit} {options.fast}")])


ADOPTION = {"pet": {"kind": "dog"}, "who": {"firstName": "Ada"}, "twice": {"n": 2}}


@pytest.mark.parametrize("arguments", [ADOPTION, json.dumps(ADOPTION), ADOPTION | {"twice": Doubling(n=2)}])
async def test_a_tool_takes_and_returns_models_and_their_validators_run_once(arguments):
    value, result = await both_ways(adopt, arguments)
    assert value.items[0].first_name == "Ada dog 4 1 5 False"
    assert result.text == '{"items":[{"firstName":"Ada dog 4 1 5 False"}]}'


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"days": 0}, "$.days: Input should be greater than 0"),
        ({"limit": 10}, "$.limit: Input should be less than or equal to 9"),
        ({"who": {}}, "$.who.firstName: Field required"),
        ({"twice": {"n": 13}}, "$.twice.n: that value is not allowed"),
        ({"other": 1}, "unknown field"),
    ],
)
async def test_a_language_model_is_told_which_argument_is_wrong(change, words):
    _, result = await both_ways(adopt, ADOPTION | change)
    assert words in result.text
    assert result.error.expected


async def test_a_validators_tool_error_reaches_the_language_model():
    def known(city):
        raise ToolError("Try Paris")

    @tool
    async def visit(city: Annotated[str, pydantic.AfterValidator(known)]): ...

    assert "Try Paris" in (await using([visit], lambda tools: tools.execute_for_model("visit", {"city": "x"}))).text


def test_a_tools_schema_has_the_models_aliases_constraints_and_descriptions():
    schema = adopt.input_schema
    properties = schema["properties"]
    assert schema["required"] == ["pet", "who", "twice"]
    assert properties["days"] == {"type": "integer", "exclusiveMinimum": 0, "description": "How long", "default": 1}
    assert properties["limit"] == {"type": "integer", "maximum": 9, "default": 5}
    assert [each["properties"]["kind"]["enum"] for each in properties["pet"]["anyOf"]] == [["cat"], ["dog"]]
    assert all("kind" in each["required"] for each in properties["pet"]["anyOf"])
    assert properties["who"]["required"] == ["firstName"]


def test_a_schema_covers_models_and_structs_that_hold_each_other_or_share_a_name():
    other_item = msgspec.defstruct("Item", [("text", str)])

    @tool
    def draw(point: Point, mixed: Mixed, tree: Tree, page: Page[Item], other: other_item, c: Checked, s: Search): ...

    def follow(node):
        return draw.input_schema["$defs"][node["$ref"].removeprefix("#/$defs/")] if "$ref" in node else node

    properties = draw.input_schema["properties"]
    point, mixed = follow(properties["point"]), follow(properties["mixed"])
    assert follow(mixed["properties"]["points"]["items"])["title"] == point["title"] == "Point"
    assert follow(point["properties"]["owner"]["anyOf"][0])["title"] == mixed["title"] == "Mixed"
    assert follow(follow(properties["tree"])["properties"]["children"]["items"])["title"] == "Tree"
    assert follow(follow(properties["page"])["properties"]["items"]["items"])["required"] == ["n"]
    assert follow(properties["other"])["required"] == ["text"]
    assert list(follow(properties["c"])["properties"]) == ["N"]
    assert follow(follow(properties["s"])["properties"]["options"])["title"] == "Options"


class Client: ...


class Settings(BaseModel, arbitrary_types_allowed=True):
    twice: Doubling = Doubling(n=0)
    stops: list[str] = []
    key: SecretStr | None = None
    client: Client | None = None


def test_a_tool_cannot_take_or_return_a_model_that_has_no_json_form():
    def takes(settings: Settings): ...

    def returns() -> Settings: ...

    for function in takes, returns:
        with pytest.raises(ToolDefinitionError, match=f"it {function.__name__} Client"):
            tool(function)


def produced(declared, given):
    async def logic(ctx): ...

    return AgentFactory().params(declared).logic(logic).produce(given).params


def test_params_are_validated_once_and_keep_their_clients_and_secrets():
    client = Client()
    given = {"twice": {"n": "2"}, "stops": ["a"], "key": "hunter2", "client": client}
    instance = Settings(**given)
    made = [produced(Settings, given), produced(Settings, instance)]
    instance.stops.clear()
    for params in made:
        assert (params.twice.n, params.stops, params.key.get_secret_value()) == (4, ["a"], "hunter2")
        assert params.client is client
    assert produced(Settings, None) == Settings()


def test_params_report_every_issue_with_its_path_and_refuse_a_misspelt_key():
    declared = msgspec.defstruct("Outer", [("n", int), ("pets", list[Cat | Dog]), ("settings", Settings | None)])
    with pytest.raises(AgentParamsError) as raised:
        produced(declared, {"n": "x", "pets": [{"kind": "dog"}], "settings": {"stops": [1], "stop": []}})
    assert [issue.path for issue in raised.value.issues] == ["$.n", "$.settings.stops[0]", '$.settings["stop"]']
    assert produced(declared, {"n": 1, "pets": [{"kind": "dog"}], "settings": None}).pets == [Dog()]


def test_params_that_skipped_validation_are_refused():
    with pytest.raises(AgentParamsError, match="declared type"):
        produced(Settings, Settings.model_construct(stops="abc"))


class Tally(BaseModel):
    numbers: list[int] = Field([], serialization_alias="seen")
    key: SecretStr | None = None


def tally_fold():
    fold = ContextFold("tally", initial=Tally, state=Tally)

    @fold.on(Note)
    def add(state, envelope):
        state.numbers.append(envelope.payload.n)
        return state

    return fold


async def test_a_fold_state_is_copied_for_readers_and_restored_from_its_checkpoint(store):
    fold = tally_fold()
    async with scripted(fold, store=store) as turn:
        (await turn(noting(fold, 1, 2))).numbers.clear()
        await turn(lambda ctx: ctx.compact(fold, lambda state: Tally(numbers=[sum(state.numbers)])))
    async with scripted(fold, store=store) as turn:
        assert await turn(noting(fold, 4)) == Tally(numbers=[3, 4])


async def test_a_checkpoint_that_would_mask_a_secretstr_is_refused():
    fold = tally_fold()

    async def script(ctx):
        with pytest.raises(FoldCompactionError, match=r"\$\.key: a SecretStr would come back masked"):
            await ctx.compact(fold, lambda state: Tally(key="hunter2"))

    async with scripted(fold) as turn:
        await turn(script)


def test_a_segmented_state_may_hold_a_union_of_models():
    fold = SegmentedFold("pets", data=Cat | Dog, summary=Item)
    fold.open(Order)(lambda envelope: envelope.payload.pets[0])
    state = fold.apply_all([ORDER])
    assert fold.codec.decode(fold.codec.encode(state, 1000)[1]) == state
    assert state.segments[0].data == Dog()


async def test_a_request_body_becomes_a_model_or_is_refused_without_its_values():
    @agent(listens_to=Order, emits=Done)
    async def clerk(ctx):
        ctx.emit(Done(ctx.payload.codes.a))

    def wire(net):
        net.create_channel("client").proxy(proxy.sse())
        net.register_agent(clerk).subscribe("main").publish_to("client")
        net.ends_on(Done)

    async with exposed(AgentNetwork.setup(wire), Order) as client:
        client.headers["authorization"] = "ada"
        good = await client.post("/", json={"customer": {"firstName": "Ada"}, "codes": {"in": 7}})
        bad = await client.post("/", json={"customer": {"name": "hunter2"}, "pets": [{"kind": "hunter2"}]})
    assert ("done", {"n": 7}) in events_in(good)
    assert bad.status_code == 400
    assert "customer.firstName" in bad.text
    assert "pets[0]" in bad.text
    assert "hunter2" not in bad.text
