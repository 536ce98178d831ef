"""What the two contract suites share."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from typing import TypeVar

import trio

from ..core.envelope import Meta, StoredEvent, new_id, now_ms

T = TypeVar("T")

Case = Callable[[T], Awaitable[None]]
Opener = Callable[[], T | AbstractAsyncContextManager[T]]

CASE_SECONDS = 60

#: Values that a careless backend changes.
AWKWARD_PAYLOAD = {
    "text": "NUL \x00, a line\nbreak, \u2028, 'quotes\", \\, \U0001f30d",
    "key\x00": None,
    "date": "2027-01-02T03:04:05Z",
    "numbers": [0, -1, 2**63, 10**30, 0.1, 1.0, 1e300],
    "nested": {"empty": {}, "list": [[], [True, False]]},
}


def new_event(
    name: str = "note", run_id: str = "run", payload: object = None, channels: Iterable[str] = ("main",)
) -> StoredEvent:
    return StoredEvent.of(name, Meta(run_id, "context", new_id(), now_ms(), 0), payload, channels)


def expect(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        raise AssertionError(f"{what}: expected {expected!r}, got {actual!r}")


@contextmanager
def expect_error(error_type: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except error_type:
        return
    raise AssertionError(f"{what}: expected {error_type.__name__}, and nothing was raised")


def run_contract(cases: Iterable[Case[T]], open_subject: Opener[T]) -> None:
    async def run_case(case: Case[T]) -> None:
        async with AsyncExitStack() as stack:
            opened = open_subject()
            is_manager = isinstance(opened, AbstractAsyncContextManager)
            subject: T = await stack.enter_async_context(opened) if is_manager else opened  # type: ignore[arg-type, assignment]
            with trio.fail_after(CASE_SECONDS):
                await case(subject)

    failures: dict[str, Exception] = {}
    for case in cases:
        try:
            trio.run(run_case, case)
        except Exception as error:
            failures[case.__name__] = error
    if failures:
        listing = "".join(f"\n  {name}: {error!r}" for name, error in failures.items())
        cause = ExceptionGroup("The failures in full", list(failures.values()))
        raise AssertionError(f"The contract is broken in {len(failures)} cases:{listing}") from cause
