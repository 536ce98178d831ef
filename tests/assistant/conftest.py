import pytest

from tests.assistant.strict import PROBLEMS


@pytest.fixture(autouse=True)
def _every_request_is_one_that_providers_accept():
    PROBLEMS.clear()
    yield
    assert PROBLEMS == []
