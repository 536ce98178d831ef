"""An image or another file, in a prompt or a tool's result."""

import msgspec


class File(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Bytes for a model to look at, such as `File(png, "image/png")`. In JSON, `data` is base64."""

    data: bytes
    media_type: str
    name: str = ""

    def __repr__(self) -> str:
        return f"File(<{len(self.data):,} bytes>, {self.media_type!r}, {self.name!r})"
