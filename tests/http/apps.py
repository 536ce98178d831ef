"""One network, hosted in each way that `test_servers.py` serves."""

import asyncio
import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Mount

from m4trix_trio import aio
from m4trix_trio.http import expose
from m4trix_trio.stores import open_sqlite_store
from tests.kit import Answer, Start, Work

from .kit import by_header, performing

network = performing(name="apps")


def exposed(**options):
    options = {"trigger_events": [Start, Work], "inbound_events": [Answer], "auth": by_header} | options
    return expose(network, channel="client", **options)


def mounted(inner, lifespan=None):
    app = FastAPI(lifespan=lifespan)

    @app.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = "yes"
        return response

    @app.get("/greeting")
    async def greeting(request: Request):
        return request.state.greeting

    app.mount("/agents", inner)
    return app


alone = exposed()


@asynccontextmanager
async def opening(app):
    own_store = {"store": open_sqlite_store(path)} if (path := os.environ.get("APP_DB")) else {}
    async with alone.open(**own_store):
        yield {"greeting": "hello"}
    print("The lifespan has ended.", flush=True)


@asynccontextmanager
async def with_own_plane(app):
    async with aio.open(network) as app.state.plane:
        yield
        await app.state.plane.drain(0)
    print("The lifespan has ended.", flush=True)


@asynccontextmanager
async def failing(app):
    raise OSError("The lifespan has failed.")
    yield


@asynccontextmanager
async def dawdling(app):
    yield
    await asyncio.sleep(60)


in_fastapi = mounted(alone, opening)
given_a_plane = mounted(exposed(plane=lambda: given_a_plane.state.plane), with_own_plane)
unopened = CORSMiddleware(Starlette(routes=[Mount("/", routes=[Mount("/agents", alone)])]))
broken = mounted(alone, failing)
slow = mounted(alone, dawdling)
empty = FastAPI()
