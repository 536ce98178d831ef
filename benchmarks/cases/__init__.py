"""The cases of `sweep.py`. Each takes a size and a meter, and checks its own result."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from m4trix_trio import AgentNetwork, Plane
from m4trix_trio.stores import MemoryStore, open_postgres_store, open_sqlite_store
from servers import Postgres

Case = Callable[..., Awaitable[None]]

#: By name: the case, what it counts, and its usual size.
CASES: dict[str, tuple[Case, str, int]] = {}


def case(name: str, unit: str, n: int, /, **options: Any) -> Callable[[Case], Case]:
    def add(function: Case) -> Case:
        CASES[name] = partial(function, **options), unit, n
        return function

    return add


@contextmanager
def new_file() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder, "store.db")


@asynccontextmanager
async def plane_on(
    store: str, network: AgentNetwork, server: type[Postgres] = Postgres, **options: Any
) -> AsyncIterator[Plane]:
    if store == "memory":
        async with network.run(store=MemoryStore(), **options) as plane:
            yield plane
        return
    with server() if store == "postgres" else new_file() as place:
        opened = open_postgres_store(place.url) if store == "postgres" else open_sqlite_store(place)
        async with opened as kept, network.run(store=kept, **options) as plane:
            yield plane
