"""A store with one of everything, a console on it, and a browser on that."""

import base64
import time
from contextlib import contextmanager
from functools import partial

import httpx
import msgspec
import trio
from anyio.from_thread import start_blocking_portal

from m4trix_trio import AgentNetwork, Context, Principal, agent, event, tool
from m4trix_trio.cli.console.server import open_console
from m4trix_trio.cli.database import Database

ANN = Principal("ann")
NASTY = "</script><img src=x onerror=\"document.title='changed'\"> Ünïcode\nsecond line"


@event("console-job")
class Job(msgspec.Struct, frozen=True):
    what: str
    text: str = ""


@event("console-ask")
class Ask(msgspec.Struct, frozen=True):
    amount: int


@event("console-verdict")
class Verdict(msgspec.Struct, frozen=True):
    approved: bool
    limit: int = 0


@event("console-done")
class Done(msgspec.Struct, frozen=True):
    number: int = 2**63 - 1


@tool(retries=1, backoff=0)
async def fetch(text: str) -> str:
    """Fails at every other try."""
    tries.append(text)
    if len(tries) % 2:
        raise ConnectionError("the line is busy")
    return f"{'long ' * 100}needle"


tries = []


@agent(tools=[fetch])
async def worker(ctx: Context[Job, Ask | Done]) -> None:
    what = ctx.payload.what
    ctx.report_usage(input_tokens=10, output_tokens=5, cost_usd=0.25, model="small")
    if what == "fail":
        async with trio.open_nursery():
            raise ValueError("a private cause\n  on two lines")
    if what == "ask":
        await ctx.ask(Ask(25), Verdict, of="managers").wait()
    if what == "work":
        await ctx.step("outer", ctx.tools.execute, "fetch", {"text": ctx.payload.text}, returns=str)
        await ctx.execute_many([Job("rest")])
    ctx.emit(Done())


def wire(net):
    net.register_agent(worker).subscribe(net.main_channel).publish_to(net.create_channel("out"))
    net.ends_on(Done)


network = AgentNetwork.setup(wire, name="jobs", ignore_warnings=["unconsumed-event"])


def start(db, what=None, run_id=None, *, session="chat", recover=True):
    """Open a plane, perhaps start a run of ann's, and leave once every run has ended or waits."""

    async def main():
        async with Database(db).open() as store, network.run(store=store, recover=recover) as plane:
            if what is not None:
                run = await plane.start(Job(what, NASTY), run_id=run_id or what, context_id=session, principal=ANN)
                if what != "ask":
                    await run.wait()

    trio.run(main)


@contextmanager
def console(db, *networks):
    """Gives a client whose base URL is the console's."""
    with (
        start_blocking_portal("trio") as portal,
        portal.wrap_async_context_manager(open_console(Database(db), networks, 0)) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        yield client


class Tab:
    """What a user does with a page of `tests.browser.browser`."""

    def __init__(self, page):
        self.page = page
        self.cdp = partial(page, "goog/cdp/execute")

    def open(self, url):
        self.page("url", url=str(url))

    def script(self, script, *arguments):
        return self.page("execute/sync", script=script, args=list(arguments))

    def texts(self, selector):
        return self.script("return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)

    def wait_for(self, selector, text="", gone=False):
        deadline = time.monotonic() + 30
        while any(text in each for each in self.texts(selector)) == gone:
            assert time.monotonic() < deadline, (selector, text, self.texts("#trouble, main"))
            time.sleep(0.03)

    def click(self, selector, text=""):
        self.wait_for(selector, text)
        find = "[...document.querySelectorAll(arguments[0])].find(e => e.textContent.includes(arguments[1]))"
        self.script(f"{find}.click()", selector, text)

    def type(self, selector, text):
        self.wait_for(selector)
        [id] = self.page("element", using="css selector", value=selector).values()
        self.page(f"element/{id}/value", text=text)

    def emulate(self, width, height, scheme):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.cdp(cmd="Emulation.setDeviceMetricsOverride", params=metrics)
        self.cdp(
            cmd="Emulation.setEmulatedMedia", params={"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.page("screenshot")))
