"""Addresses to listen on, which are loopback unless told otherwise, and their sockets."""

import errno
import re
import socket
from typing import NamedTuple, Self

from gpuvigil.schemas.errors import GpuvigilError

LOOPBACK = "127.0.0.1"
CLIENT_TIMEOUT_S = 10
_BACKLOG = 64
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


def bind(address: Address, *, or_any_port: bool) -> socket.socket:
    """A socket that already listens. With `or_any_port`, a port that is taken is replaced by a free one."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    listener = None
    try:
        # asyncio sets TCP_NODELAY only where the protocol is named.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(tuple(address))
        listener.listen(_BACKLOG)
    except OSError as error:
        if listener:
            listener.close()
        if or_any_port and error.errno == errno.EADDRINUSE:
            return bind(address._replace(port=0), or_any_port=False)
        raise GpuvigilError(f"Cannot listen on {address}: {error.strerror}. Name another address.") from None
    return listener


def url_of(listener: socket.socket) -> str:
    return f"http://{Address(*listener.getsockname()[:2])}"
