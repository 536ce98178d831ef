"""A join with no key, whose branches are both begun by one agent.

The wiring shows no event with a listener for each branch, so only the names on the branches tell the rounds apart.
"""

import msgspec
import trio
from hypothesis import given
from hypothesis import strategies as st

from m4trix_trio import agent, event, join
from m4trix_trio.testing import explore
from tests.kit import Start, network_of

from .budget import cases

Doc, AskLeft, AskRight, Left, Right = (
    event(name)(msgspec.defstruct(name, [("round", int)], frozen=True))
    for name in ("doc", "ask-left", "ask-right", "left", "right")
)
#: How long a branch takes in one round, or None if it skips that round.
FATES = st.sampled_from([0, 1, 3, None])


@cases(1 / 20)
@given(st.lists(st.tuples(FATES, FATES), min_size=2, max_size=5), st.integers(0, 1000))
def test_branches_that_one_agent_begins_are_joined_only_within_their_round(rounds, seed):
    fired = []

    @agent(listens_to=Start, emits=Doc)
    async def begin(ctx):
        for number in range(len(rounds)):
            ctx.emit(Doc(number))

    @agent(listens_to=Doc, emits=[AskLeft, AskRight])
    async def ask_both(ctx):
        ctx.emit(AskLeft(ctx.payload.round))
        ctx.emit(AskRight(ctx.payload.round))

    def branch(side, question, answer):
        @agent(id=f"branch {side}", listens_to=question, emits=answer)
        async def reply(ctx):
            if (seconds := rounds[ctx.payload.round][side]) is not None:
                await trio.sleep(seconds)
                ctx.emit(answer(ctx.payload.round))

        return reply

    @join(Left, Right)
    async def collect(ctx, left, right):
        fired.append((left.round, right.round))

    async def play():
        network = network_of(begin, ask_both, branch(0, AskLeft, Left), branch(1, AskRight, Right), collect)
        async with network.run() as plane:
            run = await plane.start(Start())
            await trio.sleep(20)
            assert run.outcome is None, run.outcome.error
            run.cancel()
        assert fired == [(number, number) for number, fates in enumerate(rounds) if None not in fates]

    explore(play, seed=seed)
