import pytest

from .kit import new_disk


@pytest.fixture
def disk():
    with new_disk() as disk:
        yield disk
