"""A page of questions, as a client asks for it and as it is sent."""

import re

import msgspec
from starlette.requests import Request

from m4trix_trio import Issue, Principal, QuestionInfo, QuestionPage

from .exchange import query_bytes
from .refusals import invalid

DEFAULT_LIMIT = 50


def wanted_page(request: Request, default_limit: int = DEFAULT_LIMIT) -> tuple[str | None, int]:
    """Return the cursor and the limit."""
    limit = query_bytes(request, "limit")
    if limit and not re.fullmatch(rb"[1-9][0-9]{0,8}", limit):
        raise invalid([Issue("limit", "Expected a whole number from 1")])
    return query_bytes(request, "after").decode("latin-1") or None, int(limit or default_limit)


def page_as_json(page: QuestionPage, reader: Principal | None) -> bytes:
    return msgspec.json.encode({"questions": [_fields(each, reader) for each in page.questions], "next": page.cursor})


def _fields(question: QuestionInfo, reader: Principal | None) -> dict[str, object]:
    """Whoever has an anonymous context's id has the conversation, so a role that is asked there is not given the id."""
    is_secret = question.principal_id is None and reader is not None
    return {
        "id": question.id,
        "name": question.name,
        "payload": msgspec.Raw(question.event.data),
        "expects": question.expects,
        "of": question.of,
        "askedAt": question.asked_at,
        "principalId": question.principal_id,
        "contextId": None if is_secret else question.context_id,
        "runId": question.run_id,
    }
