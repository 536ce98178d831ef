import itertools

import pytest
import trio

from m4trix_trio import AgentDefinitionError, AgentNetwork, Context, EventAggregator, FoldCompactionError, gather, join
from m4trix_trio.testing import FaultyStore, explore
from tests.folds.kit import notes_fold
from tests.kit import Answer, Ask, Done, Note, Start, Token, Work, network_of, on


def recording(decorator, fired):
    @decorator
    async def collector(ctx, first, second):
        fired.append((first.n, [part.n for part in second] if isinstance(second, list) else second.n))

    return collector


async def after(decorator, payloads, **options):
    """What fires when these are published into one run, and that run's outcome once it has gone idle."""
    async with network_of(recording(decorator, fired := []), **options).run() as plane:
        run = await plane.start(Start())
        for payload in payloads:
            await run.publish(payload)
    return fired, run.outcome


def test_three_rounds_of_two_branches_give_three_pairs_under_every_schedule():
    def branch(id, answer, seconds):
        @on(Work, id=id)
        async def work(ctx):
            await trio.sleep(seconds[ctx.payload.n])
            ctx.emit(answer(ctx.payload.n))

        return work

    @on(Start)
    async def planner(ctx):
        for n in range(3):
            ctx.emit(Work(n))

    async def scenario():
        collector = recording(join(Note, Answer), fired := [])
        network = network_of(planner, branch("a", Note, [0, 0, 5]), branch("b", Answer, [3, 0, 0]), collector)
        async with network.run(store=FaultyStore(latency=(0, 2))) as plane:
            await plane.start(Start(), idle_timeout=1e6)
            await trio.sleep(100)
            await plane.drain(0)
        assert fired == [(0, 0), (1, 1), (2, 2)]

    explore(scenario, schedules=30)


async def test_a_join_keeps_keys_apart_in_any_order_of_arrival(autojump_clock, store):
    for order in itertools.permutations([Note(1), Note(2), Answer(11), Answer(12)]):
        fired, _ = await after(join(Note, Answer, key=lambda payload: payload.n % 10), order, store=store)
        assert sorted(fired) == [(1, 11), (2, 12)]


async def test_a_join_can_wait_for_one_type_twice(autojump_clock):
    assert (await after(join(Note, Note), map(Note, range(5))))[0] == [(0, 1), (2, 3)]


async def test_runs_and_unheard_channels_do_not_mix_in(autojump_clock, store):
    async with network_of(recording(join(Note, Answer), fired := []), store=store).run() as plane:
        first, second = await plane.start(Note(1), context_id="chat"), await plane.start(Start(), context_id="chat")
        await second.publish(Note(2), channel="side")
        await second.publish(Answer(3))
        await first.publish(Answer(4))
    assert fired == [(1, 4)]


async def test_an_idle_timeout_names_the_parts_that_are_lacking(autojump_clock):
    _, outcome = await after(
        join(Note, Answer, key=lambda payload: payload.n), [Note(777), Note(2), Answer(2), Note(3)]
    )
    assert outcome.end.error.message.endswith('"collector" still lacks 2 of "answer".')
    _, outcome = await after(gather(Ask, Note | Work, count=lambda plan: plan.n), [Ask(3), Work()])
    assert outcome.end.error.message.endswith('"collector" still lacks 2 of "note" or "work".')


@pytest.mark.parametrize(
    ("payloads", "expected"),
    [
        ([Ask(2), Note(5), Work(6), Note(7)], [(2, [5, 6])]),
        ([Note(5), Work(6), Note(7), Ask(2), Ask(1)], [(2, [5, 6]), (1, [7])]),
        ([Ask(2), Ask(0), Ask(1), Note(5), Note(6), Note(7)], [(0, []), (2, [5, 6]), (1, [7])]),
    ],
)
async def test_gather_waits_for_as_many_parts_as_the_plan_announces(autojump_clock, store, payloads, expected):
    assert (await after(gather(Ask, Note | Work, count=lambda plan: plan.n), payloads, store=store))[0] == expected


async def test_gather_keeps_keys_apart(autojump_clock):
    decorator = gather(Ask, Note, count=lambda plan: 2, key=lambda payload: payload.n % 10)
    assert (await after(decorator, [Ask(1), Ask(2), Note(12), Note(11), Note(22)]))[0] == [(2, [12, 22])]


async def test_a_part_belongs_to_the_plan_that_triggered_it(autojump_clock):
    def worker(id, seconds):
        @on(Ask, id=id)
        async def work(ctx):
            await trio.sleep(seconds)
            ctx.emit(Note(ctx.payload.n))

        return work

    collector = recording(gather(Ask, Note, count=lambda plan: 2), fired := [])
    async with network_of(collector, worker("quick", 1), worker("slow", 5), worker("spare", 7)).run() as plane:
        await (await plane.start(Ask(1))).publish(Ask(2))
    assert fired == [(1, [1, 1]), (2, [2, 2])]


async def test_each_event_is_looked_at_once(autojump_clock):
    keyed = []
    payloads = [*map(Note, range(400)), *map(Answer, range(400))]
    fired, _ = await after(join(Note, Answer, key=lambda payload: keyed.append(None) or payload.n), payloads)
    assert (len(fired), len(keyed)) == (400, 800)


async def test_under_invoke_the_state_comes_from_the_history():
    @join(Note, Answer)
    async def adder(ctx: Context[Note | Answer, Done], note, answer):
        ctx.emit(Done(note.n + answer.n))

    assert await adder.invoke(Answer(1), history=[Note(10), Answer(2), Work(), Note(20)]) == [Done(21)]
    assert await adder.invoke(Answer(1)) == []


async def too_few(ctx, only): ...


@pytest.mark.parametrize(
    ("define", "says"),
    [
        (lambda: join(Note), "at least two"),
        (lambda: join(Note, Answer, emit=[Done]), "no option emit"),
        (lambda: join(Note, Token), "transient"),
        (lambda: join(Note, Answer)(too_few), "2 more"),
        (lambda: gather(Note, Note | Work, count=len), "both the plan and a part"),
    ],
)
def test_a_bad_join_says_what_is_wrong(define, says):
    with pytest.raises(AgentDefinitionError, match=says):
        define()


async def test_an_aggregator_emits_when_its_condition_holds(autojump_clock, store):
    fold = notes_fold()

    async def enough(ctx):
        return len(await ctx.read(fold)) == 3

    async def total(ctx):
        with pytest.raises(FoldCompactionError, match="aggregator"):
            await ctx.compact(fold, tuple)
        ctx.emit(Work(sum(await ctx.read(fold))))

    def wire(net):
        summer = EventAggregator().listens_to(Note).emits(Work).folds(fold).emit_when(enough).map_to_emit(total)
        closer = EventAggregator().listens_to(Work).emits(Done).map_to_emit(lambda ctx: Done(ctx.payload.n))
        for each in summer, closer:
            net.register_aggregator(each).subscribe("main").publish_to("main")
        net.ends_on(Done)

    network = AgentNetwork.setup(wire, store=store)
    async with network.run() as plane:
        run = await plane.start(Note(1))
        for n in 2, 3:
            await trio.sleep(1)
            await run.publish(Note(n))
    assert (run.outcome.result(Done), list(network.agent_registrations)) == (Done(6), ["total", "aggregator"])


@pytest.mark.parametrize("order", [(Ask(2), Note(5), Note(6)), (Note(5), Ask(2), Note(6))])
async def test_a_plan_may_trigger_the_next_plan_and_its_parts(autojump_clock, order):
    @on(Ask)
    async def replanner(ctx):
        for payload in order if ctx.payload.n == 0 else ():
            ctx.emit(payload)

    collector = recording(gather(Ask, Note, count=lambda plan: plan.n), fired := [])
    async with network_of(collector, replanner).run() as plane:
        await plane.start(Ask(0))
    assert fired == [(0, []), (2, [5, 6])]
