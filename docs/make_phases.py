"""Draws the phases of a run in internals.md. Run `python docs/make_phases.py` after changing `TRANSITIONS`."""

from pathlib import Path

from m4trix_trio.runtime.run.state import TRANSITIONS, Phase, Signal

PAGE = Path(__file__).with_name("internals.md")
BEGIN, END = "<!-- Made by docs/make_phases.py -->", "<!-- End of what is made -->"


def diagram() -> str:
    """A run begins in a phase that nothing leads to, and is over in one that leads nowhere."""
    reached = {phase for moves in TRANSITIONS.values() for phase in moves.values()}
    arrows = [f"[*] --> {phase.name}" for phase in TRANSITIONS if phase not in reached]
    for phase, moves in TRANSITIONS.items():
        for target in dict.fromkeys(moves.values()):
            signals = ", ".join(signal.name for signal in moves if moves[signal] is target)
            arrows.append(f"{phase.name} --> {target.name}: {signals}")
        if not moves:
            arrows.append(f"{phase.name} --> [*]")
    return "\n".join(["```mermaid", "stateDiagram-v2", *(f"    {arrow}" for arrow in arrows), "```"])


def table(heading: str, members: type[Phase | Signal]) -> str:
    rows = (f"| `{each.name}` | {each.value[0].upper()}{each.value[1:]} |" for each in members)
    return "\n".join([heading, "|---|---|", *rows])


def page() -> str:
    """The page as it should be: what is between the two markers is drawn afresh."""
    before, rest = PAGE.read_text(encoding="utf-8").split(BEGIN)
    _, after = rest.split(END)
    tables = table("| Phase | The run |", Phase), table("| Signal | What has happened to the run |", Signal)
    return "\n\n".join([before + BEGIN, diagram(), *tables, END + after])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
