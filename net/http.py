"""The HTTP client. An address may hold a secret, so no error message quotes it."""

import os
import ssl
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
from requests.auth import HTTPBasicAuth
from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_environ_proxies

from gpuvigil.net.deadline import DeadlineAdapter
from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.schemas.units import HOUR_S, MIB

TIMEOUT_S = 10.0
MAX_RETRY_AFTER_S = HOUR_S
# These blame the request itself. Any other answer may come of a rotated key or a proxy that is restarting.
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_CHUNK_BYTES = 65_536
_DETAIL_BYTES = 300


class HttpError(GpuvigilError):
    def __init__(self, message: str, status: int | None = None, content: bytes = b"", retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.status, self.content, self.retry_after_s = status, content, retry_after_s


class RefusedError(HttpError):
    """The server rejected the request, and a retry would not help."""


class UnavailableError(HttpError):
    """A retry may succeed."""


class TooMuchError(UnavailableError):
    """The answer was too large, or too slow."""


class UntrustedError(UnavailableError):
    """The TLS handshake failed."""


class Http:
    """Sends requests to one base address, whose user, password and query go with each of them."""

    def __init__(
        self,
        name: str,
        url: str,
        ca_file: Path | None = None,
        timeout_s: float = TIMEOUT_S,
        *,
        max_bytes: int = 256 * MIB,
        follows_redirects: bool = False,
    ) -> None:
        """A redirect turns a POST into a GET, whose success could be mistaken for a delivery."""
        try:
            parts = urlsplit(url.strip())
            requests.Request("POST", parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()).prepare()
        except (ValueError, requests.RequestException):
            parts = urlsplit("")
        if parts.scheme not in ("http", "https"):
            raise InputError(f"The address of {name} is not one of HTTP. Write it as https://host/path.")
        self._parts = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        self._timeout_s, self._max_bytes, self._follows_redirects = timeout_s, max_bytes, follows_redirects
        self._adapter = _Adapter(ca_file)
        self._session = _Session(self._adapter)
        if parts.username:
            self._session.auth = HTTPBasicAuth(unquote_to_bytes(parts.username), unquote_to_bytes(parts.password or ""))

    def request(
        self,
        method: str,
        path: str = "",
        body: bytes | Mapping[str, str | None] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> bytes:
        """`path` may have a query. It is appended to the base address, unless that ends in it already.

        A `body` of bytes is sent as JSON, and a mapping as a form. The timeout covers the whole request.
        """
        timeout_s, of_json = timeout_s or self._timeout_s, {"Content-Type": "application/json"}
        with self._adapter.deadline(timeout_s) as has_passed:
            try:
                with self._session.request(
                    method,
                    self._url(path),
                    data=body,
                    headers={**(of_json if isinstance(body, bytes) else {}), **(headers or {})},
                    timeout=timeout_s,
                    allow_redirects=self._follows_redirects,
                    stream=True,
                ) as response:
                    content = self._content(response, is_delivery=method == "POST" and isinstance(body, bytes))
                    # A cut connection looks like the end of a body that has no stated length.
                    if has_passed.is_set() and method != "POST":
                        raise TimeoutError
            except ValueError:
                raise UnavailableError("its address or secret has characters that HTTP does not allow") from None
            except OSError as error:
                raise _connection_error(error, is_late=has_passed.is_set()) from None
        if response.status_code >= 300:
            raise _status_error(response, content)
        return content

    def close(self) -> None:
        """Closes the open connections. A later request makes a new one."""
        self._session.close()

    def _url(self, path: str) -> str:
        parts, (path, _, query) = self._parts, path.partition("?")
        whole = parts.path if parts.path.rstrip("/").endswith(path) else parts.path.rstrip("/") + path
        return parts._replace(path=whole, query="&".join(filter(None, (query, parts.query)))).geturl()

    def _content(self, response: requests.Response, *, is_delivery: bool) -> bytes:
        """The limit is on the decompressed bytes."""
        content = bytearray()
        try:
            for chunk in response.iter_content(_CHUNK_BYTES):
                content += chunk
                if not response.ok:
                    break
                if len(content) > self._max_bytes:
                    raise TooMuchError(f"its answer is over {self._max_bytes // MIB} MiB")
        except requests.RequestException:
            # The status says whether a delivery was taken. To send it again would page twice.
            if response.ok and not is_delivery:
                raise
        return bytes(content)


class _Adapter(DeadlineAdapter):
    """Trusts `ca_file`, or else the system's store, where a site installs its own authority."""

    def __init__(self, ca_file: Path | None) -> None:
        super().__init__()
        self._ca_file = ca_file

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        system = ssl.get_default_verify_paths()
        named = os.environ.get("SSL_CERT_FILE") or os.environ.get("REQUESTS_CA_BUNDLE")
        bundle = named or system.cafile or DEFAULT_CA_BUNDLE_PATH
        conn.cert_reqs = "CERT_REQUIRED"
        conn.ca_certs, conn.ca_cert_dir = (str(self._ca_file), None) if self._ca_file else (bundle, system.capath)


class _Session(requests.Session):
    def __init__(self, adapter: _Adapter) -> None:
        super().__init__()
        self.trust_env = False  # or it would send credentials from ~/.netrc
        self.headers.update({"Accept-Encoding": "gzip", "User-Agent": "gpuvigil"})
        self.mount("http://", adapter)
        self.mount("https://", adapter)
        # The body of a redirect would otherwise be read whole, whatever its size.
        self.hooks["response"].append(lambda response, **_: response.close() if response.is_redirect else None)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        options["proxies"] = get_environ_proxies(request.url or "")
        # ALL_PROXY often names a SOCKS proxy that is meant for other programs.
        options["proxies"].pop("all", None)
        return super().send(request, **options)

    def should_strip_auth(self, old_url: str, new_url: str) -> bool:
        """Credentials never follow a redirect."""
        return True


def _status_error(response: requests.Response, content: bytes) -> HttpError:
    status, detail = response.status_code, " ".join(content[:_DETAIL_BYTES].decode(errors="replace").split())
    answer = f"it answers {status} {response.reason}{f' ({detail})' if detail[:1] not in ('', '<') else ''}"
    kind = RefusedError if status in _REFUSALS else UnavailableError
    return kind(answer, status, content, _retry_after_s(response.headers.get("Retry-After", "")))


def _connection_error(error: OSError, *, is_late: bool) -> HttpError:
    """Words it by the innermost cause, since the messages of `requests` quote the address."""
    cause: BaseException = error
    while inner := cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__):
        cause = inner
    if is_late or isinstance(cause, TimeoutError):
        has_connected = not isinstance(error, requests.ConnectTimeout)
        return (TooMuchError if has_connected else UnavailableError)("it does not answer in time")
    if isinstance(error, requests.exceptions.SSLError):
        return UntrustedError("its TLS certificate is not trusted, or it does not speak TLS")
    # The message of any other exception may quote the address.
    text = cause.strerror if isinstance(cause, OSError) else str(cause) if isinstance(cause, zlib.error) else None
    return UnavailableError((text or "the connection failed").lower())


def _retry_after_s(header: str) -> float:
    with suppress(ValueError):
        seconds = int(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
        return min(max(seconds, 0), MAX_RETRY_AFTER_S)
    return 0.0
