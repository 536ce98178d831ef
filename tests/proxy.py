"""A TCP proxy on loopback that cuts or stalls connections."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        #: The port that new connections go to.
        self.target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._silenced = set(), set()
        self._replies_with, self._requests_with = [], []
        self.port = self._listener.getsockname()[1]
        #: What clients sent.
        self.sent = []
        self.cuts = 0
        #: How often a server began to answer after a client had sent something.
        self.round_trips, self._is_answered = 0, True
        #: While it is cleared, nothing passes.
        self.flowing = threading.Event()
        self.flowing.set()
        #: The next request with this text passes only up to it. The rest follows once `resume` is set.
        self.stall_at = None
        self.has_stalled, self.resume = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *raised):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut_all()
        self.resume.set()
        self.flowing.set()

    def instead_of(self, url):
        return url.replace(f":{self.target}", f":{self.port}")

    def cut_reply_with(self, text):
        """Drop the next connection whose server sends this, before the client gets it."""
        self._replies_with.append(text)

    def cut_reply_to(self, text):
        """Let the server act on the next request with this, and drop the connection in place of the reply."""
        self._requests_with.append(text)

    def cut_all(self):
        self._cut(*self._sockets)

    def silence_all(self):
        """Discard whatever the open connections carry from now on, as a firewall that has forgotten them does."""
        self._silenced |= self._sockets

    def _accept(self):
        with suppress(OSError):
            while True:
                client, upstream, doomed = self._listener.accept()[0], socket.socket(), threading.Event()
                if upstream.connect_ex(("127.0.0.1", self.target)):
                    client.close()
                    upstream.close()
                    continue
                for ends in (client, upstream, False), (upstream, client, True):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.add(ends[0])
                    threading.Thread(target=self._pump, args=(*ends, doomed), daemon=True).start()

    def _pump(self, source, sink, is_reply, doomed):
        with suppress(OSError):
            while data := source.recv(65536):
                self.flowing.wait()
                if source in self._silenced:
                    continue
                self.round_trips += is_reply and not self._is_answered
                self._is_answered = is_reply
                if not is_reply:
                    self.sent.append(data)
                    if _takes(self._requests_with, data):
                        doomed.set()
                    data = self._stall(data, sink)
                elif doomed.is_set() or _takes(self._replies_with, data):
                    self.cuts += 1
                    break
                sink.sendall(data)
        self._cut(source, sink)
        self._sockets.discard(source)
        source.close()

    def _stall(self, data, sink):
        if self.stall_at is None or (at := data.find(self.stall_at)) < 0:
            return data
        self.stall_at = None
        sink.sendall(data[:at])
        self.has_stalled.set()
        self.resume.wait()
        return data[at:]

    def _cut(self, *sockets):
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def _takes(texts, data):
    with suppress(IndexError):
        return texts[0] in data and bool(texts.pop(0))
