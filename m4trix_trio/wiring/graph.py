"""Drawing a network as a Mermaid flowchart."""

import re
from collections.abc import Iterable, Iterator

from .setup import Wiring

_MARKUP = re.compile(r"[^\w .,:/-]|^_|_$|__")


def to_mermaid(wiring: Wiring) -> str:
    return "\n    ".join(["flowchart LR", *_lines(wiring)]) + "\n"


def _lines(wiring: Wiring) -> Iterator[str]:
    nodes = {channel: f"c{number}" for number, channel in enumerate(wiring.channels.values())}
    for channel, node in nodes.items():
        yield f'{node}(["{channel.name}"])'
        for number, proxy in enumerate(channel.proxies):
            outside = f'{node}p{number}[/"{_text(proxy.kind)}"/]'
            yield {
                "inbound": f"{outside} -.-> {node}",
                "outbound": f"{node} -.-> {outside}",
                "both": f"{node} <-.-> {outside}",
            }[proxy.direction]
    terminal = {end.spec.name for end in wiring.terminals}
    for number, binding in enumerate(wiring.bindings):
        agent, node = binding.agent, f"a{number}"
        yield f'{node}["{_text(agent.id)}"]'
        emits = [spec.name for spec in agent.all_emits.values()]
        for channel in binding.subscribed_to:
            yield _edge(nodes[channel], filter(channel.accepts, agent.listens_to), node)
        for channel in binding.publishes_to:
            yield _edge(node, filter(channel.accepts, emits), nodes[channel])
        if ends := [name for name in emits if name in terminal]:
            yield _edge(node, ends, 'done(("end"))', arrow="==>")


def _edge(source: str, events: Iterable[str], target: str, arrow: str = "-->") -> str:
    label = _text(", ".join(events))
    return f'{source} {arrow}|"{label}"| {target}' if label else f"{source} {arrow} {target}"


def _text(name: str) -> str:
    """Names stay text: whatever Mermaid or its Markdown could read as markup becomes an entity."""
    return _MARKUP.sub(lambda match: "".join(f"#{ord(character)};" for character in match[0]), name)
