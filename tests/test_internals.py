"""docs/internals.md stays in step with the code. `test_docs.py` runs its example and follows its links."""

import re

from docs import make_phases
from m4trix_trio.runtime.run.state import TRANSITIONS, Phase, Signal
from tests.test_examples import ROOT

TEXT = make_phases.PAGE.read_text(encoding="utf-8")
SOURCES = list((ROOT / "m4trix_trio").rglob("*.py"))


def test_the_page_has_the_phases_as_they_are_drawn_today():
    assert make_phases.page() == TEXT, "Run python docs/make_phases.py"


def test_the_table_of_transitions_can_be_read_back_from_the_diagram():
    drawn = {phase: {} for phase in Phase}
    for phase, target, signals in re.findall(r"(\w+) --> (\w+): (.*)", make_phases.diagram()):
        drawn[Phase[phase]].update({Signal[name]: Phase[target] for name in signals.split(", ")})
    assert drawn == TRANSITIONS


def test_the_files_that_the_page_names_exist():
    named = set(re.findall(r"(?<![\w./])\w[\w/]*\.py", TEXT)) - {"docs/make_phases.py"}
    assert named
    assert [name for name in named if not any(path.match(name) for path in SOURCES)] == []


def test_the_classes_and_methods_that_the_page_names_exist():
    source = "".join(path.read_text(encoding="utf-8") for path in SOURCES)
    defined = {"TrioToken", *re.findall(r"(?:class|def) (\w+)", source)}
    named = {part for name in re.findall(r"`([A-Z][a-z][\w.]*)`", TEXT) for part in name.split(".")}
    assert named
    assert named - defined == set()
