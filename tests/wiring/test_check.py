import pathlib

import msgspec
import pytest

from m4trix_trio import AgentNetwork, ArgumentError, NetworkWiringError, Secret, agent, event, proxy
from tests.kit import Answer, Done, Note, Start, Work


def an_agent(hears=(), emits=(), id="a", **options):
    async def logic(ctx): ...

    return agent(listens_to=hears, emits=emits, id=id, **options)(logic)


def defined(name, field_type, **options):
    return event(name, **options)(msgspec.defstruct("Defined", [("n", field_type, 0)]))


def warnings_of(wire, **options):
    report = AgentNetwork.setup(wire, **options).validate()
    assert report.errors == []
    return [(issue.code, issue.agent_id, issue.event, issue.channels) for issue in report.warnings]


def test_every_error_is_listed_at_once():
    def wire(net):
        notes = net.create_channel("notes").events(Note, defined("login", list[Secret | None]))
        net.register_agent(an_agent([Start], [Done])).subscribe(notes).publish_to(notes)
        net.register_agent(an_agent())

    with pytest.raises(NetworkWiringError) as raised:
        AgentNetwork.setup(wire)
    assert [(issue.code, issue.agent_id, issue.event, issue.channels) for issue in raised.value.errors] == [
        ("duplicate-agent-id", "a", None, ()),
        ("listen-not-accepted", "a", "start", ("notes",)),
        ("emit-not-accepted", "a", "done", ("notes",)),
        ("durable-event-redacted", None, "login", ()),
    ]
    assert all(issue.message in str(raised.value) for issue in raised.value.errors)


def test_a_sound_network_has_no_warnings(caplog):
    def wire(net):
        work = net.create_channel("work")
        client = net.create_channel("client").events(Note).proxy(proxy.sse())
        inbox = net.create_channel("inbox").proxy(proxy.custom("queue", {"topic": "t"}, "inbound"))
        declared = net.create_channel("declared").events(Start, defined("key", Secret, transient=True))
        net.register_agent(an_agent([Start], [Work, Note])).subscribe("main").publish_to(work, client)
        net.register_agent(an_agent([Work], [Done], "b", replies=[Answer])).subscribe(work).publish_to(work)
        net.register_agent(an_agent([Start], id="c")).subscribe(inbox)
        net.register_agent(an_agent([defined("start", int)], id="d")).subscribe(declared)
        net.ends_on(Done)

    assert (warnings_of(wire), caplog.records) == ([], [])


def unconsumed(net):
    net.register_agent(an_agent([Start], [Note])).subscribe("main").publish_to("main")


def listens_to_the_end(net):
    net.register_agent(an_agent([Start, Done], [Done])).subscribe("main").publish_to("main")
    net.ends_on(Done)


@pytest.mark.parametrize(
    ("wire", "expected"),
    [
        (unconsumed, ("unconsumed-event", "a", "note", ("main",))),
        (listens_to_the_end, ("listens-to-terminal-event", "a", "done", ("main",))),
        (
            lambda net: net.register_agent(an_agent([Start], [Note])).subscribe("main"),
            ("agent-publishes-nowhere", "a", None, ()),
        ),
        (lambda net: net.register_agent(an_agent([Start])), ("agent-not-subscribed", "a", None, ())),
        (
            lambda net: net.register_agent(an_agent([Start])).subscribe(net.create_channel("x").proxy(proxy.sse())),
            ("agent-unreachable", "a", None, ("x",)),
        ),
        (
            lambda net: net.register_agent(an_agent()).subscribe(net.create_channel("x")),
            ("agent-unreachable", "a", None, ("x",)),
        ),
        (lambda net: net.ends_on(Done), ("terminal-event-not-emitted", None, "done", ())),
        (
            lambda net: net.main_channel.events(Start, defined("start", str)),
            ("event-schema-mismatch", None, "start", ()),
        ),
        (
            lambda net: net.main_channel.events(Start, defined("start", int, transient=True)),
            ("event-schema-mismatch", None, "start", ()),
        ),
        (
            lambda net: net.main_channel.events(defined("file", pathlib.Path | None)),
            ("event-not-storable", None, "file", ()),
        ),
    ],
)
def test_a_smell_is_logged_and_can_be_ignored(wire, expected, caplog):
    assert warnings_of(wire, ignore_warnings=[expected[0]]) == []
    assert warnings_of(wire) == [expected]
    assert [expected[0] in record.message for record in caplog.records] == [True]


def test_an_error_cannot_be_ignored():
    with pytest.raises(ArgumentError, match="emit-not-accepted"):
        AgentNetwork.setup(unconsumed, ignore_warnings=["emit-not-accepted"])
