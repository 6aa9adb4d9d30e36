"""HTTP requests to a URL from the config. The URL may be a secret, so no message quotes it."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import requests

from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.sinks.deadline import DeadlineAdapter

TIMEOUT_S = 10.0
MAX_RETRY_AFTER_S = 3600.0
# These blame the request itself. Any other answer may come of a rotated key or a proxy that is restarting.
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_TOO_SLOW = "it does not answer in time"


class HttpError(GpuvigilError):
    status: int | None = None
    content = b""


class RefusedError(HttpError):
    """The server rejected the request, and a retry would not help."""


class UnavailableError(HttpError):
    def __init__(self, message: str, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Http:
    def __init__(self, name: str, url: str, ca_file: Path | None = None, timeout_s: float = TIMEOUT_S) -> None:
        try:
            parts = urlsplit(url.strip())
            requests.Request("POST", url.strip()).prepare()
        except (ValueError, requests.RequestException):
            parts = urlsplit("")
        if parts.scheme not in ("http", "https"):
            raise InputError(f"The address of {name} is not one of HTTP. Write it as https://host/path.")
        self._parts, self._session, self._timeout_s = parts, requests.Session(), timeout_s
        self._verify = str(ca_file) if ca_file else True
        self._adapter = DeadlineAdapter()
        self._session.mount(f"{parts.scheme}://", self._adapter)

    def request(
        self, method: str, path: str = "", body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        """`path` may have a query, and is added to the address unless that ends in it already."""
        url = self._parts.geturl()
        if not self._parts.path.rstrip("/").endswith(path):
            url = self._parts._replace(path=self._parts.path.rstrip("/") + path).geturl()
        with self._adapter.deadline(self._timeout_s) as has_passed:
            try:
                response, content = self._exchange(method, url, body, headers or {})
            except (requests.exceptions.InvalidHeader, UnicodeError):
                raise UnavailableError("its secret has characters that HTTP does not allow") from None
            except requests.RequestException as error:
                raise UnavailableError(_TOO_SLOW if has_passed.is_set() else _cause(error)) from None
        if (status := response.status_code) < 300:
            return content
        detail = " ".join(content[:300].decode(errors="replace").split())
        answer = f"it answers {status} {response.reason}{f' ({detail})' if detail[:1] not in ('', '<') else ''}"
        wait_s = _retry_after_s(response.headers.get("Retry-After", ""))
        failure = RefusedError(answer) if status in _REFUSALS else UnavailableError(answer, wait_s)
        failure.status, failure.content = status, content
        raise failure

    def _exchange(
        self, method: str, url: str, body: bytes | None, headers: Mapping[str, str]
    ) -> tuple[requests.Response, bytes]:
        # A redirect would turn a POST into a GET, whose success would be mistaken for a delivery.
        with self._session.request(
            method,
            url,
            data=body,
            headers={"Content-Type": "application/json", "User-Agent": "gpuvigil", **headers},
            timeout=self._timeout_s,
            verify=self._verify,
            allow_redirects=False,
            stream=True,
        ) as response:
            try:
                return response, response.content
            except requests.RequestException:
                # The status says whether a POST was taken. To send it again would page twice.
                if method != "POST":
                    raise
                return response, b""


def _cause(error: requests.RequestException) -> str:
    if isinstance(error, requests.Timeout):
        return _TOO_SLOW
    if isinstance(error, requests.exceptions.SSLError):
        return "its TLS certificate is not trusted, or it does not speak TLS; see ca_file"
    found = re.search(r"\[Errno -?\d+\] ([\w ]+)", str(error))
    return found[1].lower() if found else "the connection failed"


def _retry_after_s(header: str) -> float:
    with suppress(ValueError):
        seconds = int(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
        return min(max(seconds, 0), MAX_RETRY_AFTER_S)
    return 0.0
