"""A loopback server that speaks both providers' protocols, with the answers that a test gives it."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def openai_frames(texts=(), calls=(), at_limit=False):
    def chunk(delta, finish_reason=None):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    chunks = [chunk({"content": text}) for text in texts]
    chunks += [
        chunk({"tool_calls": [{"index": n, "id": f"id.{n}", "function": {"name": name}}]})
        for n, (name, _) in enumerate(calls)
    ]
    for half in slice(None, 5), slice(5, None):
        chunks += [
            chunk({"tool_calls": [{"index": n, "function": {"arguments": text[half]}}]})
            for n, (_, text) in enumerate(calls)
        ]
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    chunks += [chunk({}, "length" if at_limit else "tool_calls" if calls else "stop"), {"choices": [], "usage": usage}]
    return [f"data: {json.dumps(each)}\n\n" for each in chunks] + ["data: [DONE]\n\n"]


def anthropic_frames(texts=(), calls=(), at_limit=False):
    def delta(index, **fields):
        return {"type": "content_block_delta", "index": index, "delta": fields}

    parts = [
        {
            "type": "message_start",
            "message": {"usage": {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 1}},
        }
    ]
    parts += [delta(0, type="text_delta", text=text) for text in texts]
    for n, (name, text) in enumerate(calls):
        block = {"type": "tool_use", "id": f"id.{n}", "name": name, "input": {}}
        parts += [{"type": "content_block_start", "index": n + 1, "content_block": block}]
        parts += [delta(n + 1, type="input_json_delta", partial_json=half) for half in (text[:5], text[5:])]
    stop = {"stop_reason": "max_tokens" if at_limit else "tool_use" if calls else "end_turn"}
    parts += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}}, {"type": "message_stop"}]
    return [f"event: {part['type']}\ndata: {json.dumps(part)}\n\n" for part in parts]


class Handler(BaseHTTPRequestHandler):
    """An answer is a status, or a dict of `texts`, `calls`, `at_limit` and `then`: "cut", "reset", "stall", "pause"."""

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        answer = self.server.answers.pop(0)
        self.send_response(answer if isinstance(answer, int) else 200)
        if isinstance(answer, int):
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(b'{"error": {"message": "Incorrect key: sk-hunter2"}}')
            return
        then, is_anthropic = answer.pop("then", None), self.path.endswith("/messages")
        frames = (anthropic_frames if is_anthropic else openai_frames)(**answer)
        self.send_header("Content-Type", "text/event-stream")
        if then == "reset":
            self.send_header("Content-Length", "1000000")
        self.end_headers()
        self.wfile.write("".join(frames[: len(answer["texts"]) + is_anthropic] if then else frames).encode())
        if then == "stall":
            self.rfile.read(1)
            self.server.client_left.set()
        elif then == "pause":
            self.server.go_on.wait(120)
            self.wfile.write("".join(frames[len(answer["texts"]) + is_anthropic :]).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def provider(*answers):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.requests, server.client_left = list(answers), [], threading.Event()
        server.go_on = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
