"""Calling tools from a real agent, and a tool with every kind of parameter."""

import enum
from typing import Annotated

import msgspec

from m4trix_trio import (
    Principal,
    tool,
)
from tests.kit import Start, network_of, on


async def using(tools, script, *others, **options):
    """Run `await script(ctx.tools)` in an agent of a real network, and return its result or its error."""
    results = []

    @on(Start, emits=[], tools=tools)
    async def user(ctx):
        try:
            results.append(await script(ctx.tools))
        except Exception as error:
            results.append(error)
        ctx.complete()

    async with network_of(user, *others, **options).run(resources=[7]) as plane:
        await plane.execute(Start(), run_id="run", context_id="chat", principal=Principal("ada"))
    return results[0]


async def both_ways(a_tool, arguments=None, **options):
    """The error of `execute`, and the result of `execute_for_model`."""
    return [
        await using([a_tool], lambda tools, how=how: getattr(tools, how)(a_tool.name, arguments), **options)
        for how in ("execute", "execute_for_model")
    ]


class Unit(enum.Enum):
    METRES = "m"


class Place(msgspec.Struct):
    name: str

    def __post_init__(self):
        if self.name == "Atlantis":
            raise ValueError("password=hunter2")


@tool
async def distance(
    to: Place, /, unit: Unit = Unit.METRES, *, stops: Annotated[int, msgspec.Meta(ge=0, description="How many")] = 0
) -> dict[str, int]:
    """How far a place is.

    As the crow flies.
    """
    return {to.name: stops}
