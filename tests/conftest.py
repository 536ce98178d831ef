import signal

import pytest

from m4trix_trio.stores import MemoryStore
from tests.kit import WaitingStore

pytest.register_assert_rewrite("tests.properties.lockstep")

# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=[MemoryStore, WaitingStore], ids=["memory", "waiting"])
def store(request):
    """Runs a test with the in-memory store, and again with one that really waits."""
    return request.param()
