"""Headless Chromium."""

import os
import subprocess

from tests.kit import needs_program

QUIET = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


def chromium(folder, *arguments):
    """Run it with a new profile in this folder, and return what it prints."""
    command = [needs_program("chromium"), *QUIET, f"--user-data-dir={folder / 'profile'}", *arguments]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
