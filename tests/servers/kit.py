"""`m4trix serve` as processes, and a client for them."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx

from tests.test_examples import ENVIRONMENT, ROOT


@contextmanager
def servers(count, *options, app="tests.servers.app:app"):
    """Each process has its `url`, and `log()`."""
    command = [sys.executable, "-m", "m4trix_trio.cli", "serve", app, "--port", "0", *options]
    processes = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for number in range(count):
                with (log := Path(folder, str(number))).open("w") as output:
                    processes.append(subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, stderr=output))
                processes[-1].log = log.read_text
            for process in processes:
                while not (match := re.search(r"Serving on (http://\S+)\n", process.log())):
                    assert process.poll() is None, process.log()
                    time.sleep(0.05)
                process.url = match[1]
            yield processes
        finally:
            for process in processes:
                process.kill()
                process.wait()


class Stream:
    """One run, as a client that may move from server to server sees it."""

    def __init__(self, client, name="work", n=0, **headers):
        self.client, self.body, self.headers = client, {"name": name, "payload": {"n": n}}, headers
        self.last_id, self.events = None, []

    @asynccontextmanager
    async def at(self, server):
        headers = {"last-event-id": self.last_id} if self.last_id else self.headers
        async with self.client.stream("POST", server.url, json=self.body, headers=headers) as response:
            response.raise_for_status()
            self.ids = {name: response.headers[name] for name in ("x-context-id", "x-run-id")}
            self._lines = response.aiter_lines()
            try:
                yield self
            finally:
                await self._lines.aclose()

    async def until(self, name):
        """Return the next event whose name begins so, or None if the stream stops first."""
        frame = {}
        async for line in self._lines:
            if line:
                frame.update([line.split(": ", 1)])
                continue
            self.last_id, data, frame = frame.get("id", self.last_id), frame.get("data"), {}
            if data:
                self.events.append(event := json.loads(data))
                if event["name"].startswith(name):
                    return event
        return None

    async def answer(self, server, n):
        (request,) = [event for event in self.events if event["name"] == "ask"]
        body = {"name": "answer", "payload": {"n": n}, "correlationId": request["meta"]["correlationId"]}
        return (await self.client.post(f"{server.url}/reply", json=body, headers=self.ids)).status_code

    async def cancel(self, server):
        return (await self.client.post(f"{server.url}/cancel", headers=self.ids)).status_code

    @property
    def names(self):
        return [event["name"] for event in self.events]


def client():
    return httpx.AsyncClient(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
