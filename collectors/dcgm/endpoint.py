"""An HTTP address that the user named. Error messages never show its credentials."""

import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth
from requests.utils import get_environ_proxies
from urllib3 import Retry

from gpuvigil.broker.settings import read_secret
from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.schemas.metrics import MIB

MAX_RESPONSE_BYTES = 32 * MIB
_CHUNK_BYTES = 65_536
_DETAIL_BYTES = 300
# It waits for as long as Retry-After says, or else twice as long each time: about four minutes in all.
_WHILE_BUSY = Retry(
    8,
    connect=0,
    read=False,
    other=0,
    status_forcelist=[429],
    allowed_methods=None,
    backoff_factor=1,
    raise_on_status=False,
)


class EndpointError(GpuvigilError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class TooMuchError(EndpointError):
    """A smaller request may succeed."""


class Endpoint:
    def __init__(
        self,
        url: str,
        default_port: int,
        *,
        token_file: Path | None = None,
        ca_file: Path | None = None,
        headers: Mapping[str, str] | None = None,
        waits_if_busy: bool = False,
    ) -> None:
        """The token is read for each request, since Kubernetes and Google let theirs expire within an hour."""
        self._ca_file, self._headers = ca_file, headers
        self._retries = _WHILE_BUSY if waits_if_busy else Retry(0, read=False)
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port or (None if "://" in url else default_port)
        except ValueError:
            parts, port = urlsplit(""), None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            shown = url.rpartition("@")[2]
            raise InputError(f"{shown} is no HTTP address. Write it as http://host:{default_port}.")
        self.host = parts.hostname
        self.given_path, self.path = parts.path, parts.path.rstrip("/")
        self.origin = f"{parts.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}{f':{port}' * bool(port)}"
        self._query = f"?{parts.query}" if parts.query else ""
        self._auth: Callable[[requests.PreparedRequest], requests.PreparedRequest] = partial(_add_token, token_file)
        if parts.username:
            self._auth = HTTPBasicAuth(unquote_to_bytes(parts.username), unquote_to_bytes(parts.password or ""))

    def __str__(self) -> str:
        return self.origin + self.path

    def fetch(self, path: str, timeout_s: float, form: Mapping[str, str] | None = None) -> bytes:
        url = self.origin + path + (self._query.replace("?", "&", 1) if "?" in path else self._query)
        try:
            with (
                _Session(_Adapter(self._ca_file, self._retries)) as session,
                session.request(
                    "POST" if form else "GET",
                    url,
                    data=form,
                    headers=self._headers,
                    auth=self._auth,
                    timeout=timeout_s,
                    stream=True,
                ) as response,
            ):
                if response.status_code >= 300:
                    raise _status_error(response)
                body = _read(response, MAX_RESPONSE_BYTES + 1)
        except ValueError:
            raise EndpointError("its address or token has characters that HTTP does not allow") from None
        except OSError as error:
            raise _connection_error(error) from None
        if len(body) > MAX_RESPONSE_BYTES:
            raise TooMuchError(f"its answer is over {MAX_RESPONSE_BYTES // MIB} MiB")
        return body


class _Adapter(HTTPAdapter):
    """Trusts `ca_file`, or else the system's store, where a site installs its own authority. It ignores certifi's."""

    def __init__(self, ca_file: Path | None, retries: Retry) -> None:
        super().__init__(max_retries=retries)
        self._ca_file = ca_file

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        paths = ssl.get_default_verify_paths()
        conn.cert_reqs = "CERT_REQUIRED"
        conn.ca_certs, conn.ca_cert_dir = (str(self._ca_file), None) if self._ca_file else (paths.cafile, paths.capath)


class _Session(requests.Session):
    def __init__(self, adapter: HTTPAdapter) -> None:
        super().__init__()
        self.trust_env = False  # or it would send credentials from ~/.netrc
        self.headers["Accept-Encoding"] = "gzip"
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


def _add_token(file: Path | None, request: requests.PreparedRequest) -> requests.PreparedRequest:
    if token := read_secret(None, file):
        request.headers["Authorization"] = f"Bearer {token}"
    return request


def _read(response: requests.Response, limit: int) -> bytes:
    """The limit is on the decompressed bytes."""
    body = bytearray()
    for chunk in response.iter_content(min(limit, _CHUNK_BYTES)):
        body += chunk
        if len(body) >= limit:
            break
    del body[limit:]
    return bytes(body)


def _status_error(response: requests.Response) -> EndpointError:
    text = ""
    with suppress(requests.RequestException):
        text = _read(response, _DETAIL_BYTES).decode(errors="replace")
    detail = "" if text.lstrip().startswith("<") else " ".join(text.split())
    # Prometheus and compatible stores answer with these when a query loads too many samples, or takes too long.
    kind = TooMuchError if response.status_code in (413, 422, 503, 504) else EndpointError
    answer = f"{response.status_code} {response.reason}{f' ({detail})' if detail else ''}"
    return kind(f"it answers {answer}", response.status_code)


def _connection_error(error: OSError) -> EndpointError:
    """Words it by the innermost cause, since the messages of `requests` quote the address with its query."""
    cause: BaseException = error
    while inner := cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__):
        cause = inner
    is_slow_answer = isinstance(cause, TimeoutError) and not isinstance(error, requests.ConnectTimeout)
    return (TooMuchError if is_slow_answer else EndpointError)(str(getattr(cause, "strerror", None) or cause))
