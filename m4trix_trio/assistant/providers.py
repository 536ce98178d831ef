"""The one adapter: any model of Pydantic AI's model layer, with retries and limits that all its users share."""

import os
import random
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, get_args

import trio

from m4trix_trio import ArgumentError, needs_extra

from .compatible import speaks_chat
from .model import ModelError, ModelRequest, ModelResponse, OutputMode
from .prices import Price
from .throttle import Throttle

if TYPE_CHECKING:
    from pydantic_ai.models import Model

#: How long a server may send nothing, in seconds.
SILENCE = 120.0
#: A request fails at once if the server asks for a longer wait than this.
_LONGEST_WAIT = 120.0


class ModelOptions(TypedDict, total=False):
    """The keywords that every `ProviderModel` takes."""

    price: Price | None
    concurrency: int | None
    requests_per_minute: float | None
    max_retries: int
    timeout: Any
    output_mode: OutputMode


class ProviderModel(trio.abc.AsyncResource):
    """A model of any provider that Pydantic AI has: `"provider:name"`, or one of its `Model` objects.

    `settings` are Pydantic AI's `ModelSettings`. The other keywords are `price`, `concurrency`, `requests_per_minute`,
    `max_retries`, `timeout` and `output_mode`. Needs the `models` extra. Close it with `async with`.
    """

    def __init__(
        self, model: "str | Model", *, settings: dict[str, Any] | None = None, **options: Unpack[ModelOptions]
    ) -> None:
        with needs_extra("models"):
            from pydantic_ai.models import Model

        if not isinstance(model, str | Model):
            raise ArgumentError(
                f'model must be "provider:name" or a model of Pydantic AI, not a {type(model).__name__}.'
            )
        own = {} if isinstance(model, str) else model.settings or {}
        # A retry inside the SDK would pass by the limits that everyone shares.
        settings = {"max_retries": 0, **(settings or {})}
        if "timeout" in own:
            options.setdefault("timeout", own.get("timeout"))
        if isinstance(model, str):
            self._set_up(lambda: _named(model), settings, options, is_own=True)
        else:
            self._set_up(lambda: model, settings, options, is_own=False)

    def _set_up(
        self, make: Callable[[], "Model"], settings: dict[str, Any], options: ModelOptions, *, is_own: bool
    ) -> None:
        """With `is_own`, each model that `make` gives has its own connections."""
        if unknown := options.keys() - ModelOptions.__annotations__.keys():
            raise ArgumentError(f"A model has no option {min(unknown)}. Pydantic AI's own go into settings=.")
        self._throttle = Throttle(options.get("concurrency"), options.get("requests_per_minute"))
        self._price, self._retries = options.get("price"), options.get("max_retries", 2)
        self._mode = options.get("output_mode", "auto")
        if not isinstance(self._price, Price | None):
            raise ArgumentError("price must be a Price, such as Price(input=3, output=15) for a million tokens.")
        if type(self._retries) is not int or self._retries < 0:
            raise ArgumentError(f"max_retries must be a whole number, 0 or more, not {self._retries!r}.")
        if self._mode not in get_args(OutputMode):
            raise ArgumentError(f'output_mode must be "auto", "tool", "native" or "prompted", not {self._mode!r}.')
        self._settings = {"timeout": options.get("timeout", SILENCE), **settings}
        first = make()  # now, so that a wrong name or a missing key shows at once
        self._make, self._is_own, self._unused = make, is_own, [first]
        self._in_this_run: trio.lowlevel.RunVar[_InUse | None] = trio.lowlevel.RunVar("model", None)
        #: Small models seldom call a tool when told to, but their servers can hold them to a schema.
        self._prefers_schema = speaks_chat(first) and first.profile.get("supports_json_schema_output", False)
        #: The names of the model and of its provider.
        self.name: str = first.model_name
        self.provider: str = first.system

    async def respond(self, request: ModelRequest) -> ModelResponse:
        """Make one streamed call, within the limits, and again if it fails in a way that may pass."""
        from .exchange import RequestFailedError, exchange
        from .messages import without_side_files

        model, retries = await self._model(), 0
        is_output_alone = bool(request.outputs) and not (request.tools or request.allows_text)
        tries_schema, schema_was_refused = self._mode == "auto" and self._prefers_schema and is_output_alone, False
        while True:
            async with self._throttle.request():
                try:
                    mode = "native" if tries_schema else self._mode
                    response = await exchange(model, request, self._settings, mode, self._price)
                except RequestFailedError as error:
                    failure, wait = error, error.retry_after
                    if wait is None:
                        wait = min(0.5 * 2**retries, 30) * random.uniform(0.75, 1)
                    if failure.status == 429:  # before the slot goes to the next in line
                        self._throttle.hold_back(min(wait, _LONGEST_WAIT))
                else:
                    if schema_was_refused:
                        self._prefers_schema = False
                    return response
            if failure.is_rejection and (plainer := without_side_files(request)):
                request = plainer
                continue
            if failure.is_rejection and tries_schema:
                tries_schema, schema_was_refused = False, True
                continue
            if not failure.is_worth_retrying or retries == self._retries or wait > _LONGEST_WAIT:
                raise failure.public from failure.cause
            retries += 1
            if failure.status != 429:
                await trio.sleep(wait)

    async def aclose(self) -> None:
        """Close the connections of this `trio.run`. Those of any other are closed when it ends."""
        if (in_use := self._in_this_run.get()) is not None:
            self._in_this_run.set(None)
            await in_use.close()
        await trio.lowlevel.checkpoint()

    async def _model(self) -> "Model":
        """Connections belong to the `trio.run` that opened them, so each has a client of its own."""
        if (in_use := self._in_this_run.get()) is None:
            try:
                model = self._unused.pop()
            except IndexError:
                model = self._make()
            self._in_this_run.set(in_use := _InUse(model))
            if self._is_own:
                trio.lowlevel.spawn_system_task(in_use.close_when_trio_ends)
            with trio.CancelScope(shield=True):
                await self._open(model, in_use.exits)
        return in_use.model

    async def _open(self, model: Any, exits: AsyncExitStack) -> None:
        await exits.enter_async_context(model)


class _InUse:
    def __init__(self, model: "Model") -> None:
        self.model, self.exits, self._closed = model, AsyncExitStack(), trio.Event()

    async def close(self) -> None:
        self._closed.set()
        with trio.CancelScope(shield=True):
            await self.exits.aclose()

    async def close_when_trio_ends(self) -> None:
        try:
            await self._closed.wait()
        except trio.Cancelled:
            with suppress(Exception):  # an error in a system task would crash Trio
                await self.close()
            raise


class ClientModel(ProviderModel):
    """A model on an SDK client that is made here, which Pydantic AI leaves to its maker to close."""

    async def _open(self, model: Any, exits: AsyncExitStack) -> None:
        exits.push_async_callback(model.client.close)


def _named(name: str) -> "Model":
    from pydantic_ai.exceptions import UserError
    from pydantic_ai.models import infer_model

    try:
        return infer_model(name)
    except (UserError, ImportError) as error:  # these name the variable to set or the package to install
        raise ModelError(f'The model "{name}" cannot be used. {error}') from error


def provider_key(provider: str, variable: str, given: str | None, base_url: str | None) -> str:
    """A server at a `base_url` may need no key, but the SDKs insist on one."""
    if not (key := given or os.environ.get(variable) or (base_url and "none")):
        raise ModelError(f"There is no key for {provider}. Set {variable}, or pass api_key= or base_url=.")
    return key.strip()


def take_model_options(keywords: dict[str, Any]) -> Any:
    """Remove the `ModelOptions` from a constructor's keywords. The rest are for the SDK's client."""
    return {name: keywords.pop(name) for name in ModelOptions.__annotations__ if name in keywords}


def settings_of(options: dict[str, Any], client_options: dict[str, Any], known: dict[str, str]) -> dict[str, Any]:
    """`options` are keywords of the SDK's `create`. Pydantic AI hears of the `known` ones; the rest go as they are."""
    body = dict(options)
    if query := body.pop("extra_query", None):
        client_options["default_query"] = {**client_options.get("default_query", {}), **query}
    known = {"extra_headers": "extra_headers", "timeout": "timeout", **known}
    settings = {setting: body.pop(option) for option, setting in known.items() if option in body}
    body |= body.pop("extra_body", None) or {}
    return settings | {"extra_body": body} if body else settings
