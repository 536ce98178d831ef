"""`Session`: the one writer of a context."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Literal, Unpack

import trio

from ..core import checks
from ..core.errors import ArgumentError, SessionClosedError, SessionExistsError, UnknownSessionError
from ..core.limits import LimitOptions
from ..core.outcome import Outcome
from ..core.principal import Principal
from ..stores import Store
from ..stores.interface import hold_context
from ..wiring.setup import Channel
from .fence import Fence
from .stream import EventStream

if TYPE_CHECKING:
    from .plane import Plane

SessionMode = Literal["create", "resume"]


class SessionRunOptions(LimitOptions, total=False):
    run_id: str | None


class Session:
    """Runs in one context, which take turns, and fail with `FencedError` once anyone else has written to it."""

    def __init__(self, plane: Plane, context_id: str, principal: Principal | None) -> None:
        self._plane: Plane | None = plane
        self._fixed = {"context_id": context_id, "principal": principal, "on_busy": "queue"}
        self.context_id = context_id

    async def execute(self, payload: object, **options: Unpack[SessionRunOptions]) -> Outcome:
        """`Plane.execute`, in this session."""
        return await self._open().execute(payload, **self._with_fixed(options))

    def stream(
        self, payload: object, *, channel: Channel | str | None = None, **options: Unpack[SessionRunOptions]
    ) -> AbstractAsyncContextManager[EventStream]:
        """`Plane.stream`, in this session."""
        return self._open().stream(payload, channel=channel, **self._with_fixed(options))

    def _open(self) -> Plane:
        if self._plane is None:
            raise SessionClosedError('The session is closed. Open it again with mode="resume".')
        return self._plane

    def _with_fixed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        if given := options.keys() & self._fixed.keys():
            raise ArgumentError(f"A session's runs take no {min(given)}=, since the session decides that.")
        return {**options, **self._fixed}


@asynccontextmanager
async def open_session(
    store: Store,
    fenced_plane: Callable[[Fence], Plane],
    context_id: str,
    mode: SessionMode,
    principal: Principal | None,
) -> AsyncIterator[Session]:
    checks.choice("mode", mode, ("create", "resume"))
    checks.identifier("context_id", context_id)
    await trio.lowlevel.checkpoint()
    key, hold = hold_context(store, context_id, principal)
    try:
        head = (await store.read_context(key, limit=1)).head
        if mode == "create" and head is not None:
            raise SessionExistsError(f'Context {context_id!r} has events already. Open it with mode="resume".')
        if mode == "resume" and head is None:
            raise UnknownSessionError(f'Context {context_id!r} has no events. Check the id, or use mode="create".')
        session = Session(fenced_plane(Fence(key, head)), context_id, principal)
        try:
            yield session
        finally:
            session._plane = None
    finally:
        if hold is not None:
            hold.release()
