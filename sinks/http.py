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

TIMEOUT_S = 10.0
MAX_RETRY_AFTER_S = 3600.0
_RETRYABLE = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)


class RefusedError(GpuvigilError):
    """The server rejected the request, and a retry would not help."""


class UnavailableError(GpuvigilError):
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

    def request(
        self, method: str, path: str = "", body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> bytes:
        """`path` may have a query, and is added to the address unless that ends in it already."""
        url = self._parts.geturl()
        if not self._parts.path.rstrip("/").endswith(path):
            url = self._parts._replace(path=self._parts.path.rstrip("/") + path).geturl()
        try:
            # A redirect would turn a POST into a GET, whose success would be mistaken for a delivery.
            response = self._session.request(
                method,
                url,
                data=body,
                headers={"Content-Type": "application/json", "User-Agent": "gpuvigil", **(headers or {})},
                timeout=self._timeout_s,
                verify=self._verify,
                allow_redirects=False,
            )
        except (requests.exceptions.InvalidHeader, UnicodeError):
            raise RefusedError("its secret has characters that HTTP does not allow") from None
        except requests.RequestException as error:
            raise UnavailableError(_cause(error)) from None
        status = response.status_code
        if status < 300:
            return response.content
        detail = " ".join(response.content[:300].decode(errors="replace").split())
        answer = f"it answers {status} {response.reason}{f' ({detail})' if detail[:1] not in ('', '<') else ''}"
        if status >= 500 or status in _RETRYABLE:
            raise UnavailableError(answer, _retry_after_s(response.headers.get("Retry-After", "")))
        raise RefusedError(answer)


def _cause(error: requests.RequestException) -> str:
    if isinstance(error, requests.Timeout):
        return "it does not answer in time"
    if isinstance(error, requests.exceptions.SSLError):
        return "its TLS certificate is not trusted, or it does not speak TLS; see ca_file"
    found = re.search(r"\[Errno -?\d+\] ([\w ]+)", str(error))
    return found[1].lower() if found else "the connection failed"


def _retry_after_s(header: str) -> float:
    with suppress(ValueError):
        seconds = int(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
        return min(max(seconds, 0), MAX_RETRY_AFTER_S)
    return 0.0
