"""What each of a run's events does to the client's transcript.

The ids of messages and calls follow from the run's stored events, so every stream of a run gives the same ones.
"""

import hashlib
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from m4trix_trio import Meta, WireEvent

from .transcript import Transcript

UNKNOWN_OUTCOME = "The call was interrupted, so its outcome is unknown."


class _Wire(msgspec.Struct):
    meta: Meta
    payload: Any


class _Call(NamedTuple):
    """A reply names its call by the first four."""

    invocation: str
    aside: bool
    position: int
    tool: str
    id: str


_decode = msgspec.json.Decoder(_Wire).decode


def _invocation(meta: Meta) -> str:
    return f"{meta.causation_id} {meta.agent_id}"


class Translation:
    """It is given a run's events from the first. Those up to the place `sent` only rebuild its state."""

    def __init__(self, transcript: Transcript, names: Collection[str] | None, sent: int = 0) -> None:
        #: The place in the run of the last stored event that the client has been sent.
        self.place = sent
        #: The payload of the answer, once there is one.
        self.answer: object = None
        #: The name and payload of the run-end event, once it has come.
        self.end: tuple[str, Any] | None = None
        self._transcript, self._names = transcript, names
        #: How many messages each invocation has finished.
        self._finished: Counter[str] = Counter()
        #: The ids of the messages that have had tokens, and no stored text yet.
        self._streaming: set[str] = set()
        self._unanswered: list[_Call] = []

    def add(self, event: WireEvent) -> Meta:
        wire, transcript = _decode(event.json), self._transcript
        if event.id is not None:
            place = int(event.id.rpartition("-")[2])
            if place <= self.place:
                transcript = Transcript([])
            self.place = max(place, self.place)
        if event.ends_run:
            self._finish(event.name, wire.payload)
        elif self._shows(event.name):
            self._show(transcript, event.name, wire.meta, wire.payload)
        return wire.meta

    def call_that_asked(self, question: Meta) -> str | None:
        """A question does not name its call, so that is known only if its invocation has just one in progress."""
        ids = [call.id for call in self._unanswered if call.invocation == _invocation(question)]
        return ids[0] if len(ids) == 1 else None

    def _shows(self, name: str) -> bool:
        return self._names is None or name in self._names or name.startswith("m4trix:")

    def _show(self, transcript: Transcript, name: str, meta: Meta, payload: Any) -> None:
        match name, payload:
            case "token", {"text": str(text)}:
                self._streaming.add(id := self._message_id(meta))
                transcript.add_text(id, text)
            case "answer", {"text": str(text)}:
                self._settle(transcript, meta, text, truncated=bool(payload.get("truncated")))
                self.answer = payload
            case "tool-calls", {"text": str(text), "calls": list(calls)}:
                self._add_calls(transcript, meta, self._settle(transcript, meta, text), calls, "aside" in payload)
            case "tool-reply", {"index": int(position), "name": str(tool), "ok": bool(ok)}:
                key = _invocation(meta), "aside" in payload, position, tool
                if call := next((each for each in reversed(self._unanswered) if each[:4] == key), None):
                    self._unanswered.remove(call)
                    transcript.add_result(call.id, _content(payload), ok=ok)
            case (("prompt" | "tools-done"), _):
                pass
            case _:
                transcript.send("CUSTOM", name=name, value=payload)

    def _message_id(self, meta: Meta) -> str:
        invocation = _invocation(meta)
        return hashlib.sha256(f"{invocation} {self._finished[invocation]}".encode()).hexdigest()[:24]

    def _settle(self, transcript: Transcript, meta: Meta, text: str, *, truncated: bool = False) -> str:
        """One agent may stream a text that another stores, and the client should get it once."""
        if (id := self._message_id(meta)) not in self._streaming:
            id = next((each for each in self._streaming if transcript.streamed_text(each) == text), id)
        self._streaming.discard(id)
        self._finished[_invocation(meta)] += 1
        transcript.settle_text(id, text, truncated=truncated)
        return id

    def _add_calls(self, transcript: Transcript, meta: Meta, message_id: str, calls: list[Any], aside: bool) -> None:
        """A model's own ids for its calls may repeat, so they are not used."""
        listed = [(f"{meta.event_id}-{place}", call["name"], call["arguments"]) for place, call in enumerate(calls)]
        transcript.add_calls(message_id, listed)
        self._unanswered += [_Call(_invocation(meta), aside, at, tool, id) for at, (id, tool, _) in enumerate(listed)]

    def _finish(self, name: str, payload: Any) -> None:
        """A front end takes a call without a result for one that it should make itself."""
        self.end = name, payload
        self._transcript.end_texts()
        for call in self._unanswered:
            if self._shows("tool-reply"):
                self._transcript.add_result(call.id, UNKNOWN_OUTCOME, ok=False)
            else:
                self._transcript.add_result(call.id, "", ok=name == "m4trix:run.completed")


def _content(reply: dict[str, Any]) -> object:
    parts = [{"type": "text", "text": reply["text"]}]
    for file in reply.get("files", ()):
        kind = file["mediaType"].partition("/")[0]
        source = {"type": "data", "value": file["data"], "mimeType": file["mediaType"]}
        kind = kind if kind in ("image", "audio", "video") else "document"
        parts.append({"type": kind, "source": source, "metadata": {"filename": file.get("name", "")}})
    return parts if len(parts) > 1 else reply["text"]
