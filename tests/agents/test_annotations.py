"""Aliases, and names that exist only for a type checker. Newer syntax is run from text, so that 3.11 can read this."""

import sys
import types
import typing

import pytest
from typing_extensions import TypeAliasType

from m4trix_trio import AgentFactory, Context, M4trixError, agent
from tests.kit import Done, Note, Start

needs_aliases = pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement came with Python 3.12")
needs_lazy = pytest.mark.skipif(sys.version_info < (3, 14), reason="lazy annotations came with Python 3.14")

IMPORTS = """
import dataclasses, msgspec, typing
from m4trix_trio import *
from tests.kit import Done, Note, Start
if typing.TYPE_CHECKING:
    from elsewhere import Missing
"""


@pytest.fixture
def module_of(monkeypatch):
    def run(source):
        monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
        exec(IMPORTS + source, vars(module))
        return module

    return run


async def test_an_alias_stands_for_a_context_and_for_events():
    ctx_alias = TypeAliasType("ctx_alias", Context[Start, Done | Note])

    for emits in TypeAliasType("Out", Done | Note), typing.Union[Done, Note], [Done | Note]:  # noqa: UP007

        @agent(emits=emits)
        async def worker(ctx: ctx_alias):
            ctx.emit(Done())

        assert (list(worker.listens_to), await worker.invoke(Start())) == (["start"], [Done()])


def test_an_agent_with_no_params_type_takes_an_empty_dict():
    async def logic(ctx): ...

    assert AgentFactory().logic(logic).produce({}).params is None
    with pytest.raises(M4trixError, match="no type for them"):
        AgentFactory().logic(logic).produce({"n": 1})


@needs_aliases
async def test_type_statements_work_for_agents_tools_events_folds_and_params(module_of):
    example = module_of("""
type Numbers = tuple[int, ...]
type Swapped[V, K] = dict[K, V]
type Heard = Start | Note
type Settings = Config
type Ctx[Out] = Context[Heard, Out, Settings]
type ToolCtx = ToolContext[Note]

@dataclasses.dataclass
class Config:
    sizes: Swapped[int, str] = dataclasses.field(default_factory=dict)

@event("counted")
class Counted(msgspec.Struct):
    numbers: Numbers

seen = ContextFold("seen", initial=tuple, state=Numbers)
seen.on(Heard)(lambda state, envelope: (*state, envelope.payload.n))
parts = SegmentedFold("parts", data=Numbers)
parts.open(Heard)(lambda envelope: (envelope.payload.n,))

@tool
async def note(ctx: ToolCtx, numbers: Numbers) -> Numbers:
    ctx.emit(Note(sum(numbers)))
    return numbers

@agent(tools=[note], folds=[seen, parts], params={"sizes": {"a": "3"}})
async def counter(ctx: Ctx[Counted]):
    await ctx.tools.execute("note", {"numbers": [ctx.params.sizes["a"], 4]})
    ctx.emit(Counted(await ctx.read(seen) + (await ctx.read(parts)).segments[0].data))

@agent(params=Settings)
async def plain(ctx: Ctx[Done]): ...
""")
    assert await example.counter.invoke(Start(1)) == [Note(7), example.Counted((1, 7, 1))]
    assert example.plain.params == example.Config()


@needs_lazy
async def test_a_missing_name_does_no_harm_where_it_is_not_needed(module_of):
    example = module_of("""
@agent
async def first(ctx: Context[Start, Done], extra: Missing = None) -> Missing:
    ctx.emit(Done())

@agent(listens_to=Start, emits=Done)
async def second(ctx: Missing[Start, Done]):
    ctx.emit(Done())

@join(Start, Note, emits=Done, key=lambda part: 0)
async def joined(ctx: Context, start: Missing, note: Missing): ...

fold = ContextFold("count", initial=int)

@fold.on(Note)
def count(state: Missing, envelope: Missing) -> Missing:
    return state + 1
""")
    assert await example.first.invoke(Start()) == await example.second.invoke(Start()) == [Done()]
    assert example.fold.apply_all([Note()]) == 1


@needs_lazy
@pytest.mark.parametrize(
    "source",
    [
        "@agent\nasync def a(ctx: Context[Missing]): ...",
        "@agent\nasync def a(ctx: Context[Start, Done | Missing]): ...",
        "type Ctx = Context[Missing]\n@agent\nasync def a(ctx: Ctx): ...",
        "type In = Start | Missing\n@agent\nasync def a(ctx: Context[In]): ...",
        "@tool\ndef t(n: list[Missing]) -> int: ...",
        "@tool\ndef t(n: int) -> Missing: ...",
        "type Out = Missing\n@tool\ndef t(ctx: ToolContext[Out]) -> int: ...",
        "@event('e')\nclass E(msgspec.Struct):\n n: Missing\nContextFold('f', initial=int).apply_all([E(1)])",
        "@event('e')\n@dataclasses.dataclass\nclass E:\n n: Missing\nContextFold('f', initial=int).apply_all([E(1)])",
        "type In = Missing\nContextFold('f', initial=int).on(In)(max)",
        "@dataclasses.dataclass\nclass P:\n n: Missing\n@agent(params=P(1))\nasync def a(ctx): ...",
        "@dataclasses.dataclass\nclass P:\n n: Missing = 1\n@agent(params=P)\nasync def a(ctx): ...",
        "class P(msgspec.Struct):\n n: Missing = 1\n@agent(params=P)\nasync def a(ctx): ...",
    ],
)
def test_a_missing_name_that_is_needed_is_named_with_the_remedy(module_of, source):
    with pytest.raises(M4trixError, match=r"'Missing' is not defined.*TYPE_CHECKING"):
        module_of(source)
