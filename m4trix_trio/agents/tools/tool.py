"""A tool, and `@tool`, which makes one of a typed function."""

import copy
import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any, Unpack, overload

import attrs
import msgspec

from ...core import checks
from ...core.aliases import DEFINE_THE_NAME
from ...core.codec import Codec
from ...core.errors import ToolDefinitionError
from ...core.events import EventSpec, own_spec
from ...core.models import is_pydantic_class, is_pydantic_note
from ...core.principal import Principal
from ...core.schema import Parameters, Schema
from ..annotations import Events, agreed_emits, innermost, name_of, resolve, signature_of, specified
from ..resources import ResourceOptions
from ..steps import Retries, RetryOptions, is_async
from .context import ToolContext

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Tool(Retries):
    """What `@tool` and `mcp_tools` make. Give it to an agent in `tools=`."""

    name: str
    description: str
    #: JSON Schema, with an object at its root.
    input_schema: Mapping[str, Any]
    #: Takes a `ToolContext` and the checked arguments. Unless `is_async`, it runs in a worker thread.
    call: Callable[[ToolContext[Any], Any], Any]
    is_async: bool
    input: Schema[Any]
    output: Codec
    emits: Mapping[type, EventSpec] = attrs.Factory(dict)
    replies: frozenset[type] = frozenset()
    #: Without a `ToolContext`, it cannot emit, ask or start a child.
    takes_context: bool = True
    #: What `@tool` was put on. A tool of an MCP server has none.
    function: Callable[..., Any] | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not NAME.fullmatch(self.name):
            raise ToolDefinitionError(f"{self.name!r} cannot name a tool. Give name= 1 to 64 letters, digits, _ or -.")
        super().__attrs_post_init__()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Call the tool's function as it is, with no checks, timeout or retries."""
        if self.function is None:
            raise ToolDefinitionError(f'The tool "{self.name}" has no function here. Await its invoke(arguments).')
        return self.function(*arguments, **keywords)

    async def invoke(
        self,
        arguments: object = None,
        *,
        principal: Principal | None = None,
        resources: ResourceOptions = (),
        reply: Callable[[Any], object] | None = None,
    ) -> tuple[Any, list[Any]]:
        """Call it outside any network as `ctx.tools.execute` would, and return its result and what it emitted.

        The options are those of `Agent.invoke`.
        """
        from .alone import invoke_tool  # it needs agents, which need this module

        return await invoke_tool(self, arguments, principal=principal, resources=resources, reply=reply)

    def __repr__(self) -> str:
        return f'<Tool "{self.name}">'


@overload
def tool(function: Callable[..., object], /) -> Tool: ...


@overload
def tool(
    *,
    name: str | None = None,
    emits: Events | None = None,
    replies: Events = (),
    **tries: Unpack[RetryOptions],
) -> Callable[[Callable[..., object]], Tool]: ...


def tool(
    function: Callable[..., object] | None = None,
    /,
    *,
    name: str | None = None,
    emits: Events | None = None,
    replies: Events = (),
    **tries: Unpack[RetryOptions],
) -> Tool | Callable[[Callable[..., object]], Tool]:
    """Make a tool of a typed function, whose name, docstring and annotations describe it to a model.

    A first parameter annotated `ToolContext[Emits]` gets the call's context. A plain function runs in a worker
    thread. A call is a step, and is tried as one.
    """

    def make(function: Callable[..., object]) -> Tool:
        own_name = name_of(checks.function("A tool", function))
        if isinstance(function, Tool):
            raise ToolDefinitionError(f'"{function.name}" is a tool already. Make another of its .function.')
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ToolDefinitionError(f"The tool {own_name} must return its result, not yield it.")
        signature = signature_of(function)
        # What a partial has bound may be private, and is not the model's to change.
        bound = function.keywords if isinstance(function, functools.partial) else {}
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name not in bound]
        hints = [_hint(function, parameter) for parameter in parameters]
        contexts = [ToolContext in (hint, typing.get_origin(hint)) for hint in hints]
        if any(contexts[1:]):
            raise ToolDefinitionError(f"The ToolContext of the tool {own_name} must be its first parameter.")
        takes_context = any(contexts)
        annotated = specified(hints[0], 1)[0] if takes_context else None
        told, answers = agreed_emits(own_name, emits, replies, annotated)
        if (told or answers) and not takes_context:
            raise ToolDefinitionError(f"To emit, the tool {own_name} needs a first parameter annotated ToolContext.")
        inputs = list(zip(parameters, hints, strict=True))[takes_context:]

        def call(context: ToolContext[Any], arguments: Any) -> object:
            values = [(parameter, getattr(arguments, parameter.name)) for parameter, _ in inputs]
            positional = [value for parameter, value in values if parameter.kind is parameter.POSITIONAL_ONLY]
            keywords = {parameter.name: value for parameter, value in values[len(positional) :]}
            return function(*[context][:takes_context], *positional, **keywords)

        try:
            arguments = msgspec.defstruct(
                "Arguments", [_field(*each) for each in inputs], kw_only=True, forbid_unknown_fields=True
            )
            returned = (
                Any
                if signature.return_annotation is signature.empty
                else resolve(signature.return_annotation, function)
            )
            schema, output_codec = Parameters(arguments), Codec(returned, "result", secrets="keep")
            if opaque := output_codec.shape.opaque:
                raise TypeError(f"it returns {opaque[0].__name__}")
        except NameError as error:
            message = f"A type of the tool {own_name} cannot be resolved: {error}. {DEFINE_THE_NAME}."
            raise ToolDefinitionError(message) from error
        except TypeError as error:
            raise ToolDefinitionError(f"The tool {own_name} has a type that JSON cannot describe: {error}.") from error
        return Tool(
            name=own_name if name is None else name,
            description=inspect.getdoc(innermost(function)) or "",
            input_schema=schema.json_schema,
            call=call,
            is_async=is_async(function),
            input=schema,
            output=output_codec,
            emits={cls: own_spec(cls) for cls in told + answers},
            replies=frozenset(answers),
            takes_context=takes_context,
            function=function,
            **attrs.asdict(Retries.of(tries)),
        )

    return make if function is None else make(function)


def _hint(function: Callable[..., object], parameter: inspect.Parameter) -> Any:
    where = f"The parameter {parameter.name} of the tool {name_of(function)}"
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise ToolDefinitionError(f"{where} takes any number of arguments. Use a list or a dict.")
    if parameter.annotation is parameter.empty:
        raise ToolDefinitionError(f"{where} has no type, so a model cannot be told what to give. Annotate it.")
    try:
        hint = resolve(parameter.annotation, function)
        specified(hint, 1)  # the events of a ToolContext may be an alias, which is evaluated only now
        return hint
    except NameError as error:
        raise ToolDefinitionError(f"{where} cannot be resolved: {error}. {DEFINE_THE_NAME}.") from None


def _field(parameter: inspect.Parameter, hint: Any) -> tuple[str, Any, Any]:
    default = parameter.default
    if is_pydantic_note(default) and hasattr(default, "is_required"):  # as in `limit: int = Field(10, gt=0)`
        hint = typing.Annotated[hint, default]
        if default.default_factory is not None:
            return parameter.name, hint, msgspec.field(default_factory=default.default_factory)
        default = parameter.empty if default.is_required() else default.default
    if isinstance(default, list | dict | set) or type(default).__hash__ is None or is_pydantic_class(type(default)):
        return parameter.name, hint, msgspec.field(default_factory=lambda: copy.deepcopy(default))
    return parameter.name, hint, msgspec.NODEFAULT if default is parameter.empty else default
