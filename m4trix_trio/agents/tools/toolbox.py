"""`ctx.tools`: calling an agent's tools, and describing them to a model.

What a model is told is stored and streamed. So it holds no text of an unhandled exception and no value
that a tool produced by mistake: the caller and the log get those.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
import trio

from ...core import checks
from ...core.codec import to_json
from ...core.envelope import new_id
from ...core.errors import (
    EmitValidationError,
    EventValidationError,
    InvocationError,
    ReplyTimeoutError,
    RunEndedError,
    RunLimitExceededError,
    ToolCallError,
    ToolError,
    ToolExecutionError,
    ToolInputError,
    ToolOutputError,
    ToolTimeoutError,
)
from ...core.hosting import explain_asyncio_error
from ...folds.copying import copied
from ...observe.tracer import TracedToolCall
from ..host import Host
from .context import Attempt, ToolContext
from .tool import Tool

if TYPE_CHECKING:
    from ..context import Context

#: These concern the invocation or the run. They are not the tool's failure, and pass through as they are.
_NOT_THE_TOOLS = (EmitValidationError, RunLimitExceededError, RunEndedError)


@attrs.frozen
class ToolResult:
    """A tool call as a model should see it: the result as `text`, or what to do about the failure."""

    ok: bool
    text: str
    #: The tool's own result, which is not for the model.
    value: Any = None
    #: Why it failed, which is not for the model either.
    error: ToolCallError | None = None


class Toolbox:
    """The tools of one invocation. Iterating gives each `Tool`."""

    def __init__(self, caller: Context[Any, Any, Any], host: Host) -> None:
        self._caller = caller
        self._host = host
        self._tools = host.agent.tools

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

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
        await trio.lowlevel.checkpoint()
        host, call_id = self._caller.live_host("tools.execute"), call_id or new_id()
        tool = self._find(name.name if isinstance(name, Tool) else name)
        with host.trace.tool_call(host.agent.id, tool.name, call_id) if host.trace else nullcontext() as traced:
            returned = await self._try(tool, given, call_id, traced)
            try:
                value, data, _ = tool.output.encode(returned, host.max_event_bytes)
            except EventValidationError as error:
                text = f'The tool "{tool.name}" gave a result that is not valid. Trying again will not help.'
                raise ToolOutputError(f"{text} {error}", tool.name, text, error.issues) from error
        return ToolResult(True, value if isinstance(value, str) else data.decode(), value)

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
            issue, cause = error.issues[0], error.__cause__
            # msgspec wraps a validator's ValueError or TypeError, and lets any other exception through.
            raised = cause.__cause__ if isinstance(cause, msgspec.MsgspecError) else cause
            text = (
                f'The arguments for "{tool.name}" are not valid at {issue.path}: '
                f"{raised if isinstance(raised, ToolError) else issue.public_message}. "
                f"Call it again with JSON that fits this schema: {to_json(tool.input_schema).decode()}"
            )
            message = f'The arguments for "{tool.name}" are not valid at {issue}.'
            expected = raised is None or isinstance(raised, ValueError | TypeError | ToolError)
            raise ToolInputError(message, tool.name, text, error.issues, expected=expected) from error

    async def _try(self, tool: Tool, given: object, call_id: str, traced: TracedToolCall | None) -> object:
        attempts, pause = 0, tool.backoff
        while True:
            arguments, scope, failure = self._arguments(tool, given), trio.move_on_after(tool.timeout), None
            attempts += 1
            if traced is not None:
                traced.attempts = attempts
            try:
                with scope:
                    return await self._attempt(tool, arguments, call_id)
            except Exception as error:
                if any(isinstance(leaf, _NOT_THE_TOOLS) for leaf in _leaves(error)):
                    raise
                failure = explain_asyncio_error(error)
            if failure is None or scope.cancel_called:  # it timed out, whatever its cleanup then raised
                text = f'The tool "{tool.name}" did not finish within {tool.timeout:g} s. Its outcome is unknown.'
                raise ToolTimeoutError(text, tool.name, text) from failure
            final = next((leaf for leaf in _leaves(failure) if isinstance(leaf, ToolError | ReplyTimeoutError)), None)
            if final or attempts > tool.retries:
                raise _failure(tool, failure, final) from failure
            self._host.log(f'tool "{tool.name}" raised {type(failure).__name__}, and will be tried again')
            await trio.sleep(pause)
            pause *= 2

    async def _attempt(self, tool: Tool, arguments: object, call_id: str) -> object:
        attempt = Attempt(self._caller, self._host, tool)
        context: ToolContext[Any] = ToolContext(attempt, call_id)

        def in_thread() -> object:
            try:
                return tool.call(context, arguments)
            except Exception as error:
                if attempt.over and not isinstance(error, (InvocationError, trio.RunFinishedError, *_NOT_THE_TOOLS)):
                    self._host.log(f'tool "{tool.name}" failed after its call was given up', error)
                raise

        try:
            if tool.is_async:
                return await tool.call(context, arguments)
            # Nothing can stop a thread, so it is left to finish, with a context that no longer works. It takes no
            # place in Trio's shared limit, where tools that hang or wait for each other would stall every run.
            return await trio.to_thread.run_sync(in_thread, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))
        finally:
            attempt.close()
            if attempt.invalid_emit is not None:  # even if the tool caught it
                raise attempt.invalid_emit


def _describe(tool: Tool, schema_key: str) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, schema_key: copy.deepcopy(dict(tool.input_schema))}


def _leaves(error: BaseException) -> list[BaseException]:
    """A nursery in the tool may have wrapped what went wrong."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def _failure(tool: Tool, error: Exception, final: BaseException | None) -> ToolExecutionError:
    if isinstance(final, ToolError):
        text = str(final)
    elif final is not None:
        text = f'The tool "{tool.name}" asked for an answer, and got none in time.'
    else:
        text = f'The tool "{tool.name}" failed with an unexpected error.'
    message = f'The tool "{tool.name}" raised {type(final or error).__name__}: {final or error}'
    return ToolExecutionError(
        message, tool.name, text, expected=all(isinstance(leaf, ToolError) for leaf in _leaves(error))
    )
