"""What the adapters of the providers' SDKs share."""

import os

from .model import ModelError


def provider_key(provider: str, variable: str, given: str | None, base_url: str | None) -> str:
    """A server at a `base_url` may need no key, but the SDKs insist on one."""
    if not (key := given or os.environ.get(variable) or (base_url and "none")):
        raise ModelError(f"There is no key for {provider}. Set {variable}, or pass api_key= or base_url=.")
    return key.strip()


def provider_error(status: int | None) -> ModelError:
    """A provider's own words can quote the key or the prompt, so only the status is made public."""
    if status is None:
        return ModelError("The connection to the model's server failed, or its answer was cut off. Try again.")
    remedy = {
        401: "Check the API key.",
        403: "Check what the API key may use.",
        404: "Check the model's name and the base URL.",
        429: "The rate limit or quota is used up; try again later.",
    }.get(status, "Try again later." if status >= 500 else "It refused the request.")
    return ModelError(f"The model's server answered with status {status}. {remedy}")
