"""Behind a real nginx on loopback."""

import socket
import subprocess
from contextlib import asynccontextmanager

import httpx
import pytest
import trio

from tests.http.kit import Connection, events_in, exposed
from tests.kit import COMPLETED, Start, Work, needs_program

CONFIG = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    server { listen 127.0.0.1:%d; location / { proxy_pass %s; %s } }
}
"""


@asynccontextmanager
async def through_nginx(upstream, folder, directives):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(CONFIG % (port, upstream.base_url, directives))
    command = [needs_program("nginx"), "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
    process = await trio.lowlevel.open_process(command, stdin=subprocess.DEVNULL)
    try:
        with trio.fail_after(30):
            while not (folder / "nginx.pid").exists():  # it is written once the port is open
                assert process.poll() is None
                await trio.sleep(0.01)
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client:
            yield client
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()


@pytest.fixture(autouse=True)
def _needs_nginx():
    needs_program("nginx")


async def test_a_request_waits_behind_a_busy_context_for_longer_than_nginx_waits_for_a_byte(tmp_path):
    chat = {"authorization": "ada", "x-context-id": "chat"}
    async with (
        exposed(trigger=[Start, Work], heartbeat=0.05) as direct,
        through_nginx(direct, tmp_path, "proxy_read_timeout 1s;") as client,
    ):
        busy = await Connection().open(direct, b'{"name": "work"}', **chat)
        await busy.until("event: ask")
        async with client.stream("POST", "/", json={"name": "start"}, headers=chat) as response:
            assert response.status_code == 200
            await trio.sleep(1.5)
            await direct.post("/cancel", headers=chat | busy.ids)
            await response.aread()
        await busy.drop()
    assert events_in(response)[-1][0] == COMPLETED


@pytest.mark.parametrize(
    "directives",
    [
        "proxy_set_header Host $host;",
        "proxy_set_header Host $http_host;",
        'proxy_set_header Host $http_host; proxy_http_version 1.1; proxy_set_header Connection "";',
    ],
)
async def test_a_page_on_plain_http_can_use_its_own_site_and_no_other(tmp_path, directives):
    async with exposed() as direct, through_nginx(direct, tmp_path, directives) as client:
        host = f"app.example:{client.base_url.port}"
        browser = {"user-agent": "Mozilla/5.0 (X11) Gecko/20100101 Firefox/128.0", "host": host}
        responses = [
            await client.post("/", headers=browser | {"origin": f"http://{host}"}),
            await client.get("/", headers=browser | {"referer": f"http://{host}/chat"}),
            await client.post("/", headers=browser | {"origin": "http://evil.example"}),
            await client.get("/", headers=browser),
        ]
    assert [each.status_code for each in responses] == [200, 200, 403, 403]
