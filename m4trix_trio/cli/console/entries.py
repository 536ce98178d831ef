"""Runs, events and effects as the page gets them. Times are in milliseconds since the epoch.

Stored JSON travels as text, so that the page can show large integers exactly, and a long value can be cut.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec

from m4trix_trio import RunInfo, StoredEvent, StoreFormatError
from m4trix_trio.stores import LoggedEffect, Store, StoreInspector, StoreKey

Json = dict[str, Any]

CHILDREN_SHOWN = 200
_EXCEPTION = re.compile(r"^(?: +\| )?(?:[\w<>]+\.)*(\w+(?:: .*)?)$", re.MULTILINE)


def describe_run(run: RunInfo) -> Json:
    """Its cause is only one line."""
    return {
        "run": run.id,
        "session": run.context_id,
        "principal": run.principal_id,
        "parentId": run.parent_id,
        "status": run.status,
        "kind": run.kind,
        "started": run.started_at.timestamp() * 1000,
        "ended": run.ended_at and run.ended_at.timestamp() * 1000,
        "usage": run.usage,
        "cause": run.error and _headline(run.error),
    }


def _headline(error: str) -> str:
    """The exception that follows a traceback's last frame, without its module. In a group, lines begin with a bar."""
    found = _EXCEPTION.search(error, max(error.rfind('  File "'), 0))
    return (found[1] if found else error.strip().partition("\n")[0])[:300]


async def describe_whole_run(store: Store, inspector: StoreInspector, key: StoreKey, run_id: str) -> Json | None:
    """With its whole cause and its family."""
    with suppress(StoreFormatError):  # an older format has only history
        if run := await inspector.run(key, run_id):
            parent = await inspector.parent(key, run_id)
            children = await inspector.children(key, run_id, limit=CHILDREN_SHOWN + 1)
            return describe_run(run) | {
                "error": run.error,
                "parent": parent and describe_run(parent),
                "children": [describe_run(child) for child in children[:CHILDREN_SHOWN]],
                "hasMoreChildren": len(children) > CHILDREN_SHOWN,
            }
    first, last = [await store.read_run_page(key, run_id, limit=1, backward=each) for each in (False, True)]
    return describe_run(RunInfo.of(key, first[0], last[0])) | {"children": []} if first and last else None


def describe_event(event: StoredEvent, width: int | None = None) -> Json:
    meta = event.meta
    entry = {"id": meta.event_id, "name": event.name, "at": meta.ts, "agent": meta.agent_id, "cause": meta.causation_id}
    if meta.correlation_id is not None:
        entry |= {"correlation": meta.correlation_id, "by": meta.answered_by}
    # The page reads the runtime's own events, so those are never cut.
    return entry | {"channels": event.channels} | _text(event.data, None if event.name.startswith("m4trix:") else width)


def describe_effect(effect: LoggedEffect, width: int | None = None) -> Json:
    entry = {
        "position": effect.position,
        "id": effect.id,
        "agent": effect.agent,
        "trigger": effect.trigger,
        "kind": effect.kind,
        "at": round(effect.at * 1000),
    }
    if effect.state is None:
        deadline = effect.deadline and effect.deadline * 1000
        begun = {"parent": effect.parent_id, "name": effect.name, "event": effect.event, "number": effect.number}
        return entry | begun | {"deadline": deadline} | _text(bytes(effect.input), width)
    if effect.kind == "child" and effect.state == "succeeded":
        end = StoredEvent.from_json(bytes(msgspec.json.decode(effect.value, type=dict[str, msgspec.Raw])["end"]))
        child = {"run": end.meta.run_id, "session": end.meta.context_id, "principal": end.meta.principal_id}
        entry["child"] = child | {"status": end.name.rpartition(".")[2]}
    return entry | {"state": effect.state} | _text(bytes(effect.value), width)


def _text(data: bytes, width: int | None) -> Json:
    if width is None or len(data) <= width:
        return {"json": data.decode()}
    return {"json": data[:width].decode(errors="ignore"), "isCut": True}
