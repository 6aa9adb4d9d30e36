"""The dashboard on a socket."""

import gzip
from http import HTTPStatus
from urllib.parse import parse_qsl

from gpuvigil.dashboard.access import Access
from gpuvigil.dashboard.metrics import FleetMetrics
from gpuvigil.dashboard.site import Site
from gpuvigil.dashboard.store import Store
from gpuvigil.listening import Address, Handler, Server
from gpuvigil.monitor import Monitor

COMPRESSED_FROM_BYTES = 4096
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def start_dashboard(
    store: Store, monitor: Monitor, address: Address, token: str | None, *, or_any_port: bool
) -> Server:
    site, access = Site(store), Access(token)
    monitor.registry.register(FleetMetrics(store.present))

    class Routes(Handler):
        def do_GET(self) -> None:
            path, _, text = self.path.partition("?")
            query, asked = dict(parse_qsl(text)), {name.lower(): value for name, value in self.headers.items()}
            if path == "/" and access.is_token(query.get("token", "")):
                self.reply(
                    b"", status=HTTPStatus.SEE_OTHER, headers=_HEADERS | {"Location": "./", "Set-Cookie": access.cookie}
                )
                return
            refusal = None if path == "/healthz" else access.refuse(asked)
            body, content_type, status = refusal or monitor.answer(path) or site.answer(path, query)
            if len(body) >= COMPRESSED_FROM_BYTES and "gzip" in asked.get("accept-encoding", ""):
                self.reply(gzip.compress(body, 1), content_type, status, _HEADERS | {"Content-Encoding": "gzip"})
            else:
                self.reply(body, content_type, status, _HEADERS)

    server = Server.at(address, Routes, or_any_port=or_any_port)
    server.serve_in_background()
    return server
