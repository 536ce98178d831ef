import pytest
import trio

from m4trix_trio import ArgumentError
from m4trix_trio.stores import StoreKey
from m4trix_trio.testing import FaultyStore, InjectedFault, run_store_contract
from m4trix_trio.testing.contract import new_event

KEY = StoreKey.of("context")


def test_with_no_faults_it_keeps_the_contract():
    run_store_contract(FaultyStore)


@pytest.mark.parametrize(("fault", "written"), [("failure_rate", 0), ("lost_ack_rate", 1)])
async def test_a_failure_writes_nothing_and_a_lost_acknowledgement_writes(autojump_clock, fault, written):
    store = FaultyStore(latency=2, **{fault: 1})
    with pytest.raises(InjectedFault):
        await store.append(KEY, [new_event()])
    assert (trio.current_time(), store.faults, len(await store.read_run(KEY, "run"))) == (2, 1, written)
    store.read_failure_rate = 1
    with pytest.raises(InjectedFault):
        await store.read_context(KEY)


async def test_a_seed_repeats_its_latencies(autojump_clock):
    async def latency(seed):
        began = trio.current_time()
        await FaultyStore(latency=(1, 2), seed=seed).list_contexts()
        return round(trio.current_time() - began, 6)

    assert 1 <= await latency(1) == await latency(1) != await latency(2) <= 2


@pytest.mark.parametrize("options", [{"failure_rate": 2}, {"latency": -1}, {"latency": (1, 2, 3)}])
def test_its_options_are_checked(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        FaultyStore(**options)
