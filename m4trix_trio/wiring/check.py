"""The wiring check: contradictions are errors, and smells are warnings."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import attrs

from ..core.errors import WiringIssue
from ..core.events import EventSpec, listed
from ..folds.fold import Fold
from .routes import Route, Routes
from .setup import MAIN, Binding, Channel, Wiring

WARNING_CODES = (
    "unconsumed-event",
    "agent-publishes-nowhere",
    "agent-not-subscribed",
    "agent-unreachable",
    "terminal-event-not-emitted",
    "listens-to-terminal-event",
    "fold-event-unpublished",
    "fold-name-shared",
    "event-schema-mismatch",
    "event-not-storable",
)


@attrs.frozen
class WiringReport:
    """What `network.validate()` found."""

    errors: list[WiringIssue]
    warnings: list[WiringIssue]


def check_wiring(wiring: Wiring, routes: Routes, ignore: Collection[str]) -> WiringReport:
    issues = dict.fromkeys(_Check(wiring, routes).run())
    return WiringReport(
        errors=[issue for issue in issues if issue.code not in WARNING_CODES],
        warnings=[issue for issue in issues if issue.code in WARNING_CODES and issue.code not in ignore],
    )


def _names(channels: Iterable[Channel]) -> tuple[str, ...]:
    return tuple(channel.name for channel in channels)


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _is_built_in(spec: EventSpec) -> bool:
    """The library's own events, such as `ModelEvents`, come in sets of which a network may use only some."""
    return spec.type.__module__.startswith("m4trix_trio.")


class _Check:
    def __init__(self, wiring: Wiring, routes: Routes) -> None:
        self.wiring = wiring
        self.routes = routes
        emitted = [route for of_agent in routes.emitted.values() for route in of_agent.values()]
        self.emitted = {route.name for route in emitted}
        self.folded = {name for binding in wiring.bindings for fold in binding.agent.folds for name in fold.specs}
        #: The names that agents publish on each channel.
        self.published: dict[str, set[str]] = {name: set() for name in wiring.channels}
        for route in emitted:
            for channel in route.channels:
                self.published[channel].add(route.name)

    def run(self) -> Iterator[WiringIssue]:
        for agent_id, uses in Counter(binding.agent.id for binding in self.wiring.bindings).items():
            if uses > 1:
                message = f'{uses} agents have the id "{agent_id}". Register each once, with an id= of its own.'
                yield WiringIssue("duplicate-agent-id", message, agent_id)
        for binding in self.wiring.bindings:
            yield from self.listening(binding)
            yield from self.emitting(binding)
            yield from self.folding(binding)
        yield from self.shared_fold_names()
        for name in dict.fromkeys(terminal.spec.name for terminal in self.wiring.terminals):
            if name not in self.emitted:
                message = f'No agent emits the terminal event "{name}", so only an outside publish ends a run with it.'
                yield WiringIssue("terminal-event-not-emitted", message, event=name)
        definitions: dict[str, list[EventSpec]] = {}
        for spec in dict.fromkeys(self.wiring.specs()):
            definitions.setdefault(spec.name, []).append(spec)
        for name, specs in definitions.items():
            yield from self.schemas(name, specs)

    def listening(self, binding: Binding) -> Iterator[WiringIssue]:
        agent, channels = binding.agent, binding.subscribed_to
        names = _names(channels)
        if not channels:
            message = f'Agent "{agent.id}" has no channel, so it never runs. Call .subscribe() on its binding.'
            yield WiringIssue("agent-not-subscribed", message, agent.id)
            return
        refused = [name for name in agent.listens_to if not any(channel.accepts(name) for channel in channels)]
        for name in refused:
            message = (
                f'Agent "{agent.id}" listens to "{name}", which none of its channels ({_quoted(names)}) accepts. '
                "Add the event to a channel's .events(), or subscribe to another channel."
            )
            yield WiringIssue("listen-not-accepted", message, agent.id, name, names)
        for name in dict.fromkeys(end.spec.name for end in self.wiring.terminals if end.when is None):
            if name in agent.listens_to:
                message = (
                    f'Agent "{agent.id}" listens to "{name}", which ends the run before any agent gets it. '
                    "End on a later event, or give ends_on a when=."
                )
                yield WiringIssue("listens-to-terminal-event", message, agent.id, name, names)
        if not refused and not any(self.can_trigger(channel, binding) for channel in channels):
            message = (
                f'Agent "{agent.id}" never runs: nothing publishes {listed(agent.listens_to.values()) or "anything"} '
                f"on {_quoted(names)}. Publish it there, or declare it in .events() if it comes from outside."
            )
            yield WiringIssue("agent-unreachable", message, agent.id, channels=names)

    def can_trigger(self, channel: Channel, binding: Binding) -> bool:
        if binding.agent.listens_to:
            return any(self.can_arrive(name, channel) for name in binding.agent.listens_to)
        return bool(self.published[channel.name] or channel.event_types) or self.is_fed(channel)

    def can_arrive(self, name: str, channel: Channel) -> bool:
        from_outside = channel.declares(name) or (self.is_fed(channel) and channel.accepts(name))
        return from_outside or name in self.published[channel.name]

    def is_fed(self, channel: Channel) -> bool:
        return channel.name == MAIN or any(proxy.direction != "outbound" for proxy in channel.proxies)

    def emitting(self, binding: Binding) -> Iterator[WiringIssue]:
        agent, names = binding.agent, _names(binding.publishes_to)
        if agent.all_emits and not names:
            message = f'Agent "{agent.id}" emits {listed(agent.all_emits.values())} to no channel. Call .publish_to().'
            yield WiringIssue("agent-publishes-nowhere", message, agent.id)
            return
        for route in self.routes.emitted[binding].values():
            spec = route.spec
            if not route.channels:
                message = (
                    f'Agent "{agent.id}" emits "{spec.name}", which none of its channels ({_quoted(names)}) accepts. '
                    "Add the event to a channel's .events(), or publish to another channel."
                )
                yield WiringIssue("emit-not-accepted", message, agent.id, spec.name, names)
            elif not (agent.only_replies_with(spec.type) or _is_built_in(spec) or self.is_consumed(route)):
                message = (
                    f'Agent "{agent.id}" emits "{spec.name}" on {_quoted(route.channels)}, where nothing takes it. '
                    "Declare it in replies= if it answers a request, or ignore this warning if you read it yourself."
                )
                yield WiringIssue("unconsumed-event", message, agent.id, spec.name, route.channels)

    def is_consumed(self, route: Route) -> bool:
        proxies = (proxy for name in route.channels for proxy in self.wiring.channels[name].proxies)
        is_folded = route.durable and route.name in self.folded
        return route.has_consumers or is_folded or any(proxy.direction != "inbound" for proxy in proxies)

    def folding(self, binding: Binding) -> Iterator[WiringIssue]:
        agent = binding.agent
        for name, spec in {name: spec for fold in agent.folds for name, spec in fold.specs.items()}.items():
            arrives = name in self.emitted or any(self.can_arrive(name, each) for each in self.wiring.channels.values())
            if spec.transient or not (arrives or _is_built_in(spec)):
                why = "is transient, so it is never stored" if spec.transient else "nothing publishes"
                folds = _quoted(fold.name for fold in agent.folds if name in fold.specs)
                message = f'Agent "{agent.id}" folds "{name}" (in {folds}), which {why}.'
                yield WiringIssue("fold-event-unpublished", message, agent.id, name)

    def shared_fold_names(self) -> Iterator[WiringIssue]:
        by_name: dict[str, dict[Fold[Any], str]] = {}
        for binding in self.wiring.bindings:
            for fold in binding.agent.folds:
                by_name.setdefault(fold.name, {}).setdefault(fold, binding.agent.id)
        for name, readers in by_name.items():
            if len(readers) > 1:
                problem = f'Agents {_quoted(readers.values())} read different folds named "{name}"'
                remedy = "Define the fold once and share it, or give each its own name."
                versions = Counter(fold.version for fold in readers if fold.can_compact)
                if max(versions.values(), default=0) > 1:
                    message = f"{problem}, which would restore each other's checkpoints. {remedy}"
                    yield WiringIssue("fold-checkpoint-shared", message)
                else:
                    yield WiringIssue("fold-name-shared", f"{problem}, each folded and cached on its own. {remedy}")

    def schemas(self, name: str, specs: list[EventSpec]) -> Iterator[WiringIssue]:
        forms = [(spec.transient, spec.codec.shape.outline) for spec in specs]
        if any(form != forms[0] for form in forms):
            classes = ", ".join(f"{spec.type.__module__}.{spec.type.__qualname__}" for spec in specs)
            message = f'"{name}" has definitions that differ: {classes}. Define it once, and share the class.'
            yield WiringIssue("event-schema-mismatch", message, event=name)
        if any(spec.codec.shape.holds_secret and not spec.transient for spec in specs):
            message = f'"{name}" holds a Secret, which history cannot keep. Make it transient, or remove the secret.'
            yield WiringIssue("durable-event-redacted", message, event=name)
        if opaque := sorted({cls.__name__ for spec in specs for cls in spec.codec.shape.opaque}):
            message = (
                f'"{name}" has a field of type {", ".join(opaque)}, which has no JSON form, so a payload with a '
                "value there is refused. Use a type that JSON can hold."
            )
            yield WiringIssue("event-not-storable", message, event=name)
