"""OpenAI, and any server that speaks its chat completions. Needs the `openai` extra."""

import os
from typing import Any, Literal

from m4trix_trio import ArgumentError, needs_extra

from .providers import ClientModel, provider_key, settings_of, take_model_options

#: The options of chat completions that the Responses API has by another name, and those that it lacks.
_RENAMED = {
    "max_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "reasoning_effort": "openai_reasoning_effort",
    "verbosity": "openai_text_verbosity",
}
_CHAT_ONLY = {
    *("audio", "frequency_penalty", "logit_bias", "logprobs", "modalities", "n", "prediction", "presence_penalty"),
    *("response_format", "seed", "stop", "stream_options", "web_search_options"),
}


class OpenAIModel(ClientModel):
    """A `ProviderModel` for OpenAI's Responses API, or with a `base_url` for chat completions. `api` overrides that.

    The key is `api_key` or `OPENAI_API_KEY`; with a `base_url` there need be none. `options` go into each request.
    Keywords that `ProviderModel` does not take go to the SDK's client.
    """

    def __init__(
        self,
        model: str = "gpt-5.4-mini",
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        options: dict[str, Any] | None = None,
        api: Literal["chat", "responses"] | None = None,
        **keywords: Any,
    ) -> None:
        with needs_extra("openai"):
            import openai
            import pydantic_ai  # noqa: F401 (its modules below would hide which package is missing)
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.profiles.openai import OpenAIModelProfile
        from pydantic_ai.providers.openai import OpenAIProvider

        if api not in (None, "chat", "responses"):
            raise ArgumentError(f'api must be "chat" or "responses", not {api!r}.')
        options, base_url = options or {}, base_url or os.environ.get("OPENAI_BASE_URL") or None
        key, own = provider_key("OpenAI", "OPENAI_API_KEY", api_key, base_url), take_model_options(keywords)
        is_chat = api == "chat" if api else bool(base_url or _CHAT_ONLY & options.keys())
        known = {"reasoning_effort": "openai_reasoning_effort"} if is_chat else _RENAMED
        settings = settings_of(options, keywords, known)

        def make() -> OpenAIChatModel | OpenAIResponsesModel:
            client = openai.AsyncOpenAI(base_url=base_url, api_key=key, max_retries=0, **keywords)
            provider = OpenAIProvider(openai_client=client)
            if not is_chat:
                return OpenAIResponsesModel(model, provider=provider)
            compatible = OpenAIModelProfile(
                openai_chat_streaming_repeats_usage_totals=True, openai_supports_strict_tool_definition=False
            )
            return OpenAIChatModel(model, provider=provider, profile=compatible if base_url else None)

        self._set_up(make, settings, own, is_own="http_client" not in keywords)
