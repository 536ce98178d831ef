"""Input past each documented limit is refused, by a process with a cap on its memory and its processor time."""

import sys

import pytest

from tests.past_limits import CASES
from tests.test_examples import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


@pytest.fixture(scope="module")
def capped():
    return run("-m", "tests.past_limits")


@pytest.mark.parametrize("limit", [each.__name__ for each in CASES])
def test_input_past_a_limit_is_refused_within_the_caps(limit, capped):
    assert limit in capped.stdout.split(), f"It exited with {capped.returncode}.\n{capped.stderr}"
