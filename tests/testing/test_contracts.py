"""The contract suites notice a broken implementation."""

from contextlib import asynccontextmanager

import attrs
import pytest

from m4trix_trio.stores import MemoryStore
from m4trix_trio.testing import run_store_contract, run_transport_contract
from m4trix_trio.transports import MemoryTransport


class NeverResets(MemoryStore):
    async def read_context(self, key, **options):
        return attrs.evolve(await super().read_context(key, **options), reset=False)


class IgnoresConditions(MemoryStore):
    async def append(self, key, events, **conditions):
        return await super().append(key, events)


class IgnoresNames(MemoryStore):
    async def read_context(self, key, *, names=None, **options):
        return await super().read_context(key, **options)


class ForgetsSummaries(MemoryStore):
    def note_run(self, key, run_id, summary):
        pass


class ForksVerbatim(MemoryStore):
    async def fork_context(self, key, before=None):
        fork = key._replace(context_id=f"{key.context_id} again")
        for event in (await self.read_context(key)).events:
            await self.append(fork, [event])
        return fork


@pytest.mark.parametrize(
    ("broken", "case"),
    [
        (NeverResets, "a_foreign_cursor"),
        (IgnoresConditions, "a_stale_head"),
        (IgnoresNames, "names_filter"),
        (ForgetsSummaries, "a_runs_summary"),
        (ForksVerbatim, "a_checkpoint_in_a_fork"),
    ],
)
def test_the_store_contract_names_the_broken_case(broken, case):
    with pytest.raises(AssertionError, match=case):
        run_store_contract(broken)


def test_the_transport_contract_notices_repeats():
    class Stutters(MemoryTransport):
        def publish(self, message):
            super().publish(message)
            super().publish(message)

    @asynccontextmanager
    async def opened():
        yield Stutters()

    with pytest.raises(AssertionError, match="once_and_in_order"):
        run_transport_contract(opened)
