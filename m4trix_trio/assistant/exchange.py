"""One streamed request through Pydantic AI. Only `ProviderModel` imports this, and late, since that is slow."""

import json
from contextlib import suppress
from typing import Any

import trio
from pydantic_ai import exceptions
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model

from .compatible import MendedChunks, says_no_images, says_too_long
from .estimates import estimated_input, estimated_output
from .events import ToolCall
from .messages import messages_of, parameters_of, reasoning_of
from .model import ModelError, ModelRequest, ModelResponse, OutputMode, RefusalError
from .prices import Price, cost_of

_CUT = "The connection to the model's server failed, or its answer was cut off. Try again."
_REFUSED = "The model refused the prompt. Ask in another way."
_ENDED_BADLY = "The model's server ended its answer with an error. Try again."
_UNSENT = exceptions.UserError, exceptions.ModelRequestRejectedError, NotImplementedError
_REMEDIES = {
    401: "Check the API key.",
    403: "Check what the API key may use.",
    404: "Check the model's name and the base URL.",
    429: "The rate limit or quota is used up; try again later.",
}


class RequestFailedError(Exception):
    """A provider's own words can quote the key or the prompt, so `public` is made from the kind of failure alone."""

    def __init__(self, cause: BaseException, *, has_begun: bool) -> None:
        while isinstance(cause, BaseExceptionGroup):  # each of a fallback's models has failed
            cause = cause.exceptions[-1]
        self.cause = cause
        status = getattr(cause, "status_code", None)
        self.status: int | None = status if isinstance(status, int) and status >= 300 else None
        self.retry_after: float | None = getattr(cause, "retry_after", None)
        self.is_silent = self.status is None and isinstance(cause, exceptions.ModelTimeoutError)
        #: The server, or Pydantic AI before it, would not take something in the request.
        self.is_rejection = not has_begun and (
            self.status in (400, 415, 422) or says_no_images(cause) or (status is None and isinstance(cause, _UNSENT))
        )
        if self.status is None:
            may_pass = isinstance(cause, exceptions.ModelConnectionError) and not self.is_silent
        else:
            may_pass = self.status in (408, 409, 429) or self.status >= 500
        #: Once an answer has begun it is paid for, and some of it may have been shown.
        is_final = has_begun or self.is_rejection or isinstance(cause, exceptions.ModelQuotaExceededError)
        self.is_worth_retrying = may_pass and not is_final
        self.public = self._public()

    def _public(self) -> ModelError:
        cause, status = self.cause, self.status
        if self.is_silent:
            return ModelError("The model's server sent nothing for too long. Try again, or raise timeout=.")
        if isinstance(cause, exceptions.ContentFilterError):
            return RefusalError(_REFUSED)
        if isinstance(cause, exceptions.ModelContextWindowExceededError) or says_too_long(cause):
            return ModelError("The request is longer than the model's context window. Lower token_budget.")
        if self.is_rejection and (status is None or says_no_images(cause)):
            return ModelError("The model cannot take this request. Check its options and the types of the files.")
        if status is not None:
            remedy = _REMEDIES.get(status, "Try again later." if status >= 500 else "It refused the request.")
            return ModelError(f"The model's server answered with status {status}. {remedy}")
        if isinstance(cause, exceptions.ModelConnectionError | exceptions.ModelEmptyResponseError):
            return ModelError(_CUT)
        if isinstance(cause, exceptions.ModelAPIError):
            return ModelError(_ENDED_BADLY)
        return ModelError(f"The call of the model failed with {type(cause).__name__}. The error's cause says why.")


async def exchange(
    model: Model, request: ModelRequest, settings: Any, mode: OutputMode, price: Price | None
) -> ModelResponse:
    """Raises `RequestFailedError`, or `ModelError` for an answer that ended badly."""
    stream, mended, is_showing, is_whole, gave_up = None, None, False, False, False
    try:
        async with model_request_stream(
            model,
            messages_of(request, plain_ids=model.system in ("anthropic", "bedrock")),
            model_settings=settings,
            model_request_parameters=parameters_of(request, mode),
        ) as stream:
            mended = MendedChunks.put_into(stream)
            async for event in stream:
                if text := _text_of(event):
                    is_showing = True
                    request.on_text(text)
                    is_showing = False
        is_whole = _finish_reason(stream.get(), mended) is not None
    except trio.Cancelled:
        gave_up = True
        raise
    except Exception as error:
        if is_showing:  # the caller's own error, such as a limit of the run
            raise
        failure = RequestFailedError(error, has_begun=stream is not None)
        gave_up = failure.is_silent
        raise failure from error
    finally:
        if stream is not None:
            _report_usage(request, model, stream.get(), mended, price, is_whole=is_whole)
        elif gave_up:  # the model may have been thinking, and its input is paid for
            nothing = ai.ModelResponse([], model_name=model.model_name, provider_name=model.system)
            _report_usage(request, model, nothing, None, price, is_whole=False)
    response = stream.get()
    match reason := _finish_reason(response, mended):
        case None:
            raise ModelError(_CUT)
        case "error":
            raise ModelError(_ENDED_BADLY)
        case "content_filter":
            raise RefusalError(_REFUSED)
    calls = [ToolCall(call.tool_call_id, call.tool_name, _arguments_of(call)) for call in response.tool_calls]
    return ModelResponse(calls, reason == "length", reasoning_of(response))


def _text_of(event: ai.ModelResponseStreamEvent) -> str:
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text)):
            return text
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
            return text
    return ""


def _arguments_of(call: ai.ToolCallPart) -> str:
    return call.args if isinstance(call.args, str) else json.dumps(call.args or {}, ensure_ascii=False)


def _finish_reason(response: ai.ModelResponse, mended: MendedChunks | None) -> str | None:
    """None stands for a stream that was cut, at which the SDKs raise nothing."""
    if mended is not None and response.finish_reason != "content_filter":
        return mended.finish_reason
    if response.finish_reason is None and response.provider_url is None:  # a model with no server gives no reason
        return "stop"
    if response.state == "suspended":
        return "length"
    return response.finish_reason


def _report_usage(
    request: ModelRequest,
    model: Model,
    response: ai.ModelResponse,
    mended: MendedChunks | None,
    price: Price | None,
    *,
    is_whole: bool,
) -> None:
    usage, total, cost = response.usage, mended and mended.total_tokens, mended and mended.cost_usd
    if not is_whole or not (usage.input_tokens or usage.output_tokens or total):
        # Some servers count nothing, and all give the last figures only at the end.
        said = [response.text or "", response.thinking or "", *map(_arguments_of, response.tool_calls)]
        usage.input_tokens = usage.input_tokens or estimated_input(request)
        usage.output_tokens = max(usage.output_tokens, estimated_output(said))
    if cost is None and price is not None:
        # Some servers count reasoning in the total alone.
        output = max(usage.output_tokens, (total or 0) - usage.input_tokens)
        cost = cost_of(price, usage.input_tokens, output, usage.cache_read_tokens, usage.cache_write_tokens)
    elif cost is None:
        with suppress(LookupError, ValueError):
            cost = float(response.cost().total_price if usage.cost is None else usage.cost)
    request.on_usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=total or None,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cost_usd=cost,
        model=response.model_name if model.system.startswith("fallback") else model.model_name,
    )
