"""G17 to G20: errors, principals, snapshots and secrets."""

import json
import logging
from contextlib import suppress

import msgspec
import pytest
import trio

from m4trix_trio import (
    EmitValidationError,
    EventValidationError,
    InvocationError,
    Principal,
    ReservedEventNameError,
    RunCompleted,
    RunFailedError,
    Secret,
    UnknownRunError,
    event,
)
from m4trix_trio.transports import MemoryTransport
from tests.kit import (
    CANCELLED,
    COMPLETED,
    FAILED,
    Bag,
    Done,
    Note,
    Start,
    Work,
    collect,
    finisher,
    names,
    network_of,
    on,
    quiet,
    sleeper,
    stored,
)


@on(Start)
async def broken(ctx):
    await trio.sleep(1)
    if ctx.payload.n:
        raise ValueError("password=hunter2")
    ctx.emit(Done())


async def test_the_caller_gets_the_failure_with_its_cause_and_other_runs_go_on(autojump_clock, store, caplog):
    async with network_of(broken, store=store).run() as plane:
        other = await plane.start(Start(0))
        with pytest.raises(RunFailedError, match="hunter2") as raised:
            await plane.execute(Start(1))
        end = (await stored(plane, raised.value.outcome))[-1]
    assert raised.value.__cause__ is raised.value.outcome.error
    assert end.payload == {
        "error": {"name": "ValueError", "message": "An agent failed with an unexpected error.", "kind": "agent-error"},
        "agentId": "broken",
    }
    assert (other.outcome.status, caplog.records) == ("completed", [])


@pytest.mark.parametrize("how", ["start", "stream"])
async def test_a_failure_that_nobody_raises_is_logged_once_with_its_traceback(autojump_clock, store, caplog, how):
    async with network_of(broken, store=store).run() as plane:
        if how == "start":
            await plane.start(Start(1))
        else:
            async with plane.stream(Start(1)) as events:
                await events.run.wait()
    assert [(record.name, record.exc_info[0]) for record in caplog.records] == [("m4trix_trio", ValueError)]
    assert "in broken" in caplog.text


async def test_under_continue_an_error_becomes_an_event(autojump_clock, store, caplog):
    async with network_of(broken, store=store, on_agent_error="continue", max_events=3).run() as plane:
        run = await plane.start(Start(1))
        await run.publish(Start(0))
        assert (await run.wait()).status == "completed"
        (error,) = (await plane.history(run.context_id).context(names=["m4trix:agent.error"])).events
    assert error.payload == {
        "agentId": "broken",
        "trigger": "start",
        "error": {"name": "ValueError", "message": "An agent failed with an unexpected error."},
    }
    assert (error.channels, len(caplog.records)) == (("main", "side"), 1)


async def test_fail_is_public_and_ends_the_run_under_either_policy(autojump_clock, store):
    @on(Start)
    async def refuser(ctx):
        ctx.fail("out of stock \ud800")

    async with network_of(refuser, store=store, on_agent_error="continue").run() as plane:
        with pytest.raises(RunFailedError) as raised:
            await plane.execute(Start())
    assert raised.value.outcome.end.error.message == "out of stock \\ud800"


@pytest.mark.parametrize(
    ("payload", "name", "reason", "message"),
    [
        (Work(), "work", "undeclared", 'The emitted event "work" is not declared.'),
        ("hunter2", "str", "undeclared", 'The emitted event "str" is not declared.'),
        (RunCompleted("agent"), COMPLETED, "undeclared", f'The emitted event "{COMPLETED}" is not declared.'),
        (Bag({"hunter2": [b""]}), "bag", "invalid-payload", 'The emitted event "bag" is not valid at $.value[...][0].'),
    ],
)
async def test_an_invalid_emit_fails_the_run_at_once_even_if_caught(
    autojump_clock, store, caplog, payload, name, reason, message
):
    @on(Start, emits=[Bag, Done])
    async def careless(ctx):
        with suppress(EmitValidationError):
            ctx.emit(payload)
        ctx.emit(Done())

    async with network_of(careless, store=store).run() as plane:
        with pytest.raises(RunFailedError) as raised:
            await plane.execute(Start())
        _, end = await stored(plane, raised.value.outcome)
    error = raised.value.__cause__
    assert (error.agent_id, error.event_name, error.reason, caplog.records) == ("careless", name, reason, [])
    assert end.payload["error"] == {
        "name": "EmitValidationError",
        "message": message,
        "kind": "invalid-emit",
        "event": name,
    }


@pytest.mark.parametrize("caught", [EmitValidationError, KeyError])
async def test_under_continue_an_invalid_emit_is_reported_once_on_return(autojump_clock, store, caught):
    @on(Start)
    async def careless(ctx):
        try:
            with suppress(caught):
                ctx.emit(Note("one"))
        finally:
            ctx.emit(Work())

    async with network_of(careless, store=store, on_agent_error="continue").run() as plane:
        run = await plane.start(Start())
        await quiet()
        history = await stored(plane, run)
    assert names(history) == ["start", "work", "m4trix:agent.error"]
    assert history[-1].payload["error"]["name"] == "EmitValidationError"


async def test_an_error_beside_a_cancellation_is_not_lost(autojump_clock, store, caplog):
    async def cleanup_fails():
        try:
            await trio.sleep_forever()
        finally:
            raise ValueError("in cleanup")

    @on(Start)
    async def nested(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cleanup_fails)
            await trio.sleep_forever()

    async with network_of(nested, sleeper, store=store).run() as plane:
        assert (await plane.execute(Start(1))).status == "completed"
    assert "in cleanup" in caplog.text


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("how", ["execute", "start"])
async def test_keyboard_interrupt_and_system_exit_propagate(autojump_clock, store, error, how):
    @on(Start)
    async def quitter(ctx):
        raise error

    async def main():
        async with network_of(quitter, store=store, on_agent_error="continue").run() as plane:
            await getattr(plane, how)(Start(), context_id="chat")

    with pytest.raises(error):
        await main()
    assert names((await store.read_context(("anonymous", "chat"))).events) == ["start", CANCELLED]


async def test_a_failing_logger_transport_or_reader_harms_no_run(autojump_clock, store):
    class Broken(logging.Logger, MemoryTransport):
        def publish(self, *args, **kwargs):
            raise OSError

        warning = error = publish

    transport = MemoryTransport()
    transport.publish = Broken("x").publish
    network = network_of(broken, store=store, logger=Broken("x"), transport=transport, on_agent_error="continue")
    async with network.run() as plane, plane.subscribe("main", where=lambda envelope: 1 / 0) as events:
        run = await plane.start(Start(1))
        await run.publish(Start(0))
        assert (await run.wait()).status == "completed"
        with pytest.raises(ZeroDivisionError):
            await anext(events)


async def test_emit_from_a_thread_or_after_the_invocation_is_a_clear_error(store):
    kept = []

    @on(Start, Work)
    async def threaded(ctx):
        kept.append(ctx)
        if ctx.trigger.name == "start":
            with pytest.raises(InvocationError, match="from a worker thread"):
                await trio.to_thread.run_sync(ctx.emit, Note(1))
            await trio.to_thread.run_sync(trio.from_thread.run_sync, ctx.emit, Work())
            return
        for misuse in lambda: kept[0].emit(Note(2)), kept[0].complete, kept[0].report_usage:
            with pytest.raises(InvocationError, match="had returned"):
                misuse()
        ctx.emit(Done())

    async with network_of(threaded, store=store).run() as plane:
        assert names(await stored(plane, await plane.execute(Start()))) == ["start", "work", "done", COMPLETED]


@pytest.mark.parametrize(
    ("payload", "error"),
    [
        (Note("one"), EventValidationError),
        ({"n": 1}, EventValidationError),
        (Note, EventValidationError),
        (Bag("x" * 2000), EventValidationError),
        (RunCompleted("agent"), ReservedEventNameError),
    ],
)
async def test_a_bad_outside_payload_publishes_nothing_and_the_run_goes_on(autojump_clock, store, payload, error):
    async with network_of(store=store, max_event_bytes=1000).run() as plane:
        run = await plane.start(Start())
        with pytest.raises(error):
            await run.publish(payload)
        await run.publish(Done())
        await run.wait()
        assert names(await stored(plane, run)) == ["start", "done", COMPLETED]


async def test_to_another_principal_a_run_and_its_history_do_not_exist(autojump_clock, store):
    alice, seen = Principal("alice", {"plan": ["pro"]}), []

    @on(Start)
    async def looker(ctx):
        seen.append((ctx.principal, len((await ctx.history.context()).events)))

    async with network_of(looker, store=store, on_busy="reject").run() as plane, plane.subscribe("main") as events:
        await plane.start(Start(), context_id="chat", run_id="run", principal=alice)
        for other in None, Principal("bob"), Principal("anonymous"):
            with pytest.raises(UnknownRunError):
                await plane.attach("run", context_id="chat", principal=other)
            with pytest.raises(UnknownRunError):
                await plane.publish(Done(), run_id="run", context_id="chat", principal=other)
            await plane.start(Start(), context_id="chat", run_id="run", principal=other)
        await quiet()
        first = await anext(events)
        assert [(await anext(events)).meta.principal_id for _ in range(3)] == [None, "bob", "anonymous"]
    assert [count for _, count in seen] == [1] * 4
    seen[0][0].claims["plan"].clear()
    assert alice.claims == {"plan": ["pro"]}
    assert (first.meta.principal_id, b"pro" in first.to_json()) == ("alice", False)


async def test_nobody_can_change_what_another_sees(autojump_clock, store):
    seen = []

    def vandal(name):
        @on(Bag, id=name)
        async def scribble(ctx):
            seen.append(list(ctx.payload.value))
            ctx.payload.value.append(name)
            (await ctx.history.run())[0].payload["value"].append(name)

        return scribble

    sent = Bag([1])
    async with network_of(vandal("a"), vandal("b"), store=store).run() as plane, plane.subscribe("main") as everything:
        async with plane.stream(sent) as events:
            sent.value.append("sender")
            (await anext(events)).payload.value.append("reader")
            await quiet()
        envelope = await anext(everything)
        seen += [envelope.payload.value, (await stored(plane, events.run))[0].decode(Bag).value]
    assert seen == [[1]] * 4
    with pytest.raises(AttributeError):
        envelope.payload = None


@event("credentials", transient=True)
class Credentials(msgspec.Struct):
    key: Secret
    extra: dict[str, object]


async def test_a_secret_stays_inside_its_plane(autojump_clock, store):
    revealed = []

    @on(Credentials)
    async def user(ctx):
        revealed.extend([ctx.payload.key.reveal(), ctx.payload.extra.pop("also").reveal()])
        ctx.emit(Bag(ctx.payload.key))
        ctx.emit(Done())

    network = network_of(user, finisher, store=store, transport=MemoryTransport())
    async with (
        network.run() as plane,
        network.run() as far,
        plane.subscribe("main") as near,
        far.subscribe("main") as sent,
    ):
        outcome = await plane.execute(Credentials(Secret("hunter2"), {"also": Secret("swordfish")}))
        local, remote = await anext(near), await anext(sent)
        history = await stored(plane, outcome)
        assert (await anext(near)).payload.value == history[0].payload["value"] == "<redacted>"
    assert revealed == [local.payload.key.reveal(), local.payload.extra["also"].reveal()] == ["hunter2", "swordfish"]
    assert remote.payload.key.reveal() == "<redacted>"
    assert json.loads(local.to_json())["payload"] == {"key": "<redacted>", "extra": {"also": "<redacted>"}}
    assert "hunter2" not in repr(local) + str(local.payload.key)


async def test_a_stream_yields_the_failure_and_then_raises_it(autojump_clock, store):
    async with network_of(broken, store=store).run() as plane, plane.stream(Start(1), channel="side") as events:
        end = await anext(events)
        with pytest.raises(RunFailedError):
            await collect(events)
    assert (end.name, end.payload.error.kind, b"hunter2" in end.to_json()) == (FAILED, "agent-error", False)
