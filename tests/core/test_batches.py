import pytest
import trio

from m4trix_trio.core.batches import MAX_BATCH, Batched


class Doubler:
    def __init__(self, failures=0):
        self.calls, self.results, self.failures = [], {}, failures
        self.batched = Batched(self.double_all)

    async def double_all(self, numbers):
        self.calls.append(list(numbers))
        await trio.sleep(1)
        if len(self.calls) <= self.failures:
            raise ConnectionError
        return [2 * each for each in numbers]

    async def ask(self, number, at=0.5, patience=100):
        await trio.sleep(at)
        with trio.move_on_after(patience):
            self.results[number] = await self.batched(number)


async def test_all_who_ask_during_a_call_share_the_next_ones(autojump_clock):
    doubler, count = Doubler(), MAX_BATCH + 10
    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(doubler.ask, number, 0.5 if number else 0)
    assert [len(call) for call in doubler.calls] == [1, MAX_BATCH, 9]
    assert doubler.results == {number: 2 * number for number in range(count)}


async def test_the_next_in_line_calls_again_when_the_caller_is_cancelled(autojump_clock):
    doubler = Doubler()
    async with trio.open_nursery() as nursery:
        for arguments in (0, 0), (1, 0.1, 1.4), (2, 0.2), (3, 0.3, 0.1):
            nursery.start_soon(doubler.ask, *arguments)
    assert (doubler.calls, doubler.results) == ([[0], [1, 2], [2]], {0: 0, 2: 4})


async def test_a_failure_is_raised_only_in_the_task_that_called(autojump_clock):
    doubler = Doubler(failures=1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(doubler.ask, 1)
        with pytest.raises(ConnectionError):
            await doubler.batched(0)
    assert doubler.results == {1: 2}
