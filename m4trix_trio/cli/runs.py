"""Listing, showing and cancelling stored runs."""

import sys
from collections.abc import Callable
from datetime import datetime

import attrs
import click
import msgspec

from m4trix_trio import AgentNetwork, Principal, RunInfo, UnknownRunError
from m4trix_trio.stores import RunQuery, Store, list_runs

from .database import Database
from .terminal import as_line, as_text, note

UNFINISHED = "running", "waiting"
MATCHES_SHOWN = 5


async def each_run(db: Database, query: RunQuery, handle: Callable[[RunInfo], object], limit: int = 0) -> bool:
    """Return whether a `limit` left some out. A missing file has no runs, and is not made."""
    if db.is_missing:
        return False
    async with db.open(read_only=True) as store:
        count = 0
        async for run in list_runs(store, query):
            if limit and count == limit:
                return True
            handle(run)
            count += 1
    return False


async def print_runs(db: Database, query: RunQuery, limit: int, as_json: bool) -> None:
    if await each_run(db, query, print_json if as_json else _print_line, limit):
        sys.stdout.flush()
        note(f"These are the newest {limit}. To list all, give --limit 0.")


async def find_run(db: Database, query: RunQuery, run_id: str) -> RunInfo | None:
    """The one run with this id, whether it is a child or not."""
    found: list[RunInfo] = []

    def look_at(run: RunInfo) -> None:
        if run.id == run_id:
            found.append(run)

    await each_run(db, attrs.evolve(query, children=True), look_at)
    if len(found) > 1:
        places = "; ".join(
            f"session {run.context_id!r}" + ("" if run.principal_id is None else f" of {run.principal_id!r}")
            for run in found[:MATCHES_SHOWN]
        )
        raise click.ClickException(
            f"{len(found)} runs have the id {run_id!r}. Choose with --session, --principal or --anonymous: {places}."
        )
    return found[0] if found else None


def unknown_run(db: Database, run_id: str) -> click.ClickException:
    return click.ClickException(f"There is no run {run_id!r} in {db} that fits. `m4trix runs` lists them.")


async def show_run(db: Database, query: RunQuery, run_id: str, as_json: bool) -> None:
    if (run := await find_run(db, query, run_id)) is None:
        raise unknown_run(db, run_id)
    if as_json:
        print_json(run)
        return
    fields = {
        "run": run.id,
        "session": run.context_id,
        "principal": run.principal_id,
        "parent": run.parent_id,
        "status": _status(run),
        "started": _when(run.started_at),
        "ended": None if run.ended_at is None else _when(run.ended_at),
        "usage": f"{run.usage.total_tokens} tokens, ${run.usage.cost_usd:.4f}",
        "own usage": f"{run.own_usage.total_tokens} tokens, ${run.own_usage.cost_usd:.4f}",
    }
    print(*(f"{name:11}{as_line(value)}" for name, value in fields.items() if value is not None), sep="\n")
    if run.error is not None:
        print(f"\n{as_text(run.error.rstrip())}")


async def cancel_run(db: Database, query: RunQuery, run_id: str, principal: Principal | None, reason: str) -> None:
    context_id = query.context_id
    if run := await find_run(db, attrs.evolve(query, statuses=UNFINISHED), run_id):
        context_id, principal = run.context_id, None if run.principal_id is None else Principal(run.principal_id)
    elif run := await find_run(db, query, run_id):
        print(f"Run {as_line(repr(run_id))} has ended already: {_status(run)}.")
        return
    if context_id is None or db.is_missing:  # with a context, it may be a run that stands in line and is not listed yet
        raise unknown_run(db, run_id)
    async with db.open() as store:
        try:
            await cancel_in(store, run_id, context_id, principal, reason)
        except UnknownRunError:
            raise unknown_run(db, run_id) from None
    print(f"The cancellation of run {as_line(repr(run_id))} is stored.")


async def cancel_in(store: Store, run_id: str, context_id: str, principal: Principal | None, reason: str) -> None:
    """A network of its own name touches no run but the one that it is asked to cancel."""
    async with AgentNetwork.setup(lambda net: None, name="m4trix cancel").run(store=store) as plane:
        await plane.cancel(run_id, context_id=context_id, principal=principal, reason=reason)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(as_text(msgspec.json.encode(value).decode()).encode() + b"\n")


def _print_line(run: RunInfo) -> None:
    took = "-" if run.ended_at is None else f"{(run.ended_at - run.started_at).total_seconds():.1f}s"
    ids = "  ".join(as_line(id or "-") for id in (run.id, run.context_id, run.principal_id))
    print(f"{_when(run.started_at)}  {_status(run):21} {took:>7}  {ids}")


def _status(run: RunInfo) -> str:
    return as_line(run.status if run.kind is None else f"{run.status}:{run.kind}")


def _when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
