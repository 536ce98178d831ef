import pytest

from tests.planted_bugs import BUGS, ROOT


@pytest.mark.parametrize("name", BUGS)
def test_each_bug_can_still_be_planted_in_exactly_one_place(name):
    file, old, new = BUGS[name]
    source = (ROOT / "m4trix_trio" / file).read_text()
    assert source.count(old) == 1
    compile(source.replace(old, new), file, "exec")
