"""Pykka, an actor library and no agent framework. Each actor is a thread with an unbounded queue."""

import pykka

import harness
from harness import TEXT, Meter, Tally


class Counter(pykka.ThreadingActor):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def on_receive(self, message: tuple[int, str, bool]) -> None:
        self.tally.see(message[0])


async def mailbox(n: int, meter: Meter) -> None:
    """The main thread sends. An actor stops only once it has handled all that came before."""
    counter = Counter.start(tally := Tally())
    with meter.time(n):
        for i in range(n):
            counter.tell((i, TEXT, True))
        counter.stop(block=True)
    assert tally.count == n


if __name__ == "__main__":
    harness.main("pykka", {"mailbox": mailbox})
