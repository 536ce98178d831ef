import pytest

from m4trix_trio.stores import MemoryStore
from tests.kit import WaitingStore

pytest.register_assert_rewrite("tests.properties.lockstep")


@pytest.fixture(params=[MemoryStore, WaitingStore], ids=["memory", "waiting"])
def store(request):
    """Runs a test with the in-memory store, and again with one that really waits."""
    return request.param()
