"""The client's list of messages, and the AG-UI events that change it. There is no I/O here."""

from collections.abc import Iterable
from typing import Any

import msgspec


class Transcript:
    """It starts from the messages that the client sent, so what the client already has is not sent again."""

    def __init__(self, messages: Iterable[dict[str, Any]]) -> None:
        self._messages = {message["id"]: dict(message) for message in messages}
        #: For each message that has started and not ended, its text in pieces.
        self._open: dict[str, list[str]] = {}
        self._frames: list[bytes] = []

    def send(self, type: str, **fields: object) -> None:
        self._frames.append(b"data: %s\n\n" % msgspec.json.encode({"type": type, **fields}))

    def take_frames(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def add_text(self, id: str, piece: str) -> None:
        """A message from an earlier stream may have missed pieces since, so it waits for `settle_text`."""
        if piece and id not in self._messages:
            self._start(id)
        if piece and id in self._open:
            self._open[id].append(piece)
            self.send("TEXT_MESSAGE_CONTENT", messageId=id, delta=piece)

    def streamed_text(self, id: str) -> str | None:
        return "".join(self._open[id]) if id in self._open else None

    def settle_text(self, id: str, text: str, *, truncated: bool = False) -> None:
        """End a message with its stored text. If the client has other text, only a snapshot can take that back."""
        shown, marks = self.streamed_text(id) or "", {"metadata": {"truncated": True}} if truncated else {}
        if text.startswith(shown):
            self.add_text(id, text[len(shown) :])
        self._end(id, marks)
        message = self._messages.get(id)
        if message is not None and (message.get("content") or "") != text:
            message.update(marks, content=text)
            self.send("MESSAGES_SNAPSHOT", messages=list(self._messages.values()))

    def end_texts(self) -> None:
        for id in list(self._open):
            self._end(id, {})

    def add_calls(self, message_id: str, calls: Iterable[tuple[str, str, str]]) -> None:
        """Each call is its id, its tool's name and its arguments."""
        message = self._messages.setdefault(message_id, {"id": message_id, "role": "assistant"})
        if message.get("toolCalls"):
            return
        message["toolCalls"] = []
        for id, name, arguments in calls:
            function = {"name": name, "arguments": arguments}
            message["toolCalls"].append({"id": id, "type": "function", "function": function})
            self.send("TOOL_CALL_START", toolCallId=id, toolCallName=name, parentMessageId=message_id)
            self.send("TOOL_CALL_ARGS", toolCallId=id, delta=arguments)
            self.send("TOOL_CALL_END", toolCallId=id)

    def add_result(self, call_id: str, content: object, *, ok: bool) -> None:
        if (id := f"{call_id}-result") not in self._messages:
            fields = {"role": "tool", "toolCallId": call_id, "content": content, "metadata": {"ok": ok}}
            self._messages[id] = {"id": id, **fields}
            self.send("TOOL_CALL_RESULT", messageId=id, **fields)

    def _start(self, id: str) -> None:
        self._messages[id], self._open[id] = {"id": id, "role": "assistant"}, []
        self.send("TEXT_MESSAGE_START", messageId=id, role="assistant")

    def _end(self, id: str, marks: dict[str, Any]) -> None:
        if id in self._open:
            self._messages[id].update(marks, content="".join(self._open.pop(id)))
            self.send("TEXT_MESSAGE_END", messageId=id, **marks)
