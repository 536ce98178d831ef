"""A model's limits on requests, on a virtual clock."""

import pytest
import trio

from m4trix_trio.assistant import throttle
from m4trix_trio.assistant.throttle import Throttle


@pytest.fixture(autouse=True)
def virtual_time(monkeypatch):
    monkeypatch.setattr(throttle, "monotonic", trio.current_time)


async def starts_of(limits, patiences, *, takes=0):
    """Each task gives up after its patience. Those that did not are listed by number, with when they started."""
    starts = {}

    async def request(number, patience):
        with trio.move_on_after(patience):
            async with limits.request():
                starts[number] = trio.current_time()
                await trio.sleep(takes)

    async with trio.open_nursery() as nursery:
        for each in enumerate(patiences):
            nursery.start_soon(request, *each)
            await trio.testing.wait_all_tasks_blocked()
    return starts


async def test_requests_beyond_the_concurrency_wait_in_order(autojump_clock):
    assert await starts_of(Throttle(2, None), [99] * 5, takes=10) == {0: 0, 1: 0, 2: 10, 3: 10, 4: 20}


async def test_requests_are_spaced_evenly_and_one_that_gives_up_uses_none_of_the_rate(autojump_clock):
    assert await starts_of(Throttle(None, 6), [99, 5, 5, 99, 99]) == {0: 0, 3: 10, 4: 20}


async def test_holding_back_puts_off_a_request_that_already_waits(autojump_clock):
    limits = Throttle(None, 6)

    async def refuse():
        await trio.sleep(5)
        limits.hold_back(30)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(refuse)
        assert await starts_of(limits, [99] * 3) == {0: 0, 1: 35, 2: 45}


async def test_a_slot_granted_to_a_task_that_is_being_cancelled_goes_to_the_next(autojump_clock):
    limits = Throttle(1, None)

    async def wait():
        async with limits.request():
            pytest.fail("It was cancelled.")

    async with trio.open_nursery() as nursery, limits.request():
        nursery.start_soon(wait)
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    assert await starts_of(limits, [99, 99], takes=1) == {0: 0, 1: 1}
