"""The usage of a call whose model gave no figures. An estimate keeps the run's limits working."""

from collections.abc import Iterable

from .budget import setting_of, tokens_of, tokens_of_text
from .model import ModelRequest


def estimated_input(request: ModelRequest) -> int:
    return sum(map(tokens_of, [setting_of(request.system, request.tools, request.outputs), *request.turns]))


def estimated_output(pieces: Iterable[str]) -> int:
    text = "".join(pieces).encode(errors="replace").decode()  # a stream may be cut inside a surrogate pair
    return tokens_of_text(text)
