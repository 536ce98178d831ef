"""Only the type checkers run this. Both report an ignore that is not needed, so each marked line must fail."""

from typing import Generic, TypeVar, assert_type

import msgspec
import pydantic

from m4trix_trio import (
    AgentFactory,
    AgentNetwork,
    Context,
    ContextFold,
    Envelope,
    NetworkSetup,
    Plane,
    ToolContext,
    agent,
    aio,
    event,
    tool,
)


class Base(msgspec.Struct):
    text: str


@event("question")
class Question(Base): ...


@event("yes")
class Yes(Base): ...


@event("no")
class No(Base): ...


@event("other")
class Other(Base): ...


class Settings(msgspec.Struct):
    model: str


@agent(params={"model": "m"})
async def decider(ctx: Context[Question, Yes | No, Settings]) -> None:
    assert_type(ctx.payload, Question)
    assert_type(ctx.trigger, Envelope[Question])
    assert_type(ctx.params, Settings)
    assert_type(ctx.resource(Settings), Settings)
    assert_type(await ctx.emit_and_await(Yes(""), Other | No), Envelope[Other | No])
    ctx.emit(Yes(""))
    ctx.emit_raw(No, "{}")
    assert_type(await ctx.send(Yes("")), None)
    await ctx.send(Other(""))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    ctx.emit(Other(""))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    ctx.emit_raw(Other, "{}")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    await ctx.emit_and_await(Other(""), No)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


@agent
async def silent(ctx: Context[Question]) -> None:
    ctx.emit(Yes(""))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


@tool
async def asker(ctx: ToolContext[Question]) -> None:
    assert_type((await ctx.emit_and_await(Question(""), Yes)).payload, Yes)
    await ctx.send(Question(""))
    await ctx.send(Yes(""))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    ctx.emit(Yes(""))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


@tool
def asker_in_a_thread(ctx: ToolContext[Question]) -> None:
    assert_type(ctx.emit_and_await(Question(""), Yes).payload, Yes)


texts = ContextFold("texts", initial=tuple, state=tuple[str, ...])


@texts.on(Question)
def add_text(state: tuple[str, ...], envelope: Envelope[Question]) -> tuple[str, ...]:
    return (*state, envelope.payload.text)


@agent(folds=[texts])
async def reader(ctx: Context[Question]) -> None:
    assert_type(await ctx.read(texts), tuple[str, ...])


async def says_yes_or_no(ctx: Context[Question, Yes | No]) -> None: ...


async def says_other(ctx: Context[Question, Other]) -> None: ...


factory = AgentFactory().listens_to(Question).emits(Yes, No)
factory.logic(says_yes_or_no)
factory.emits(Other, reply=True).logic(says_other)
factory.logic(says_other)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
factory.listens_to(Other).logic(says_yes_or_no)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


def wire(net: NetworkSetup) -> None:
    net.ends_on(Yes, when=lambda envelope: assert_type(envelope.payload, Yes))
    net.register_agent(says_other)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


async def call(plane: Plane) -> None:
    outcome = await plane.execute(Question(""), context_id="c", max_depth=3)
    assert_type(outcome.result(Yes | No), Yes | No)
    await plane.execute(Question(""), on_busy="wait")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


Row = TypeVar("Row")


class Page(pydantic.BaseModel, Generic[Row]):
    rows: list[Row]


@event("names")
class Names(Page[str]): ...


@agent
async def pager(ctx: Context[Names, Names]) -> None:
    assert_type(ctx.payload.rows, list[str])
    ctx.emit(Names(rows=["a"]))
    ctx.emit(Page[str](rows=["a"]))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


async def length(text: str) -> int:
    return len(text)


async def from_asyncio(network: AgentNetwork) -> None:
    assert_type(await aio.call(length, ""), int)
    assert_type(await aio.call_trio(length, ""), int)
    await aio.call(length, 1)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    aio.open(network, recover="yes")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    async with aio.open(network, max_events=5) as plane:
        run = await plane.start(Question(""), context_id="c")
        assert_type(run, aio.Run)
        assert_type((await run.publish_and_await(Question(""), Yes | No)).payload, Yes | No)
        assert_type((await run.wait()).result(Yes), Yes)
        await plane.execute(Question(""), on_busy="wait")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
        async with plane.stream(Question("")) as events:
            assert_type(events.run, aio.Run)


def shout(text: str) -> str:
    return text.upper()


@agent
async def stepper(ctx: Context[Question, Other]) -> None:
    assert_type(await ctx.step("async", length, "", retries=2, backoff_factor=3), int)
    assert_type(await ctx.step("plain", shout, ""), str)
    assert_type(await ctx.step("given", list, returns=list[Yes]), list[Yes])
    assert_type(await ctx.step("union", lambda: None, returns=Yes | None), Yes | None)
    await ctx.step("wrong argument", length, 1)  # type: ignore[arg-type]  # pyright: ignore[reportCallIssue, reportArgumentType]
    await ctx.step("unknown option", length, "", tries=2)  # type: ignore[call-overload]  # pyright: ignore[reportCallIssue]
    question = ctx.ask(Other(""), Yes | No, of="managers")
    assert_type((await question.wait(timeout=1)).payload, Yes | No)
    ctx.ask(Yes(""), No)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]


@tool
async def confirm(ctx: ToolContext[Other]) -> str:
    """Ask, and then act."""
    assert_type((await ctx.ask(Other(""), Yes).wait()).payload, Yes)
    ctx.ask(Yes(""), No)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    return ctx.idempotency_key
