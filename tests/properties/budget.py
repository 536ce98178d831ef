"""How many cases the property tests run. They are seeded, so the same number gives the same cases."""

import os

from hypothesis import HealthCheck, Phase, settings

CASES = int(os.environ.get("M4TRIX_CASES", "1200"))
SHRINK = "M4TRIX_NO_SHRINK" not in os.environ


def cases(share=1.0, **options):
    return settings(
        max_examples=max(1, round(CASES * share)),
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[Phase.explicit, Phase.generate] + [Phase.shrink] * SHRINK,
        suppress_health_check=list(HealthCheck),
        **options,
    )
