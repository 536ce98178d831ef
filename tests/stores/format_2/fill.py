"""Run by `make.py` on the released code: fills the store that is named, and dies with runs under way."""

import os
import signal
import sys

import trio
from networks import Job, World, helpdesk, shop

from m4trix_trio import Principal
from m4trix_trio.assistant import Prompt
from m4trix_trio.stores import StoreKey, open_postgres_store, open_sqlite_store
from m4trix_trio.testing.contract import new_event


async def main(db):
    world = World(stalls=True)
    async with (
        (open_postgres_store if "://" in db else open_sqlite_store)(db) as store,
        shop(world).run(store=store) as plain,
        shop(world).run(store=store, recover=True) as recovering,
        helpdesk(world).run(store=store, recover=True) as assistant,
    ):
        await store.append(StoreKey("m4trix:http", "secret"), [new_event()])
        for kind in "grandparent", "fails":
            run = await plain.start(Job(kind), context_id="past", run_id=kind, principal=Principal("ada"))
            await run.wait()
        cancelled = await plain.start(Job("emits"), context_id="cancelled", run_id="cancelled")
        await plain.start(Job("emits"), context_id="abandoned", run_id="abandoned")
        for kind in "emits", "asks", "calls", "slow", "waiting parent", "delegates":
            await recovering.start(Job(kind), context_id=kind, run_id=kind)
        await assistant.start(Prompt("Look up both."), context_id="chat", run_id="chat")
        while world.stalled < 9:  # noqa: ASYNC110
            await trio.sleep(0.05)
        cancelled.cancel()
        await trio.sleep(2)  # for the last writes
        os.kill(os.getpid(), signal.SIGKILL)


trio.run(main, sys.argv[1])
