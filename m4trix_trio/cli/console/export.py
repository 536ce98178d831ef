"""Writing the console's page with one session in it, as JSON lines that no text can break out of."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import click
import msgspec

from m4trix_trio import StoredEvent, StoreFormatError
from m4trix_trio.stores import SqlStore, StoreInspector, StoreKey

from ..inspect import each_event
from .entries import Json, describe_effect, describe_event, describe_whole_run
from .page import build_page
from .search import each_effect


async def write_html(store: SqlStore, key: StoreKey, path: Path, is_private: bool) -> None:
    """A page gets passed around, so unless it `is_private` it has only what history has."""
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: ASYNC240
        raise click.ClickException(f"--html needs an ordinary file, and {path} is not one.")
    page = build_page(is_live=False)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # a failed read leaves an older page as it is
            draft = Path(folder, "page")
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:  # noqa: ASYNC230
                file.write(page.head)
                await _write_session(store, key, file, is_private)
                file.write(page.tail)
            os.replace(draft, path)
    except OSError as error:  # its own text names the temporary file
        raise click.ClickException(f"--html cannot write {path}: {error.strerror or error}.") from error


async def _write_session(store: SqlStore, key: StoreKey, file: BinaryIO, is_private: bool) -> None:
    inspector, run_ids = StoreInspector(store), dict[str, None]()

    def write(*line: object) -> None:
        file.write(msgspec.json.encode(line).replace(b"<", rb"\u003c") + b"\n")

    def write_event(event: StoredEvent) -> None:
        run_ids[event.meta.run_id] = None
        write("events", event.meta.run_id, describe_event(event))

    await each_event(store, key, write_event)
    if is_private:
        with suppress(StoreFormatError):  # an older format has only history
            async for effect in each_effect(inspector, key):
                write("effects", effect.run_id, describe_effect(effect))
    for run_id in run_ids:
        run = await describe_whole_run(store, inspector, key, run_id)
        write("info", run_id, run if is_private else _without_causes(run))


def _without_causes(run: Json | None) -> Json | None:
    if run is None:
        return None
    family = {
        "parent": _without_causes(run.get("parent")),
        "children": [*map(_without_causes, run.get("children", ()))],
    }
    return run | family | {"cause": None, "error": None}
