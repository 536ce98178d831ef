"""Choosing a model by the keys in the environment, and keeping those out of what is printed."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

import click

from m4trix_trio import needs_extra
from m4trix_trio.assistant import (
    AnthropicModel,
    Model,
    ModelError,
    OpenAIModel,
    ProviderModel,
    ScriptedModel,
)

_CONSTRUCTORS: dict[str, type[OpenAIModel | AnthropicModel]] = {"openai": OpenAIModel, "anthropic": AnthropicModel}


def choose_model(name: str | None, base_url: str | None, script: Path | None) -> AbstractAsyncContextManager[Model]:
    if script is not None:
        return nullcontext(ScriptedModel.from_file(script))
    if base_url is not None and not base_url.lower().startswith(("http://", "https://")):
        raise click.ClickException("--base-url must begin with http:// or https://.")
    try:
        _ = urlsplit(base_url or "").port
    except ValueError as error:
        raise click.ClickException(f"--base-url is no URL: {error}.") from None
    provider, _, bare = (name or "").partition(":")
    if bare and provider in _CONSTRUCTORS:
        return _CONSTRUCTORS[provider](bare, base_url=base_url)
    # A model's own name may have a colon, as Ollama's "qwen3:8b" and OpenAI's "ft:gpt-4.1:acme" do.
    if name and bare and not (base_url or os.environ.get("OPENAI_BASE_URL")) and _is_provider(provider):
        return ProviderModel(name)
    has_openai, has_anthropic = (bool(os.environ.get(key)) for key in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"))
    if not (has_openai or has_anthropic or base_url):
        raise click.ClickException(
            "Set OPENAI_API_KEY or ANTHROPIC_API_KEY, or give --model PROVIDER:NAME, --base-url or --script."
        )
    is_anthropic = has_anthropic and (not has_openai or (name or "").startswith("claude"))
    return (AnthropicModel if is_anthropic else OpenAIModel)(*filter(None, [name]), base_url=base_url)


def _is_provider(name: str) -> bool:
    with needs_extra("models"):
        from pydantic_ai.providers import infer_provider_class

    try:
        infer_provider_class(name)
    except ImportError:  # ProviderModel says what to install
        return True
    except ValueError:
        return False
    return True


def what_the_provider_said(error: ModelError) -> str:
    """The user may see that of their own request. A 401 often quotes a part of the key, so it is left out whole."""
    cause = error.__cause__
    said = str(cause) if cause and getattr(cause, "status_code", 0) != 401 else ""
    keys = {value.strip() for name, value in os.environ.items() if name.endswith(("_API_KEY", "_TOKEN"))}
    for key in sorted(filter(None, keys), key=len, reverse=True):
        said = said.replace(key, "[key]")
    return said
