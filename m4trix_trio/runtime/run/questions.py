"""The questions of one run, and their answers (G28).

An answer is accepted by whoever keeps the questions: the SQL store, or else the plane. Only then does it come here, to
be admitted as an event. So no other event with the question's id answers it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import time
from typing import Any, NamedTuple

import msgspec
import trio

from ...agents.scopes import Effect, Scope
from ...core.codec import Draft
from ...core.envelope import Envelope, Meta, StoredEvent
from ...core.errors import EventValidationError, QuestionClosedError, ReplyTimeoutError, RunLimitExceededError
from ...core.events import EventSpec, full_name, listed
from ...stores.questions import QUESTION_PREFIX, Answer, StoredQuestion
from ...wiring.routes import Route
from .environment import QuestionKeeper, RunEnvironment, RunSpec
from .state import RunState
from .waiting import Waiting
from .writer import Writer


class StoredQuestions(NamedTuple):
    """What a restored run that has slept or asked starts from."""

    was_waiting: bool
    needs_turn: bool
    #: By question, the answers in its history, and those that were accepted and are not there yet.
    answers: Mapping[str, Envelope[Any]]
    new_answers: Sequence[Answer]
    #: The ids of its children's questions that its history has.
    copied: set[str]


class Questions:
    def __init__(
        self,
        env: RunEnvironment,
        spec: RunSpec,
        state: RunState,
        writer: Writer | None,
        admit: Callable[[Route, Draft, Meta, None], int],
        keeper: QuestionKeeper,
        waiting: Waiting,
        root: Questions | None,
        on_question: Callable[[], None],
    ) -> None:
        self._on_question = on_question
        self.waiting = waiting
        self._root = root
        self._env, self._spec, self._state, self._writer = env, spec, state, writer
        self._admit, self._keeper = admit, keeper
        self._open: dict[str, trio.Event] = {}
        self._answers: dict[str, Envelope[Any] | None] = {}
        self._copied: set[str] = set()

    @property
    def root(self) -> Questions:
        """Those of the run that no agent started."""
        return self._root or self

    def restore(self, stored: StoredQuestions) -> None:
        self._answers, self._copied = dict(stored.answers), stored.copied
        if stored.was_waiting:
            self.waiting.begin_asleep(stored.needs_turn)
        for answer in stored.new_answers:
            self.accept(answer)

    def ask(
        self,
        effect: Effect,
        route: Route,
        draft: Draft,
        stamp: Meta,
        expects: Mapping[str, EventSpec],
        role: str | None,
    ) -> None:
        """Publish the question, unless an earlier attempt has. It closes with its scope."""
        id, root = question_id(effect), self.root._spec
        self._open[id] = self._open.get(id) or trio.Event()
        self.root._on_question()
        effect.scope.on_close(partial(self._close, id))

        def publish() -> None:
            if self._state.is_open:
                effect.record(event=self._state.seq + 1)
                seq = self._admit(route, draft, stamp, None)
                event = StoredEvent(route.name, draft[1], route.channels, stamp, seq, now := time())
                classes = {name: full_name(spec.type) for name, spec in expects.items()}
                question = StoredQuestion(id, root.key, root.id, role, event, classes, int(now * 1_000_000))
                if self._state.is_open:
                    self._keeper.note_question(question, self.accept)
                    self._show_to_root(id, route, draft, stamp)

        if effect.past is not None:
            self._show_to_root(id, route, draft, stamp)
        elif effect.scope.log is None:
            publish()
        else:
            effect.scope.log.when_sure(effect.scope, publish)

    async def wait(
        self, scope: Scope, id: str, name: str, expects: Mapping[str, EventSpec], timeout: float
    ) -> Envelope[Any]:
        effect = scope.effect("wait", id)
        stored = await effect.stored_outcome()
        if stored is None:
            if id not in self._open and not self._answers.get(id):
                raise QuestionClosedError(f'The question "{name}" closed when the step or call that asked it ended.')
            effect.record(timeout=timeout)
            with effect.ending_if_cancelled():
                await self._until_answered(scope, id, effect.deadline)
            effect.end("succeeded" if self._answers.get(id) else "failed")
            await effect.in_order()
        if (stored is not None and stored.state == "failed") or (answer := self._answers.get(id)) is None:
            message = f'The question "{name}" got no {listed(expects.values())} within {timeout:g} s. It is still open.'
            raise ReplyTimeoutError(message, timeout)
        if self._writer is not None and not await self._writer.wait(answer.seq):
            raise self._state.stopped_error(self._spec.id) from self._state.error
        if answer.name not in expects:
            raise EventValidationError(
                f'The stored answer to "{name}" is a "{answer.name}", which it no longer expects.'
            )
        return answer.copy(expects[answer.name])

    async def _until_answered(self, scope: Scope, id: str, deadline: float) -> None:
        if not self._answers.get(id):
            with scope.timeouts_paused():
                await self.waiting.wait(scope.waiting_task, deadline, self._open[id])
        if not self._answers.get(id) and deadline < math.inf and self._state.is_open:
            with suppress(Exception), trio.move_on_after(self._env.store_timeout):  # one may be on its way here
                if answer := await self._keeper.answer_of(id):
                    self._admit_answer(answer)
        await trio.lowlevel.checkpoint()

    def accept(self, answer: Answer) -> None:
        """Admit an answer once the run is awake. It may be told the same one again."""
        if answer.question_id not in self._answers and self._state.is_open:
            self._answers[answer.question_id] = None
            self.waiting.when_awake(partial(self._admit_answer, answer), "m4trix answer")

    def _admit_answer(self, answer: Answer) -> None:
        id, data = answer.question_id, bytes(answer.payload)
        if self._answers.get(id) or not self._state.is_open:
            return
        stamp = msgspec.structs.replace(self._spec.stamp(id), answered_by=answer.by)
        route, envelope = self._env.routes.of_answer(StoredEvent(answer.name, data, (), stamp))
        with suppress(RunLimitExceededError):  # which has failed the run
            seq = self._admit(route, (envelope.payload, data, envelope.copier), stamp, None)
            self._answers[id] = msgspec.structs.replace(envelope, seq=seq, time=time())
            answered = self._open.get(id)
            self._close(id)
            if answered is not None:
                answered.set()

    def _close(self, id: str) -> None:
        self._open.pop(id, None)
        if self._state.is_open:
            self._keeper.note_closed(id)

    def close(self) -> None:
        """The run has stopped. If it goes on elsewhere, its questions stay open."""
        self.waiting.close()
        if not self._state.is_leaving:
            self._keeper.note_all_closed(list(self._open))

    def _show_to_root(self, id: str, route: Route, draft: Draft, stamp: Meta) -> None:
        """A child's readers are nobody, so its question is also put in the run that the caller started."""

        async def copy_once_stored() -> None:
            if self._writer is None or await self._writer.wait(seq):
                self.root._copy(id, route, draft, stamp)

        seq = self._state.seq
        if self.root is not self and id not in self.root._copied:
            self.waiting.start(copy_once_stored, "m4trix question")

    def _copy(self, id: str, route: Route, draft: Draft, stamp: Meta) -> None:
        if self._state.is_open and id not in self._copied:
            self._copied.add(id)
            own = self._spec.stamp(id, stamp.depth, stamp.causation_id, stamp.agent_id)
            with suppress(RunLimitExceededError):  # which has failed the run
                self._admit(Route(route.spec, route.channels), draft, own, None)


def question_id(effect: Effect) -> str:
    return QUESTION_PREFIX + effect.id
