"""What one run of `many-runs` costs in each component of a deployment: python benchmarks/costs.py [RUNS]"""

import resource
import sys
import time

import coredis
import psycopg
import trio

from harness import Meter
from m4trix_trio.stores import open_postgres_store
from m4trix_trio.transports import open_redis_transport
from ours import chain, time_runs
from servers import Postgres, Redis


def ended_children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


async def totals(n: int) -> dict[str, float]:
    before = ended_children_seconds()
    with Postgres() as postgres:
        with Redis() as redis:
            async with (
                open_postgres_store(postgres.url) as store,
                open_redis_transport(redis.url) as transport,
                chain(name="costs").run(store=store, transport=transport) as plane,
            ):
                began = time.process_time()
                await time_runs(plane, n, Meter())
                server = time.process_time() - began
            async with coredis.Redis.from_url(redis.url) as client:
                info = await client.info()
        with psycopg.connect(postgres.url) as db:
            query = "SELECT pg_database_size('postgres'), (pg_current_wal_lsn() - '0/0')::bigint"
            stored, logged = db.execute(query).fetchone()
    in_redis = info["used_cpu_sys"] + info["used_cpu_user"]
    return {
        "Server, processor µs": server * 1e6,
        "PostgreSQL, processor µs": (ended_children_seconds() - before - in_redis) * 1e6,
        "PostgreSQL, bytes of tables and indexes": stored,
        "PostgreSQL, bytes of write-ahead log": logged,
        "Redis, processor µs": in_redis * 1e6,
        "Redis, bytes received": info["total_net_input_bytes"],
    }


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 20_000
    start_up, loaded = trio.run(totals, 100), trio.run(totals, 100 + runs)
    print("| Component | For each run |\n|---|--:|")
    for name, total in loaded.items():
        print(f"| {name} | {(total - start_up[name]) / runs:,.0f} |")
