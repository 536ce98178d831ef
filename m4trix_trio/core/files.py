"""An image or another file, in a prompt or a tool's result."""

from contextlib import suppress
from typing import Any

import msgspec


class File(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Bytes for a model to look at, such as `File(png, "image/png")`. In JSON, `data` is base64."""

    data: bytes
    media_type: str
    name: str = ""

    def __repr__(self) -> str:
        return f"File(<{len(self.data):,} bytes>, {self.media_type!r}, {self.name!r})"


#: A number stays as it was written.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def text_and_files(json: bytes) -> tuple[str, tuple[File, ...]]:
    """The JSON with a mention in place of each file, and those files.

    A file is known by its JSON form. So it is found where no type declares it, and again in a stored result.
    """
    files: list[File] = []

    def without_files(value: Any) -> Any:
        if isinstance(value, list):
            return [without_files(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.keys() - {"name"} == {"data", "mediaType"}:
            with suppress(msgspec.ValidationError):
                files.append(file := msgspec.convert(value, File))
                facts = file.name[:200], file.media_type[:200], f"{len(file.data):,} bytes"
                return f"[file {len(files)}: {', '.join(filter(None, facts))}]"
        return {key: without_files(part) for key, part in value.items()}

    rest = without_files(_decode(json)) if b'"mediaType"' in json else None
    if not files:
        return json.decode(), ()
    return rest if isinstance(rest, str) else msgspec.json.encode(rest).decode(), tuple(files)
