"""Events from one agent to another, by their size and by their kind."""

import dataclasses
import datetime
from collections.abc import Callable
from typing import Any

import attrs
import msgspec
import pydantic

from harness import Meter, Tally
from m4trix_trio import Context, agent, event
from ours import Begin, Ping, network_of

from . import case, plane_on


class Row(msgspec.Struct, frozen=True):
    id: int
    name: str
    tags: tuple[str, ...]


@attrs.frozen
class AttrsRow:
    id: int
    name: str
    tags: tuple[str, ...]


@dataclasses.dataclass
class MutableRow:
    id: int
    name: str
    tags: list[str]


async def pass_on(payload: object, count: int, units: int, meter: Meter, store: str = "memory") -> None:
    tally = Tally()

    @agent(listens_to=[Begin], emits=[type(payload)])
    async def producer(ctx: Context) -> None:
        for _ in range(count):
            ctx.emit(payload)

    @agent(listens_to=[type(payload)])
    async def consumer(ctx: Context) -> None:
        tally.see(tally.count)
        if tally.count == count:
            ctx.complete()

    async with plane_on(store, network_of(producer, consumer)) as plane:
        with meter.time(units):
            await plane.execute(Begin(0, "", True))


for store in "memory", "sqlite", "postgres":
    for label, size, count in ("100 B", 100, 5000), ("10 kB", 10_000, 500), ("1 MB", 1_000_000, 10):

        @case(f"{label} of text, {store}", "event", count, size=size, store=store)
        async def text(n: int, meter: Meter, size: int, store: str) -> None:
            await pass_on(Ping(0, ("Some words, and [1] more.\n" * size)[:size], True), n, n, meter, store)


NOON = datetime.datetime(2027, 1, 2, 12)


@case("nested Structs", "row", 500, declared=tuple[Row, ...], row=lambda i: Row(i, "name", ("a", "b")))
@case("nested attrs classes", "row", 500, declared=tuple[AttrsRow, ...], row=lambda i: AttrsRow(i, "name", ("a", "b")))
@case("mutable dataclasses", "row", 500, declared=list[MutableRow], row=lambda i: MutableRow(i, "name", ["a", "b"]))
@case("Any, of JSON values", "row", 500, declared=Any, row=lambda i: {"id": i, "name": "name", "tags": ["a", "b"]})
@case("Any, with tuples and dates", "row", 500, declared=Any, row=lambda i: {"id": i, "at": NOON, "tags": ("a", "b")})
@case("Any, with Structs", "row", 500, declared=Any, row=lambda i: Row(i, "name", ("a", "b")))
async def table(n: int, meter: Meter, declared: Any, row: Callable[[int], object]) -> None:
    rows = (getattr(declared, "__origin__", list))(map(row, range(n)))
    payload = event("table")(msgspec.defstruct("Table", [("rows", declared)], frozen=True))(rows)
    await pass_on(payload, 20, 20 * n, meter)


class ModelRow(pydantic.BaseModel):
    id: int
    name: str
    tags: list[str]


@event("rows")
class ModelRows(pydantic.BaseModel):
    rows: list[ModelRow]


@case("Pydantic models, small", "event", 2000)
async def small_models(n: int, meter: Meter) -> None:
    await pass_on(ModelRows(rows=[ModelRow(id=0, name="name", tags=["a", "b"])]), n, n, meter)


@case("Pydantic models, nested", "row", 500)
async def nested_models(n: int, meter: Meter) -> None:
    await pass_on(ModelRows(rows=[ModelRow(id=i, name="name", tags=["a", "b"]) for i in range(n)]), 20, 20 * n, meter)
