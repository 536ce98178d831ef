import logging

import msgspec
import pytest

from m4trix_trio import (
    AgentNetwork,
    ArgumentError,
    ChannelError,
    EventValidationError,
    Limits,
    NetworkFrozenError,
    event,
    proxy,
)
from m4trix_trio.stores import MemoryStore
from tests.kit import Done, Note, Start, Work, finisher, network_of, on, stored


@on(Start, emits=[Note, Done])
async def talker(ctx):
    ctx.emit(Note())
    ctx.emit(Done())


def wire(net):
    notes = net.create_channel("notes").events(Note).proxy(proxy.sse())
    net.register_agent(talker).subscribe(net.main_channel.events(Start)).publish_to(notes, net.create_channel("all"))
    net.ends_on(Done)


async def test_an_emit_goes_to_the_channels_that_accept_it():
    async with AgentNetwork.setup(wire).run() as plane:
        history = await stored(plane, await plane.execute(Start()))
    assert [each.channels for each in history] == [("main",), ("notes", "all"), ("all",), ("main", "notes", "all")]


async def test_a_channel_refuses_what_it_does_not_accept_from_outside():
    async with AgentNetwork.setup(wire).run() as plane:
        with pytest.raises(EventValidationError, match='"main" does not accept "work"') as raised:
            await plane.start(Work())
        assert raised.value.reason == "channel"
        with pytest.raises(ChannelError, match="no channel 'nots'"):
            plane.subscribe("nots")


@pytest.mark.parametrize("name", ["Client", "two words", "snake_case", "-a", "a--b", "a\n", "", "main", 5])
def test_a_channel_needs_a_new_kebab_case_name(name):
    with pytest.raises(ChannelError):
        AgentNetwork.setup(lambda net: net.create_channel(name))


def test_a_network_is_frozen_after_setup():
    kept = []
    network = AgentNetwork.setup(lambda net: (wire(net), kept.append(net)))
    for change in (
        lambda: kept[0].create_channel("late"),
        lambda: kept[0].register_agent(finisher),
        lambda: kept[0].ends_on(Note),
        lambda: network.main_channel.events(Note),
        lambda: network.channels["all"].proxy(proxy.sse()),
        lambda: network.agent_registrations["talker"].subscribe("all"),
        lambda: network.agent_registrations["talker"].publish_to("main"),
    ):
        with pytest.raises(NetworkFrozenError):
            change()


def test_the_accessors():
    store = MemoryStore()
    network = AgentNetwork.setup(wire, name="n", store=store, max_depth=3, ignore_warnings=["unconsumed-event"])
    assert list(network.channels) == ["main", "notes", "all"]
    assert (network.main_channel.event_types, network.channels["notes"].proxies) == ((Start,), (proxy.sse(),))
    assert network.agent_registrations["talker"].subscribed_to == (network.main_channel,)
    assert [(end.event_type, end.when) for end in network.terminal_events] == [(Done, None)]
    assert (network.name, network.agent_error_policy, network.run_limits) == ("n", "fail", Limits(max_depth=3))
    assert (network.store, network.transport, network.ignore_warnings) == (store, None, {"unconsumed-event"})
    assert network.logger is logging.getLogger("m4trix_trio")


@pytest.mark.parametrize(
    "options",
    [
        {"on_agent_error": "ignore"},
        {"store": MemoryStore},
        {"logger": print},
        {"end_grace": -1},
        {"transport": "redis"},
    ],
)
def test_options_are_checked_at_once(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        AgentNetwork.setup(wire, **options)


async def test_each_receiver_gets_its_own_class_for_a_shared_name():
    @event("start")
    class Twin(msgspec.Struct, frozen=True):
        n: int

    @on(Twin)
    async def twin(ctx):
        ctx.emit(Done(isinstance(ctx.payload, Twin) + 0))

    async with network_of(twin).run() as plane:
        assert (await plane.execute(Start())).result(Done) == Done(1)


def test_the_mermaid_diagram():
    assert AgentNetwork.setup(wire).to_mermaid().splitlines() == [
        "flowchart LR",
        '    c0(["main"])',
        '    c1(["notes"])',
        '    c1 -.-> c1p0[/"sse"/]',
        '    c2(["all"])',
        '    a0["talker"]',
        '    c0 -->|"start"| a0',
        '    a0 -->|"note"| c1',
        '    a0 -->|"note, done"| c2',
        '    a0 ==>|"done"| done(("end"))',
    ]


def test_names_stay_text_in_the_diagram():
    diagram = network_of(on(Start, id='x"] --> <b>')(talker.logic)).to_mermaid()
    assert 'a0["x#34;#93; --#62; #60;b#62;"]' in diagram


async def test_an_outside_payload_must_fit_the_networks_class_for_its_name():
    @event("start")
    class Impostor(msgspec.Struct):
        n: str

    async with network_of(finisher).run() as plane:
        with pytest.raises(EventValidationError, match=r"\$\.n"):
            await plane.start(Impostor("one"))


async def test_an_async_predicate_is_refused():
    async def never(envelope):
        return False

    with pytest.raises(ArgumentError, match="plain function"):
        AgentNetwork.setup(lambda net: net.ends_on(Done, when=never))
    async with network_of().run() as plane:
        with pytest.raises(ArgumentError, match="plain function"):
            plane.subscribe("main", where=never)
        with pytest.raises(ArgumentError, match="plain function"):
            await plane.publish_and_await(Note(), Done, where=never, run_id="r", context_id="c")


def test_a_second_event_for_ends_on_is_refused():
    with pytest.raises(ArgumentError, match="once for each"):
        AgentNetwork.setup(lambda net: net.ends_on(Done, Start))
