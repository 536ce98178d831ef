import codecs
import json

import pytest
import trio

from m4trix_trio import EventValidationError, RunFailedError, is_fold_checkpoint, tool
from m4trix_trio.assistant import (
    Answer,
    ModelResponse,
    Prompt,
    ScriptedModel,
    ScriptError,
    ToolCall,
    UserTurn,
    assistant_network,
)
from m4trix_trio.testing import check_history
from tests.kit import collect


@tool
async def nap(seconds: int) -> str:
    await trio.sleep(seconds)
    return "z" * seconds


class Puppet:
    """Says each text or makes each list of naps in turn, and keeps the requests."""

    def __init__(self, *steps):
        self.steps, self.requests = iter(steps), []

    async def respond(self, request):
        self.requests.append(request)
        request.on_usage(input_tokens=2, output_tokens=1)
        if isinstance(step := next(self.steps), list):
            return ModelResponse([ToolCall("same id", "nap", json.dumps({"seconds": n})) for n in step])
        for piece in step:
            request.on_text(piece)
        return ModelResponse()


def results_in(turn):
    return [reply.text for _, reply in turn.answered()]


async def test_tools_run_in_parallel_and_the_answer_streams(autojump_clock, store, caplog):
    model = Puppet([3, 1], "ok \ud83c\udf0d")
    network = assistant_network(model, tools=[nap], store=store)
    async with network.run() as plane, plane.stream(Prompt("Rest."), channel="client", context_id="chat") as events:
        names = [each.name for each in await collect(events)]
        assert check_history(await plane.history("chat").context(), network=network) == []
    assert names[:-1] == ["tool-calls", "tool-reply", "tool-reply", "tools-done", *["token"] * 5, "answer"]
    assert (events.run.outcome.result(Answer), events.run.outcome.usage.total_tokens) == (Answer("ok \U0001f30d"), 6)
    assert (results_in(model.requests[1].turns[1]), round(trio.current_time()), caplog.records) == (["zzz", "z"], 3, [])


@pytest.mark.parametrize(("after", "answered"), [(0.5, 0), (2, 1)])
async def test_after_an_interruption_each_call_has_exactly_one_result(autojump_clock, store, after, answered):
    model = Puppet([9, 1], "Sorry.")
    async with assistant_network(model, tools=[nap], store=store).run() as plane:
        await plane.start(Prompt("Rest."), context_id="chat")
        await trio.sleep(after)
        await plane.execute(Prompt("Stop."), context_id="chat", on_busy="interrupt")
    first, step, second = model.requests[1].turns
    assert (first, second) == (UserTurn("Rest."), UserTurn("Stop."))
    assert ["outcome is unknown" in text for text in results_in(step)] == [True, not answered]


@pytest.mark.parametrize("steps", [49, 50])
async def test_fifty_model_calls_fit_the_run_limits_and_there_is_no_fifty_first(autojump_clock, steps):
    model = Puppet(*[[1] * 30] * steps, "Done.")
    async with assistant_network(model, tools=[nap], token_budget=10**6).run() as plane:
        outcome = await (await plane.start(Prompt("Rest."))).wait()
    assert (len(model.requests), outcome.kind) == (50, None if steps == 49 else "agent-error")
    assert steps == 49 or "50 steps" in outcome.end.error.message


async def test_past_its_budget_the_older_turns_are_summarized(autojump_clock, store):
    model = Puppet("a" * 2600, "The gist.", "b", "c")
    async with assistant_network(model, token_budget=1000, store=store).run() as plane:
        await plane.execute(Prompt("one"), context_id="chat")
        async with plane.stream(Prompt("two" * 500), context_id="chat") as events:
            assert [each.payload.text for each in await collect(events) if each.name == "token"] == ["b"]
        await plane.execute(Prompt("three"), context_id="chat")
        assert sum(map(is_fold_checkpoint, (await plane.history("chat").context()).events)) == 1
    assert model.requests[1].turns == [UserTurn("User: one\n\nAssistant: " + "a" * 2600)]
    assert [turn.text.replace("two", "")[-11:] for turn in model.requests[3].turns] == ["The gist.\n\n", "b", "three"]


async def test_a_blank_prompt_and_a_spent_script_are_clear_errors():
    async with assistant_network(ScriptedModel([])).run() as plane:
        with pytest.raises(EventValidationError):
            await plane.execute(Prompt(" \n"))
        with pytest.raises(RunFailedError, match="no entry left"):
            await plane.execute(Prompt("Hello."))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_script_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "script.json").write_bytes(
        '[\r\n{"type": "text", "text": " Привет,  世界 "}\r\n]'.encode(encoding)
    )
    async with assistant_network(ScriptedModel.from_file(path)).run() as plane:
        assert (await plane.execute(Prompt("Hello."))).result(Answer).text == " Привет,  世界 "


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b'[{"type": "text", "text": "caf\xe9"}]', "Save it as UTF-8"),
        (codecs.BOM_UTF8 + b"[\n{},]", "line 2"),
        (b'[{"type": "text", "txet": ""}]', r"unknown field `txet` - at `\$\[0\]`"),
        (b'{"type": "text", "text": ""}', "must be an array"),
    ],
)
def test_a_bad_script_says_what_is_wrong(tmp_path, content, says):
    (path := tmp_path / "script.json").write_bytes(content)
    with pytest.raises(ScriptError, match=says):
        ScriptedModel.from_file(path)
