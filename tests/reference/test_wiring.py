"""Wiring that a network ported from TypeScript relies on."""

import dataclasses

import msgspec
import pytest

from m4trix_trio import (
    AgentNetwork,
    Context,
    EventAggregator,
    NetworkWiringError,
    Secret,
    ToolContext,
    agent,
    proxy,
    tool,
)
from tests.folds.kit import notes_fold
from tests.kit import Answer, Done, Note, Start, Work, names, stored
from tests.wiring.test_check import an_agent, defined, warnings_of


def errors_of(wire):
    with pytest.raises(NetworkWiringError) as raised:
        AgentNetwork.setup(wire)
    return [(issue.code, issue.event) for issue in raised.value.errors]


async def noter(ctx: ToolContext[Note]) -> None: ...


def test_a_custom_proxy_keeps_its_kind_config_and_direction():
    proxies = proxy.custom("queue", {"topic": "t"}), proxy.custom("socket", direction="both")
    network = AgentNetwork.setup(lambda net: net.create_channel("out").proxy(proxies[0]).proxy(proxies[1]))
    assert [(each.kind, each.config, each.direction) for each in network.channels["out"].proxies] == [
        ("queue", {"topic": "t"}, "outbound"),
        ("socket", {}, "both"),
    ]


async def test_calls_of_subscribe_and_publish_to_accumulate(autojump_clock):
    @agent
    async def router(ctx: Context[Start | Work, Note | Done]):
        ctx.emit(Note() if isinstance(ctx.payload, Start) else Done())

    def wire(net):
        feedback, left, right = (net.create_channel(name).proxy(proxy.sse()) for name in ("feedback", "left", "right"))
        net.register_agent(router).subscribe("main").subscribe(feedback).publish_to(left).publish_to(right)
        net.ends_on(Done)

    async with AgentNetwork.setup(wire).run() as plane:
        run = await plane.start(Start())
        await run.publish(Work(), channel="feedback")
        emitted = [each for each in await stored(plane, await run.wait()) if each.meta.agent_id]
    assert (names(emitted), {each.channels for each in emitted}) == (["note", "done"], {("left", "right")})


@pytest.mark.parametrize(
    "emitter",
    [
        an_agent([Start], tools=[tool(noter)]),
        an_agent([Start], replies=[Note]),
        an_agent([Start], tools=[tool(replies=[Note])(noter)]),
    ],
    ids=["a tool's event", "a reply", "a tool's reply"],
)
def test_a_channel_must_accept_tools_events_and_replies_too(emitter):
    def wire(net):
        net.register_agent(emitter).subscribe("main").publish_to(net.create_channel("out").events(Work))

    assert errors_of(wire) == [("emit-not-accepted", "note")]


@pytest.mark.parametrize(("replies", "expected"), [([], ["unconsumed-event"]), ([Note], [])])
def test_a_tools_reply_needs_no_listener(replies, expected):
    emitter = an_agent([Start], tools=[tool(replies=replies)(noter)])
    found = warnings_of(lambda net: net.register_agent(emitter).subscribe("main").publish_to("main"))
    assert [code for code, *_ in found] == expected


@pytest.mark.parametrize(("direction", "expected"), [("inbound", ["unconsumed-event"]), ("both", [])])
def test_only_a_proxy_that_sends_consumes_an_event(direction, expected):
    def wire(net):
        out = net.create_channel("out").proxy(proxy.custom("queue", direction=direction))
        net.register_agent(an_agent([Start], [Note])).subscribe("main").publish_to(out)

    assert [code for code, *_ in warnings_of(wire)] == expected


@dataclasses.dataclass
class Login:
    key: Secret


class Chain(msgspec.Struct):
    next: "Chain | None"
    keys: dict[str, Secret]


@pytest.mark.parametrize("field_type", [Secret, Secret | None, Login, int | Login, tuple[int, Login], Chain])
def test_a_secret_is_found_anywhere_in_a_durable_event(field_type):
    login = defined("login", field_type)
    assert errors_of(lambda net: net.main_channel.events(login)) == [("durable-event-redacted", "login")]


def test_a_transient_twin_on_a_channel_does_not_excuse_an_agents_durable_secret():
    def wire(net):
        net.main_channel.events(defined("login", Secret, transient=True))
        net.register_agent(an_agent([defined("login", Secret)])).subscribe("main")

    assert errors_of(wire) == [("durable-event-redacted", "login")]


def folding_aggregator(fold):
    return EventAggregator().listens_to(Start).folds(fold).map_to_emit(lambda ctx: None)


def test_an_aggregators_fold_consumes_an_event_of_any_channel():
    def wire(net):
        net.register_agent(an_agent([Start], [Note, Answer])).subscribe("main").publish_to(net.create_channel("far"))
        net.register_aggregator(folding_aggregator(notes_fold())).subscribe("main")

    assert warnings_of(wire) == [("unconsumed-event", "a", "answer", ("far",))]


def test_an_aggregators_fold_cannot_share_checkpoints_with_an_agents():
    def wire(net):
        net.register_agent(an_agent([Start], folds=[notes_fold()])).subscribe("main")
        net.register_aggregator(folding_aggregator(notes_fold())).subscribe("main")

    assert errors_of(wire) == [("fold-checkpoint-shared", None)]


def test_a_fold_whose_class_differs_from_the_emitters_is_a_mismatch():
    def wire(net):
        net.register_agent(an_agent([Start], [defined("note", str)])).subscribe("main").publish_to("main")
        net.register_agent(an_agent([Start], id="b", folds=[notes_fold()])).subscribe("main")

    assert warnings_of(wire) == [("event-schema-mismatch", None, "note", ())]


def test_a_folded_event_may_come_from_outside():
    def wire_with(*declared):
        def wire(net):
            net.create_channel("inbox").events(Work, *declared)
            net.register_agent(an_agent([Start], folds=[notes_fold()])).subscribe(net.main_channel.events(Start))

        return wire

    assert warnings_of(wire_with()) == [("fold-event-unpublished", "a", "note", ())]
    assert warnings_of(wire_with(Note)) == []
