import functools
from typing import Any

import msgspec
import pytest
from typing_extensions import TypeAliasType

from m4trix_trio import (
    AgentDefinitionError,
    AgentFactory,
    ArgumentError,
    Context,
    EventDefinitionError,
    ReservedEventNameError,
    RunFailed,
    agent,
    event,
)
from tests.kit import Answer, Ask, Done, Note, Start, Work


def declared(an_agent):
    return an_agent.id, list(an_agent.listens_to), list(an_agent.emits), set(an_agent.replies)


async def logic(ctx):
    ctx.emit(Done())


def test_the_factory_is_immutable_and_its_calls_accumulate():
    base = AgentFactory().listens_to(Start).emits(Done).logic(logic)
    more = base.listens_to(Work, Ask).emits(Answer, reply=True).concurrency(2)
    assert declared(base.produce()) == ("logic", ["start"], [Done], set())
    assert declared(more.produce(id="more")) == ("more", ["start", "work", "ask"], [Done, Answer], {Answer})


def test_the_decorator_reads_the_annotation():
    @agent(replies=[Answer])
    async def both(ctx: Context[TypeAliasType("Triggers", Start | Ask), Done | Answer]): ...

    @agent
    async def quoted(ctx: "Context[Start, Done]") -> "NotDefined": ...  # noqa: F821

    @agent
    async def catch_all(ctx: Context[Any]): ...

    assert declared(both) == ("both", ["start", "ask"], [Done, Answer], {Answer})
    assert declared(quoted) == ("quoted", ["start"], [Done], set())
    assert declared(catch_all) == ("catch_all", [], [], set())
    assert declared(agent(emits=Done | Note)(functools.partial(logic))) == ("logic", [], [Done, Note], set())


@pytest.mark.parametrize(
    "options", [{"listens_to": [Work]}, {"emits": [Done, Note]}, {"emits": []}, {"replies": [Note]}]
)
def test_options_that_disagree_with_the_annotation_are_an_error(options):
    async def annotated(ctx: Context[Start, Done]): ...

    with pytest.raises(AgentDefinitionError, match="disagree"):
        agent(**options)(annotated)


def test_an_annotation_that_cannot_be_resolved_names_the_options():
    @event("local")
    class Local(msgspec.Struct): ...

    async def hidden(ctx: "Context[Local, Done]"): ...

    for options in {}, {"emits": [Done]}, {"listens_to": [Local], "emits": [Done], "params": {"n": 1}}:
        with pytest.raises(AgentDefinitionError, match="listens_to= and emits="):
            agent(**options)(hidden)
    assert declared(agent(listens_to=[Local], emits=[Done])(hidden))[1] == ["local"]


def plain(ctx): ...


async def generator(ctx):
    yield


async def takes_two(ctx, payload): ...


async def takes_payload(payload: Start): ...


@pytest.mark.parametrize(
    ("define", "error", "says"),
    [
        (lambda: agent(plain), AgentDefinitionError, "async def"),
        (lambda: agent(generator), AgentDefinitionError, "async def"),
        (lambda: agent(takes_two), AgentDefinitionError, "one argument"),
        (lambda: agent(takes_payload), AgentDefinitionError, "annotated Context"),
        (lambda: AgentFactory().produce(), AgentDefinitionError, "no logic"),
        (lambda: AgentFactory().listens_to(int), EventDefinitionError, "int is not an event"),
        (lambda: AgentFactory().listens_to([Start]), EventDefinitionError, "list"),
        (lambda: AgentFactory().listens_to(RunFailed), ReservedEventNameError, "triggers no agent"),
        (lambda: AgentFactory().concurrency(0), ArgumentError, "concurrency"),
        (lambda: agent(id="")(logic), ArgumentError, "id"),
    ],
)
def test_a_bad_definition_says_what_is_wrong(define, error, says):
    with pytest.raises(error, match=says):
        define()
