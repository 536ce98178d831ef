"""Headless Chromium."""

import os
import re
import subprocess
from contextlib import contextmanager

import httpx

from tests.kit import needs_program


def flags(folder):
    quiet = ["--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"]
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    return ["--headless", "--disable-gpu", "--disable-sync", f"--user-data-dir={folder / 'profile'}", *quiet, *as_root]


def chromium(folder, *arguments):
    """Run it with a new profile in this folder, and return what it prints."""
    command = [needs_program("chromium"), *flags(folder), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@contextmanager
def browser(folder):
    """Gives `page(command, **parameters)`, which sends a WebDriver command to a new browser."""
    options = {"binary": needs_program("chromium"), "args": [*flags(folder), "--window-size=700,560"]}
    with subprocess.Popen([needs_program("chromedriver"), "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            port = next(match[1] for line in driver.stdout if (match := re.search(r"successfully on port (\d+)", line)))

            def call(method, path, body=None):
                response = httpx.request(
                    method, f"http://127.0.0.1:{port}/{path}", json=body, timeout=120, trust_env=False
                )
                assert response.is_success, response.text
                return response.json()["value"]

            capabilities = {"capabilities": {"alwaysMatch": {"goog:chromeOptions": options}}}
            session = f"session/{call('POST', 'session', capabilities)['sessionId']}"
            try:
                yield lambda command, **body: call("POST" if body else "GET", f"{session}/{command}", body or None)
            finally:
                call("DELETE", session)
        finally:
            driver.terminate()
