"""The tables that both databases keep, and their format versions. `docs/storage.md` describes them.

`migration.py` applies them, and fills the new tables of an older store.
"""

from ...core.errors import StoreFormatError

HISTORY_TABLES = (
    """CREATE TABLE contexts (
        id {serial} PRIMARY KEY,
        namespace {text} NOT NULL,
        context_id {text} NOT NULL,
        generation {text} NOT NULL,
        size {integer} NOT NULL,
        updated {integer} NOT NULL
    )""",
    """CREATE TABLE events (
        context {integer} NOT NULL,
        position {integer} NOT NULL,
        event_id {text} NOT NULL,
        run_id {text} NOT NULL,
        name {text} NOT NULL,
        body {blob} NOT NULL
    )""",
    "CREATE UNIQUE INDEX contexts_by_key ON contexts (namespace, context_id)",
    "CREATE UNIQUE INDEX events_by_position ON events (context, position)",
    "CREATE UNIQUE INDEX events_by_id ON events (context, event_id)",
    "CREATE INDEX events_by_run ON events (context, run_id, position)",
    "CREATE INDEX events_by_name ON events (context, name, position)",
)

RECOVERY_TABLES = (
    """CREATE TABLE runs (
        token {text} PRIMARY KEY,
        context {integer} NOT NULL,
        run_id {text} NOT NULL,
        network {text} NOT NULL,
        family {text} NOT NULL,
        owner {text} NOT NULL,
        fence {integer} NOT NULL,
        deaths {integer} NOT NULL,
        charter {blob} NOT NULL,
        progress {blob} NOT NULL
    )""",
    "CREATE TABLE planes (id {text} PRIMARY KEY, network {text} NOT NULL, expires {integer} NOT NULL)",
    "CREATE INDEX runs_by_owner ON runs (network, owner)",
    "CREATE INDEX runs_by_family ON runs (family)",
)

RUN_TABLES = (
    # Every append names this column, so a server of an earlier release that is still running can store no more events.
    "ALTER TABLE contexts RENAME COLUMN updated TO written",
    # For finding a context whose principal is not given.
    "CREATE INDEX contexts_by_name ON contexts (context_id, namespace)",
    """CREATE TABLE claims (
        token {text} PRIMARY KEY,
        context {integer} NOT NULL,
        run_id {text} NOT NULL,
        network {text} NOT NULL,
        family {text} NOT NULL,
        owner {text} NOT NULL,
        fence {integer} NOT NULL,
        deaths {integer} NOT NULL,
        recoverable {integer} NOT NULL,
        place {integer},
        due {integer},
        decided {integer} NOT NULL,
        cancel {text},
        refused_by {text},
        start {blob} NOT NULL,
        progress {blob} NOT NULL,
        client_seen {integer}
    )""",
    """INSERT INTO claims
        SELECT token, context, run_id, network, family, owner, fence, deaths, 1, 0, 0, 0, NULL, NULL, charter, progress,
        NULL FROM runs""",
    "DROP TABLE runs",
    "DROP TABLE planes",
    """CREATE TABLE planes (
        id {text} PRIMARY KEY,
        network {text} NOT NULL,
        recovers {integer} NOT NULL,
        renewed {integer} NOT NULL,
        expires {integer} NOT NULL
    )""",
    """CREATE TABLE runs (
        context {integer} NOT NULL,
        run_id {text} NOT NULL,
        namespace {text} NOT NULL,
        parent_id {text},
        status {text} NOT NULL,
        kind {text},
        started {integer} NOT NULL,
        ended {integer},
        usage {text},
        own_usage {text},
        error {text},
        PRIMARY KEY (context, run_id)
    )""",
    "CREATE INDEX runs_by_status ON runs ((parent_id IS NULL), status, started, context, run_id)",
    "CREATE INDEX runs_by_principal ON runs (namespace, (parent_id IS NOT NULL), status, started, context, run_id)",
    "CREATE INDEX runs_by_context ON runs (context, (parent_id IS NOT NULL), status, started, run_id)",
    "CREATE INDEX runs_by_parent ON runs (parent_id, started) WHERE parent_id IS NOT NULL",
    """CREATE TABLE effects (
        context {integer} NOT NULL,
        run_id {text} NOT NULL,
        position {integer} NOT NULL,
        body {blob} NOT NULL,
        PRIMARY KEY (context, run_id, position)
    )""",
    """CREATE TABLE questions (
        id {text} PRIMARY KEY,
        token {text} NOT NULL,
        network {text} NOT NULL,
        namespace {text} NOT NULL,
        context_id {text} NOT NULL,
        run_id {text} NOT NULL,
        role {text} NOT NULL,
        body {blob} NOT NULL,
        expects {blob} NOT NULL,
        asked {integer} NOT NULL,
        state {integer} NOT NULL,
        answer {blob},
        nonce {text}
    )""",
    "CREATE INDEX questions_by_context ON questions (context_id, namespace)",
    "CREATE INDEX questions_by_run ON questions (token) WHERE state < 2",
    "CREATE INDEX questions_open ON questions (asked, id) WHERE state = 0",
    "CREATE INDEX questions_by_role ON questions (role, asked, id) WHERE state = 0",
    "CREATE INDEX questions_by_principal ON questions (namespace, asked, id) WHERE state = 0 AND role = ''",
    "CREATE INDEX questions_answered ON questions (token) WHERE state = 1",
    "CREATE INDEX claims_by_owner ON claims (network, owner, recoverable, due)",
    "CREATE INDEX claims_by_family ON claims (family)",
    "CREATE INDEX claims_by_run ON claims (run_id, context)",
    "CREATE INDEX claims_by_place ON claims (context, place)",
    "CREATE INDEX claims_cancelled ON claims (owner) WHERE cancel IS NOT NULL",
)

#: What makes each format version from the one before. Both stores number them alike.
MIGRATIONS = HISTORY_TABLES, RECOVERY_TABLES, RUN_TABLES
FORMAT_VERSION = len(MIGRATIONS)


def migrations_from(version: int, types: dict[str, str]) -> list[str]:
    return [statement.format(**types) for step in MIGRATIONS[version:] for statement in step]


def older_format(store: object, version: int) -> StoreFormatError:
    return StoreFormatError(
        f"{store} has the older format version {version}, of which read_only=True gives only the history. Stop the "
        f"servers of earlier releases and open it once without read_only, which brings it up to {FORMAT_VERSION}."
    )


def newer_format(store: object, version: int) -> StoreFormatError:
    return StoreFormatError(
        f"{store} has the newer format version {version}, and this m4trix_trio reads up to {FORMAT_VERSION}. "
        "Upgrade m4trix_trio."
    )
