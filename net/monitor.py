"""A long-running command's health check and Prometheus metrics."""

import logging
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.metadata import version
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import NamedTuple, TypeVar

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from gpuvigil.net.listening import CLIENT_TIMEOUT_S, Address, bind, url_of

log = logging.getLogger(__name__)

STALE_AFTER_S = 60.0

Item = TypeVar("Item")


class Reply(NamedTuple):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


class Monitor:
    """The command is healthy while it reports progress."""

    def __init__(self, command: str, health_file: Path | None, stale_after_s: float = STALE_AFTER_S) -> None:
        self.registry = registry = CollectorRegistry()
        self._health_file, self._stale_after_s = health_file, stale_after_s
        self._progressed_at: float | None = None
        self._file_due = 0.0
        disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=registry)
        about = Gauge("gpuvigil_build_info", "The command and its release.", ["command", "version"], registry=registry)
        about.labels(command, version("gpuvigil")).set(1)
        Gauge("gpuvigil_healthy", "1 while /healthz passes.", registry=registry).set_function(
            lambda: not self.trouble()
        )

    def note_progress(self) -> None:
        self._progressed_at = now = time.monotonic()
        if self._health_file and now >= self._file_due:
            self._file_due = now + 1
            self._health_file.touch()

    def watching(self, items: Iterable[Item | None], name: str, meaning: str) -> Iterator[Item]:
        """Counts the items. A None counts as progress, but is neither counted nor passed on."""
        counter = Counter(f"gpuvigil_{name}", meaning, registry=self.registry)
        for item in items:
            self.note_progress()
            if item is not None:
                counter.inc()
                yield item

    def trouble(self) -> str | None:
        if self._progressed_at is None:
            return "starting"
        idle_s = time.monotonic() - self._progressed_at
        return f"no progress for {idle_s:.0f} s" if idle_s > self._stale_after_s else None

    def health(self) -> Reply:
        trouble = self.trouble()
        return Reply(f"{trouble or 'ok'}\n".encode(), HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK)

    def metrics(self) -> Reply:
        return Reply(generate_latest(self.registry), content_type=CONTENT_TYPE_LATEST)

    def listen(self, address: Address, *, or_any_port: bool) -> None:
        listener = bind(address, or_any_port=or_any_port)
        threading.Thread(target=_Server(listener, self).serve_forever, daemon=True).start()
        log.info("Metrics are at %s/metrics, and health at /healthz.", url_of(listener))


class _Server(ThreadingTCPServer):
    """The standard library's server, so that a collector on every GPU node need not load a web framework."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, monitor: Monitor) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.monitor = listener, monitor

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(error := sys.exception(), OSError):
            log.warning("A request failed: %r", error)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = CLIENT_TIMEOUT_S

    def do_GET(self) -> None:
        self.wfile.write(self._send_headers().body)

    def do_HEAD(self) -> None:
        self._send_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _send_headers(self) -> Reply:
        monitor = self.server.monitor
        route = {"/healthz": monitor.health, "/metrics": monitor.metrics}.get(self.path.partition("?")[0])
        reply = route() if route else Reply(b"Try /metrics or /healthz.\n", HTTPStatus.NOT_FOUND)
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        return reply
