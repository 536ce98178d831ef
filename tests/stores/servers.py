"""What stands around a PostgreSQL server in production: a pooler, a standby and TLS."""

import shutil
import subprocess
import time
from pathlib import Path

import psycopg

from benchmarks.servers import Postgres, Server


class PgBouncer(Server):
    """In transaction mode. Its sessions take turns, so a client's next transaction gets another one."""

    program, user = "pgbouncer", Postgres.user

    def __init__(self, postgres, sessions):
        super().__init__()
        self.postgres, self.sessions = postgres, sessions

    @classmethod
    def find(cls):
        return super().find() or shutil.which(cls.program, path="/usr/sbin")

    def instead_of(self, url):
        return url.replace(f":{self.postgres.port}", f":{self.port}")

    def prepare(self):
        (self.folder / "users").write_text(f'"m4trix" "{self.postgres.password}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            f"pool_mode = transaction\ndefault_pool_size = {self.sessions}\nserver_round_robin = 1\n"
        )
        if self.user:
            shutil.chown(self.folder, self.user)

    def command(self):
        return [self.find(), "pgbouncer.ini"]

    def start(self):
        start_until_logged(self, "process up")


class Standby(Postgres):
    """Follows a primary by streaming replication."""

    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def prepare(self):
        self.url = self.primary.url.replace(f":{self.primary.port}", f":{self.port}")
        if self.user:
            shutil.chown(self.folder, self.user)
        program = Path(self.find()).resolve().with_name("pg_basebackup")
        options = ["-d", self.primary.url, "-D", "data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        subprocess.run([program, *options], cwd=self.folder, user=self.user, check=True, capture_output=True)

    def start(self):
        start_until_logged(self, "ready to accept read-only connections")

    def promote(self):
        with psycopg.connect(self.url, autocommit=True) as db:
            assert db.execute("SELECT pg_promote()").fetchone() == (True,)


class TlsPostgres(Postgres):
    """Shows a `trustme` certificate, and takes no connection without TLS."""

    def __init__(self, certificate):
        super().__init__()
        self.certificate = certificate

    def prepare(self):
        super().prepare()
        self.certificate.private_key_and_cert_chain_pem.write_to_path(pem := self.folder / "data" / "server.pem")
        pem.chmod(0o600)
        if self.user:
            shutil.chown(pem, self.user)
        (self.folder / "data" / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")

    def command(self):
        return [*super().command(), "--ssl=on", "--ssl_cert_file=server.pem", "--ssl_key_file=server.pem"]


def start_until_logged(server, text):
    log = server.folder / "log"
    with log.open("w") as output:
        server.process = subprocess.Popen(
            server.command(), stdout=output, stderr=output, cwd=server.folder, user=server.user
        )
    while text not in log.read_text(errors="replace"):
        assert server.process.poll() is None, log.read_text(errors="replace")
        time.sleep(0.02)
