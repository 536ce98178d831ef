"""DBOS: a run is a workflow, and each of its three handlers is a step.

Its SQLite file is put in WAL mode first, as ours and LangGraph's are. That is faster than DBOS's own default.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypedDict

from dbos import DBOS, WorkflowHandleAsync

import harness
from harness import IN_FLIGHT, TEXT, TWO_DAYS, Meter
from servers import Postgres

#: The numbers of the workflows that are waiting.
WAITING: set[int] = set()


class Msg(TypedDict):
    i: int
    text: str
    flag: bool


@DBOS.step()
async def add_one(message: Msg) -> Msg:
    return Msg(i=message["i"] + 1, text=TEXT, flag=True)


@DBOS.workflow()
async def chain(message: Msg) -> Msg:
    return await add_one(await add_one(await add_one(message)))


@DBOS.workflow()
async def steps(message: Msg, count: int) -> Msg:
    for _ in range(count):
        message = await add_one(message)
    return message


@DBOS.workflow()
async def approval(message: Msg) -> int:
    WAITING.add(message["i"])
    answer: Msg = await DBOS.recv_async(timeout_seconds=TWO_DAYS)
    WAITING.remove(message["i"])
    return message["i"] + answer["i"]


@contextmanager
def launched(url: str) -> Iterator[None]:
    DBOS(config={"name": "chain", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


@contextmanager
def on_sqlite() -> Iterator[None]:
    with TemporaryDirectory() as folder:
        with closing(sqlite3.connect(path := Path(folder, "runs.db"))) as db:
            db.execute("PRAGMA journal_mode = WAL")
        with launched(f"sqlite:///{path}"):
            yield


@contextmanager
def on_postgres() -> Iterator[None]:
    with Postgres() as server, launched(server.url):
        yield


async def durable_runs(database: Callable[[], AbstractContextManager[None]], lanes: int, n: int, meter: Meter) -> None:
    async def run(i: int) -> int:
        return (await chain(Msg(i=i, text=TEXT, flag=True)))["i"]

    with database():
        await harness.time_runs(n, meter, run, lanes)
        stored = await DBOS.list_workflows_async(status="SUCCESS")
        assert (len(stored), len(await DBOS.list_workflow_steps_async(stored[-1].workflow_id))) == (n, 3)


async def sqlite_steps(n: int, meter: Meter) -> None:
    """One workflow takes n steps. Each result is committed before the next step begins."""
    with on_sqlite(), meter.time(n):
        assert (await steps(Msg(i=0, text=TEXT, flag=True), n))["i"] == n


async def start_waiting(numbers: range) -> list[WorkflowHandleAsync[int]]:
    """Return once all have come to their `recv`."""
    handles = []
    for first in range(0, len(numbers), IN_FLIGHT):
        messages = [Msg(i=i, text=TEXT, flag=True) for i in numbers[first : first + IN_FLIGHT]]
        handles += await asyncio.gather(*(DBOS.start_workflow_async(approval, each) for each in messages))
    while not WAITING.issuperset(numbers):
        await asyncio.sleep(0.01)
    return handles


async def answer(handles: list[WorkflowHandleAsync[int]], i: int) -> int:
    await DBOS.send_async(handles[i].workflow_id, Msg(i=3, text=TEXT, flag=True))
    return await handles[i].get_result()


async def waiting_runs(n: int, meter: Meter) -> None:
    """What n more waiting workflows add to n. Each stays in memory, as a task in `recv`."""
    with on_sqlite():
        handles = await start_waiting(range(n))
        with meter.memory(n):
            handles += await start_waiting(range(n, 2 * n))
        assert (len(WAITING), await answer(handles, n - 1)) == (2 * n, n + 2)
        for task in (rest := asyncio.all_tasks() - {asyncio.current_task()}):  # answering them all takes minutes
            task.cancel()
        await asyncio.wait(rest)
        WAITING.clear()


async def answer_runs(n: int, meter: Meter) -> None:
    """Each caller sends an answer, and awaits the result on its handle. The workflows are in memory already."""
    with on_postgres():
        await harness.time_runs(n, meter, partial(answer, await start_waiting(range(n))))


if __name__ == "__main__":
    harness.main(
        "dbos",
        {
            "sqlite-runs": partial(durable_runs, on_sqlite, IN_FLIGHT),
            "sqlite-one-run": partial(durable_runs, on_sqlite, 1),
            "postgres-runs": partial(durable_runs, on_postgres, IN_FLIGHT),
            "postgres-one-run": partial(durable_runs, on_postgres, 1),
            "sqlite-steps": sqlite_steps,
            "waiting-runs": waiting_runs,
            "answer-runs": answer_runs,
        },
    )
