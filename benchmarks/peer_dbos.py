"""DBOS: a run is a workflow, and each of its three handlers is a step.

Its SQLite file is put in WAL mode first, as ours and LangGraph's are. That is faster than DBOS's own default.
"""

import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypedDict

from dbos import DBOS

import harness
from harness import IN_FLIGHT, TEXT, Meter
from servers import Postgres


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


async def durable_runs(n: int, meter: Meter, url: str, in_flight: int) -> None:
    async def run(i: int) -> int:
        return (await chain(Msg(i=i, text=TEXT, flag=True)))["i"]

    DBOS(config={"name": "chain", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    try:
        await harness.time_runs(n, meter, run, in_flight)
        stored = await DBOS.list_workflows_async(status="SUCCESS")
        assert (len(stored), len(await DBOS.list_workflow_steps_async(stored[-1].workflow_id))) == (n, 3)
    finally:
        DBOS.destroy()


async def sqlite_runs(n: int, meter: Meter, in_flight: int = IN_FLIGHT) -> None:
    with TemporaryDirectory() as folder:
        with closing(sqlite3.connect(path := Path(folder, "runs.db"))) as db:
            db.execute("PRAGMA journal_mode = WAL")
        await durable_runs(n, meter, f"sqlite:///{path}", in_flight)


async def postgres_runs(n: int, meter: Meter, in_flight: int = IN_FLIGHT) -> None:
    with Postgres() as server:
        await durable_runs(n, meter, server.url, in_flight)


if __name__ == "__main__":
    harness.main(
        "dbos",
        {
            "sqlite-runs": sqlite_runs,
            "sqlite-one-run": partial(sqlite_runs, in_flight=1),
            "postgres-runs": postgres_runs,
            "postgres-one-run": partial(postgres_runs, in_flight=1),
        },
    )
