"""A long-running command's health check and Prometheus metrics."""

import logging
import time
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from gpuvigil.listening import Address, Handler, Server

log = logging.getLogger(__name__)

STALE_AFTER_S = 60.0
_TEXT = "text/plain; charset=utf-8"

Item = TypeVar("Item")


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
        """Counts the items. A None only shows that their source is alive, and is left out."""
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

    def answer(self, path: str) -> tuple[bytes, str, HTTPStatus] | None:
        if path == "/metrics":
            return generate_latest(self.registry), CONTENT_TYPE_LATEST, HTTPStatus.OK
        if path != "/healthz":
            return None
        trouble = self.trouble()
        return f"{trouble or 'ok'}\n".encode(), _TEXT, HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK

    def listen(self, address: Address, *, or_any_port: bool) -> None:
        monitor = self

        class Routes(Handler):
            def do_GET(self) -> None:
                elsewhere = b"Try /metrics or /healthz.\n", _TEXT, HTTPStatus.NOT_FOUND
                self.reply(*monitor.answer(self.path.partition("?")[0]) or elsewhere)

        server = Server.at(address, Routes, or_any_port=or_any_port)
        server.serve_in_background()
        log.info("Metrics are at %s/metrics, and health at /healthz.", server.url)
