"""Adding up what runs used. Each run gives only its own usage, so that a child's counts once."""

from collections import Counter, defaultdict
from functools import reduce

import attrs
import msgspec

from m4trix_trio import ModelUsage, RunInfo
from m4trix_trio.stores import RunQuery

from .database import Database
from .runs import each_run, print_json
from .terminal import as_line

HEADINGS = "runs", "input", "output", "cache read", "cache write", "total", "cost (USD)"


def _shares(run: RunInfo, by: str) -> dict[str | None, ModelUsage]:
    """None stands for no principal, or for what was reported with no model."""
    usage = run.own_usage
    if by == "model":
        unnamed = usage.less(reduce(ModelUsage.plus, usage.by_model.values(), ModelUsage()))
        shares: dict[str | None, ModelUsage] = dict(usage.by_model.items())
        return shares if unnamed == ModelUsage() else {**shares, None: unnamed}
    return {run.principal_id if by == "principal" else run.started_at.date().isoformat(): usage}


async def print_usage(db: Database, query: RunQuery, by: str, as_json: bool) -> None:
    sums, counts = defaultdict[str | None, ModelUsage](ModelUsage), Counter[str | None]()

    def add(run: RunInfo) -> None:
        for group, share in _shares(run, by).items():
            sums[group] = sums[group].plus(share)
            counts[group] += 1

    await each_run(db, attrs.evolve(query, children=True), add)
    groups = sorted(sums, key=lambda group: group or "")
    if as_json:
        for group in groups:
            print_json({by: group, "runs": counts[group], **msgspec.to_builtins(sums[group])})
        return
    rows = [(by, *HEADINGS), *(_row(as_line(group or "-"), str(counts[group]), sums[group]) for group in groups)]
    rows.append(_row("total", "", reduce(ModelUsage.plus, sums.values(), ModelUsage())))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures in rows:
        print(name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), sep="  ")


def _row(name: str, runs: str, usage: ModelUsage) -> tuple[str, ...]:
    tokens = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    return name, runs, *map(str, (*tokens, usage.total_tokens)), f"{usage.cost_usd:.4f}"
