"""Throwaway PostgreSQL and Redis servers on 127.0.0.1, for the benchmark and the tests."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """Runs inside its `with` block, in a folder of its own. It can be stopped and started again meanwhile."""

    program: str
    url: str
    user: str | None = None
    stop_signal = signal.SIGTERM

    def __init__(self) -> None:
        self.port = free_port()

    @classmethod
    def find(cls) -> str | None:
        return shutil.which(cls.program)

    def __enter__(self) -> Self:
        if self.find() is None:
            raise SystemExit(f"{self.program} is not installed.")
        self.folder = Path(tempfile.mkdtemp(prefix="m4trix-"))
        self.prepare()
        self.start()
        return self

    def __exit__(self, *raised: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self) -> None:
        pass

    def command(self) -> list[str]:
        raise NotImplementedError

    def start(self) -> None:
        log = self.folder / "log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                self.command(), stdout=output, stderr=output, cwd=self.folder, user=self.user
            )
        while "ready to accept connections" not in log.read_text(errors="replace").lower():
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.program} did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.02)

    def stop(self, how: int | None = None) -> None:
        self.process.send_signal(how or self.stop_signal)
        self.process.wait()

    def restart(self, how: int | None = None) -> None:
        self.stop(how)
        self.start()


class Postgres(Server):
    """With its default settings, so every commit is flushed. SIGQUIT stops it as a crash would."""

    program, password = "initdb", "hunter2-secret"
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    stop_signal = signal.SIGINT

    @classmethod
    def find(cls) -> str | None:
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        return super().find() or (str(debian[-1]) if debian else None)

    def prepare(self) -> None:
        self.url = f"postgresql://m4trix:{self.password}@127.0.0.1:{self.port}/postgres"
        (self.folder / "password").write_text(self.password)
        for path in (self.folder, self.folder / "password") if self.user else ():
            shutil.chown(path, self.user)
        options = ["-U", "m4trix", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [self.find(), *options, "data"], cwd=self.folder, user=self.user, check=True, capture_output=True
        )

    def command(self) -> list[str]:
        program = Path(self.find()).resolve().with_name("postgres")
        return [str(program), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]


class Redis(Server):
    """With `persistent`, it keeps its data across a restart."""

    program, password = "redis-server", "hunter2-secret"

    def __init__(self, *, persistent: bool = False) -> None:
        super().__init__()
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}"
        self.persistent = persistent

    def command(self) -> list[str]:
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", self.password, "--save", ""]
        return [self.program, *options, "--appendonly", "yes" if self.persistent else "no"]
