"""`ctx.tools`: calling an agent's tools, and describing them to a model.

What a model is told is stored and streamed. So it holds no text of an unhandled exception and no value
that a tool produced by mistake: the caller and the log get those.
"""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
import trio

from ...core import checks
from ...core.codec import Draft, canonical_json, to_json
from ...core.envelope import new_id
from ...core.errors import (
    ArgumentError,
    EventValidationError,
    InvocationError,
    Issue,
    ToolCallError,
    ToolError,
    ToolExecutionError,
    ToolInputError,
    ToolOutputError,
    ToolTimeoutError,
)
from ...core.files import File, text_and_files
from ...folds.copying import copied
from ...observe.tracer import TracedToolCall
from ..host import Host
from ..scopes import Effect, Outcome, Scope
from ..steps import FINAL, NOT_THE_STEPS, FailedForGood, in_worker_thread, leaves, store_outcome, try_until_done
from .context import Attempt, ToolContext
from .tool import Tool

if TYPE_CHECKING:
    from ..context import Context

_ERRORS = {each.__name__: each for each in (ToolExecutionError, ToolOutputError, ToolTimeoutError)}
#: Room for the other fields of the event that takes a result to a model.
_REPLY_BYTES = 200


@attrs.frozen
class ToolResult:
    """A tool call as a model should see it: the result as `text`, or what to do about the failure."""

    ok: bool
    text: str
    #: The tool's own result, which is not for the model.
    value: Any = None
    #: Why it failed, which is not for the model either.
    error: ToolCallError | None = None
    #: The images and other files in the result, which go to the model beside the text.
    files: tuple[File, ...] = ()


class Toolbox:
    """The tools of one invocation. Iterating gives each `Tool`."""

    def __init__(self, caller: Context[Any, Any, Any], host: Host, tools: Mapping[str, Tool] | None = None) -> None:
        self._caller = caller
        self._host = host
        self._tools = host.agent.tools if tools is None else tools

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def only(self, tools: Iterable[Tool | str]) -> Toolbox:
        """Some of these tools, each given as itself or by its name."""
        names = [
            each.name if isinstance(each, Tool) else each for each in ([tools] if isinstance(tools, str) else tools)
        ]
        if unknown := [name for name in names if name not in self._tools]:
            raise ArgumentError(f"{self._host.speaker} has no tool {unknown[0]!r}. Add it to the agent's tools=.")
        return Toolbox(self._caller, self._host, {name: self._tools[name] for name in names})

    def to_openai(self) -> list[dict[str, Any]]:
        """The `tools` of a request to OpenAI's chat completions."""
        return [{"type": "function", "function": _describe(tool, "parameters")} for tool in self]

    def to_anthropic(self) -> list[dict[str, Any]]:
        """The `tools` of a request to Anthropic's messages."""
        return [_describe(tool, "input_schema") for tool in self]

    async def execute(self, name: str | Tool, arguments: object = None, *, tool_call_id: str | None = None) -> Any:
        """Call a tool with a dict or JSON text of arguments, and return its checked result.

        Raises `ToolInputError`, `ToolExecutionError`, `ToolOutputError` or `ToolTimeoutError`.
        """
        return (await self._call(name, arguments, tool_call_id)).value

    async def execute_for_model(
        self, name: str | Tool, arguments: object = None, *, tool_call_id: str | None = None
    ) -> ToolResult:
        """`execute`, but each of its four errors becomes a result whose `text` a model can correct itself from."""
        try:
            return await self._call(name, arguments, tool_call_id)
        except ToolCallError as error:
            if not error.expected:
                self._host.log(f'tool "{error.tool_name}" of agent "{self._host.agent.id}" failed', error)
            return ToolResult(False, checks.encodable(error.text), error=error)

    async def _call(self, name: str | Tool, given: object, call_id: str | None) -> ToolResult:
        await trio.lowlevel.checkpoint_if_cancelled()
        host = self._caller.live_host("tools.execute")
        scope, tool_name = host.current_scope(), name.name if isinstance(name, Tool) else name
        try:
            tool = self._find(tool_name)
            input = self._input(tool, given, call_id)
        except ToolInputError:
            await trio.lowlevel.cancel_shielded_checkpoint()
            if host.trace is None or not isinstance(tool_name, str) or tool_name not in self._tools:
                raise
            with host.trace.tool_call(host.agent.id, tool_name, call_id or new_id()):
                raise

        def normalize(stored: bytes) -> bytes:
            call = msgspec.json.decode(stored, type=_Call)
            return self._input(tool, bytes(call.arguments), call.id)

        number = await scope.number_in_start_order("tool", tool.name, input)
        effect = scope.effect("tool", tool.name, input, normalize, number)
        if (stored := await effect.stored_outcome()) is not None:
            return self._as_before(tool, stored)
        call_id = call_id or effect.key
        span = host.trace and host.trace.tool_call(host.agent.id, tool.name, call_id, _arguments_in(input))
        with span or nullcontext() as traced:
            try:
                value, data, copier = await self._run(
                    tool, effect, partial(self._attempt, tool, given, call_id, traced)
                )
            except ToolCallError as error:
                failure = type(error).__name__, checks.encodable(str(error)), checks.encodable(error.text), error.issues
                await store_outcome(effect, False, to_json(failure))
                raise
            result = _result(value, data)
            if traced is not None:
                traced.result = result.text
        if tool.output.kept_a_secret(copier):  # which is never stored, so a rerun calls the tool again
            effect.end("cancelled")
        else:
            await store_outcome(effect, True, data)
        return result

    def _input(self, tool: Tool, given: object, call_id: str | None) -> bytes:
        arguments = self._arguments(tool, given)
        return to_json(_Call(call_id and checks.encodable(call_id), msgspec.Raw(_written(arguments))))

    def _as_before(self, tool: Tool, stored: Outcome) -> ToolResult:
        if stored.state == "failed":
            name, message, text, issues = msgspec.json.decode(stored.value, type=tuple[str, str, str, list[Issue]])
            raise _ERRORS[name](message, tool.name, text, issues, expected=True)  # it was logged then
        try:
            return _result(tool.output.decode(stored.value), stored.value)
        except EventValidationError:
            raise self._host.diverge(f'the stored result of its tool "{tool.name}" no longer fits its type') from None

    async def _run(self, tool: Tool, effect: Effect, call: Callable[[Scope], Awaitable[object]]) -> Draft:
        try:
            with effect.ending_if_cancelled(FailedForGood):
                returned = await try_until_done(self._host, effect, tool, call, in_thread=not tool.is_async)
        except FailedForGood as failure:
            raise _failure(tool, failure) from failure.error
        try:
            draft = tool.output.encode(returned, self._host.max_event_bytes)
            _check_room_for_files(draft[1], self._host.max_event_bytes)
            return draft
        except EventValidationError as error:
            text = f'The tool "{tool.name}" gave a result that is not valid. Trying again will not help.'
            raise ToolOutputError(f"{text} {error}", tool.name, text, error.issues) from error

    def _find(self, name: object) -> Tool:
        if isinstance(name, str) and name in self._tools:
            return self._tools[name]
        text = f"There is no tool {str(name)[:80]!r}. The tools are: {', '.join(self._tools) or 'none'}."
        raise ToolInputError(text, str(name), text, expected=True)

    def _arguments(self, tool: Tool, given: object) -> Any:
        """Made anew for each attempt, which may change them."""
        if given is None or (isinstance(given, str | bytes) and not given.strip()):
            given = {}
        try:
            return tool.input.parse(copied(given), self._host.max_event_bytes)
        except EventValidationError as error:
            raise _refusal(tool, error) from error

    async def _attempt(
        self, tool: Tool, given: object, call_id: str, traced: TracedToolCall | None, scope: Scope
    ) -> object:
        arguments, attempt = self._arguments(tool, given), Attempt(self._caller, self._host, tool, scope)
        context: ToolContext[Any] = ToolContext(attempt, call_id)
        if traced is not None:
            traced.attempts += 1

        def in_thread() -> object:
            try:
                return tool.call(context, arguments)
            except Exception as error:
                if attempt.over and not isinstance(error, (InvocationError, trio.RunFinishedError, *NOT_THE_STEPS)):
                    self._host.log(f'tool "{tool.name}" failed after its call was given up', error)
                raise

        try:
            return await (tool.call(context, arguments) if tool.is_async else in_worker_thread(in_thread))
        finally:
            attempt.close()
            if attempt.invalid_emit is not None:  # even if the tool caught it
                raise attempt.invalid_emit


def _describe(tool: Tool, schema_key: str) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, schema_key: copy.deepcopy(dict(tool.input_schema))}


class _Call(msgspec.Struct):
    """With its tool's name, this tells a call from others."""

    id: str | None
    arguments: msgspec.Raw


def _arguments_in(call: bytes) -> str:
    return bytes(msgspec.json.decode(call, type=_Call).arguments).decode()


def _written(arguments: object) -> bytes:
    """A converter may have made a value that has no JSON form. Such calls are told apart by their order."""
    try:
        return canonical_json(arguments, b"") or to_json(arguments)
    except Exception:
        return b"null"


def _result(value: object, data: bytes) -> ToolResult:
    text, files = (value, ()) if isinstance(value, str) else text_and_files(data)
    return ToolResult(True, text, value, files=files)


def _check_room_for_files(data: bytes, max_bytes: float) -> None:
    """The text and the files go to a model in one event, in which the text's quotes are escaped."""
    if 2 * len(data) + _REPLY_BYTES <= max_bytes:
        return
    text, files = text_and_files(data)
    if files and (size := len(to_json((text, files))) + _REPLY_BYTES) > max_bytes:
        problem = f"with its files it takes {size:,} bytes, over max_event_bytes={max_bytes:,}"
        raise EventValidationError(f"The result is too large: {problem}.", issues=[Issue("$", problem)])


def _refusal(tool: Tool, error: EventValidationError) -> ToolInputError:
    # msgspec wraps a validator's ValueError or TypeError, and lets any other exception through.
    cause = error.__cause__
    raised = cause.__cause__ if isinstance(cause, msgspec.MsgspecError) else cause
    public = str(raised) if isinstance(raised, ToolError) else None
    # An exception that came through has no path, until the search for the other issues finds it again.
    located = {issue.message for issue in error.issues if issue.private and issue.path != "$"}
    issues = [issue for issue in error.issues if issue.path != "$" or issue.message not in located]
    told = (f"{each.path}: {public if each.message == public else each.public_message}" for each in issues)
    start = f'The arguments for "{tool.name}" are not valid at '
    schema = to_json(tool.input_schema).decode()
    text = f"{start}{'; at '.join(told)}. Call it again with JSON that fits this schema: {schema}"
    expected = raised is None or isinstance(raised, ValueError | TypeError | ToolError)
    return ToolInputError(f"{start}{'; at '.join(map(str, issues))}.", tool.name, text, issues, expected=expected)


def _failure(tool: Tool, failure: FailedForGood) -> ToolCallError:
    if failure.has_timed_out or (error := failure.error) is None:
        text = f'The tool "{tool.name}" did not finish within {tool.timeout:g} s. Its outcome is unknown.'
        return ToolTimeoutError(text, tool.name, text)
    final = next((leaf for leaf in leaves(error) if isinstance(leaf, FINAL)), None)
    if isinstance(final, ToolError):
        text = str(final)
    elif final is not None:
        text = f'The tool "{tool.name}" asked for an answer, and got none in time.'
    else:
        text = f'The tool "{tool.name}" failed with an unexpected error.'
    message = f'The tool "{tool.name}" raised {type(final or error).__name__}: {final or error}'
    return ToolExecutionError(
        message, tool.name, text, expected=all(isinstance(leaf, ToolError) for leaf in leaves(error))
    )
