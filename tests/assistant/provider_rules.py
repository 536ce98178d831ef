"""What providers refuse in a request. Each protocol is held to the strictest server that speaks it."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Message:
    """A message of any protocol. The results of a step's calls count as the user's."""

    role: str
    is_empty: bool = False
    calls: list = field(default_factory=list)
    results: list = field(default_factory=list)
    proof: str | None = None


def signature_of(thinking):
    return hashlib.sha256(thinking.encode()).hexdigest()


def chat_messages(request):
    for each in request["messages"]:
        if each["role"] == "tool":
            yield Message("user", results=[each["tool_call_id"]])
        elif each["role"] not in ("system", "developer"):
            calls = [(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in each.get("tool_calls", ())]
            proof = each.get("reasoning_content") and signature_of(each["reasoning_content"])
            yield Message(each["role"], not (calls or each.get("content")), calls, proof=proof)


def anthropic_messages(request):
    for each in request["messages"]:
        blocks = each["content"] if isinstance(each["content"], list) else [{"type": "text", "text": each["content"]}]
        first = blocks[0] if blocks else {}
        is_signed = first.get("type") == "thinking" and first["signature"] == signature_of(first["thinking"])
        yield Message(
            each["role"],
            not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks),
            [(b["id"], b["name"], json.dumps(b["input"])) for b in blocks if b["type"] == "tool_use"],
            [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"],
            first["signature"] if is_signed else None,
        )


def responses_messages(request):
    for each in request["input"]:
        if each.get("type") == "reasoning":
            yield Message("assistant", proof=each.get("encrypted_content"))
        elif each.get("type") == "function_call":
            yield Message("assistant", calls=[(each["call_id"], each["name"], each["arguments"])])
        elif each.get("type") == "function_call_output":
            yield Message("user", results=[each["call_id"]])
        elif each["role"] not in ("system", "developer"):
            yield Message(each["role"], not each["content"])


def joined(protocol, request):
    """OpenAI's protocols spread one side's turn over several messages."""
    read = {"completions": chat_messages, "messages": anthropic_messages, "responses": responses_messages}[protocol]
    messages = []
    for each in read(request):
        last = messages[-1] if messages and protocol != "messages" else None
        if last and last.role == each.role and (last.results or (protocol, each.role) == ("responses", "assistant")):
            last.calls += each.calls
            last.results += each.results
        else:
            messages.append(each)
    return messages


def as_object(text):
    try:
        return value if isinstance(value := json.loads(text), dict) else None
    except ValueError:
        return None


def broken_rules(protocol, request, thoughts, context_window):
    """`thoughts` has the first call of each step in which the model thought, and what it thought."""
    messages = joined(protocol, request)
    if [each.role for each in messages] != ["user", "assistant"] * (len(messages) // 2) + ["user"]:
        yield "roles must alternate, from the user's to the user's"
    if any(each.is_empty for each in messages):
        yield "a message or a text block is empty"
    for before, after in pairwise([Message("assistant"), *messages, Message("user")]):
        if sorted(id for id, _, _ in before.calls) != sorted(after.results):
            yield "each call needs exactly one result, in the next message"
    calls = [call for each in messages for call in each.calls]
    if any(as_object(arguments) is None for _, _, arguments in calls):
        yield "a call's arguments are no JSON object"
    ids = [id for id, _, _ in calls]
    if protocol == "messages" and len({id for id in ids if re.fullmatch(r"[\w-]+", id, re.ASCII)}) < len(ids):
        yield "the ids of calls must be plain and unique"
    if len(messages) > 1 and (step := messages[-2]).calls:
        made = step.calls[0][1], as_object(step.calls[0][2])
        proofs = [signature_of(thinking) for (name, text), thinking in thoughts if (name, as_object(text)) == made]
        if proofs and step.proof not in proofs:
            yield "the last step must come back with its signed reasoning"
    if len(json.dumps(request, ensure_ascii=False)) // 4 > context_window:
        yield "the prompt is too long for the context window"
    yield from broken_by_tools([each.get("function", each) for each in request.get("tools", ())])


def broken_by_tools(tools):
    names = [each["name"] for each in tools]
    if len(names) > 128 or len({name for name in names if re.fullmatch(r"[\w-]{1,64}", name, re.ASCII)}) < len(names):
        yield "there may be 128 tools, with names that are plain and unique"
    for each in tools:
        schema = each.get("parameters") or each.get("input_schema") or {}
        if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}:
            yield f"the schema of {each['name']} must be a plain object at its root"
        if any(node.get("type") == "array" and "items" not in node for node in objects_in(schema)):
            yield f"an array in the schema of {each['name']} has no items"


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(child)
