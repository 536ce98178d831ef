"""`generate`: the one tool loop. The whole of it is a step, and so is each model call and tool call in it."""

from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeVar, overload

import attrs
import msgspec
import trio
from msgspec.structs import replace
from typing_extensions import TypeForm

from m4trix_trio import ArgumentError, StepError, Tool, Toolbox, ToolContext

from .budget import BYTES_PER_TOKEN, GO_ON, LEFT_OUT, shortened
from .calls import AnyContext, Caller, Failure, Said, valid
from .conversation import ModelTurn, Turn, UserTurn, conversation, run_of
from .events import Answer, Prompt, Token, ToolCall, ToolCalls, ToolReply, ToolsDone
from .model import Model, ModelError
from .output import Output, OutputMismatchError, output_of
from .summaries import compacted_conversation, summary_turns

T = TypeVar("T")

#: How many answers that do not fit `output` go back to the model.
OUTPUT_RETRIES = 3


@overload
async def generate(
    ctx: AnyContext,
    model: Model,
    prompt: str | Prompt | None = None,
    *,
    instructions: str = "",
    tools: Iterable[Tool | str] | None = None,
    max_steps: int = 50,
    token_budget: int = 32_000,
    name: str = "generate",
) -> str: ...


@overload
async def generate(
    ctx: AnyContext,
    model: Model,
    prompt: str | Prompt | None = None,
    *,
    instructions: str = "",
    output: TypeForm[T],
    tools: Iterable[Tool | str] | None = None,
    max_steps: int = 50,
    token_budget: int = 32_000,
    name: str = "generate",
) -> T: ...


async def generate(
    ctx: AnyContext,
    model: Model,
    prompt: str | Prompt | None = None,
    *,
    instructions: str = "",
    output: Any = str,
    tools: Iterable[Tool | str] | None = None,
    max_steps: int = 50,
    token_budget: int = 32_000,
    name: str = "generate",
) -> Any:
    """Call a model, run the tools that it asks for until it answers, and return its answer as a checked `output`.

    With no `prompt` it goes on with the context's `conversation`, which the agent must declare among its folds. `tools`
    picks among the agent's own, and `name` is as a step's. Each of the `ModelEvents` is emitted if it is declared.
    `output` is text, a class, or a union of them; with `output=Answer` the text comes with whether it was cut off.
    Raises `ModelError`.
    """
    check_settings(model, max_steps, token_budget)
    if isinstance(prompt, str):
        prompt = Prompt(prompt)
    if prompt is not None and not (isinstance(prompt, Prompt) and prompt.text.strip()):
        raise ArgumentError("prompt must be some text, a Prompt, or None to go on with the conversation.")
    wanted, toolbox = (
        output_of(str if output is Answer else output),
        ctx.tools if tools is None else ctx.tools.only(tools),
    )
    if clash := next((each.name for each in toolbox if wanted.kind_called(each.name)), None):
        raise ArgumentError(f'The tool "{clash}" has the name by which the model gives its output. Rename it.')
    streams = wanted.allows_text and ctx.declares(Token)
    caller = Caller(ctx, model, instructions, token_budget, toolbox, wanted.tools, wanted.allows_text, streams)
    source = f"{ctx.tool_call_id}/{name}" if isinstance(ctx, ToolContext) else "" if name == "generate" else name
    loop = _Loop(caller, toolbox, wanted, prompt, max_steps, source)
    try:
        result: _Result = await ctx.step(name, loop.run, returns=_Result)
    except StepError as error:  # it is no failure of the model, and comes out as itself
        raise _first_cause(error) from None
    if result.failure is not None:
        raise loop.error or result.failure.error()
    return Answer(result.data, result.truncated) if output is Answer else wanted.value(result.kind, result.data)


def check_settings(model: Model, max_steps: int, token_budget: int) -> None:
    for name, number in ("token_budget", token_budget), ("max_steps", max_steps):
        if type(number) is not int or number < 1:
            raise ArgumentError(f"{name} must be a whole number of at least 1, not {number!r}.")
    if not callable(getattr(model, "respond", None)):
        raise ArgumentError("model must be an OpenAIModel, an AnthropicModel, a ScriptedModel or a Model of your own.")


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if isinstance(error, StepError) and error.__cause__ else error


class _Result(msgspec.Struct, frozen=True, omit_defaults=True):
    #: Which class of the output `data` is the JSON of. With none, it is text.
    kind: str = ""
    data: str = ""
    truncated: bool = False
    failure: Failure | None = None


class _Loop:
    def __init__(
        self, caller: Caller, tools: Toolbox, output: Output, prompt: Prompt | None, max_steps: int, source: str
    ) -> None:
        self.error: ModelError | None = None
        self._caller, self._ctx, self._tools, self._output = caller, caller.ctx, tools, output
        self._max_steps, self._is_aside, self._source = max_steps, prompt is not None, source
        self._turns: list[Turn] = [] if prompt is None else [UserTurn(prompt.text, prompt.files)]
        self._prompt_index = 0
        #: The ids of the conversation's segments that are among the turns.
        self._known: set[str] = set()

    async def run(self) -> _Result:
        try:
            return await self._until_answered()
        except ModelError as error:
            self.error = error
            return _Result(failure=Failure.of(error))
        except BaseException:
            shown = "".join(self._caller.pieces) * self._caller.streams
            if shown.strip() and not self._is_aside and self._ctx.declares(Answer):
                self._ctx.emit_at_end(Answer(valid(shown), truncated=True))
            raise

    async def _until_answered(self) -> _Result:
        if not self._is_aside:
            state = await compacted_conversation(self._caller)
            self._turns = [*summary_turns(state.summary), *(each.data for each in state.segments)]
            self._known = {each.id for each in state.segments}
            prompts = (index for index, turn in enumerate(self._turns) if isinstance(turn, UserTurn))
            self._prompt_index = max(prompts, default=0)
        mismatches = 0
        for step in range(1, self._max_steps + 1):
            said = await self._caller.call("model", self._turns, self._prompt_index)
            if said.truncated and (said.calls or not self._output.allows_text):
                what = "inside a tool call" if said.calls else "before its answer was whole"
                raise ModelError(f"The model reached its output limit {what}. Raise it, or ask for less.")
            if calls := tuple(call for call in said.calls if self._output.kind_called(call.name) is None):
                await self._use_tools(step, said if calls == said.calls else Said(said.text, calls))
                continue
            try:
                return self._result(said)
            except OutputMismatchError as mismatch:
                if (mismatches := mismatches + 1) > OUTPUT_RETRIES:
                    message = f"The model's answer did not fit its type in {mismatches} tries. Simplify the type."
                    raise ModelError(message) from mismatch
                self._send_back(said, str(mismatch))
        raise ModelError(f"The model took {self._max_steps} steps and gave no answer. Ask again, or raise max_steps.")

    def _result(self, said: Said) -> _Result:
        if not said.calls:
            return _Result(*self._output.read_text(said.text), said.truncated)
        return _Result(*self._output.check(self._output.kind_called(said.calls[0].name) or "", said.calls[0].arguments))

    def _send_back(self, said: Said, problems: str) -> None:
        replies = tuple(ToolReply(index, call.name, False, problems) for index, call in enumerate(said.calls))
        if said.calls or said.text.strip():
            self._turns.append(ModelTurn(said.text, said.calls, replies, said.reasoning))
        if not said.calls:
            self._turns.append(UserTurn(problems))

    async def _use_tools(self, step: int, said: Said) -> None:
        ctx, aside = self._ctx, self._is_aside
        if ctx.declares(ToolCalls):
            ctx.emit(ToolCalls(said.text, said.calls, step, said.reasoning, aside, self._source))
        replies = await run_calls(ctx, self._tools, said.calls, self._caller.budget, aside=aside, source=self._source)
        self._turns.append(ModelTurn(said.text, said.calls, replies, said.reasoning))
        called = {call.name for call in said.calls}
        if not aside and any(each.takes_context for each in self._tools if each.name in called):  # no other can ask
            await self._take_in_other_turns()

    async def _take_in_other_turns(self) -> None:
        """While a call waited for an answer, the user may have said more, and been answered."""
        segments = (await self._ctx.read(conversation)).segments
        newer = [each for each in segments if each.id not in self._known]
        self._known.update(each.id for each in newer)
        if runs := {run_of(each.id) for each in newer if isinstance(each.data, UserTurn)}:
            self._turns += [*(each.data for each in newer if run_of(each.id) in runs), GO_ON]


async def run_calls(
    ctx: AnyContext,
    tools: Toolbox,
    calls: Sequence[ToolCall],
    budget: int,
    *,
    aside: bool = False,
    source: str = "",
    skip: Container[int] = (),
) -> tuple[ToolReply, ...]:
    """Run them side by side. A reply keeps no more of a result than an event holds or a model could be given."""
    replies: dict[int, ToolReply] = {}

    async def run(index: int, call: ToolCall) -> None:
        result = await tools.execute_for_model(call.name, call.arguments, tool_call_id=call.id)
        reply = ToolReply(index, call.name, result.ok, "", result.files, aside, source)
        if (room := ctx.max_event_bytes - len(msgspec.json.encode(reply))) < len(LEFT_OUT) and reply.files:
            reply, room = replace(reply, files=()), ctx.max_event_bytes // 2
            result = attrs.evolve(result, text=f"[The files are too large, and are left out.] {result.text}")
        replies[index] = replace(reply, text=shortened(result.text, int(min(budget * BYTES_PER_TOKEN, room))))
        if ctx.declares(ToolReply):
            ctx.emit(replies[index])

    async with trio.open_nursery() as nursery:
        for index, call in enumerate(calls):
            if index not in skip:
                nursery.start_soon(run, index, call)
    if ctx.declares(ToolsDone):
        ctx.emit(ToolsDone())
    return tuple(replies[index] for index in sorted(replies))
