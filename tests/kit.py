"""Events, stores and shortcuts that many tests share."""

import os
import shutil
from typing import Any

import msgspec
import pytest
import trio

from m4trix_trio import AgentNetwork, agent, event
from m4trix_trio.stores import MemoryStore, Store, open_postgres_store, open_sqlite_store
from m4trix_trio.wiring.check import WARNING_CODES


class Numbered(msgspec.Struct, frozen=True):
    n: int = 0


@event("start")
class Start(Numbered, frozen=True): ...


@event("work")
class Work(Numbered, frozen=True): ...


@event("note")
class Note(Numbered, frozen=True): ...


@event("ask")
class Ask(Numbered, frozen=True): ...


@event("answer")
class Answer(Numbered, frozen=True): ...


@event("done")
class Done(Numbered, frozen=True): ...


@event("token", transient=True)
class Token(Numbered, frozen=True): ...


@event("bag")
class Bag(msgspec.Struct):
    value: Any = None


EVENTS = [Start, Work, Note, Ask, Answer, Done, Token, Bag]
COMPLETED, FAILED, CANCELLED = "m4trix:run.completed", "m4trix:run.failed", "m4trix:run.cancelled"


def on(*triggers, **options):
    """An agent that may emit any of the shared events."""
    return agent(listens_to=triggers, **{"emits": EVENTS, **options})


def network_of(*agents, **options):
    """Every agent hears and speaks on the main channel, and Done ends a run."""

    def wire(net):
        net.create_channel("side")
        for each in agents:
            net.register_agent(each).subscribe("main").publish_to("main")
        net.ends_on(Done)

    return AgentNetwork.setup(wire, ignore_warnings=WARNING_CODES, **options)


@on(Start)
async def finisher(ctx):
    ctx.emit(Done(ctx.payload.n))


@on(Start)
async def sleeper(ctx):
    await trio.sleep(ctx.payload.n)
    ctx.emit(Done(ctx.payload.n))


def names(events):
    return [each.name for each in events]


async def stored(plane, run):
    """The history of a Run or an Outcome."""
    return await plane.history(run.context_id, run_id=getattr(run, "run_id", None) or run.id).run()


async def collect(events):
    return [each async for each in events]


async def quiet():
    """Let everything that is ready happen, writes to a waiting store included."""
    await trio.sleep(0.1)


def assert_nothing_left(plane):
    left = plane.statistics()
    assert (left.active_runs, left.mailboxes, left.pending_events, left.subscribers, left.waiters) == (0, 0, 0, 0, 0)


class WaitingStore(Store):
    """A store that really waits. `before` and `after` are async hooks around each append."""

    def __init__(self, latency=0.001, before=None, after=None):
        self.inner = MemoryStore()
        self.latency, self.before, self.after = latency, before, after
        self.attempts = []

    async def append(self, key, events, **conditions):
        self.attempts.append((trio.current_time(), names(events)))
        await trio.sleep(self.latency)
        if self.before:
            await self.before(events)
        cursor = await self.inner.append(key, events, **conditions)
        if self.after:
            await self.after(events)
        return cursor

    async def read_run(self, key, run_id):
        await trio.sleep(self.latency)
        return await self.inner.read_run(key, run_id)

    async def read_context(self, key, **options):
        await trio.sleep(self.latency)
        return await self.inner.read_context(key, **options)


def open_db(db, **options):
    return (open_postgres_store if "://" in db else open_sqlite_store)(db, **options)


def failing_on(name, error=None):
    async def hook(events):
        if name in names(events):
            raise error or OSError("the disk at /secret/path is full")

    return hook


def needs_program(name, path=None):
    """The program's path. Without it the test is skipped, unless M4TRIX_NO_SKIPS is set, as it is in CI."""
    if (path := path or shutil.which(name)) is None:
        (pytest.fail if os.environ.get("M4TRIX_NO_SKIPS") else pytest.skip)(f"{name} is not installed")
    return path


def needs_server(kind):
    needs_program(kind.program, kind.find())
    return kind
