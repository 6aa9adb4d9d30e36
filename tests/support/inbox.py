"""Stands in for a hosted service: it keeps what is posted to it, and answers as it is told."""

import json
import time
from collections import defaultdict
from typing import NamedTuple

from tests.support.local_server import Handler, LocalServer


class Post(NamedTuple):
    body: bytes
    headers: dict
    status: int
    time: float


class Inbox(LocalServer):
    """`answers[path]` takes a body, and gives the status and headers."""

    def __init__(self):
        super().__init__(_Handler)
        self.posts, self.answers = defaultdict(list), {}

    def bodies(self, path="/"):
        """Those that it took."""
        return [json.loads(post.body) for post in self.posts[path] if post.status < 300]


class _Handler(Handler):
    def do_POST(self):
        body = self.read_body()
        status, headers = self.server.answers.get(self.path, lambda _: (200, {}))(body)
        self.server.posts[self.path].append(Post(body, dict(self.headers), status, time.monotonic()))
        self.answer(status, headers)
