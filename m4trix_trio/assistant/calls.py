"""One call of a model, as a step: its text is streamed, its usage is counted, and a rerun does not pay for it again."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import msgspec

from m4trix_trio import Context, Toolbox, ToolContext

from .budget import prefixes, request_turns, setting_of, tokens_of_text
from .conversation import Turn
from .estimates import estimated_input, estimated_output
from .events import Reasoning, Token, ToolCall
from .model import Model, ModelError, ModelRequest, OutputTool, RefusalError
from .tracing import describe_request, describe_response

AnyContext = Context[Any, Any, Any] | ToolContext[Any]


class Failure(msgspec.Struct, frozen=True):
    """A `ModelError` as a step stores it, so that a rerun raises the same."""

    message: str
    is_refusal: bool

    @classmethod
    def of(cls, error: ModelError) -> "Failure":
        return cls(valid(str(error)), isinstance(error, RefusalError))

    def error(self) -> ModelError:
        return (RefusalError if self.is_refusal else ModelError)(self.message)


class Said(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    truncated: bool = False
    reasoning: Reasoning | None = None
    failure: Failure | None = None


@attrs.define
class Caller:
    """Calls a model with the same instructions and tools, on turns that grow."""

    ctx: AnyContext
    model: Model
    system: str
    budget: int
    tools: Toolbox | None = None
    outputs: Sequence[OutputTool] = ()
    allows_text: bool = True
    streams: bool = False
    #: The text of the call in progress.
    pieces: list[str] = attrs.Factory(list)
    _setting: str = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._setting = setting_of(self.system, self.tools, self.outputs)

    @property
    def room(self) -> int:
        """The tokens that the budget leaves for the turns. Raises `ModelError` if there are none."""
        if (taken := tokens_of_text(self._setting)) >= self.budget:
            raise ModelError(
                f"The instructions and tools take about {taken:,} tokens, and the budget is {self.budget:,}. "
                "Give the model fewer tools or shorter instructions, or raise token_budget."
            )
        return self.budget - taken

    async def call(self, name: str, turns: Sequence[Turn], prompt: int) -> Said:
        """The turn at the index `prompt` is the one being answered."""
        errors: list[ModelError] = []

        async def ask() -> Said:
            try:
                return await self._ask(request_turns(self._setting, turns, prompt, self.room))
            except ModelError as error:
                errors.append(error)
                return Said(failure=Failure.of(error))

        said: Said = await self.ctx.step(name, ask, returns=Said)
        self.pieces.clear()
        if said.failure is not None:
            raise errors[0] if errors else said.failure.error()
        return said

    async def _ask(self, turns: list[Turn]) -> Said:
        ctx, pieces, reports = self.ctx, self.pieces, list[dict[str, Any]]()

        def on_text(piece: str) -> None:
            pieces.append(piece)
            if self.streams and piece:
                ctx.emit(Token(valid(piece)))

        def on_usage(**report: Any) -> None:
            ctx.report_usage(**report)
            reports.append(report)

        request = ModelRequest(
            system=self.system,
            turns=turns,
            tools=self.tools or None,
            outputs=self.outputs,
            allows_text=self.allows_text,
            on_text=on_text,
            on_usage=on_usage,
        )
        name, provider = getattr(self.model, "name", None), getattr(self.model, "provider", None)
        with ctx.trace_model_call(name, provider) as traced:
            if traced is not None:
                describe_request(traced, request)
            response = None
            try:
                response = await self.model.respond(request)
            finally:
                if (response is not None or pieces) and not any(map(_has_figures, reports)):
                    said = [*pieces, *(call.name + call.arguments for call in (response.calls if response else ()))]
                    on_usage(input_tokens=estimated_input(request), output_tokens=estimated_output(said), model=name)
            if traced is not None:
                describe_response(traced, "".join(pieces), response)
        unpriced = [each.get("model") or "that answered" for each in reports if each.get("cost_usd") is None]
        if unpriced and ctx.limits.max_cost_usd < math.inf:
            raise ModelError(
                f"The run has max_cost_usd, and the model {unpriced[0]} has no known price. "
                "Give it price=, or in a model of your own pass cost_usd= to on_usage."
            )
        calls = tuple(ToolCall(*map(valid, msgspec.structs.astuple(call))) for call in response.calls)
        reasoning = None
        if response.reasoning and calls:
            reasoning = Reasoning(valid(response.reasoning), list(prefixes(self._setting, turns))[-1])
        return Said(valid("".join(pieces)), calls, response.truncated, reasoning)


def _has_figures(report: dict[str, Any]) -> bool:
    return any(figure is not None for name, figure in report.items() if name != "model")


def valid(text: str) -> str:
    """A server may split a surrogate pair between two pieces. Join the halves, and replace any left alone."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
