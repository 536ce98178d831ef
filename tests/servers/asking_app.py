"""A network with steps, questions and a deadline, for the server processes. Each step writes a line to a diary."""

import os
import time
from pathlib import Path

import msgspec
import trio

from m4trix_trio import AgentNetwork, ReplyTimeoutError, event, proxy
from m4trix_trio.http import expose
from m4trix_trio.wiring.check import WARNING_CODES
from tests.kit import Answer, Ask, Done, Note, on


@event("errand")
class Errand(msgspec.Struct):
    diary: str
    #: How many runs deep the question is asked.
    depth: int = 0
    #: The step "slow" lasts until the diary has a line "go".
    is_slow: bool = False
    patience: float = 600


def write(diary: str, what: str) -> None:
    with Path(diary).open("a") as file:
        file.write(f"{what} {os.getpid()} {time.time()}\n")


def entries(diary):
    return [line.split()[0] for line in Path(diary).read_text().splitlines()]


async def until_written(diary: str, what: str) -> None:
    with trio.fail_after(60):
        while what not in entries(diary):  # noqa: ASYNC110
            await trio.sleep(0.02)


async def slow(diary: str) -> None:
    write(diary, "slow")
    await until_written(diary, "go")


@on(Errand)
async def runner(ctx):
    errand = ctx.payload
    if errand.depth:
        outcome = await ctx.execute(msgspec.structs.replace(errand, depth=errand.depth - 1))
        ctx.emit(outcome.result(Done))
        return
    await ctx.step("before", write, errand.diary, "before")
    if errand.is_slow:
        await ctx.step("slow", slow, errand.diary)
    question = ctx.ask(Ask(), Answer)
    try:
        answer = await question.wait(errand.patience)
    except ReplyTimeoutError:
        await ctx.step("remind", write, errand.diary, "remind")
        ctx.emit(Note())
        answer = await question.wait()
    await ctx.step("after", write, errand.diary, "after")
    ctx.emit(Done(answer.payload.n))


def wire(net):
    net.register_agent(runner).subscribe("main").publish_to(net.create_channel("client").proxy(proxy.sse()))
    net.ends_on(Done)


network = AgentNetwork.setup(wire, name="errands", ignore_warnings=WARNING_CODES)
app = expose(network, channel="client", trigger_events=[Errand], reconnect_window=4)
