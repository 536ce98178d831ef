"""Steps: calls whose outcome is stored, so that a rerun does not make them again. A tool call is one too."""

from __future__ import annotations

import collections.abc
import inspect
import math
import random
import typing
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypedDict

import attrs
import msgspec
import trio

from ..core import checks
from ..core.aliases import DEFINE_THE_NAME
from ..core.codec import Codec, to_json
from ..core.errors import (
    ArgumentError,
    DivergedError,
    EmitValidationError,
    EventValidationError,
    ReplyTimeoutError,
    RunEndedError,
    RunHandedOverError,
    RunLimitExceededError,
    StepError,
    ToolError,
)
from ..core.hosting import explain_asyncio_error
from .annotations import resolve, signature_of
from .host import Host
from .scopes import Effect, Scope

#: These concern the invocation or the run. They are not the step's failure, and pass through as they are.
NOT_THE_STEPS = (EmitValidationError, RunLimitExceededError, RunEndedError, RunHandedOverError, DivergedError)
#: Another try would not change these.
FINAL = (ToolError, ReplyTimeoutError)


class RetryOptions(TypedDict, total=False):
    """How a step or a tool is tried."""

    #: For each try. Its sleeps and its waits for an answer do not count.
    timeout: float
    #: How many more tries follow its own exception.
    retries: int
    #: The first pause between tries is `backoff` seconds, and each is `backoff_factor` times the last, up to
    #: `max_backoff`. Each is lengthened by a random part of at most `jitter`, so that callers do not retry in step.
    backoff: float
    backoff_factor: float
    max_backoff: float
    jitter: float


@attrs.frozen(kw_only=True, eq=False)
class Retries:
    timeout: float = math.inf
    retries: int = 0
    backoff: float = 0.1
    backoff_factor: float = 2.0
    max_backoff: float = 60.0
    jitter: float = 0.1

    def __attrs_post_init__(self) -> None:
        checks.amount("timeout", self.timeout)
        checks.count("retries", self.retries, least=0)
        for name in "backoff", "max_backoff":
            checks.amount(name, getattr(self, name), zero=True)
        if not isinstance(self.backoff_factor, int | float) or not 1 <= self.backoff_factor <= 1000:
            raise checks.refuse("backoff_factor", "a number from 1 to 1000", self.backoff_factor)
        if not isinstance(self.jitter, int | float) or not 0 <= self.jitter <= 1:
            raise checks.refuse("jitter", "a number from 0 to 1", self.jitter)

    @classmethod
    def of(cls, options: RetryOptions) -> Retries:
        if unknown := options.keys() - RetryOptions.__annotations__.keys():
            raise ArgumentError(f"There is no option {min(unknown)}=. Use {', '.join(RetryOptions.__annotations__)}.")
        return cls(**options) if options else _ONE_TRY

    def pause_after(self, retries: int) -> float:
        pause = self.backoff * float(self.backoff_factor) ** min(retries, 100)
        longest = min(pause * (1 + self.jitter), max(self.max_backoff, self.backoff))
        return longest / (1 + self.jitter) * (1 + self.jitter * random.random())  # so there is jitter at the cap too


_ONE_TRY = Retries()


class FailedForGood(Exception):
    """`error` is what the last try raised. It is None if that timed out and its cleanup raised nothing."""

    def __init__(self, error: Exception | None, has_timed_out: bool) -> None:
        self.error, self.has_timed_out = error, has_timed_out


async def try_until_done(
    host: Host, effect: Effect, retries: Retries, call: Callable[[Scope], Awaitable[object]], *, in_thread: bool
) -> object:
    """Make the call, each try in a scope of its own. A rerun goes on with the try that was interrupted."""
    host.check_may_work()
    effect.record()
    if (log := effect.scope.log) is not None:
        # What led to this call must outlast it. So must a tool's arguments, since its key is made from them.
        await log.stored(but=effect if effect.kind == "step" else None)
        host.check_may_work()
    number = 0 if effect.past is None else effect.past.retries
    while True:
        scope, failure = Scope(effect.key, trio.lowlevel.current_task(), log, effect, number), None
        timer = trio.move_on_after(retries.timeout)
        try:
            with timer, scope.entered(timer, in_thread=in_thread):
                return await call(scope)
        except Exception as error:
            if any(isinstance(leaf, NOT_THE_STEPS) for leaf in leaves(error)):
                raise
            failure = explain_asyncio_error(error)
        if failure is None or timer.cancel_called:  # it timed out, whatever its cleanup then raised
            raise FailedForGood(failure, True)
        if number >= retries.retries or any(isinstance(leaf, FINAL) for leaf in leaves(failure)):
            raise FailedForGood(failure, False)
        host.log(f'{effect.kind} "{effect.name}" raised {type(failure).__name__}, and will be tried again')
        effect.end("retried", to_json(describe(failure)))
        await trio.sleep(retries.pause_after(number))
        number += 1


async def store_outcome(effect: Effect, succeeded: bool, value: bytes) -> None:
    effect.end("succeeded" if succeeded else "failed", value)
    await effect.in_order(once_stored=True)


async def in_worker_thread(function: Callable[[], object]) -> object:
    """Nothing can stop a thread, so if it is cancelled the thread is left to finish.

    It takes no place in Trio's shared limit, where calls that hang or wait for each other would stall every run.
    """
    returned = await trio.to_thread.run_sync(
        lambda: [function()], abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
    )
    return returned[0]  # Trio would refuse a coroutine


def is_async(function: Callable[..., object]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__)))


def leaves(error: BaseException) -> list[BaseException]:
    """A nursery may have wrapped what went wrong."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def describe(error: BaseException) -> tuple[str, str]:
    first = leaves(error)[0]
    return type(first).__name__, checks.encodable(str(first))


async def run_step(
    host: Host,
    name: str,
    function: Callable[..., object],
    arguments: tuple[object, ...],
    returns: object,
    retries: Retries,
) -> Any:
    codec, in_thread = _result_codec(name, function, returns), not is_async(function)

    async def call(scope: Scope) -> object:
        result = await in_worker_thread(partial(function, *arguments)) if in_thread else function(*arguments)
        scope.back_in_trio()
        return await result if inspect.isawaitable(result) else result

    effect, cause = host.current_scope().effect("step", name), None
    if (stored := await effect.stored_outcome()) is not None:
        if stored.state == "failed":
            raise _step_error(name, *msgspec.json.decode(stored.value))
        try:
            return codec.decode(stored.value)
        except EventValidationError:
            raise host.diverge(f'the stored result of its step "{name}" no longer fits its type') from None
    try:
        with effect.ending_if_cancelled(FailedForGood):
            returned = await try_until_done(host, effect, retries, call, in_thread=in_thread)
        value, data, copier = codec.encode(returned, host.max_event_bytes)
        if codec.kept_a_secret(copier):
            raise _holds_secret(name)
    except FailedForGood as failure:
        cause = failure.error
        late = "TimeoutError", f"It did not finish within {retries.timeout:g} s, and its outcome is unknown."
        problem = late if failure.has_timed_out or cause is None else describe(cause)
    except (EventValidationError, ArgumentError) as error:
        if isinstance(error, NOT_THE_STEPS):
            raise
        cause, problem = error, describe(error)
    else:
        await store_outcome(effect, True, data)
        return value
    await store_outcome(effect, False, to_json(problem))
    raise _step_error(name, *problem) from cause


def _step_error(name: str, error_name: str, text: str) -> StepError:
    return StepError(f'The step "{name}" failed with {error_name}: {text}', name, error_name)


def _holds_secret(name: str) -> ArgumentError:
    return ArgumentError(
        f'The result of the step "{name}" holds a Secret, which is never stored. Fetch it in the step that uses it.'
    )


def _result_codec(name: str, function: Callable[..., object], returns: object) -> Codec:
    try:
        if returns is None:
            returns = Any
            with suppress(ValueError):  # some built-in functions have no signature
                if (hint := signature_of(function).return_annotation) is not inspect.Signature.empty:
                    returns = hint if isinstance(hint, type) else resolve(hint, function)
            if typing.get_origin(returns) in (collections.abc.Awaitable, collections.abc.Coroutine):
                returns = typing.get_args(returns)[-1]
        codec = _codec_of(returns)
    except NameError as error:
        message = (
            f'The result type of the step "{name}" cannot be resolved: {error}. {DEFINE_THE_NAME}, or give returns=.'
        )
        raise ArgumentError(message) from error
    except TypeError as error:
        raise ArgumentError(f'The step "{name}" has a result that JSON cannot describe: {error}.') from error
    if codec.shape.holds_secret:
        raise _holds_secret(name)
    return codec


@lru_cache(maxsize=1024)
def _codec_of(declared: Any) -> Codec:
    codec = Codec(declared, "result", secrets="keep")
    if opaque := codec.shape.opaque:
        raise TypeError(f"it returns {opaque[0].__name__}")
    return codec
