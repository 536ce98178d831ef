import io
from contextlib import suppress
from typing import Protocol

import pytest

from m4trix_trio import (
    ArgumentError,
    EmitValidationError,
    EventValidationError,
    Principal,
    ReplyTimeoutError,
    ResourceError,
    ToolContext,
    ToolInputError,
    tool,
)
from m4trix_trio.assistant import Prompt, ToolCall, ToolCalls, ToolReply, conversation
from tests.kit import Answer, Ask, Done, Note, Start, Token, Work, network_of, on


async def test_invoke_returns_what_was_emitted_and_complete_does_nothing():
    @on(Start)
    async def talker(ctx):
        ctx.emit(Token(len(await ctx.history.run())))
        ctx.report_usage(input_tokens=1)
        await ctx.flush()
        ctx.complete()
        ctx.emit(Done())

    assert await talker.invoke(Start()) == [Token(1), Done()]


async def test_invoke_gives_history_a_principal_and_resources():
    @on(Start)
    async def curious(ctx):
        ctx.resource(io.TextIOBase).write(ctx.principal.id)
        ctx.emit((await ctx.history.latest([Note])).event.decode(Note))

    output = io.StringIO()
    history = [Note(1), Note(2), Work()]
    assert await curious.invoke(Start(), history=history, principal=Principal("ada"), resources=[output]) == [Note(2)]
    assert output.getvalue() == "ada"


async def test_reply_answers_requests():
    @on(Start)
    async def asker(ctx):
        ctx.emit(Done((await ctx.emit_and_await(Ask(2), Answer)).payload.n))

    async def doubled(request):
        return Answer(2 * request.n)

    assert await asker.invoke(Start(), reply=doubled) == [Ask(2), Done(4)]
    assert await asker.invoke(Start(), reply=lambda request: Answer(1)) == [Ask(2), Done(1)]
    for reply in None, lambda request: Note():
        with pytest.raises(ReplyTimeoutError, match="reply="):
            await asker.invoke(Start(), reply=reply)


async def test_fail_a_caught_invalid_emit_and_a_wrong_trigger_make_invoke_raise():
    @on(Start)
    async def troubled(ctx):
        with suppress(EmitValidationError):
            ctx.emit(Note("one")) if ctx.payload.n else ctx.fail(KeyError())

    for payload, error in (Start(0), KeyError), (Start(1), EmitValidationError), (Work(), EventValidationError):
        with pytest.raises(error):
            await troubled.invoke(payload)


async def test_a_plane_gives_resources_by_type():
    class Clock(Protocol):
        def now(self): ...

    found = []

    @on(Start)
    async def needy(ctx):
        found.append(ctx.resource(Clock))
        with pytest.raises(ResourceError, match="no resource of type int"):
            ctx.resource(int)
        ctx.complete()

    async with network_of(needy).run(resources={Clock: "the clock"}) as plane:
        await plane.execute(Start())
    assert found == ["the clock"]
    for resources in [1, 2], {"name": 1}, 5:
        with pytest.raises(ArgumentError, match="resources"):
            network_of().run(resources=resources)


async def test_a_fold_under_invoke_sees_the_replies_the_trigger_and_the_emits_as_in_a_run():
    seen = []

    @on(Prompt, emits=[ToolCalls], folds=[conversation])
    async def reader(ctx):
        ctx.emit(ToolCalls("More.", ()))
        seen.append([segment.data for segment in (await ctx.read(conversation)).segments])
        seen.append(await ctx.history.run())

    calls = ToolCall("a", "add", "{}"), ToolCall("b", "add", "{}")
    replies = ToolReply(0, "add", True, "1"), ToolReply(1, "add", True, "2")
    history = [Prompt("Add."), ToolCalls("Adding.", calls), *replies]
    await reader.invoke(Prompt("Again."), history=history)
    turns, stored = seen
    assert ([turn.text for turn in turns], turns[1].replies) == (["Add.", "Adding.", "Again.", "More."], replies)
    assert (stored[-1].meta.causation_id, stored[-1].meta.agent_id) == (stored[-2].event_id, "reader")
    assert conversation.apply_all(history).segments[1].data.replies == replies
    await reader.invoke(Prompt("Again."), history=stored[:4])
    assert seen[2][:3] == turns[:3]


async def test_a_tool_can_be_called_as_its_function_or_invoked_with_a_context():
    @tool
    def double(n: int) -> int:
        return 2 * n

    @tool
    async def ask(ctx: ToolContext[Ask], n: int) -> str:
        return f"{ctx.principal.id} {(await ctx.emit_and_await(Ask(n), Answer)).payload.n}"

    assert (double(2), double(n=3), await double.invoke({"n": 4})) == (4, 6, (8, []))
    assert await ask.invoke({"n": 1}, principal=Principal("ada"), reply=lambda _: Answer(5)) == ("ada 5", [Ask(1)])
    with pytest.raises(ToolInputError):
        await double.invoke({"n": "many"})
