"""An HTTP address that the user named. Its credentials reach no message."""

import base64
import gzip
import zlib
from collections.abc import Mapping
from http.client import HTTPException
from typing import IO
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import Request, urlopen

from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.schemas.metrics import MIB

MAX_RESPONSE_BYTES = 32 * MIB


class EndpointError(GpuvigilError):
    pass


class TooMuchError(EndpointError):
    """A smaller request may succeed."""


class Endpoint:
    def __init__(self, url: str, default_port: int, *, token: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port or (None if "://" in url else default_port)
        except ValueError:
            parts, port = urlsplit(""), None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            shown = url.rpartition("@")[2]
            raise InputError(f"{shown} is no HTTP address. Write it as http://host:{default_port}.")
        self.host = parts.hostname
        self.path = parts.path.rstrip("/")
        self.origin = f"{parts.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}{f':{port}' * bool(port)}"
        self._query = f"?{parts.query}" if parts.query else ""
        self._authorization = token and f"Bearer {token}"
        if parts.username:
            secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._authorization = f"Basic {base64.b64encode(secret.encode()).decode()}"

    def __str__(self) -> str:
        return self.origin + self.path

    def fetch(self, path: str, timeout_s: float, form: Mapping[str, str] | None = None) -> bytes:
        try:
            data = form and urlencode(form).encode()
            request = Request(self.origin + path + self._query, data or None, {"Accept-Encoding": "gzip"})
            if self._authorization:
                request.add_unredirected_header("Authorization", self._authorization)
            with urlopen(request, timeout=timeout_s) as response:
                body = _body(response, response.headers.get("Content-Encoding"))
        except HTTPError as error:
            raise _refusal(error) from None
        except (OSError, HTTPException, EOFError, zlib.error) as error:
            cause = error.reason if isinstance(error, URLError) else error
            kind = TooMuchError if isinstance(error, TimeoutError) else EndpointError
            raise kind(str(getattr(cause, "strerror", None) or cause)) from None
        except ValueError:
            raise EndpointError("its address or token has characters that HTTP does not allow") from None
        if len(body) > MAX_RESPONSE_BYTES:
            raise TooMuchError(f"its answer is over {MAX_RESPONSE_BYTES // MIB} MiB")
        return body


def _body(response: IO[bytes], encoding: str | None) -> bytes:
    return (gzip.GzipFile(fileobj=response) if encoding == "gzip" else response).read(MAX_RESPONSE_BYTES + 1)


def _refusal(error: HTTPError) -> EndpointError:
    try:
        with error:
            text = _body(error.fp, error.headers.get("Content-Encoding"))[:300].decode(errors="replace")
    except (OSError, HTTPException, EOFError, zlib.error):
        text = ""
    detail = "" if text.lstrip().startswith("<") else " ".join(text.split())
    # How Prometheus and its kin say that a query loads too many samples, or takes too long.
    kind = TooMuchError if error.code in (413, 422, 503, 504) else EndpointError
    return kind(f"it answers {error.code} {error.reason}{f' ({detail})' if detail else ''}")
