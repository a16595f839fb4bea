"""An OpenAI-compatible server on loopback, which says what a test tells it to."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append({"at": time.monotonic(), "key": self.headers["authorization"], **body})
        if response := self.server.answer(self.path.removeprefix("/v1"), body):
            self.send(*response)

    def send(self, status, content, headers=()):
        streamed = isinstance(content, list)
        events = (f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in content)
        text = (
            "".join(events) + "data: [DONE]\n\n"
            if streamed
            else content
            if isinstance(content, str)
            else json.dumps(content)
        )
        self.send_response(status)
        for name, value in {
            "content-type": "text/event-stream" if streamed else "application/json",
            **dict(headers),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(answer, models=("mock",)):
    """`answer(path, body)` gives a status, content and headers; a list is streamed. None drops the connection."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.models, server.requests = answer, models, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
