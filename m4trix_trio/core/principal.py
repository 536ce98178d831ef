"""Who a run acts for."""

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import attrs

from . import checks


def _checked_id(value: str) -> str:
    return checks.identifier("A principal's id", value)


def _copied(claims: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(claims, Mapping):
        raise checks.refuse("A principal's claims", "a mapping", type(claims))
    return copy.deepcopy(dict(claims))


@attrs.frozen
class Principal:
    """A user or a tenant. Its `id` keeps its runs and history apart; its `claims` go only to agents."""

    id: str = attrs.field(converter=_checked_id)
    _claims: dict[str, Any] = attrs.field(factory=dict, converter=_copied, repr=False, hash=False)

    @property
    def claims(self) -> Mapping[str, Any]:
        """A copy of the claims, so that no run can change another's."""
        return MappingProxyType(copy.deepcopy(self._claims))


def checked_principal(principal: Principal | None) -> Principal | None:
    if principal is None or isinstance(principal, Principal):
        return principal
    raise checks.refuse("principal", "a Principal or None", type(principal))
