"""`@agent`: the short form of `AgentFactory`, which reads the events from an annotation."""

import inspect
import math
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Never, NoReturn, overload

from ..core.errors import AgentDefinitionError
from ..core.events import members
from ..folds.fold import Fold
from .agent import Agent, Logic
from .context import Context
from .factory import AgentFactory, checked_logic, name_of

Events = Iterable[type] | type

_UNSPECIFIED = (Any, object, Never, NoReturn, None, type(None))


@overload
def agent(logic: Logic, /) -> Agent: ...


@overload
def agent(
    *,
    listens_to: Events | None = None,
    emits: Events | None = None,
    replies: Events = (),
    folds: Iterable[Fold[Any]] = (),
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
        heard, told, answers = as_types(listens_to), as_types(emits), as_types(replies) or []
        trigger, emitted, params_type = _annotation(
            logic, needed=heard is None or told is None or isinstance(params, Mapping)
        )
        heard = _agree(name, "listens_to=", heard, trigger)
        told = _agree(name, "emits= and replies=", told if told is None else told + answers, emitted)
        if emitted is not None and not set(answers) <= set(told):
            _agree(name, "replies=", told + answers, emitted)

        factory: Any = AgentFactory().concurrency(concurrency).folds(*as_list(folds)).logic(logic)
        factory = factory.listens_to(*heard).emits(*answers, reply=True)
        factory = factory.emits(*(cls for cls in told if cls not in answers))
        if isinstance(params, type):  # a type whose fields all have defaults
            _agree(name, "params=", [params], params_type)
            produced: Agent = factory.params(params).produce(id=id)
        else:
            params_type = params_type or (None if params is None else type(params))
            produced = factory.params(params_type).produce(params, id=id)
        return produced

    return produce if logic is None else produce(logic)


def as_list(items: object) -> list[Any]:
    return list(items) if isinstance(items, Iterable) else [items]


def as_types(events: Events | None) -> list[Any] | None:
    if events is None:
        return None
    return list(events) if isinstance(events, Iterable) and not isinstance(events, str) else list(members(events))


def _agree(name: str, option: str, given: list[Any] | None, annotated: object) -> list[Any]:
    if annotated is None:
        return given or []
    declared = list(members(annotated))
    if given is not None and (odd := set(given) ^ set(declared)):
        differences = ", ".join(sorted(name_of(cls) for cls in odd))
        raise AgentDefinitionError(
            f"The annotation of {name} and its {option} disagree about {differences}. Make them the same, or drop one."
        )
    return declared


def _annotation(logic: Logic, *, needed: bool) -> list[Any]:
    """The arguments of the `Context[...]` annotation, with None for each that says nothing."""
    hint = next(iter(inspect.signature(logic).parameters.values())).annotation
    if hint is inspect.Parameter.empty:
        return [None] * 3
    try:
        hint = resolve(hint, logic)
    except NameError as error:
        if not needed:
            return [None] * 3
        raise AgentDefinitionError(
            f"The annotation of {name_of(logic)} cannot be resolved: {error}. "
            "Define its classes at module level, or give @agent listens_to= and emits=, and any params as an instance."
        ) from None
    if typing.get_origin(hint) is not Context and hint not in (Context, Any):
        raise AgentDefinitionError(f"The parameter of {name_of(logic)} must be annotated Context[Trigger, Emits].")
    arguments = (*typing.get_args(hint), None, None, None)[:3]
    return [None if argument in _UNSPECIFIED else argument for argument in arguments]


def resolve(hint: object, function: Callable[..., object]) -> Any:
    """Evaluate one annotation of a function, whatever becomes of its others."""
    holder = type("Holder", (), {"__annotations__": {"hint": hint}})
    return typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}), {})["hint"]
