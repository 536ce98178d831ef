"""Reading one run a page at a time, from any store."""

from collections.abc import Iterable

from ..core.envelope import StoredEvent
from .interface import PAGE_EVENTS, Store, StoreKey

PAGE_BYTES = 256 * 1024


def page_length(sizes: Iterable[int]) -> int:
    """How many events of these sizes make a page. The event that fills the page is its last."""
    count = total = 0
    for size in sizes:
        count += 1
        if (total := total + size) >= PAGE_BYTES:
            break
    return count


async def read_run_page(
    store: Store,
    key: StoreKey,
    run_id: str,
    *,
    after: str | None = None,
    limit: int = PAGE_EVENTS,
    backward: bool = False,
) -> list[StoredEvent] | None:
    """`Store.read_run_page`. It never bypasses the `read_run` of a subclass or a wrapper that does not page."""
    nearest = next((vars(cls) for cls in type(store).__mro__ if vars(cls).keys() & {"read_run", "read_run_page"}), ())
    read = type(store).read_run_page if "read_run_page" in nearest else Store.read_run_page
    return await read(store, key, run_id, after=after, limit=limit, backward=backward)
