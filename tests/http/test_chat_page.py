"""`examples/chat.py` and the browser's client, in Chromium."""

import base64
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.browser import browser
from tests.http.test_nginx import CONFIG
from tests.http.test_processes import server
from tests.kit import needs_program
from tests.proxy import Proxy

UNTIL = """
const [condition, done] = arguments, $ = selector => document.querySelector(selector);
const has = text => document.body.innerText.includes(text), idle = () => $("#stop").hidden;
const since = Date.now(), timer = setInterval(() => {
  const holds = eval(condition);
  if (holds || Date.now() - since > 25000) clearInterval(timer), done(holds ? null : document.body.innerText);
}, 10);
"""
STORY_START, STORY_END = "A lighthouse keeper", "said for a lighthouse."


class Page:
    def __init__(self, driver, folder):
        self.driver, self._folder = driver, folder

    def open(self, port):
        self.driver("url", url=f"http://127.0.0.1:{port}/")
        self.until("!$('#welcome').hidden")

    def run(self, script, *arguments):
        return self.driver("execute/sync", script=script, args=list(arguments))

    def until(self, condition):
        assert self.driver("execute/async", script=UNTIL, args=[condition]) is None

    def say(self, text):
        self.run("const form = document.forms[0]; form.text.value = arguments[0]; form.requestSubmit()", text)

    def click(self, label):
        self.run("[...document.querySelectorAll('button')].find(b => b.textContent === arguments[0]).click()", label)

    def lines(self):
        return self.run("return [...document.querySelectorAll('#log p')].map(line => line.textContent)")

    def photograph(self, name, width, scheme):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.driver("goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=metrics)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver("goog/cdp/execute", cmd="Emulation.setEmulatedMedia", params=media)
        (self._folder / f"{name}-{width}-{scheme}.png").write_bytes(base64.b64decode(self.driver("screenshot")))
        assert self.run(
            "return [...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= e.clientWidth)"
        )


@pytest.fixture
def page(tmp_path):
    with browser(tmp_path) as driver:
        yield Page(driver, tmp_path)


def chat_server(folder, port=0):
    return server("examples/chat.py", port, "--db", folder / "chat.db")


@contextmanager
def nginx_before(upstream, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(CONFIG % (port, f"http://127.0.0.1:{upstream}", ""))
    command = [needs_program("nginx"), "-p", str(folder), "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            while not (folder / "nginx.pid").exists():
                assert process.poll() is None
                time.sleep(0.01)
            yield port
        finally:
            process.kill()


def counted(words):
    return f"Words in your last paragraph: {words}."


def test_a_conversation_shows_each_kind_of_turn_and_survives_a_lost_reply_and_a_reload(tmp_path, page):
    with chat_server(tmp_path) as (_, port), Proxy(port) as proxy:
        page.open(proxy.port)
        page.photograph("welcome", 375, "light")
        proxy.cut_reply_to(b"three")
        page.say("<b>three</b> small\nwords")
        page.say("Send lunch is at noon")
        page.until("has('Approve')")
        page.say("Fail on purpose")
        page.say("Ramble")
        page.until("has('Cut off') && idle()")
        for width, scheme in (1100, "light"), (1100, "dark"), (375, "dark"), (375, "light"):
            page.photograph("turns", width, scheme)
        before = page.lines()
        page.open(proxy.port)
        assert page.lines() == before
        page.click("Approve")
        page.until("$('section:last-child .about') && has('The note was sent.') && idle()")
        page.say("Tell me a story")
        page.until(f"$('section:last-child .growing')?.textContent.includes('{STORY_START}')")
        page.click("Stop")
        page.until("has('You stopped') && idle()")
        page.photograph("later", 375, "light")
        page.until("$('main').scrollHeight - $('main').scrollTop - $('main').clientHeight < 2")
        *lines, stopped, note = page.lines()
    assert proxy.cuts == 1
    assert lines[:4] == ["<b>three</b> small\nwords", counted(3), "Send lunch is at noon", "You approved this."]
    assert lines[4:6] == ["Fail on purpose", "This turn failed. The stand-in failed, as you asked it to."]
    assert lines[-3:] == ["Send lunch is at noon", "The note was sent.", "Tell me a story"]
    assert (stopped.startswith(STORY_START), STORY_END in stopped, note) == (True, False, "You stopped this answer.")


def test_a_page_shows_anothers_turns_copes_with_a_summary_and_says_what_is_too_long(tmp_path, page):
    with chat_server(tmp_path) as (_, port):
        page.open(port)
        page.say("word " * 14_000)
        page.until(f"has('{counted(14_000)}') && idle()")
        context = {"contextId": page.run("return localStorage.chat")}
        for text in "more " * 14_000, "from elsewhere":
            httpx.post(f"http://127.0.0.1:{port}/chat/", params=context, json={"text": text}, trust_env=False)
        page.until(f"has('{counted(2)}') && idle()")
        assert page.lines()[3:] == [counted(14_000), "from elsewhere", counted(2)]
        page.run("const form = document.forms[0]; form.text.value = 'x '.repeat(260_000); form.requestSubmit()")
        page.until("$('section:last-child .error')?.textContent.includes('too long') && $('textarea').value")
    assert b"counted their words" in b"".join(each.read_bytes() for each in tmp_path.glob("chat.db*"))


def test_an_answer_and_a_turn_in_line_go_on_through_a_restart_behind_nginx(tmp_path, page):
    with chat_server(tmp_path) as (first, upstream), nginx_before(upstream, tmp_path) as port:
        page.open(port)
        page.say("Tell me a story")
        page.say("one in line")
        page.until(f"$('.growing')?.textContent.startsWith('{STORY_START}') && $('[data-state=queued]')")
        first.send_signal(signal.SIGTERM)
        first.wait(30)
        page.until("has('Reconnecting')")
        page.photograph("restart", 375, "dark")
        page.run("window.shown = document.querySelector('.growing')")
        while "Connection refused" not in (tmp_path / "error.log").read_text():  # nginx has answered 502
            time.sleep(0.01)
        with chat_server(tmp_path, upstream):
            page.until("!shown.isConnected")
            page.until(f"has('{counted(3)}') && idle() && !has('Reconnecting')")
            asked, story, *rest = page.lines()
    assert (asked, rest) == ("Tell me a story", ["one in line", counted(3)])
    assert (story.count(STORY_START), story.endswith(STORY_END)) == (1, True)
