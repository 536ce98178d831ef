"""A loopback server that speaks the providers' protocols and enforces their rules, with the answers of a test.

It serves chat completions, OpenAI's Responses API and Anthropic's messages, by the path. A request that breaks a rule
gets status 400, and `provider` then fails the test as it exits.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .provider_rules import broken_rules, signature_of


def openai_frames(ids, texts=(), calls=(), at_limit=False, thinking="", finish="", usage=None, quirk=None):
    def chunk(delta, finish_reason=None):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    def piece(n, part):
        name, text = calls[n]
        index = {"same index": 0, "no index": None}.get(quirk, n)
        function = [{"name": name}, {"arguments": text[:5]}, {"arguments": text[5:]}][part]
        if quirk == "repeated name":
            function["name"] = name
        return chunk({"tool_calls": [{"index": index, "function": function} | ({} if part else {"id": ids[n]})]})

    chunks = [chunk({"reasoning_content": thinking})] * bool(thinking) + [chunk({"content": text}) for text in texts]
    shown, order = len(chunks), [(n, part) for part in range(3) for n in range(len(calls))]
    chunks += [piece(*each) for each in (sorted(order) if quirk in ("same index", "no index") else order)]
    figures = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    chunks += [chunk({}, finish or ("length" if at_limit else "tool_calls" if calls else "stop"))]
    chunks += [{"choices": [], "usage": figures | (usage or {})}] * (1 + (quirk == "repeated usage"))
    return [f"data: {json.dumps(each)}\n\n" for each in chunks] + ["data: [DONE]\n\n"], shown


def anthropic_frames(ids, texts=(), calls=(), at_limit=False, thinking="", finish=""):
    def start(index, **block):
        return {"type": "content_block_start", "index": index, "content_block": block}

    def delta(index, **fields):
        return {"type": "content_block_delta", "index": index, "delta": fields}

    usage = {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 1}
    parts = [{"type": "message_start", "message": {"id": "msg_1", "role": "assistant", "content": [], "usage": usage}}]
    if thinking:
        parts += [start(0, type="thinking", thinking="", signature="")]
        parts += [delta(0, type="thinking_delta", thinking=thinking)]
        parts += [delta(0, type="signature_delta", signature=signature_of(thinking))]
    parts += [start(1, type="text", text="")] * bool(texts) + [delta(1, type="text_delta", text=text) for text in texts]
    shown = len(parts)
    for n, (name, text) in enumerate(calls):
        parts += [start(n + 2, type="tool_use", id=ids[n], name=name, input={})]
        parts += [delta(n + 2, type="input_json_delta", partial_json=half) for half in (text[:5], text[5:])]
    stop = {"stop_reason": finish or ("max_tokens" if at_limit else "tool_use" if calls else "end_turn")}
    parts += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}}, {"type": "message_stop"}]
    return named_frames(parts), shown


def responses_frames(ids, texts=(), calls=(), at_limit=False, thinking="", finish=""):
    def item(stage, index, **fields):
        return {"type": f"response.output_item.{stage}", "output_index": index, "item": fields}

    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "", "output": []}
    parts = [{"type": "response.created", "response": response | {"status": "in_progress"}}]
    if thinking:
        thought = {"type": "reasoning", "id": "rs_1", "summary": []}
        parts += [item("added", 0, **thought), item("done", 0, **thought, encrypted_content=signature_of(thinking))]
    parts += [item("added", 1, type="message", id="msg_1", role="assistant", content=[])] * bool(texts)
    where = {"item_id": "msg_1", "output_index": 1, "content_index": 0, "logprobs": []}
    parts += [{"type": "response.output_text.delta", "delta": text, **where} for text in texts]
    shown = len(parts)
    for n, (name, text) in enumerate(calls):
        parts += [item("added", n + 2, type="function_call", id=f"fc_{n}", call_id=ids[n], name=name, arguments="")]
        where = {"type": "response.function_call_arguments.delta", "item_id": f"fc_{n}", "output_index": n + 2}
        parts += [{"delta": half, **where} for half in (text[:5], text[5:])]
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15, "input_tokens_details": {"cached_tokens": 4}}
    reason = "max_output_tokens" if at_limit else finish
    status = "failed" if finish == "error" else "incomplete" if reason else "completed"
    response = response | {"status": status, "usage": usage}
    if status == "incomplete":
        response["incomplete_details"] = {"reason": reason}
    parts += [{"type": f"response.{status}", "response": response}]
    return named_frames([part | {"sequence_number": n} for n, part in enumerate(parts)]), shown


def named_frames(parts):
    return [f"event: {part['type']}\ndata: {json.dumps(part)}\n\n" for part in parts]


FRAMES = {"completions": openai_frames, "messages": anthropic_frames, "responses": responses_frames}


class Handler(BaseHTTPRequestHandler):
    """An answer is a status, a status with headers, a function of the request, or a dict of the frames' keywords.

    In a dict, `then` says what happens after the texts: "cut", "reset", "stall" or "pause".
    """

    def do_POST(self):
        server, protocol = self.server, self.path.partition("?")[0].rpartition("/")[2]
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        if broken := list(broken_rules(protocol, request, server.thoughts, server.context_window)):
            server.broken += broken
            return self.refuse(400, {}, "; ".join(broken))
        answer = server.answers.pop(0)
        answer = answer(request) if callable(answer) else answer
        if not isinstance(answer, dict):
            status, headers = (answer, {"Retry-After-Ms": "1"}) if isinstance(answer, int) else answer
            return self.refuse(status, headers, "Incorrect key: sk-hunter2")
        answer = dict(answer)
        then, ids = answer.pop("then", None), [f"id.{n}" for n in range(len(answer.get("calls", ())))]
        if answer.get("thinking") and ids:
            server.thoughts.append((answer["calls"][0], answer["thinking"]))
        frames, shown = FRAMES[protocol](ids, **answer)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        if then == "reset":
            self.send_header("Content-Length", "1000000")
        self.end_headers()
        self.wfile.write("".join(frames[:shown] if then else frames).encode())
        if then == "stall":
            self.rfile.read(1)
            server.client_left.set()
        elif then == "pause":
            server.go_on.wait(120)
            self.wfile.write("".join(frames[shown:]).encode())

    def refuse(self, status, headers, message):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": message}}).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def provider(*answers, context_window=200_000):
    """The server has `url`, the `requests` that it got, and the rules that they have `broken`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.requests, server.client_left = list(answers), [], threading.Event()
        server.go_on, server.broken, server.thoughts, server.context_window = threading.Event(), [], [], context_window
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.go_on.set()
            server.shutdown()
            assert server.broken == [], server.broken
