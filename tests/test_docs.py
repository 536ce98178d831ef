"""A page's Python blocks are one program, which must print its text blocks. `.ci/run` runs the shell blocks."""

import re
import runpy

import pytest

from docs import make_api
from tests.http.kit import events_in, served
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
    assert sorted(int(section.split()[0]) for section in sections) == list(range(1, 29))
    for section in sections:
        named = re.findall(r"`(test_\w+)`", section)
        assert (bool(named), "```python" in section) == (True, True)
        assert [name for name in named if f"def {name}(" not in tests] == []


async def test_the_tutorials_app_keeps_a_bill_for_each_context(tmp_path, capsys):
    (program := tmp_path / "cafe.py").write_text("\n".join(blocks(ROOT / "docs/tutorial.md", "python")), "utf-8")
    app = runpy.run_path(str(program))["app"]
    async with app.open(), served(app) as client:
        first = await client.post("/", json={"drink": "tea"})
        again = await client.post("/", json={"drink": "mocha"}, headers={"X-Context-Id": first.headers["x-context-id"]})
    assert (events_in(again)[0], capsys.readouterr().out) == (("served", {"text": "mocha: 650 so far"}), "")


def test_the_api_page_is_up_to_date():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.page(), "Run python docs/make_api.py"


def test_every_public_name_and_method_has_a_docstring():
    assert make_api.undocumented() == []


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []
