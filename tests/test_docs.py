"""A page's Python blocks are one program, which must print its text blocks. `.ci/run` runs the shell blocks."""

import re

import pytest

from tests.test_examples import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_code_prints_what_the_page_says(page, tmp_path):
    program = tmp_path / "page.py"
    program.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    result = run("-W", "error", program)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.strip() == "".join(blocks(page, "text")).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_each_guarantee_has_an_example_and_names_tests_that_exist():
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    sections = re.split(r"^### G", (ROOT / "docs/semantics.md").read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]
    assert [int(section.split()[0]) for section in sections] == list(range(1, 24))
    for section in sections:
        named = re.findall(r"`(test_\w+)`", section)
        assert (bool(named), "```python" in section) == (True, True)
        assert [name for name in named if f"def {name}(" not in tests] == []
