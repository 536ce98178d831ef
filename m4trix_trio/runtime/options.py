"""The options of a network and of a run, checked at once."""

from collections.abc import Callable
from typing import Literal

import msgspec

from ..core import checks
from ..core.limits import LimitOptions, Limits
from ..core.principal import Principal
from ..folds.cache import FoldCacheOptions
from ..observe.log import Log
from ..observe.metrics import Metric
from ..observe.observer import HOOKS
from ..observe.tracer import Tracer
from ..stores import Store
from ..transports import Transport

OnAgentError = Literal["fail", "continue"]
OnBusy = Literal["parallel", "queue", "reject", "interrupt"]


def checked_on_busy(on_busy: OnBusy) -> OnBusy:
    return checks.choice("on_busy", on_busy, ("parallel", "queue", "reject", "interrupt"))


def checked_transport(transport: Transport | None) -> Transport | None:
    return None if transport is None else checks.methods("transport", transport, "publish", "subscribe")


def checked_tracer(tracer: Tracer) -> Tracer:
    hooks = [getattr(tracer, name) for name in HOOKS if hasattr(tracer, name)]
    if isinstance(tracer, type) or not hooks:
        raise checks.refuse("tracer", "an instance of a subclass of Tracer", tracer)
    for hook in hooks:
        checks.plain_function("A tracer's hook", hook)
    return tracer


class RunOptions(LimitOptions, total=False):
    """The keywords of `execute`, `start` and `stream`, beside the limits."""

    #: The conversation to continue. By default, a new one.
    context_id: str | None
    #: By default, a random one. One that the context has used raises `DuplicateRunError`.
    run_id: str | None
    principal: Principal | None
    #: What to do if the context has a live run. By default, what the network says.
    on_busy: OnBusy | None


class NetworkOptions(msgspec.Struct, frozen=True, kw_only=True):
    name: str | None
    on_agent_error: OnAgentError
    on_busy: OnBusy
    log: Log
    on_metric: Callable[[Metric], object] | None
    tracers: tuple[Tracer, ...]
    store: Store | None
    transport: Transport | None
    fold_cache: FoldCacheOptions
    ignore_warnings: frozenset[str]
    max_event_bytes: float
    store_timeout: float
    end_grace: float
    limits: Limits
