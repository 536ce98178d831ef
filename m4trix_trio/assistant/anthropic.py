"""Anthropic's messages. Needs the `anthropic` extra."""

from typing import Any

from m4trix_trio import needs_extra

from .providers import ClientModel, provider_key, settings_of, take_model_options


class AnthropicModel(ClientModel):
    """A `ProviderModel` for Anthropic, or for a server at `base_url` that speaks its protocol.

    The key is `api_key` or `ANTHROPIC_API_KEY`; with a `base_url` there need be none. `options` go into each request.
    Keywords that `ProviderModel` does not take go to the SDK's client.
    """

    def __init__(
        self,
        model: str = "claude-sonnet-5-5",
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        options: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        with needs_extra("anthropic"):
            import anthropic
            import pydantic_ai  # noqa: F401 (its modules below would hide which package is missing)
        from pydantic_ai.models.anthropic import AnthropicModel as Model
        from pydantic_ai.providers.anthropic import AnthropicProvider

        key, own = provider_key("Anthropic", "ANTHROPIC_API_KEY", api_key, base_url), take_model_options(keywords)
        known = {"max_tokens": "max_tokens", "thinking": "anthropic_thinking"}
        settings = settings_of({"max_tokens": 8192, **(options or {})}, keywords, known)

        def make() -> Model:
            client = anthropic.AsyncAnthropic(base_url=base_url, api_key=key, max_retries=0, **keywords)
            return Model(model, provider=AnthropicProvider(anthropic_client=client))

        self._set_up(make, settings, own, is_own="http_client" not in keywords)
