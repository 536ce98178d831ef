"""The commands and their options."""

import logging
import re
import secrets
import sys
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import click
import platformdirs
import trio

from m4trix_trio import NetworkWiringError, Principal, UnknownSessionError
from m4trix_trio.stores import RunQuery, StoreKey

from . import chat, inspect, questions, runs, usage
from .console.export import write_html
from .database import Database
from .loading import load, load_networks
from .models import choose_model
from .terminal import as_line, as_text

F = TypeVar("F", bound=Callable[..., Any])

_FILE = click.Path(dir_okay=False, path_type=Path)


def db_option(command: F) -> F:
    default = platformdirs.user_data_path("m4trix") / "sessions.db"
    help = f"A SQLite file or a postgresql:// URL. By default M4TRIX_DB, or else {default}."
    return click.option(
        "--db", envvar="M4TRIX_DB", default=str(default), callback=lambda _, __, given: Database(given), help=help
    )(command)


def model_options(command: F) -> F:
    command = click.option("--script", type=_FILE, help="A JSON script that stands in for the model.")(command)
    command = click.option("--base-url", help="Another server with the provider's protocol.")(command)
    return db_option(click.option("--model", help="The model's name, or PROVIDER:NAME.")(command))


def principal_option(command: F) -> F:
    def principal(context: object, parameter: object, id: str | None) -> Principal | None:
        return None if id is None else Principal(id)

    return click.option("--principal", callback=principal, help="The id of the principal whose sessions are meant.")(
        command
    )


@click.group()
def commands() -> None:
    """Talk to a tool-calling assistant in durable sessions, and look into sessions, runs and networks."""


@commands.command()
@click.argument("prompt")
@model_options
def start(prompt: str, **options: Any) -> None:
    """Start a session. The answer goes to stdout, and the session's id to stderr."""
    _turn(secrets.token_hex(8), "create", prompt, **options)


@commands.command()
@click.argument("session_id", metavar="ID")
@click.argument("prompt")
@model_options
def resume(session_id: str, prompt: str, **options: Any) -> None:
    """Go on with a session."""
    _turn(session_id, "resume", prompt, **options)


def _turn(
    session_id: str,
    mode: Literal["create", "resume"],
    prompt: str,
    db: Database,
    model: str | None,
    base_url: str | None,
    script: Path | None,
) -> None:
    if not prompt.strip():
        raise click.ClickException("The prompt is blank. Say something.")
    if prompt != prompt.encode(errors="replace").decode():
        raise click.ClickException("The prompt is not valid text in this terminal's encoding.")
    if mode == "resume" and db.is_missing:
        raise inspect.unknown_session(db, session_id)
    try:
        sys.exit(trio.run(chat.take_turn, db, choose_model(model, base_url, script), session_id, mode, prompt))
    except UnknownSessionError:
        raise inspect.unknown_session(db, session_id) from None


@commands.command("inspect")
@click.argument("session_id", metavar="ID")
@click.option("--json", "as_json", is_flag=True, help="Print the stored events as JSON Lines.")
@click.option("--html", type=_FILE, help="Write a self-contained timeline to this file.")
@click.option("--private", is_flag=True, help="With --html, also write steps and the causes of failures.")
@principal_option
@db_option
def inspect_session(
    session_id: str, as_json: bool, html: Path | None, private: bool, principal: Principal | None, db: Database
) -> None:
    """Print a session's events. It needs no key, and changes nothing."""
    if html and as_json:
        raise click.ClickException("Give --json or --html, not both.")
    if html and db.is_kept_in(html):
        raise click.ClickException("--html names the database itself. Choose another file.")
    key = StoreKey.of(session_id, principal)

    async def show() -> None:
        async with inspect.open_stored(db, key) as store:
            if html:
                await write_html(store, key, html, private)
            else:
                await inspect.each_event(store, key, inspect.print_json if as_json else inspect.print_line)

    trio.run(show)


@commands.command()
@principal_option
@db_option
def sessions(principal: Principal | None, db: Database) -> None:
    """List the sessions, the last used first, without the contexts of child runs."""
    trio.run(inspect.list_sessions, db, StoreKey.namespace_of(principal))


@commands.command()
@click.argument("session_id", metavar="ID")
@principal_option
@db_option
def delete(session_id: str, principal: Principal | None, db: Database) -> None:
    """Delete a session for good."""
    key = StoreKey.of(session_id, principal)

    async def remove() -> None:
        async with inspect.open_stored(db, key), db.open() as store:
            await store.delete_context(key)

    trio.run(remove)


def _seconds(context: object, parameter: object, age: str | None) -> float | None:
    if age is None:
        return None
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd])", age)):
        raise click.BadParameter("Write a number and one of s, m, h or d, such as 30d.")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


@commands.command()
@click.option("--older-than", metavar="AGE", callback=_seconds, help="With no event for this long, such as 30d or 12h.")
@principal_option
@db_option
def prune(older_than: float | None, principal: Principal | None, db: Database) -> None:
    """Delete for good the sessions that are old, of every principal, or all of one principal's, or its old ones."""
    if older_than is None and principal is None:
        raise click.UsageError("Say which sessions to delete, with --older-than, --principal or both.")

    async def remove() -> int:
        async with db.open(read_only=True), db.open() as store:  # the first refuses a store that does not exist
            return await store.delete_contexts(older_than=older_than, principal=principal)

    count = trio.run(remove)
    print(f"Deleted {count} session{'s' * (count != 1)}.")


def _moment(context: object, parameter: object, given: str | None) -> datetime | timedelta | None:
    if given is None:
        return None
    try:
        if given.endswith(tuple("smhd")):
            return timedelta(seconds=_seconds(context, parameter, given) or 0)
        return datetime.fromisoformat(given).astimezone()
    except (ValueError, OverflowError):
        raise click.BadParameter("Write an age such as 12h or 30d, or a time such as 2027-01-31T09:00.") from None


def run_filters(command: F) -> F:
    command = click.option("--anonymous", is_flag=True, help="Only runs with no principal.")(db_option(command))
    command = click.option("--principal", help="Only this principal's runs. By default, everyone's.")(command)
    return click.option("--session", "--context", "context_id", metavar="ID", help="Only this session's.")(command)


def since_option(command: F) -> F:
    help = "Only runs that started since then: an age such as 12h, or a date or time."
    return click.option("--since", metavar="WHEN", callback=_moment, help=help)(command)


def _query(principal: str | None, anonymous: bool, **fields: Any) -> RunQuery:
    if principal is not None:
        if anonymous:
            raise click.UsageError("Give --principal or --anonymous, not both.")
        return RunQuery(namespace=StoreKey.namespace_of(Principal(principal)), **fields)
    return RunQuery(namespace=StoreKey.namespace_of(None) if anonymous else None, **fields)


@commands.command("runs")
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--status", type=click.Choice(RunQuery().statuses), multiple=True, help="It may be given several times.")
@since_option
@click.option("--children", is_flag=True, help="List child runs too.")
@click.option("--limit", type=click.IntRange(0), help="At most so many; 0 is all. By default 50, or all as JSON.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, with each failure's private cause.")
@run_filters
def print_runs(
    run_id: str | None, status: tuple[str, ...], limit: int | None, as_json: bool, db: Database, **filters: Any
) -> None:
    """List runs, newest first, or show one with the cause of its failure. It changes nothing."""
    query = _query(statuses=status or RunQuery().statuses, **filters)
    if run_id is not None:
        trio.run(runs.show_run, db, query, run_id, as_json)
    else:
        trio.run(runs.print_runs, db, query, (0 if as_json else 50) if limit is None else limit, as_json)


@commands.command("usage")
@click.option("--by", type=click.Choice(["principal", "model", "day"]), default="principal", show_default=True)
@since_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
@run_filters
def sum_usage(by: str, as_json: bool, db: Database, **filters: Any) -> None:
    """Add up the tokens and cost of runs. A child run counts once, and days are in UTC."""
    trio.run(usage.print_usage, db, _query(**filters), by, as_json)


@commands.command()
@click.argument("session_id", metavar="ID")
@click.option("--before", metavar="RUN", help="Leave out this run and all that follows.")
@principal_option
@db_option
def fork(session_id: str, before: str | None, principal: Principal | None, db: Database) -> None:
    """Copy a session into a new one, and print the new one's id."""
    key = StoreKey.of(session_id, principal)

    async def copy() -> StoreKey | None:
        async with inspect.open_stored(db, key), db.open() as store:
            return await store.fork_context(key, before)

    if before is not None and before != before.encode(errors="replace").decode():
        raise click.ClickException("--before is not valid text in this terminal's encoding.")
    if (made := trio.run(copy)) is None:
        raise click.ClickException(
            f"There is no run {before!r} in session {session_id!r}. `m4trix runs --session ID` lists them."
        )
    print(made.context_id)


@commands.command()
@click.argument("run_id", metavar="RUN")
@click.option("--reason", default="cancelled", show_default=True, help="The run's clients see it.")
@run_filters
def cancel(run_id: str, reason: str, db: Database, **filters: Any) -> None:
    """Cancel a run, whichever server has it, or if none has. It returns once the cancellation is stored."""
    principal = None if filters["principal"] is None else Principal(filters["principal"])
    trio.run(runs.cancel_run, db, _query(**filters), run_id, principal, reason)


@commands.command("questions")
@click.option("--of", "role", metavar="ROLE", help="Only those for this role.")
@click.option("--name", help="Only those whose event has this name.")
@click.option("--limit", type=click.IntRange(0), help="At most so many; 0 is all. By default 50, or all as JSON.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, with whole payloads.")
@run_filters
def print_questions(limit: int | None, as_json: bool, db: Database, **filters: Any) -> None:
    """List the open questions of every network, oldest first. It changes nothing."""
    if filters["principal"] is not None and filters["anonymous"]:
        raise click.UsageError("Give --principal or --anonymous, not both.")
    limit = (0 if as_json else 50) if limit is None else limit
    trio.run(questions.print_questions, db, questions.Filters(**filters), limit, as_json)


@commands.command()
@click.argument("target", metavar="MODULE:NAME")
@click.argument("question_id", metavar="QUESTION")
@click.argument("payload", metavar="JSON")
@click.option("--name", help="The answer's event, if several could answer.")
@click.option(
    "--by", metavar="ID", help="Answer as this principal, who must be allowed to. By default you are trusted."
)
@click.option("--role", "roles", multiple=True, help="A role that --by has. It may be given several times.")
@db_option
def answer(
    target: str, question_id: str, payload: str, name: str | None, by: str | None, roles: tuple[str, ...], db: Database
) -> None:
    """Answer a question with a JSON payload, or with - from standard input. It runs no agent.

    MODULE:NAME is the network, or what `serve` takes. It is imported for the class that checks the answer.
    """
    if roles and by is None:
        raise click.UsageError("--role says what --by may answer. Give --by too.")
    principal = None if by is None else Principal(by, {"roles": list(roles)})
    data = sys.stdin.buffer.read() if payload == "-" else payload
    trio.run(questions.answer, db, load_networks(target), question_id, data, name, principal)


@commands.command()
@click.argument("target", metavar="[MODULE:NAME]", required=False)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1. By default a free one.")
@click.option("--open", "opens", is_flag=True, help="Open it in your browser.")
@db_option
def ui(target: str | None, port: int, opens: bool, db: Database) -> None:
    """Serve a console for runs, questions and usage, and print its URL. It runs no agent.

    Given MODULE:NAME, it also draws the network, answers questions and cancels runs. Otherwise it only reads.
    """
    from .console.server import open_console

    networks = [] if target is None else load_networks(target)

    async def show() -> None:
        async with open_console(db, networks, port) as url:
            print(url, flush=True)
            if opens:
                await trio.to_thread.run_sync(click.launch, url, abandon_on_cancel=True)
            await trio.sleep_forever()

    trio.run(show)


@commands.command()
@click.argument("target", metavar="MODULE:NAME")
def check(target: str) -> None:
    """Print a network's wiring check. It fails on errors, but not on warnings.

    MODULE:NAME is the network, or what `serve` takes.
    """
    try:
        networks = load_networks(target)
    except NetworkWiringError as refusal:
        print(*(as_line(f"error {error}") for error in refusal.errors), sep="\n")
        sys.exit(1)
    for number, network in enumerate(networks, 1):
        if len(networks) > 1:
            print(as_line(f"Network {network.name or number}:"))
        warnings = network.validate().warnings
        print(*[as_line(f"warning {warning}") for warning in warnings] or ["The wiring is sound."], sep="\n")


@commands.command()
@click.argument("target", metavar="MODULE:NAME")
def graph(target: str) -> None:
    """Print a network as a Mermaid diagram.

    MODULE:NAME is the network, or what `serve` takes. Each network of an app gets a diagram of its own.
    """
    print(*(as_text(network.to_mermaid()) for network in load_networks(target)), sep="\n", end="")


@commands.command()
@click.argument("target", metavar="MODULE:NAME")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--grace", type=click.FloatRange(0.1), default=5.0, show_default=True, help="Seconds to stop within.")
@click.option(
    "--redis", metavar="URL", envvar="M4TRIX_REDIS", help="Joins it to other servers. By default M4TRIX_REDIS."
)
@click.option("--recover", is_flag=True, help="Finish the runs of servers that died, and hand over this one's.")
@click.option("--lease", type=float, default=10.0, show_default=True, help="Seconds of silence before runs are taken.")
@click.option(
    "--unload-after",
    type=click.FloatRange(0),
    help="With --recover, seconds that a run waits before it leaves memory. By default that of expose, or 60.",
)
@db_option
def serve(target: str, host: str, port: int, grace: float, redis: str | None, db: Database, **recovery: Any) -> None:
    """Serve a network, what expose returns, or a Starlette or FastAPI app that mounts that.

    History is in --db, unless the network has a store of its own.
    """
    from . import apps
    from . import serve as serving

    logger = logging.getLogger("m4trix_trio")
    logger.handlers.clear()  # a server's log keeps its tracebacks
    app, exposed = apps.app_for(load(target))
    has_db = click.get_current_context().get_parameter_source("db") is not click.core.ParameterSource.DEFAULT
    if recovery["unload_after"] is None:
        del recovery["unload_after"]
    elif not recovery["recover"]:
        raise click.UsageError("--unload-after needs --recover, since only a run that can be recovered leaves memory.")
    if (has_db or redis or recovery["recover"]) and any(each.was_given_plane for each in exposed):
        raise click.ClickException(
            "--db, --redis and --recover cannot apply to a network that is exposed with plane=. Leave that out, and "
            "take the plane from `async with app.open() as plane`."
        )
    serving.serve(app, exposed, serving.listen(host, port), db, redis, grace, **recovery)
