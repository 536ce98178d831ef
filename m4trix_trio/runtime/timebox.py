"""A shield with a deadline, for one call after another in one task.

Entering and leaving a cancel scope is an eighth of what a stored run costs, and moving a deadline much less. So the
scope stays entered between the calls, until one fails or `close` is called. Whatever comes between must be shielded.
"""

from typing import Any

import trio


class Timebox:
    __slots__ = ("_scope",)

    def __init__(self) -> None:
        self._scope: trio.CancelScope | None = None

    def until(self, deadline: float) -> "Timebox":
        """Use the result in `with`, which its deadline leaves as that of a cancel scope does."""
        if self._scope is None or self._scope.cancel_called:
            self.close()
            self._scope = trio.CancelScope(deadline=deadline, shield=True).__enter__()
        else:
            self._scope.deadline = deadline
        return self

    def close(self, *raised: Any) -> bool:
        scope, self._scope = self._scope, None
        return scope is not None and bool(scope.__exit__(*raised or (None, None, None)))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *raised: Any) -> bool:
        return raised[0] is not None and self.close(*raised)
