"""The console and the saved page, in Chromium."""

import pytest

from tests.browser import browser
from tests.cli.test_runs import m4trix

from .kit import NASTY, Tab, console, network, start

ENTER = "\ue007"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("browser")) as page:
        yield Tab(page)


@pytest.fixture
def db(tmp_path):
    start(path := str(tmp_path / "store.db"), "work")
    start(path, "fail", recover=False)
    return path


@pytest.mark.parametrize("is_saved", [False, True], ids=["live", "saved"])
def test_a_search_leads_to_a_tool_call_with_its_tries_and_a_failure_shows_its_cause(tab, db, tmp_path, is_saved):
    with console(db) as client:
        if is_saved:
            save = "inspect", "chat", "--principal", "ann", "--html", str(page := tmp_path / "page.html")
            m4trix(db, *save)
            assert [each for each in ("a private cause", "the line is busy") if each in page.read_text()] == []
            m4trix(db, *save, "--private")
        tab.open((tmp_path / "page.html").as_uri() if is_saved else client.base_url)
        tab.click("td a", "fail")
        tab.wait_for("aside .cause", "ValueError: a private cause")
        tab.wait_for(".note", "only under recover=True")
        tab.type("[name=q]", f"NEEDLE{ENTER}")
        tab.click(".hit", "needle")
        tab.wait_for("aside h3", "tool fetch")
        assert tab.texts("aside .string") == [f'"{NASTY}"', f'"{"long " * 100}needle"']
        assert tab.texts("aside .cause") == ["ConnectionError: the line is busy"]
        assert (tab.texts(".lane"), tab.texts("img")) == (["outside", "worker"], [])
        assert "2 tries" in tab.texts(".row[aria-level='3']")[0]
        tab.click(".row", "console-done")
        tab.wait_for("aside .literal", str(2**63 - 1))


def test_children_and_parents_link_to_each_other(tab, db):
    with console(db) as client:
        tab.open(client.base_url)
        tab.click("td a", "work")
        tab.click(".row", "childconsole-job")
        tab.click("aside dd a")
        tab.click("dd a", "work")
        tab.wait_for("h1", "Run work")


def test_a_new_run_appears_and_is_answered_and_goes_on_as_a_second_attempt(tab, db):
    with console(db, network) as client:
        tab.open(client.base_url)
        tab.click("button", "waiting")
        tab.wait_for(".empty")
        start(db, "ask")
        tab.click("td a", "ask")
        tab.click("button", "Answer")
        tab.type(".answer select", "true")
        tab.type(".answer textarea", "1.5")
        tab.click("button", "Send")
        tab.wait_for(".problem", "$.limit")
        tab.type(".answer textarea", "\ue003\ue003")
        tab.click("button", "Send")
        tab.wait_for(".question", gone=True)
        start(db)
        tab.wait_for("h1", "completed")
        tab.wait_for(".row", "2 attempts")


def test_a_run_is_cancelled_and_a_console_that_has_stopped_is_said_to_have(tab, db):
    start(db, "ask")
    with console(db, network) as client:
        tab.open(f"{client.base_url}#run?session=chat&principal=ann&run=ask")
        tab.wait_for(".question")
        tab.click("button", "Cancel run")
        tab.type("[aria-label=Reason]", f"no longer needed{ENTER}")
        tab.wait_for(".row", "no longer needed")
    tab.click("nav a", "Runs")
    tab.wait_for("#trouble", "cannot be reached")


def test_every_view_fits_a_phone(tab, db):
    start(db, "ask")
    tab.emulate(375, 800, "dark")
    views = {
        "runs": ("td", "a private cause"),
        "run?session=chat&principal=ann&run=work": ("aside h3", "console-job"),
        "questions": (".question", "managers"),
        "usage": (".figures", "$1.00"),
        "network": (".is-agent", "worker"),
    }
    with console(db, network) as client:
        for view, shown in views.items():
            tab.open(f"{client.base_url}#{view}")
            tab.wait_for(*shown)
            assert tab.script("return document.documentElement.scrollWidth") <= 375, view
