"""PostgreSQL's views for operators, with text, timestamps and JSON where the tables have `bytea` and numbers.

No row may fail a query. Neither `text` nor `jsonb` can hold NUL, so it is shown as U+FFFD; what is damaged is shown
with escapes if it is text, and as NULL if it is JSON. The store itself never reads the views.
"""

from ..interface import OWN_NAMESPACES

_AS_TEXT = r"""CREATE OR REPLACE FUNCTION as_text(value bytea) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF position(decode('00', 'hex') IN value) > 0 THEN
        value := decode(replace(regexp_replace(encode(value, 'hex'), '..', E'\\& ', 'g'), '00 ', 'efbfbd'), 'hex');
    END IF;
    RETURN convert_from(value, 'UTF8');
EXCEPTION WHEN data_exception THEN
    RETURN encode(value, 'escape');
END $$"""

#: Escaped backslashes are spelled another way first, so that what follows one is not taken for an escape.
_AS_JSON = r"""CREATE OR REPLACE FUNCTION as_json(value bytea) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN replace(replace(convert_from(value, 'UTF8'), E'\\\\', E'\\u005c'), E'\\u0000', E'\\ufffd')::jsonb;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    RETURN NULL;
END $$"""

_AS_TIME = """CREATE OR REPLACE FUNCTION as_time(microseconds numeric) RETURNS timestamptz LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN microseconds BETWEEN 0 AND 1e18 THEN to_timestamp((microseconds / 1000000)::float8) END $$"""

_CONTEXT = """CASE WHEN substr(contexts.namespace, 1, 10) = 'principal:'
        THEN as_text(substr(contexts.namespace, 11)) END AS principal,
    as_text(context_id) AS context_id"""

_RUNS = f"""CREATE OR REPLACE VIEW runs_view AS SELECT
    context,
    {_CONTEXT},
    as_text(run_id) AS run_id,
    as_text(parent_id) AS parent_id,
    as_text(status) AS status,
    as_text(kind) AS kind,
    as_time(started) AS started,
    as_time(ended) AS ended,
    as_json(usage) AS usage,
    as_json(own_usage) AS own_usage,
    as_text(error) AS error
FROM runs JOIN contexts ON contexts.id = context"""

_EVENTS = f"""CREATE OR REPLACE VIEW events_view AS SELECT
    context,
    {_CONTEXT},
    position,
    as_text(run_id) AS run_id,
    as_text(event_id) AS event_id,
    as_text(name) AS name,
    CASE jsonb_typeof(as_json(body) -> 'meta' -> 'ts')
        WHEN 'number' THEN as_time((as_json(body) -> 'meta' ->> 'ts')::numeric * 1000) END AS time,
    as_json(body) -> 'payload' AS payload,
    as_json(body) -> 'meta' AS meta,
    as_json(body) -> 'channels' AS channels
FROM events JOIN contexts ON contexts.id = context
WHERE substr(namespace, 1, {len(OWN_NAMESPACES)}) <> '{OWN_NAMESPACES}'"""

VIEWS = _AS_TEXT, _AS_JSON, _AS_TIME, _RUNS, _EVENTS
