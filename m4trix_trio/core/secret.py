"""Text that stays inside its plane."""

import hmac
from typing import Any, final

from . import checks

REDACTED = "<redacted>"


@final
class Secret:
    """A credential that a transient event may carry.

    This plane's receivers can `reveal()` it. Printed, stored, traced or sent, it is `"<redacted>"`.
    """

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise checks.refuse("A Secret's text", "a str", type(text))
        self._text = text

    def reveal(self) -> str:
        """Return the text itself."""
        return self._text

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        """Lets a Pydantic model declare a `Secret` field without `arbitrary_types_allowed`."""
        return {"type": "is-instance", "cls": cls}

    def __repr__(self) -> str:
        return REDACTED

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and hmac.compare_digest(ascii(self._text), ascii(other._text))

    def __hash__(self) -> int:
        return hash(self._text)
