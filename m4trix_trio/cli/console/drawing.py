"""A network as nodes and edges, for the page to lay out."""

from collections.abc import Iterable

from m4trix_trio import AgentNetwork

from .entries import Json


def describe_network(network: AgentNetwork) -> Json:
    nodes: dict[str, Json] = {}
    edges: list[Json] = []

    def node(kind: str, name: str, owner: str = "") -> str:
        id = f"{kind} {owner} {name}"
        nodes[id] = {"id": id, "kind": kind, "name": name}
        return id

    def edge(source: str, target: str, events: Iterable[str] = ()) -> None:
        edges.append({"from": source, "to": target, "events": list(events)})

    node("channel", network.main_channel.name)
    for name, channel in network.channels.items():
        own = node("channel", name)
        for proxy in channel.proxies:
            if proxy.direction != "outbound":
                edge(node("proxy", proxy.kind, name), own)
            if proxy.direction != "inbound":
                edge(own, node("proxy", proxy.kind, name))
    terminal = {each.event_type for each in network.terminal_events}
    for id, binding in network.agent_registrations.items():
        own, emits = node("agent", id), binding.agent.all_emits
        for channel in binding.subscribed_to:
            edge(node("channel", channel.name), own, filter(channel.accepts, binding.agent.listens_to))
        for channel in binding.publishes_to:
            edge(own, node("channel", channel.name), filter(channel.accepts, (spec.name for spec in emits.values())))
        if ends := [spec.name for cls, spec in emits.items() if cls in terminal]:
            edge(own, node("end", "end"), ends)
    return {"name": network.name, "nodes": list(nodes.values()), "edges": edges}
