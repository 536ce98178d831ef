"""What opening the transport accepts and refuses, against real servers."""

import logging
import traceback
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import coredis
import pytest
import trio
import trustme

from benchmarks.servers import Redis, free_port
from m4trix_trio import ArgumentError, TransportError
from m4trix_trio.transports import open_redis_transport
from m4trix_trio.transports.redis import connection, receiver
from tests.conftest import needs_server
from tests.kit import Start
from tests.proxy import Proxy

from .test_redis import notes, plane_at

ACL_RULES = connection.ACL_RULES.split()


class ConfiguredRedis(Redis):
    def __init__(self, *options):
        super().__init__()
        self.options = list(map(str, options))

    def command(self):
        return super().command() + self.options


def redis_with(*options):
    return needs_server(ConfiguredRedis)(*options)


@pytest.fixture(autouse=True)
def no_log_shows_a_password(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert "hunter2" not in "".join(map(logging.Formatter().format, caplog.get_records("call")))


@pytest.fixture
def tls(tmp_path):
    """Starts a server with a certificate for a host, and gives its URL. The authority and a client's key are files."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")

    @contextmanager
    def serve(host, checks_clients="no"):
        authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
        files = "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-ca-cert-file", tmp_path / "ca.pem"
        with redis_with("--tls-port", port := free_port(), "--tls-auth-clients", checks_clients, *files) as server:
            yield f"rediss://:{server.password}@127.0.0.1:{port}"

    return serve


async def assert_carries_events(url):
    async with plane_at(url) as here, plane_at(url) as there, here.subscribe("main") as events:
        await there.execute(Start(2))
        assert await notes(events) == [0, 1]


async def assert_refused(url, cause, error=TransportError):
    with pytest.raises(error, match=cause) as failure:
        async with open_redis_transport(url):
            pass
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


async def set_user(redis, name, password, rules):
    async with coredis.Redis.from_url(redis.url) as client:
        await client.acl_setuser(name, "reset", "on", f">{password}", *rules)
    return f"redis://{quote(name, safe='')}:{quote(password, safe='')}@127.0.0.1:{redis.port}"


async def test_tls_needs_a_certificate_from_a_trusted_authority(tls, tmp_path):
    with tls("127.0.0.1") as url:
        await assert_carries_events(f"{url}?ssl_ca_certs={tmp_path}/ca.pem")
        await assert_refused(url, "certificate verify failed")
        await assert_refused(f"{url}?ssl_check_hostname=false", "certificate verify failed")
        await assert_carries_events(f"{url}?ssl_cert_reqs=none")


async def test_a_trusted_certificate_for_another_host_is_refused(tls, tmp_path):
    with tls("elsewhere.test") as url:
        await assert_refused(f"{url}?ssl_ca_certs={tmp_path}/ca.pem", "not valid for '127.0.0.1'")
        await assert_carries_events(f"{url}?ssl_ca_certs={tmp_path}/ca.pem&ssl_check_hostname=false")


async def test_a_client_certificate_is_sent_also_when_its_key_is_in_the_same_file(tls, tmp_path):
    with tls("127.0.0.1", checks_clients="yes") as url:
        url, pem = f"{url}?ssl_ca_certs={tmp_path}/ca.pem", tmp_path / "client.pem"
        await assert_refused(url, "failed")
        await assert_carries_events(f"{url}&ssl_certfile={pem}")
        await assert_carries_events(f"{url}&ssl_certfile={pem}&ssl_keyfile={pem}")


async def test_the_user_the_password_and_a_sockets_path_are_percent_decoded(tmp_path):
    with redis_with("--unixsocket", path := tmp_path / "a b") as redis:
        url = await set_user(redis, "ada@team", "hunter2/@:?#%41+é", ACL_RULES)
        await assert_carries_events(url)
        await assert_carries_events(f"unix://:{redis.password}@{quote(str(path))}")


async def test_the_database_and_the_options_of_the_url_are_used(redis):
    await assert_carries_events(f"{redis.url}/3")
    async with open_redis_transport(f"redis://127.0.0.1:{redis.port}?db=4&password={redis.password}&client_name=ours"):
        await trio.sleep(0.3)
        async with coredis.Redis.from_url(redis.url) as client:
            assert set(await client.info("keyspace")) == {"db3", "db4"}
            assert "ours" in [each["name"] for each in await client.client_list()]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hunter2@127.0.0.1:{port}?ssl=true", "begin the URL with rediss://"),
        ("redis://:hunter2@127.0.0.1:{port}?ssl_ca_certs=ca.pem", "begin the URL with rediss://"),
        ("redis://127.0.0.1:{port}?password=a&hunter2", "does not apply"),
        ("redis://127.0.0.1:{port}?password=a#hunter2", "no Redis URL"),
        ("redis://:hunter2@127.0.0.1:{port}/staging", "not a number"),
        ("redis://:hunter2@:{port}", "no Redis URL"),
        ("redis://127.0.0.1:hunter2", "no Redis URL"),
        ("rediss://:hunter2@127.0.0.1:{port}?ssl_ca_certs=missing.pem", "ssl_ca_certs could not be loaded"),
        ("rediss://:hunter2@127.0.0.1:{port}?ssl_keyfile=key.pem", "ssl_certfile and ssl_keyfile could not"),
        ("rediss://:hunter2@127.0.0.1:{port}?ssl_check_hostname=", 'must be "true" or "false"'),
    ],
)
async def test_a_url_that_would_not_do_what_it_says_is_refused(redis, url, cause):
    await assert_refused(url.format(port=redis.port), cause, ArgumentError)


async def test_a_cluster_is_refused():
    with redis_with("--cluster-enabled", "yes", "--cluster-port", free_port()) as redis:
        await assert_refused(redis.url, "cluster mode")


@pytest.mark.parametrize("read_only", ["yes", "no"])
async def test_a_replica_is_refused_even_if_it_allows_writes(redis, read_only):
    options = "--replicaof", "127.0.0.1", redis.port, "--masterauth", redis.password, "--replica-read-only", read_only
    with redis_with(*options) as replica:
        await assert_refused(replica.url, "is a replica")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--maxmemory", 1], "maxmemory"),
        (["--min-replicas-to-write", 1], "Not enough good replicas"),
        (["--rename-command", "HELLO", ""], "unknown command 'HELLO'"),  # as before Redis 6, which quotes the password
    ],
)
async def test_a_redis_that_cannot_carry_events_is_refused_with_the_cause(options, cause):
    with redis_with(*options) as redis:
        await assert_refused(redis.url, cause)


async def test_the_documented_acl_is_enough_and_a_user_who_lacks_any_part_of_it_is_refused(redis):
    assert connection.ACL_RULES in await trio.Path(Path(__file__).parents[2], "docs/deployment.md").read_text()
    await assert_carries_events(await set_user(redis, "ada", "hunter2", ACL_RULES))
    for lacking in ACL_RULES:
        url = await set_user(redis, "ada", "hunter2", [rule for rule in ACL_RULES if rule != lacking])
        await assert_refused(url, "Its ACL must grant")
    for keys in "~other:*", "~m4trix:1:stream:*", "%R~m4trix:1:*", "%W~m4trix:1:*":
        await assert_refused(await set_user(redis, "ada", "hunter2", [keys, "+@all"]), "Its ACL must grant")


async def test_a_subscriber_is_told_the_cause_when_redis_becomes_a_replica_later(redis, monkeypatch):
    monkeypatch.setattr(receiver, "SUBSCRIBE_SECONDS", 1.5)
    with redis_with() as primary:
        async with plane_at(redis.url) as plane, coredis.Redis.from_url(redis.url) as client:
            await client.replicaof("127.0.0.1", primary.port)
            with pytest.raises(TransportError, match="is a replica"):
                async with plane.subscribe("main"):
                    pass


async def test_a_server_that_never_answers_is_refused(redis, monkeypatch):
    monkeypatch.setattr(connection, "COMMAND_SECONDS", 0.3)
    with Proxy(redis.port) as proxy:
        proxy.flowing.clear()
        await assert_refused(proxy.instead_of(redis.url), "did not answer")
        proxy.flowing.set()
