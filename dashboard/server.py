"""Runs the dashboard on uvicorn, in a background thread."""

import asyncio
import socket
import threading
from itertools import chain

import uvicorn
from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.dashboard.access import Access
from gpuvigil.dashboard.api import BEARER
from gpuvigil.dashboard.metrics import FleetMetrics
from gpuvigil.dashboard.parameters import Cluster, PerGpu
from gpuvigil.dashboard.site import create_app
from gpuvigil.history.store import Store
from gpuvigil.net.listening import CLIENT_TIMEOUT_S, Address, bind, url_of
from gpuvigil.net.monitor import Monitor, Reply

MAX_HEADER_BYTES = 65_536
SHUTDOWN_S = 2


class WebServer:
    """Signals stay with the main thread, which calls `shutdown`."""

    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        self.url, self.port = url_of(listener), listener.getsockname()[1]
        config = uvicorn.Config(
            app,
            http=_TimeoutProtocol,
            ws="none",
            loop="asyncio",
            lifespan="off",
            log_config=None,
            access_log=False,  # an address may hold the token
            proxy_headers=False,
            server_header=False,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def shutdown(self) -> None:
        """Requests in progress get a moment to finish."""
        self._server.should_exit = True
        self._thread.join(SHUTDOWN_S)


class _TimeoutProtocol(H11Protocol):
    """Drops a client that stalls while it sends or reads. uvicorn only times the pause between two requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(CLIENT_TIMEOUT_S, self._drop_unless_busy)

    def _drop_unless_busy(self) -> None:
        if not self.cycle or self.cycle.response_complete or self.flow.write_paused:
            self.transport.abort()


def start_dashboard(
    store: Store,
    monitor: Monitor,
    address: Address,
    token: str | None,
    *,
    or_any_port: bool,
    writing: tuple[str, KafkaSettings] | None = None,
) -> WebServer:
    """`writing` is the write token, and where operators' commands go."""
    write_token, kafka = writing or (None, None)
    app = create_app(store, Access(token, write_token), _monitoring_routes(monitor, store), kafka)
    return WebServer(app, bind(address, or_any_port=or_any_port))


def _monitoring_routes(monitor: Monitor, store: Store) -> APIRouter:
    router = APIRouter(tags=["Monitoring"], default_response_class=PlainTextResponse)

    # Async, so that it never waits for a thread behind slow queries.
    @router.get("/healthz", summary="Check the server", responses={503: {"description": "Starting, or stalled"}})
    async def get_health() -> Response:
        """It passes while the server works, even if Kafka is down, and needs no token."""
        return _response(monitor.health())

    @router.get("/metrics", summary="Scrape the metrics", dependencies=[BEARER])
    def get_metrics(cluster: Cluster = None, gpus: PerGpu = True) -> Response:
        """Those of each GPU and of the server itself, in Prometheus's text format."""
        own, of_fleet = monitor.metrics(), FleetMetrics(store, cluster, per_gpu=gpus).as_text()
        return StreamingResponse(chain([own.body], of_fleet), own.status, media_type=own.content_type)

    return router


def _response(reply: Reply) -> Response:
    return Response(reply.body, reply.status, media_type=reply.content_type)
