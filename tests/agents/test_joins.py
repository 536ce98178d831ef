import itertools
import re

import msgspec
import pytest
import trio

from m4trix_trio import (
    AgentDefinitionError,
    AgentNetwork,
    Context,
    EventAggregator,
    FoldCompactionError,
    agent,
    event,
    gather,
    join,
)
from m4trix_trio.testing import FaultyStore, explore
from tests.folds.kit import notes_fold
from tests.kit import Answer, Ask, Bag, Done, Note, Start, Token, WaitingStore, Work, network_of, on, stored
from tests.recovery.kit import Process, new_disk


@event("review")
class Review(msgspec.Struct, frozen=True):
    n: int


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
        ([Ask(2), Ask(0), Note(5), Note(6), Ask(1), Note(7)], [(0, []), (2, [5, 6]), (1, [7])]),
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


async def test_one_invocation_may_emit_each_plan_followed_by_its_parts(autojump_clock):
    emitter = source(Ask(1), Note(5), Ask(2), Note(6), Note(7))
    assert (await played(gather(Ask, Note, count=lambda plan: plan.n), emitter))[0] == [(1, [5]), (2, [6, 7])]


def relay(trigger, *results, skips=(), id=None):
    """Emit each result with the trigger's number, unless that is among `skips`."""

    @on(trigger, id=id or f"{trigger.__name__} to {results[0].__name__}")
    async def step(ctx):
        await trio.sleep(0.01)
        for result in () if ctx.payload.n in skips else results:
            ctx.emit(result(ctx.payload.n))

    return step


def source(*payloads):
    @on(Start)
    async def emit_all(ctx):
        for payload in payloads:
            ctx.emit(payload)

    return emit_all


async def played(decorator, *agents, **options):
    async with network_of(recording(decorator, fired := []), *agents, **options).run() as plane:
        run = await plane.start(Start())
    return fired, run.outcome


async def test_a_branch_that_skips_a_round_shifts_no_later_pair(autojump_clock):
    agents = source(*map(Work, range(4))), relay(Work, Note), relay(Work, Ask), relay(Ask, Answer, skips=[1])
    assert (await played(join(Note, Answer), *agents))[0] == [(0, 0), (2, 2), (3, 3)]


async def test_one_type_twice_is_paired_by_round(autojump_clock):
    agents = source(*map(Work, range(3))), relay(Work, Note), relay(Work, Note, skips=[0], id="other")
    assert (await played(join(Note, Note), *agents))[0] == [(1, 1), (2, 2)]


@pytest.mark.parametrize("gathers", [False, True])
async def test_two_branches_that_each_loop_are_not_paired_by_order(autojump_clock, gathers):
    def loop(turn, part, seconds, skips=()):
        @on(turn, id=part.__name__)
        async def step(ctx):
            await trio.sleep(seconds)
            if (n := ctx.payload.n) not in skips:
                ctx.emit(part(n))
            if n < 3:
                ctx.emit(turn(n + 1))

        return step

    agents = source(Work(1), Ask(1)), loop(Work, Note, 2), loop(Ask, Answer, 1.4, skips=[2])
    fired, outcome = await played(gather(Note, Answer, count=lambda _: 1) if gathers else join(Note, Answer), *agents)
    assert (fired, "key=" in str(outcome.error)) == ([(1, [1] if gathers else 1)], True)


async def test_of_two_agents_that_answer_one_cause_the_first_is_used(autojump_clock):
    agents = relay(Start, Note), relay(Start, Note, id="spare"), relay(Start, Ask), relay(Ask, Answer)
    assert (await played(join(Note, Answer), *agents))[0] == [(0, 0)]


async def test_rounds_may_begin_with_events_of_different_types(autojump_clock):
    def branch(trigger, result, seconds):
        @agent(listens_to=[trigger], emits=[result], id=f"{trigger.__name__} to {result.__name__}")
        async def step(ctx):
            await trio.sleep(seconds)
            ctx.emit(result(ctx.payload.n))

        return step

    agents = branch(Work, Note, 1), branch(Ask, Answer, 2), branch(Ask, Note, 3), branch(Work, Answer, 4)
    assert (await played(join(Note, Answer), source(Work(1), Ask(2)), *agents))[0] == [(2, 2), (1, 1)]


async def test_two_joins_of_the_same_branches_stay_in_one_round(autojump_clock):
    def inner(first, second, result):
        @join(first, second, emits=[result], id=result.__name__)
        async def both(ctx, one, other):
            ctx.emit(result(one.n))

        return both

    @agent(listens_to=[Work], emits=[Bag])
    async def review_work(ctx):
        ctx.emit(Bag(ctx.payload.n))

    @agent(listens_to=[Ask], emits=[Review])
    async def review_ask(ctx):
        ctx.emit(Review(ctx.payload.n))

    agents = source(Work(1), Ask(1)), review_work, review_ask, inner(Work, Review, Note), inner(Ask, Bag, Answer)
    assert (await played(join(Note, Answer), *agents))[0] == [(1, 1)]


async def test_one_round_may_pass_through_a_transient_event(autojump_clock):
    agents = relay(Start, Token), relay(Token, Note), relay(Start, Answer)
    assert (await played(join(Note, Answer), *agents))[0] == [(0, 0)]


@pytest.mark.parametrize(
    ("decorator", "agents"),
    [
        (join(Note, Answer), [source(Work(1), Work(2), Ask(1), Ask(2)), relay(Work, Note), relay(Ask, Answer)]),
        (join(Note, Answer), [source(Work(1), Work(2)), relay(Work, Token, Answer), relay(Token, Note)]),
        (join(Note, Answer), [source(Note(1), Note(2), Answer(2))]),
        (join(Note, Answer), [source(Note(1), Note(2)), relay(Start, Ask), relay(Ask, Answer)]),
        (gather(Ask, Note, count=lambda _: 1), [source(Ask(1), Ask(2), Note(2))]),
        (gather(Ask, Note, count=lambda _: 1), [source(Ask(1), Work(1), Ask(2), Work(2)), relay(Work, Note)]),
    ],
)
async def test_a_round_that_cannot_be_known_asks_for_a_key(autojump_clock, decorator, agents):
    fired, outcome = await played(decorator, *agents)
    assert (fired, outcome.kind, "key=" in str(outcome.error)) == ([], "agent-error", True)


@pytest.mark.parametrize(
    ("decorator", "agents"),
    [
        (join(Note, Answer), [source(Note(1), Answer(2), Note(2))]),
        (join(Note, Answer), [source(Answer(2), Note(1), Note(2))]),
        (join(Note, Answer), [source(Answer(0)), relay(Start, Note, Note)]),
        (gather(Ask, Note, count=lambda _: 1), [source(Note(0)), relay(Start, Ask, Ask)]),
    ],
)
async def test_no_set_fires_with_the_first_part_of_a_series_that_was_emitted_at_once(
    autojump_clock, store, decorator, agents
):
    fired, outcome = await played(decorator, *agents, store=store)
    assert (fired, outcome.kind) == ([], "agent-error")
    assert re.search("emitted several .* key=", str(outcome.error))


@pytest.mark.parametrize("decorator", [join(Note, Answer), gather(Note, Answer, count=lambda _: 1)])
async def test_a_series_that_shows_only_after_its_first_set_fails_the_run_then(autojump_clock, decorator):
    @on(Start)
    async def slow(ctx):
        ctx.emit(Note(1))
        await trio.sleep(1)
        ctx.emit(Note(2))

    fired, outcome = await played(decorator, slow, source(Answer(2)))
    assert (len(fired), outcome.kind) == (1, "agent-error")
    assert '"slow" emitted several "note"' in str(outcome.error)


async def test_a_part_from_outside_is_not_given_to_one_of_several_open_sets(autojump_clock):
    fired, outcome = await after(join(Note, Answer), [Note(1), Note(2), Answer(2)])
    assert (fired, outcome.kind, "key=" in str(outcome.error)) == ([], "agent-error", True)


async def test_a_reply_from_outside_is_of_the_round_of_its_request(autojump_clock):
    def asker(n):
        @on(Work, id=f"asker {n}")
        async def ask(ctx):
            if ctx.payload.n == n:
                ctx.emit(Note(n))
                await ctx.emit_and_await(Ask(n), Answer)

        return ask

    network = network_of(source(Work(1), Work(2)), asker(1), asker(2), recording(join(Note, Answer), fired := []))
    async with network.run() as plane:
        run = await plane.start(Start())
        await trio.sleep(1)
        asked = {each.payload["n"]: each.meta for each in await stored(plane, run) if each.name == "ask"}
        for n in 2, 1:
            await run.publish(Answer(n), correlation_id=asked[n].correlation_id)
    assert fired == [(2, 2), (1, 1)]


@pytest.mark.parametrize("gathers", [False, True])
async def test_each_turn_of_a_loop_is_a_round(autojump_clock, store, gathers):
    fired = []

    @(gather(Note, Answer, count=lambda _: 1, emits=[Work, Ask]) if gathers else join(Note, Answer, emits=[Work, Ask]))
    async def again(ctx, note, answer):
        fired.append((note.n, (answer[0] if gathers else answer).n))
        for each in (Work, Ask) if note.n < 3 else ():
            ctx.emit(each(note.n + 1))

    agents = relay(Start, Work, Ask), relay(Work, Note), relay(Ask, Answer), relay(Ask, Answer, id="spare"), again
    async with network_of(*agents, store=store).run() as plane:
        await plane.start(Start())
    assert fired == [(n, n) for n in range(4)]


async def test_a_key_that_raised_before_a_deploy_does_not_raise_again(autojump_clock):
    collector = recording(join(Note, Answer, key=lambda payload: 6 // payload.n), fired := [])

    @on(Start)
    async def slow(ctx):
        ctx.emit(Note(0))
        ctx.emit(Note(1))
        await trio.sleep(5)
        ctx.emit(Answer(1))

    network = network_of(slow, collector, name="deployed", on_agent_error="continue")
    with new_disk() as disk:
        for first in True, False:
            async with Process(disk).running(network) as plane:
                if first:
                    await plane.start(Start())
                await trio.sleep(1 if first else 20)
                await plane.drain(0)
    assert fired == [(1, 1)]


@pytest.mark.parametrize("beside", [False, True])
async def test_a_branch_may_fan_out_and_be_gathered_before_a_join(autojump_clock, beside):
    @gather(Ask, Bag, count=lambda _: 2, emits=[Note])
    async def inner(ctx, plan, parts):
        ctx.emit(Note(plan.n))

    fan_out = [relay(Work, Ask, Bag, Bag)] if beside else [relay(Work, Ask), relay(Ask, Bag, Bag)]
    agents = source(*map(Work, range(3))), *fan_out, inner, relay(Work, Answer, skips=[1])
    assert (await played(join(Note, Answer), *agents))[0] == [(0, 0), (2, 2)]


async def test_gathered_branches_of_several_rounds_with_one_cause_ask_for_a_key(autojump_clock):
    @gather(Ask, Bag, count=lambda _: 2, emits=[Note])
    async def inner(ctx, plan, parts):
        ctx.emit(Note(plan.n))

    agents = source(Ask(1), Ask(2), Answer(2)), relay(Ask, Bag, Bag), inner
    fired, outcome = await played(join(Note, Answer), *agents)
    assert (fired, "key=" in str(outcome.error)) == ([], True)


async def test_the_parts_of_one_plan_may_pass_through_transient_events(autojump_clock):
    agents = source(Ask(2)), relay(Ask, Token, Token), relay(Token, Note)
    assert (await played(gather(Ask, Note, count=lambda plan: plan.n), *agents))[0] == [(2, [2, 2])]


async def test_a_join_reads_each_event_of_history_at_most_twice(autojump_clock):
    read = []

    class Counting(WaitingStore):
        async def read_run(self, key, run_id):
            read.extend(events := await super().read_run(key, run_id))
            return events

        async def read_context(self, key, **options):
            read.extend((page := await super().read_context(key, **options)).events)
            return page

    agents = source(*map(Work, range(100))), relay(Work, Ask), relay(Ask, Note), relay(Work, Answer)
    async with network_of(recording(join(Note, Answer), fired := []), *agents, store=Counting()).run() as plane:
        await plane.start(Start())
    assert (len(fired), len(read) <= 2 * 401) == (100, True)
