"""What an invocation waits for: the reply to a request (G11), the answer to a question (G28), or the end of a sleep.

Under recovery each wait is an effect, so a rerun finds how it ended, or goes on toward the same deadline (G22, G27).
"""

import math
from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol

import trio

from ...agents.host import Expectation
from ...agents.question import Question
from ...agents.scopes import Effect, Scope
from ...core.codec import Draft, canonical_json, to_json
from ...core.envelope import Envelope, Meta
from ...core.errors import ReplyTimeoutError
from ...core.events import EventSpec
from ...wiring.routes import Route
from ...wiring.setup import Binding
from .deadlocks import AgentNode
from .hooks import InvocationHooks
from .parts import RunParts
from .questions import question_id
from .replies import Exchange
from .state import Phase


class Asker(AgentNode, Protocol):
    """What the waits need of the agent's host."""

    binding: Binding
    closed: bool

    def current_scope(self) -> Scope: ...

    def new_stamp(self, correlation_id: str | None, emitted: Route) -> Meta: ...

    def check_may_go_on(self) -> None: ...


def request(
    run: RunParts, asker: Asker, hooks: InvocationHooks | None, route: Route, draft: Draft, expectation: Expectation
) -> Awaitable[Envelope[Any]]:
    if hooks is None or not route.durable or asker.current_scope().log is None:
        return _request(run, asker, route, draft, expectation, None, None)
    return _request_as_effect(run, asker, hooks, route, draft, expectation)


async def _request_as_effect(
    run: RunParts, asker: Asker, hooks: InvocationHooks, route: Route, draft: Draft, expectation: Expectation
) -> Envelope[Any]:
    effect = _new_effect(run, asker.current_scope(), "request", route, draft)
    stored = await effect.stored_outcome()
    asker.check_may_go_on()
    earlier = None
    if effect.past is not None:
        id, exchange = hooks.take_exchange(effect.past.event)
        has_timed_out = stored is not None and stored.state == "failed"
        earlier = (id, exchange[:1], -math.inf) if has_timed_out else (id, exchange, effect.deadline)
    try:
        with effect.ending_if_cancelled(ReplyTimeoutError):
            reply = await _request(run, asker, route, draft, expectation, effect, earlier)
    except ReplyTimeoutError:
        if stored is None:
            effect.end("failed")
            await effect.in_order()
        raise
    if stored is None:
        effect.end("succeeded")
        await effect.in_order()
    return reply


async def _request(
    run: RunParts,
    asker: Asker,
    route: Route,
    draft: Draft,
    expectation: Expectation,
    effect: Effect | None,
    earlier: tuple[str, Exchange, float] | None,
) -> Envelope[Any]:
    """If an earlier attempt has published the request, `earlier` is its id, its events so far and its deadline."""
    with run.replies.new_request(route, expectation, asker) as pending:
        if earlier is None:
            stamp = asker.new_stamp(pending.id, route)
            if effect is not None:
                effect.record(timeout=expectation.timeout, event=run.state.seq + 1)
            run.admit(route, draft, stamp, asker.binding)
        else:
            pending.resume(*earlier)
            run.env.waits.check(asker)
        try:
            await pending.wait()
        finally:
            if run.state.phase is Phase.WAITING:
                run.rouse()
    if run.state.phase is Phase.WAITING:
        await run.awake()
    if asker.closed:  # the end came with the reply
        await trio.lowlevel.checkpoint_if_cancelled()
    return await pending.reply()


def ask(
    run: RunParts,
    asker: Asker,
    scope_of_waiter: Callable[[], Scope],
    route: Route,
    draft: Draft,
    answers: dict[str, EventSpec],
    of: str | None,
) -> Question[Any]:
    questions = run.questions()
    effect = _new_effect(run, asker.current_scope(), "question", route, draft)
    questions.ask(effect, route, draft, asker.new_stamp(id := question_id(effect), route), answers, of)

    async def wait(timeout: float) -> Envelope[Any]:
        await trio.lowlevel.checkpoint_if_cancelled()
        return await questions.wait(scope_of_waiter(), id, route.name, answers, timeout)

    return Question(id, wait)


def _new_effect(
    run: RunParts, scope: Scope, kind: Literal["request", "question"], route: Route, draft: Draft
) -> Effect:
    effect = scope.effect(kind, route.name, canonical_json(*draft[:2]))
    if effect.is_twin:  # a rerun would fail as diverged, so none is risked for the sake of memory
        run.questions().waiting.pin()
    return effect


async def sleep(run: RunParts, scope: Scope, seconds: float) -> None:
    """In a scope with one task, a sleep is known by its place alone, so its length may be worked out anew."""
    effect = await scope.effect_of_task("sleep", "", b"null" if scope.is_sequential else to_json(float(seconds)))
    if await effect.stored_outcome() is not None:
        return await trio.lowlevel.checkpoint()
    effect.record(timeout=seconds)
    with effect.ending_if_cancelled(), scope.timeouts_paused():
        await run.questions().waiting.wait(scope.waiting_task, effect.deadline, None)
    effect.end("succeeded")
    await effect.in_order()
