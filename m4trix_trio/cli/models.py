"""Choosing a model by the keys in the environment, and keeping those out of what is printed."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

import click

from m4trix_trio.assistant import (
    AnthropicModel,
    Model,
    ModelError,
    OpenAIModel,
    ScriptedModel,
)

_KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")


def choose_model(name: str | None, base_url: str | None, script: Path | None) -> AbstractAsyncContextManager[Model]:
    if script is not None:
        return nullcontext(ScriptedModel.from_file(script))
    has_openai, has_anthropic = (bool(os.environ.get(key)) for key in _KEY_VARIABLES)
    if not (has_openai or has_anthropic or base_url):
        raise click.ClickException("Set OPENAI_API_KEY or ANTHROPIC_API_KEY, or give --base-url or --script.")
    if base_url is not None and not base_url.lower().startswith(("http://", "https://")):
        raise click.ClickException("--base-url must begin with http:// or https://.")
    try:
        _ = urlsplit(base_url or "").port
    except ValueError as error:
        raise click.ClickException(f"--base-url is no URL: {error}.") from None
    is_anthropic = has_anthropic and (not has_openai or (name or "").startswith("claude"))
    return (AnthropicModel if is_anthropic else OpenAIModel)(*filter(None, [name]), base_url=base_url)


def what_the_provider_said(error: ModelError) -> str:
    """The user may see that of their own request. A 401 often quotes a part of the key, so it is left out whole."""
    cause = error.__cause__
    said = str(cause) if cause and getattr(cause, "status_code", 0) != 401 else ""
    for key in filter(None, (os.environ.get(name, "").strip() for name in _KEY_VARIABLES)):
        said = said.replace(key, "[key]")
    return said
