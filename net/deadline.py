"""A limit on the whole of an HTTP request. The timeouts of `requests` start again with each byte that arrives."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from requests.adapters import HTTPAdapter


class DeadlineAdapter(HTTPAdapter):
    def __init__(self) -> None:
        super().__init__()
        self._sockets = WeakSet[socket.socket]()

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[threading.Event]:
        """Cuts every connection when the time is up, and then sets the event."""
        has_passed = threading.Event()

        def cut() -> None:
            has_passed.set()
            for each in list(self._sockets):
                with suppress(OSError):
                    socket.socket.shutdown(each, socket.SHUT_RDWR)

        timer = threading.Timer(seconds, cut)
        timer.start()
        try:
            yield has_passed
        finally:
            timer.cancel()

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        sockets = self._sockets

        class Connection(type(pool).ConnectionCls):  # type: ignore[misc]
            def connect(self) -> None:
                super().connect()
                sockets.add(self.sock)

        if "ConnectionCls" not in vars(pool):
            pool.ConnectionCls = Connection
        return pool
