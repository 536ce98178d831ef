"""The console's one page. Its style and script are in it, and its policy allows those two and nothing else."""

import base64
import hashlib
from importlib import resources
from typing import NamedTuple

_SHARED = "dom.js", "model.js", "details.js", "timeline.js", "session.js"
_LIVE = "questions.js", "runs.js", "usage.js", "network.js", "live.js"


class Page(NamedTuple):
    #: A saved page has its data between these two.
    head: bytes
    tail: bytes
    policy: str


def build_page(*, is_live: bool) -> Page:
    style = _read("console.css")
    script = '"use strict";\n' + "\n".join(map(_read, _SHARED + (_LIVE if is_live else ("saved.js",))))
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; base-uri 'none'; "
        "form-action 'none'; require-trusted-types-for 'script'" + "; connect-src 'self'" * is_live
    )
    head = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>m4trix</title>\n<link rel="icon" href="data:,">\n<style>{style}</style>\n'
        '<header></header>\n<p id="trouble" role="alert" hidden></p>\n<main></main>\n'
        '<noscript>This page needs JavaScript.</noscript>\n<script type="application/jsonl" id="saved">'
    )
    return Page(head.encode(), f"</script>\n<script>{script}</script>\n</html>\n".encode(), policy)


def _read(name: str) -> str:
    return resources.files(__package__).joinpath("static", name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
