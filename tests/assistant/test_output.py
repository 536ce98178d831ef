import dataclasses

import attrs
import msgspec
import pydantic
import pytest

from m4trix_trio import ArgumentError, Context, agent, tool
from m4trix_trio.assistant import ModelError, ModelResponse, Prompt, generate
from tests.assistant.strict import Strict, call, results


class AsStruct(msgspec.Struct):
    city: str
    days: int


@attrs.define
class AsAttrs:
    city: str
    days: int


@dataclasses.dataclass
class AsDataclass:
    city: str
    days: int


class AsPydantic(pydantic.BaseModel):
    city: str
    days: int


class Declined(msgspec.Struct):
    why: str


KINDS = [AsStruct, AsAttrs, AsDataclass, AsPydantic]


@tool
async def weather(city: str) -> str:
    return f"Sun in {city}."


async def generated(model, output, **options):
    got = []

    @agent(tools=[weather])
    async def planner(ctx: Context[Prompt]) -> None:
        got.append(await generate(ctx, model, ctx.payload, output=output, **options))

    await planner.invoke(Prompt("Plan a trip."))
    return got[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "answer",
    [
        [call("final_result", city="Oslo", days=2)],
        '{"city": "Oslo", "days": 2}',
        'Here:\n```json\n{"city": "Oslo", "days": 2}\n```',
    ],
)
async def test_each_kind_of_class_is_given_after_a_tool_call(kind, answer):
    model = Strict([call("weather", city="Oslo")], answer)
    assert await generated(model, kind) == kind(city="Oslo", days=2)
    assert (results(model.requests[1]), model.requests[1].allows_text) == (["Sun in Oslo."], False)


@pytest.mark.parametrize("kind", KINDS)
async def test_an_answer_that_does_not_fit_goes_back_with_every_problem(kind):
    model = Strict([call("final_result", city=[], days="many")], "Oslo!", "", '{"city": "Oslo", "days": 2}')
    assert await generated(model, kind) == kind(city="Oslo", days=2)
    problems = results(model.requests[1])[0].partition("Answer again")[0]
    assert ("city" in problems, "days" in problems, "not JSON" in model.requests[2].turns[-1].text) == (True,) * 3


@pytest.mark.parametrize("kind", KINDS)
async def test_a_union_gives_the_class_that_was_called_named_or_alone_fits(kind):
    trip, named = kind(city="Oslo", days=2), '{"result": {"kind": "Declined", "data": {"why": "Rain."}}}'
    for answer, expected in [
        ([call(f"final_result_{kind.__name__}", city="Oslo", days=2)], trip),
        ('{"city": "Oslo", "days": 2}', trip),
        (named, Declined("Rain.")),
    ]:
        assert await generated(Strict(answer), kind | Declined) == expected


async def test_an_answer_that_fits_two_classes_goes_back():
    model = Strict('{"city": "Oslo", "days": 2}', [call("final_result_AsAttrs", city="Oslo", days=2)])
    assert await generated(model, AsStruct | AsAttrs) == AsAttrs("Oslo", 2)
    assert "more than one kind" in model.requests[1].turns[-1].text


async def test_text_is_an_answer_if_the_union_has_str():
    assert await generated(Strict("Where to?"), str | AsStruct) == "Where to?"


async def test_an_answer_beside_a_tool_call_waits_for_the_tools_result():
    early = [call("weather", city="Oslo"), call("final_result", why="Guess.")]
    assert await generated(Strict(early, [call("final_result", why="Sun.")]), Declined) == Declined("Sun.")


async def test_four_bad_answers_or_one_that_is_cut_off_are_an_error():
    with pytest.raises(ModelError, match="did not fit its type in 4 tries"):
        await generated(Strict(*["{}"] * 4), Declined)
    with pytest.raises(ModelError, match="output limit"):
        await generated(Strict(ModelResponse(truncated=True)), Declined)


@pytest.mark.parametrize("output", [list[int], int, Declined | None, "Declined", [Declined]], ids=str)
async def test_an_output_that_is_no_class_with_fields_is_refused_before_any_call(output):
    with pytest.raises(ArgumentError, match=r"output=|Use a Struct"):
        await generated(Strict(), output)


async def test_tools_picks_among_the_agents_own():
    model = Strict([call("weather", city="Oslo")], "Sorry.")
    await generated(model, str, tools=[])
    assert (model.requests[0].tools, "There is no tool" in results(model.requests[1])[0]) == (None, True)
