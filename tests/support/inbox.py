"""Stands in for a hosted service: it keeps what is posted to it, and answers as it is told."""

import json
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Post(NamedTuple):
    body: bytes
    headers: dict
    status: int
    time: float


class Inbox(ThreadingHTTPServer):
    """`answers[path]` takes a body, and gives the status and headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.answers = defaultdict(list), {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def bodies(self, path="/"):
        """Those that it took."""
        return [json.loads(post.body) for post in self.posts[path] if post.status < 300]

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, headers = self.server.answers.get(self.path, lambda _: (200, {}))(body)
        self.server.posts[self.path].append(Post(body, dict(self.headers), status, time.monotonic()))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
