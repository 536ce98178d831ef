"""Finding text in a session: in its events, in what its steps were given and gave, and in the causes of failures."""

from collections.abc import AsyncIterator

import msgspec

from m4trix_trio.stores import START, Listing, LoggedEffect, RunQuery, Store, StoreInspector, StoreKey, list_runs

from .entries import Json

HITS_SHOWN = 200
_PAGE = 2000
_BEFORE, _AFTER = 50, 120


def each_effect(inspector: StoreInspector, key: StoreKey) -> AsyncIterator[LoggedEffect]:
    async def read(after: tuple[str, int] | None) -> tuple[list[LoggedEffect], tuple[str, int] | None]:
        page = await inspector.effects(key, after=after or ("", 0), limit=_PAGE)
        return page, (page[-1].run_id, page[-1].position) if page else None

    return Listing(read)


async def search(store: Store, inspector: StoreInspector, key: StoreKey, text: str) -> Json:
    """Case does not matter. It stops at the first hit that would not be shown."""
    hits: list[Json] = []
    as_stored = msgspec.json.encode(text).decode()[1:-1]
    needles = dict.fromkeys([text.lower(), as_stored.lower()])

    def excerpt(stored: str) -> list[str] | None:
        lowered = stored.lower()
        for needle in needles:
            if (start := lowered.find(needle)) >= 0:
                shown, end = stored if len(stored) == len(lowered) else lowered, start + len(needle)
                return [shown[max(start - _BEFORE, 0) : start], shown[start:end], shown[end : end + _AFTER]]
        return None

    page = await store.read_context(key, after=START, limit=_PAGE)
    while page.events and not page.reset and len(hits) <= HITS_SHOWN:
        for event in page.events:
            if found := excerpt(f"{event.name} {event.data.decode()}"):
                meta = event.meta
                hits.append({"run": meta.run_id, "item": meta.event_id, "at": meta.ts, "excerpt": found})
        page = await store.read_context(key, after=page.head, limit=_PAGE)
    async for effect in each_effect(inspector, key):
        if len(hits) > HITS_SHOWN:
            break
        data = bytes(effect.input if effect.state is None else effect.value).decode()
        if effect.kind in ("step", "tool", "child") and (found := excerpt(f"{effect.name} {data}")):
            hits.append({"run": effect.run_id, "item": str(effect.position), "at": effect.at * 1000, "excerpt": found})
    failed = RunQuery(statuses="failed", namespace=key.namespace, context_id=key.context_id, children=True)
    async for run in list_runs(store, failed):
        if len(hits) > HITS_SHOWN:
            break
        if run.ended_at and (found := excerpt(run.error or "")):
            hits.append({"run": run.id, "at": run.ended_at.timestamp() * 1000, "excerpt": found})
    return {"hits": sorted(hits[:HITS_SHOWN], key=lambda hit: hit["at"]), "hasMore": len(hits) > HITS_SHOWN}
