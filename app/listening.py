"""Small HTTP servers, on loopback unless told otherwise."""

import errno
import logging
import re
import socket
import socketserver
import sys
import threading
from collections.abc import Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple, Self

from gpuvigil.schemas.errors import GpuvigilError

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(r"(?:(?:(?P<name>[\w.-]+)|\[(?P<ipv6>[0-9A-Fa-f:.]+)\]):)?(?P<port>[0-9]{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _ADDRESS.fullmatch(text.strip())
        if not match or int(match["port"]) > 65535:
            raise ValueError("expected a port, or host:port")
        return cls(match["name"] or match["ipv6"] or LOOPBACK, int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Handler(BaseHTTPRequestHandler):
    timeout = 10

    def reply(
        self,
        body: bytes,
        content_type: str = "text/plain; charset=utf-8",
        status: HTTPStatus = HTTPStatus.OK,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: Address, handler: type[Handler]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(tuple(address), handler)  # type: ignore[arg-type]
        self.url = f"http://{address._replace(port=self.socket.getsockname()[1])}"

    @classmethod
    def at(cls, address: Address, handler: type[Handler], *, or_any_port: bool) -> Self:
        try:
            return cls(address, handler)
        except OSError as error:
            if or_any_port and error.errno == errno.EADDRINUSE:
                return cls.at(address._replace(port=0), handler, or_any_port=False)
            raise GpuvigilError(f"Cannot listen on {address}: {error.strerror}. Name another address.") from None

    def serve_in_background(self) -> None:
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(error := sys.exception(), OSError):
            log.warning("A request failed: %r", error)
