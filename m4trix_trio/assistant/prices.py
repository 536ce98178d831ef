"""What a model costs, where neither its server nor `genai-prices` says."""

import math

import attrs

from m4trix_trio import ArgumentError


@attrs.frozen
class Price:
    """US dollars for a million tokens. Cached tokens cost as much as other input, unless their price is given."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __attrs_post_init__(self) -> None:
        for amount in self.input, self.output, self.cache_read or 0, self.cache_write or 0:
            if type(amount) not in (int, float) or not 0 <= amount < math.inf:
                raise ArgumentError(f"A price must be a number of dollars, 0 or more, not {amount!r}.")


def cost_of(price: Price, input: int, output: int, cache_read: int, cache_write: int) -> float:
    """`input` includes the cached tokens."""
    cached = (cache_read, price.cache_read), (cache_write, price.cache_write)
    difference = sum(tokens * (each - price.input) for tokens, each in cached if each is not None)
    return (input * price.input + output * price.output + difference) / 1e6
