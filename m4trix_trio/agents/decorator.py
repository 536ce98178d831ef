"""`@agent`: the short form of `AgentFactory`, which reads the events from an annotation."""

import inspect
import math
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from ..core.aliases import DEFINE_THE_NAME, unaliased
from ..core.errors import AgentDefinitionError
from ..folds.fold import Fold
from .agent import Agent, Logic
from .annotations import Events, agreed, agreed_emits, as_list, name_of, resolve, signature_of, specified
from .context import Context
from .factory import AgentFactory, checked_logic
from .tools.tool import Tool


@overload
def agent(logic: Logic, /) -> Agent: ...


@overload
def agent(
    *,
    listens_to: Events | None = None,
    emits: Events | None = None,
    replies: Events = (),
    folds: Iterable[Fold[Any]] = (),
    tools: Iterable[Tool] = (),
    params: object = None,
    concurrency: float = math.inf,
    id: str | None = None,
) -> Callable[[Logic], Agent]: ...


def agent(
    logic: Logic | None = None,
    /,
    *,
    listens_to: Events | None = None,
    emits: Events | None = None,
    replies: Events = (),
    folds: Iterable[Fold[Any]] = (),
    tools: Iterable[Tool] = (),
    params: object = None,
    concurrency: float = math.inf,
    id: str | None = None,
) -> Agent | Callable[[Logic], Agent]:
    """Make an agent of `async def name(ctx: Context[Trigger, Emits, Params])`.

    `listens_to` and `emits` stand in for the annotation, and must agree with it where both are given.
    With no trigger, or `Any`, the agent hears every event on its channels. `replies` are emits that
    only answer a request. `params` is the value, as a dict or an instance.
    """

    def produce(logic: Logic) -> Agent:
        name = name_of(checked_logic(logic))
        needed = listens_to is None or emits is None or isinstance(params, Mapping)
        trigger, emitted, params_type = _annotation(logic, needed=needed)
        told, answers = agreed_emits(name, emits, replies, emitted)
        factory: Any = AgentFactory().concurrency(concurrency).logic(logic)
        factory = factory.listens_to(*agreed(name, "listens_to=", listens_to, trigger))
        factory = factory.emits(*told).emits(*answers, reply=True).folds(*as_list(folds)).tools(*as_list(tools))
        if isinstance(unaliased(params), type):  # a type whose fields all have defaults
            agreed(name, "params=", params, params_type)
            produced: Agent = factory.params(params).produce(id=id)
        else:
            params_type = params_type or (None if params is None else type(params))
            produced = factory.params(params_type).produce(params, id=id)
        return produced

    return produce if logic is None else produce(logic)


def _annotation(logic: Logic, *, needed: bool) -> list[Any]:
    """The arguments of the `Context[...]` annotation, with None for each that says nothing."""
    hint = next(iter(signature_of(logic).parameters.values())).annotation
    if hint is inspect.Parameter.empty:
        return [None] * 3
    try:
        hint = resolve(hint, logic)
        arguments = specified(hint, 3)
    except NameError as error:
        if not needed:
            return [None] * 3
        raise AgentDefinitionError(
            f"The annotation of {name_of(logic)} cannot be resolved: {error}. "
            f"{DEFINE_THE_NAME}, or give @agent listens_to= and emits=, and any params as an instance."
        ) from None
    if typing.get_origin(hint) is not Context and hint not in (Context, Any):
        raise AgentDefinitionError(f"The parameter of {name_of(logic)} must be annotated Context[Trigger, Emits].")
    return arguments
