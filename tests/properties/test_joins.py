"""Joins and gathers with no key, over branches that skip, fail and overtake, with and without a deploy.

Each payload carries the label of its round, which the join never looks at. The oracle needs only the script.
"""

import logging

import msgspec
import trio
from hypothesis import given
from hypothesis import strategies as st

from m4trix_trio import agent, event, gather, join
from m4trix_trio.testing import explore
from tests.kit import Start, WaitingStore, network_of
from tests.recovery.kit import Process, new_disk

from .budget import cases

NAMES = ["batch", "doc", *(f"{side}{hop}" for side in "abc" for hop in range(3))]
TYPES = {name: event(name)(msgspec.defstruct(name, [("round", int)], frozen=True)) for name in NAMES}
QUIET = logging.getLogger("join property")
QUIET.disabled = True

#: What a branch does in one round: how it ends, and how long its first hop takes.
FATES = st.tuples(st.sampled_from(["emit", "emit", "emit", "skip", "fail"]), st.sampled_from([0, 1, 3]))


@st.composite
def scenarios(draw):
    hops = draw(st.lists(st.integers(1, 3), min_size=2, max_size=3))
    rounds = draw(st.lists(st.tuples(*[FATES] * len(hops)), min_size=2, max_size=5))
    source = draw(st.sampled_from(["flat", "nested", "chained"]))
    return hops, rounds, source, draw(st.sampled_from(["join", "gather", "gather beside"]))


def build(hops, rounds, source, kind, fired):
    def step(id, trigger, results, logic):
        return agent(id=id, listens_to=[trigger], emits=[TYPES[name] for name in results])(logic)

    async def begin(ctx):
        numbers = {"flat": range(len(rounds)), "nested": range(0, len(rounds), 2), "chained": [0]}[source]
        for n in numbers:
            ctx.emit(TYPES["batch" if source == "nested" else "doc"](n))

    async def split(ctx):
        for n in range(len(rounds))[ctx.payload.round :][:2]:
            ctx.emit(TYPES["doc"](n))

    async def next_doc(ctx):
        if source == "chained" and ctx.payload.round + 1 < len(rounds):
            ctx.emit(TYPES["doc"](ctx.payload.round + 1))

    def hop_of(side, hop, lane):
        """Each branch has an agent for even rounds and one for odd rounds, so rounds overtake within it too."""
        name = f"{'abc'[side]}{hop}"

        async def logic(ctx):
            fate, seconds = rounds[ctx.payload.round][side]
            if ctx.payload.round % 2 == lane:
                await trio.sleep(0 if hop else seconds)
                if fate == "emit" or hop < hops[side] - 1:
                    ctx.emit(TYPES[name](ctx.payload.round))
                elif fate == "fail":
                    raise ValueError

        return step(f"{name} {lane}", TYPES[f"{name[0]}{hop - 1}" if hop else "doc"], [name], logic)

    async def collect(ctx, *arguments):
        parts = arguments if kind == "join" else [arguments[0], *arguments[1]]
        fired[ctx.trigger.event_id] = [part.round for part in parts]

    ends = [TYPES[f"{'abc'[side]}{length - 1}"] for side, length in enumerate(hops)]
    plan, parts = (TYPES["doc"], ends) if kind == "gather" else (ends[0], ends[1:])
    any_part = parts[0] | parts[-1] | parts[len(parts) // 2]
    collector = join(*ends) if kind == "join" else gather(plan, any_part, count=lambda _: len(parts))
    return network_of(
        step("begin", Start, ["batch", "doc"], begin),
        step("split", TYPES["batch"], ["doc"], split),
        step("next", TYPES["doc"], ["doc"], next_doc),
        *(hop_of(side, hop, lane) for side, length in enumerate(hops) for hop in range(length) for lane in (0, 1)),
        collector(collect),
        name="rounds",
        on_agent_error="continue",
        logger=QUIET,
    )


@cases(1 / 10)
@given(scenarios(), st.sampled_from([0.5, 1.5, 3.5, 25]), st.integers(0, 1000))
def test_exactly_the_rounds_whose_branches_all_emit_fire(scenario, deploy_at, seed):
    hops, rounds, _, kind = scenario
    size = len(hops) + (kind == "gather")
    expected = [[n] * size for n, fates in enumerate(rounds) if all(fate == "emit" for fate, _ in fates)]

    async def play():
        network = build(*scenario, fired := {})
        with new_disk() as disk:
            for first in True, False:
                async with Process(disk).running(network) as plane:
                    if first:
                        await plane.start(Start())
                    await trio.sleep(deploy_at if first else 25)
                    await plane.drain(0)
        assert sorted(fired.values()) == expected

    explore(play, seed=seed, max_steps=10**7)


@cases(1 / 20)
@given(st.lists(st.sampled_from(["a0", "b0"]), min_size=2, max_size=6), st.booleans(), st.integers(0, 1000))
def test_parts_emitted_at_once_are_joined_only_if_there_is_one_of_each(names, store_waits, seed):
    fired = []

    @agent(listens_to=[Start], emits=[TYPES["a0"], TYPES["b0"]])
    async def emit_all(ctx):
        for number, name in enumerate(names):
            ctx.emit(TYPES[name](number))

    @join(TYPES["a0"], TYPES["b0"])
    async def collect(ctx, left, right):
        fired.append({left.round, right.round})

    async def play():
        network = network_of(emit_all, collect, store=WaitingStore() if store_waits else None, logger=QUIET)
        async with network.run() as plane:
            run = await plane.start(Start())
        assert fired == ([{0, 1}] if sorted(names) == ["a0", "b0"] else [])
        assert (run.outcome.kind == "agent-error") == (len(set(names)) == 2 < len(names))

    explore(play, seed=seed)
