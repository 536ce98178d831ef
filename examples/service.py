"""A FastAPI service whose agent queries PostgreSQL through asyncpg.

    pip install fastapi asyncpg
    DATABASE_URL=postgresql://... uvicorn examples.service:app --http h11

    curl -N 127.0.0.1:8000/tables/ -d '{"schema": "pg_catalog"}'     streams each table as it is measured
    curl 127.0.0.1:8000/summary/pg_catalog                           waits for the run, and gives its result

`m4trix serve examples.service:app --db ...` serves the same app, with history in a database.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import asyncpg
from fastapi import FastAPI
from pydantic import BaseModel, Field

from m4trix_trio import AgentNetwork, Context, NetworkSetup, agent, aio, event, proxy
from m4trix_trio.http import expose


@event("survey")
class Survey(BaseModel):
    schema_name: str = Field(alias="schema", max_length=63, pattern=r"^[^\x00]*$")


@event("table", transient=True)
class Table(BaseModel):
    name: str
    size: int


@event("summary")
class Summary(BaseModel):
    tables: int
    size: int


TABLES = """
    SELECT c.oid, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1 AND c.relkind = 'r' ORDER BY c.relname
"""


@agent
async def surveyor(ctx: Context[Survey, Table | Summary]) -> None:
    pool, total = ctx.resource(asyncpg.Pool), 0
    tables = await aio.call(pool.fetch, TABLES, ctx.payload.schema_name)
    for oid, name in tables:
        size = await aio.call(pool.fetchval, "SELECT coalesce(pg_total_relation_size($1::oid), 0)", oid)
        ctx.emit(Table(name=name, size=size))
        total += size
    ctx.emit(Summary(tables=len(tables), size=total))


def wire(net: NetworkSetup) -> None:
    client = net.create_channel("client").proxy(proxy.sse())
    net.register_agent(surveyor).subscribe(net.main_channel).publish_to(client)
    net.ends_on(Summary)


tables = expose(AgentNetwork.setup(wire, name="tables"), channel="client", trigger_events=[Survey])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with asyncpg.create_pool(os.environ["DATABASE_URL"]) as pool, tables.open(resources=[pool]):
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/tables", tables)


@app.get("/summary/{schema}")
async def summary(schema: str) -> Summary:
    plane: aio.Plane = tables.plane
    return (await plane.execute(Survey(schema=schema))).result(Summary)
