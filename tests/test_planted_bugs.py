import pytest

from tests.planted_bugs import BUGS, ROOT, RUNS, make_copy, planted, try_bug

#: The runtime takes whatever this line raises for a failure of the store.
IN_A_WRITE = "testing/faulty_store.py", "result = await call(*arguments, **options)"


@pytest.mark.parametrize("name", BUGS)
def test_each_bug_can_still_be_planted_in_exactly_one_place(name):
    tests, file, *edits = BUGS[name]
    assert (ROOT / tests).exists()
    compile(planted((ROOT / "m4trix_trio" / file).read_text(), *edits), file, "exec")


@pytest.mark.parametrize(
    ("code", "verdict", "reason"),
    [
        ("result = undefined", "REFUSED", "NameError: name 'undefined'"),
        ("result = self.undefined", "REFUSED", "AttributeError"),
        ("result = await call()", "REFUSED", "TypeError"),
        ("result = ''", "caught", "AssertionError"),
        (IN_A_WRITE[1], "MISSED", "passed"),
    ],
)
def test_a_bug_counts_as_caught_only_if_it_does_more_than_break_the_code(tmp_path, monkeypatch, code, verdict, reason):
    monkeypatch.setenv("M4TRIX_CASES", "30")
    make_copy(tmp_path)
    found = try_bug(tmp_path, RUNS, *IN_A_WRITE, code)
    assert (found[0], reason in found[1]) == (verdict, True), found
