"""The commands `questions` and `answer`."""

import trio

from m4trix_trio import Principal
from m4trix_trio.cli.database import Database
from m4trix_trio.http import expose
from tests.http.test_questions import Wish, asking
from tests.kit import Done

from .test_runs import as_json, m4trix

network, other = asking(name="wishes"), asking(name="other")
app = expose(network, channel="client", trigger_events=[Wish])
ANN = Principal("ann")


def fill(db):
    """Return the ids of ann's question for the managers, and of two anonymous ones."""

    async def start(wish, **where):
        async with Database(db).open() as store, network.run(store=store, recover=True) as plane:
            await plane.start(wish, run_id="r", **where)

    trio.run(lambda: start(Wish("managers"), context_id="chat", principal=ANN))
    trio.run(lambda: start(Wish(count=2, either=True), context_id="\x1b[2J"))
    return [each["id"] for each in as_json(db, "questions")]


def test_questions_are_listed_and_filtered(db):
    def ids(*filters):
        return [each["id"] for each in as_json(db, "questions", *filters)]

    anns, *anonymous = fill(db)
    assert ids("--of", "managers") == ids("--principal", "ann") == ids("--session", "chat") == [anns]
    assert (ids("--anonymous"), ids("--limit", "1"), ids("--name", "no"), len(anonymous)) == (anonymous, [anns], [], 2)
    lines = m4trix(db, "questions", "--name", "ask").splitlines()
    assert lines[0].split()[2:] == [anns, "managers", "chat", "ann", "ask", '{"n":0}']
    assert lines[1].isprintable()


def test_an_answer_is_checked_and_stored_and_no_run_goes_on_until_a_plane_opens(db):
    def answer(*arguments, target="network", status=1):
        return m4trix(db, "answer", f"{__name__}:{target}", *arguments, status=status)

    async def finish():
        async with Database(db).open() as store, network.run(store=store, recover=True) as plane:
            return (await (await plane.attach("r", context_id="chat", principal=ANN)).wait()).result(Done)

    anns, either, _ = fill(db)
    assert all(part in answer(anns, '{"n": "x", "why": 1}') for part in ("$.n", "$.why", "still open"))
    assert "Give the answer's name" in answer(either, "{}")
    assert "no question" in answer(anns, '{"n": 1}', target="other")
    assert "that 'ann' may answer" in answer(anns, '{"n": 1}', "--by", "ann")
    assert "is stored" in answer(anns, '{"n": 7}', "--by", "mia", "--role", "managers", target="app", status=0)
    assert "is stored" in answer(either, "{}", "--name", "answer", status=0)
    assert len(as_json(db, "questions")) == 1
    assert [run["ended_at"] for run in as_json(db, "runs")] == [None, None]
    assert trio.run(finish) == Done(7)


def test_a_missing_file_has_no_questions_and_is_not_made(tmp_path):
    assert (m4trix(tmp_path / "db", "questions"), list(tmp_path.iterdir())) == ("", [])
