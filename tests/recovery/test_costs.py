"""What steps and questions cost the store, counted in commits and in rows read."""

import msgspec
import pytest
import trio

from m4trix_trio import AgentNetwork, agent, event
from m4trix_trio.stores import open_postgres_store
from m4trix_trio.stores.questions import QuestionFilter
from m4trix_trio.stores.sql.questions import open_questions
from m4trix_trio.stores.sql.writes import Append
from tests.recovery.kit import Process, new_disk
from tests.stores.test_postgres import sql

COPIES = 2000


@event("costs.request")
class Request(msgspec.Struct):
    steps: int = 0


@event("costs.approval")
class Approval(msgspec.Struct):
    pass


async def nothing() -> None:
    pass


@agent(listens_to=Request, emits=[Request])
async def asker(ctx):
    for _ in range(ctx.payload.steps):
        await ctx.step("nothing", nothing)
    await ctx.ask(Request(), Approval, of="manager").wait(1000)
    ctx.complete()


def wire(net):
    net.register_agent(asker).subscribe("main").publish_to(net.create_channel("asked"))


NETWORK = AgentNetwork.setup(wire, name="test", ignore_warnings=["unconsumed-event"])


@pytest.mark.parametrize("steps", [0, 5])
async def test_the_start_each_step_and_the_question_with_its_wait_take_one_commit_each(autojump_clock, steps):
    commits = []
    with new_disk() as disk:
        process = Process(disk, on_commit=lambda work, _: commits.append(type(work)))
        async with process.running(NETWORK, unload_after=0) as plane:
            await plane.start(Request(steps))
            await trio.sleep(5)
            assert [each.status async for each in plane.runs()] == ["waiting"]
    assert commits.count(Append) == 2 + steps


@pytest.mark.parametrize("is_analysed_when_full", [False, True])
async def test_no_listing_of_questions_passes_over_those_of_others(dsn, is_analysed_when_full):
    def list_and_count(db):
        found = [
            len(open_questions(db, QuestionFilter("test", context_id, namespace, roles), None, 5))
            for context_id in (None, "mine")
            for namespace, roles in ((None, ()), ("", ["manager"]), ("", ["clerk"]))
        ]
        indexes = "FROM pg_index WHERE indrelid = 'questions'::regclass"
        return found, db.execute(f"SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid))::bigint {indexes}")[0][0]

    async with open_postgres_store(dsn) as store:
        sql(dsn, "ANALYZE")
        async with NETWORK.run(store=store, recover=True) as plane:
            await plane.start(Request(), context_id="mine")
        sql(
            dsn,
            "INSERT INTO m4trix.questions SELECT id || n::text::bytea, n::text::bytea, network, namespace,"
            " n::text::bytea, run_id, role, body, expects, asked - n, state"
            f" FROM m4trix.questions, generate_series(1, {COPIES}) AS n",
        )
        if is_analysed_when_full:
            sql(dsn, "ANALYZE")
        found, rows_read = await store._threads.write(list_and_count)
    assert found == [5, 5, 0, 1, 1, 0]
    assert 0 < rows_read < COPIES / 10
