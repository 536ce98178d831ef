import dataclasses
import enum
import pathlib
from collections.abc import Callable
from typing import Annotated, Generic, Literal, TypeVar

import attrs
import msgspec
import pytest

from m4trix_trio import AgentFactory, AgentParamsError, Context, Secret, agent
from tests.kit import Done, Start


class Mode(enum.Enum):
    FAST = "fast"


class Retry(msgspec.Struct, rename="camel"):
    max_tries: Annotated[int, msgspec.Meta(gt=0)]
    wait: float = 1.0


@attrs.frozen
class Settings:
    model: str
    verbose: bool = False
    stops: list[str] = attrs.Factory(list)
    retry: Retry | None = None


async def logic(ctx): ...


def produced(declared, given):
    return AgentFactory().params(declared).logic(logic).produce(given).params


def test_config_is_structured_without_the_usual_coercions():
    given = {"model": "m", "verbose": "false", "stops": ("a",), "retry": {"maxTries": "3"}}
    assert produced(Settings, given) == Settings("m", False, ["a"], Retry(3))


def test_every_issue_is_reported_with_its_path():
    given = {"model": None, "verbose": "perhaps", "stops": "abc", "retry": {"maxTries": 0, "wait": []}, "modle": 1}
    with pytest.raises(AgentParamsError, match="modle") as raised:
        produced(Settings, given)
    paths = ["$", "$.model", "$.retry.maxTries", "$.retry.wait", "$.stops", "$.verbose"]
    assert sorted(issue.path for issue in raised.value.issues) == paths


@pytest.mark.parametrize(
    ("declared", "good", "result", "bad"),
    [
        (int, "2", 2, 1.9),
        (int | None, None, None, "x"),
        (str | int, 1, 1, []),
        (str | list[str], ["a"], ["a"], 1),
        (Literal["a"], "a", "a", "b"),
        (Mode, "fast", Mode.FAST, "slow"),
        (pathlib.Path, "a", pathlib.Path("a"), 1),
        (Secret, "key", Secret("key"), 1),
        (tuple[int, ...], [1], (1,), "1"),
        (tuple[int, str], [1, "a"], (1, "a"), [1]),
        (frozenset[str], ["a"], frozenset("a"), "a"),
        (dict[str, bool], {"a": "false"}, {"a": False}, {"a": 2}),
        (Callable[[str], int], len, len, "len"),
        (Retry, Retry(1), Retry(1), Retry(0)),
        (Retry, {"maxTries": 1}, Retry(1), {"maxTries": 1, "wiat": 2}),
        (Settings, Settings("m"), Settings("m"), Settings(5)),
    ],
)
def test_each_kind_of_field_is_checked(declared, good, result, bad):
    holder = dataclasses.make_dataclass("Holder", [("field", declared)])
    assert produced(holder, {"field": good}).field == result
    with pytest.raises(AgentParamsError, match=r"\$\.field"):
        produced(holder, {"field": bad})


def test_missing_and_unexpected_params_are_errors():
    with pytest.raises(AgentParamsError, match=r"\$\.model: required"):
        produced(Settings, None)
    with pytest.raises(AgentParamsError, match="no type"):
        AgentFactory().logic(logic).produce({"model": "m"})


async def test_the_decorator_takes_the_type_from_the_annotation():
    @agent(params={"maxTries": 4})
    async def patient(ctx: Context[Start, Done, Retry]):
        ctx.emit(Done(ctx.params.max_tries))

    assert await patient.invoke(Start()) == [Done(4)]


def test_an_instance_keeps_its_values_and_may_be_a_member_of_a_union_or_generic():
    T = TypeVar("T")

    @attrs.frozen
    class Doubled:
        n: int = attrs.field(converter=lambda n: 2 * n)

    @dataclasses.dataclass
    class Box(Generic[T]):
        item: T

    assert produced(Doubled, Doubled(1)).n == 2
    assert produced(Settings | Doubled, Doubled(1)).n == 2
    assert produced(Settings | Retry, {"maxTries": 1}) == Retry(1)
    assert produced(Box[int], Box(3)) == produced(Box[int], {"item": "3"}) == Box(3)
