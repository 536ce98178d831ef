"""A worker that reports what it does. A plane with no hooks uses the plain one, and pays nothing."""

from typing import Any

from ..agents.agent import Logic
from ..agents.context import Context
from ..core.envelope import Envelope
from .worker import Worker


class ObservedWorker(Worker):
    __slots__ = ()

    def hand(self, envelope: Envelope[Any]) -> None:
        super().hand(envelope)
        self._report_depth()

    def queue_durable(self, envelope: Envelope[Any]) -> None:
        super().queue_durable(envelope)
        self._report_depth()

    def queue_transient(self, envelope: Envelope[Any]) -> bool:
        if (dropped := super().queue_transient(envelope)) and self.trace:
            self.trace.measure("m4trix.mailbox.dropped", 1, agent=self.agent.id)
        self._report_depth()
        return dropped

    @property
    def logic(self) -> Logic:
        return self._invoke

    async def _invoke(self, context: Context[Any, Any, Any]) -> None:
        assert self.trace is not None
        with self.trace.invocation(self.agent.id, context.trigger) as invocation:
            failure = self.run.error
            await self.agent.logic(context)
            # Neither a caught invalid emit nor ctx.fail raises, yet each is this invocation's error.
            ending = self.run.rules.ending
            failed_it = failure is None and ending and getattr(ending.payload, "agent_id", None) == self.agent.id
            invocation.error = self._invalid_emit or (self.run.error if failed_it else None)

    def _report_depth(self) -> None:
        if self.trace:
            self.trace.measure("m4trix.mailbox.depth", self.queued, agent=self.agent.id)
