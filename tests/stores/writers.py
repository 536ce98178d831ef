"""What the tests run in other processes: `python -m tests.stores.writers ACTION FILE ...`."""

import os
import random
import resource
import signal
import sys
import time

import trio

import m4trix_trio.runtime.recovery.ownership  # noqa: F401  A plane imports it, and a forked child has no time to.
from m4trix_trio import RunFailedError
from m4trix_trio.stores import open_sqlite_store
from tests.kit import Bag, Done, Note, Start, finisher, network_of, on


def say(text):
    os.write(1, f"{text}\n".encode())


def wait_for_go():
    say("ready")
    sys.stdin.readline()


async def turn(path, number):
    """Open the session, wait to be told, and take one turn."""
    async with open_sqlite_store(path) as store, network_of(finisher, store=store).run() as plane:
        async with plane.open_session("chat", mode="resume") as session:
            wait_for_go()
            try:
                say((await session.execute(Start(int(number)))).status)
            except RunFailedError as error:
                say(type(error.__cause__).__name__)


async def runs(path, count):
    wait_for_go()
    async with open_sqlite_store(path) as store, network_of(finisher, store=store).run() as plane:
        for _ in range(int(count)):
            await plane.execute(Start(), context_id="shared")


async def until_full(path):
    """Publish until the file may grow no more, and say each event that was acknowledged."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    @on(Start, Bag)
    async def filler(ctx):
        say(ctx.trigger.meta.event_id)
        ctx.emit(Bag("x" * 50_000))

    async with open_sqlite_store(path) as store, network_of(filler, store=store).run() as plane:
        outcome = await (await plane.start(Start(), context_id="full")).wait()
    say(outcome.kind)


async def chatter(path, context_id):
    @on(Start, Note)
    async def talker(ctx):
        say(f"{context_id} {ctx.trigger.meta.event_id}")
        ctx.emit(Note(ctx.payload.n + 1) if ctx.payload.n < 3 else Done())

    async def lane():
        while True:
            say(f"{context_id} {(await plane.execute(Start(), context_id=context_id)).event.meta.event_id}")

    async with open_sqlite_store(path) as store, network_of(talker, store=store).run() as plane:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(lane)


def kill_repeatedly(path, times):
    """Each child goes on from the file that the last one's death left, so each death is followed by an open."""
    for number in range(int(times)):
        if not (child := os.fork()):
            try:
                trio.run(chatter, path, str(number))
            finally:
                os._exit(1)
        time.sleep(random.uniform(0, 0.06))
        os.kill(child, signal.SIGKILL)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            sys.exit(f"Child {number} failed by itself.")


if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    kill_repeatedly(*arguments) if action == "kill_repeatedly" else trio.run(globals()[action], *arguments)
