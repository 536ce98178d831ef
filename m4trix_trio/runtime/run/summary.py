"""What a run says of itself in the store's list of runs."""

import traceback

from ...core import checks
from ...core.lifecycle import RunCompleted, RunEnd, RunFailed
from ...core.usage import Usage
from ...stores.interface import optional_method
from ...stores.run_info import RunSummary
from .environment import RunEnvironment, RunSpec

#: Of a longer traceback, the two ends are kept.
MAX_CAUSE_CHARACTERS = 64_000


def describe_cause(error: BaseException | None) -> str | None:
    if error is None:
        return None
    text, half = "".join(traceback.format_exception(error)), MAX_CAUSE_CHARACTERS // 2
    return checks.encodable(text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}")


def summary_of_end(end: RunEnd, parent_id: str | None, own_usage: Usage | None, cause: str | None) -> RunSummary:
    if isinstance(end, RunFailed):
        return RunSummary("failed", end.error.kind, parent_id, end.usage, own_usage, cause)
    return RunSummary(
        "completed" if isinstance(end, RunCompleted) else "cancelled", None, parent_id, end.usage, own_usage
    )


def note_run(env: RunEnvironment, spec: RunSpec, summary: RunSummary) -> None:
    """Tell a store with no ledger what a live run's events do not say. A failure here does not fail the run."""
    try:
        optional_method(env.store, "note_run")(spec.key, spec.id, summary)
    except Exception as error:
        env.log.report(spec.describe("the store could not note its summary"), error)
