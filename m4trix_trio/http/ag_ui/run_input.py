"""The body of a request, which AG-UI calls `RunAgentInput`. Fields that are not used are not checked."""

import hashlib
from typing import Any, Literal

import msgspec

from m4trix_trio import ArgumentError, Issue
from m4trix_trio.stores import StoreKey

from ..refusals import invalid


class Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: msgspec.Raw = msgspec.Raw(b"{}")
    metadata: dict[str, Any] | None = None


class _Source(msgspec.Struct, rename="camel"):
    type: str
    value: str
    mime_type: str = ""


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    source: _Source | None = None
    metadata: Any = None
    #: Before version 1.0, a file was a part of the type "binary", with these three.
    data: str | None = None
    mime_type: str = ""
    filename: str | None = None


class RunInput(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[dict[str, Any]] = []
    resume: list[Resume] | None = None
    forwarded_props: Any = None

    @property
    def keeps_stored_turns(self) -> bool:
        """Whether the client wants its message added to the stored conversation, whatever else it sends."""
        return isinstance(self.forwarded_props, dict) and self.forwarded_props.get("keepStoredTurns") is True

    @property
    def earlier_prompt_marks(self) -> list[str]:
        """The `prompt_mark` of each user message before the newest."""
        return [mark(each["id"]) for each in self.messages if each.get("role") == "user"][:-1]

    @property
    def prompt_mark(self) -> str:
        """A digest of the id of the newest user message, by which a resume can tell that a newer one has come."""
        index = self._prompt_index()
        return "" if index is None else mark(self.messages[index]["id"])

    def prompt(self) -> dict[str, Any]:
        """The newest user message, as the JSON of a `Prompt`."""
        if (index := self._prompt_index()) is None:
            raise invalid([Issue("messages", "Expected a user message, or resume")])
        path = f"messages[{index}].content"
        parts = _converted(self.messages[index].get("content"), str | list[_Part], path)
        if isinstance(parts, str):
            return {"text": parts}
        text = "\n".join(part.text for part in parts if part.type == "text")
        files = [_file(part, f"{path}[{place}]") for place, part in enumerate(parts) if part.type != "text"]
        if files and not text.strip():  # a prompt must have some text
            text = "(See the attachment.)"
        return {"text": text, "files": files} if files else {"text": text}

    def _prompt_index(self) -> int | None:
        return max((index for index, each in enumerate(self.messages) if each.get("role") == "user"), default=None)


def mark(id: str) -> str:
    """A short digest, which can be part of another id."""
    return hashlib.sha256(id.encode()).hexdigest()[:12]


def read_input(body: bytes) -> RunInput:
    try:
        given = msgspec.json.decode(body, type=RunInput)
    except msgspec.ValidationError as error:
        raise invalid([_issue(error, "$")]) from None
    except (ValueError, RecursionError):
        raise invalid([Issue("$", "Expected JSON")]) from None
    for path, id in ("threadId", given.thread_id), ("runId", given.run_id):
        if not is_id(id):
            raise invalid([Issue(path, "Expected text of 1 to 1024 bytes")])
    for index, message in enumerate(given.messages):
        _converted(message.get("id"), str, f"messages[{index}].id")
    return given


def is_id(text: str) -> bool:
    try:
        StoreKey.of(text)
    except ArgumentError:
        return False
    return True


def _file(part: _Part, path: str) -> dict[str, Any]:
    """The server fetches no URL, since a client could point it at anything that the server can reach."""
    source = part.source or _Source("data" if part.data else "url", part.data or "", part.mime_type)
    if source.type != "data" or not source.mime_type:
        raise invalid([Issue(f"{path}.source", 'Expected a source of the type "data", with its mimeType')])
    _converted(source.value, bytes, f"{path}.source.value")
    name = part.filename or (part.metadata.get("filename") if isinstance(part.metadata, dict) else None)
    return {"data": source.value, "mediaType": source.mime_type, "name": name if isinstance(name, str) else ""}


def _converted(value: object, wanted: Any, path: str) -> Any:
    try:
        return msgspec.convert(value, wanted)
    except msgspec.ValidationError as error:
        raise invalid([_issue(error, path)]) from None


def _issue(error: msgspec.ValidationError, path: str) -> Issue:
    message, found, inner = str(error).rpartition(" - at `$")
    return Issue(path + inner.removesuffix("`"), message) if found else Issue(path, inner)
