"""The wiring check's findings about folds that share a name."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..core.errors import WiringIssue
from ..folds.fold import Fold
from .setup import Wiring


def shared_fold_names(wiring: Wiring) -> Iterator[WiringIssue]:
    by_name: dict[str, dict[Fold[Any], str]] = {}
    for binding in wiring.bindings:
        for fold in binding.agent.folds:
            by_name.setdefault(fold.name, {}).setdefault(fold, binding.agent.id)
    for name, readers in by_name.items():
        if len(readers) > 1:
            agents = ", ".join(f'"{agent_id}"' for agent_id in readers.values())
            problem = f'Agents {agents} read different folds named "{name}"'
            remedy = "Define the fold once and share it, or give each its own name."
            versions = Counter(fold.version for fold in readers if fold.can_compact)
            if max(versions.values(), default=0) > 1:
                message = f"{problem}, which would restore each other's checkpoints. {remedy}"
                yield WiringIssue("fold-checkpoint-shared", message)
            else:
                yield WiringIssue("fold-name-shared", f"{problem}, each folded and cached on its own. {remedy}")
