"""Asks `gpuvigil serve`."""

import os
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlencode

from pydantic import TypeAdapter
from pydantic_core import from_json

from gpuvigil.config import Settings
from gpuvigil.net.listening import LOOPBACK
from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.serve.address import SERVE_PORT, address_file, token_of

TIMEOUT_S = 30.0

Answer = TypeVar("Answer")


class Server:
    """The `serve` at `url`, or else the one on this machine."""

    def __init__(self, settings: Settings, timeout_s: float = TIMEOUT_S) -> None:
        from gpuvigil.net.http import Http

        local = address_file(settings)
        login_url = settings.url or (
            local.read_text() if os.access(local, os.R_OK) else f"http://{LOOPBACK}:{SERVE_PORT}"
        )
        self._url, _, given = login_url.partition("?")
        # A + in a token is no space.
        token = parse_qs(given.replace("+", "%2B")).get("token", [token_of(settings)])[0]
        self._http = Http("--url", self._url, timeout_s=timeout_s)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def ask(self, route: str, kind: type[Answer], field: str | None = None, **query: Any) -> Answer:
        from gpuvigil.net.http import HttpError

        given = urlencode({name: value for name, value in query.items() if value is not None}, doseq=True)
        try:
            answer = from_json(self._http.request("GET", f"/api/v1/{route}?{given}", headers=self._headers))
            return TypeAdapter(kind).validate_python(answer[field] if field else answer)
        except HttpError as error:
            if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND) and error.content.startswith(b'{"error"'):
                raise InputError(from_json(error.content)["error"]) from None
            raise GpuvigilError(f"Cannot ask `gpuvigil serve`: {error}. Check --url or GPUVIGIL_URL.") from None
        except (ValueError, KeyError, TypeError):
            raise GpuvigilError("What answers at that address is not `gpuvigil serve`. Check --url.") from None
