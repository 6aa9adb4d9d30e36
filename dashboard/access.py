"""Who may ask: anyone on this machine, or else whoever has the token."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from http import HTTPStatus
from ipaddress import ip_address

from gpuvigil.dashboard.site import Reply, refusal

COOKIE = "gpuvigil"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Access:
    def __init__(self, token: str | None) -> None:
        self._token = token
        # A browser sends a cookie to every port of a host, so the token itself stays out of it.
        self._pass = hashlib.sha256(f"cookie {token}".encode()).hexdigest()

    def refuse(self, headers: Mapping[str, str]) -> Reply | None:
        """Header names are in lower case."""
        if not self._token:
            # Otherwise a web page could point a name of its own at this machine, and read the answers.
            if is_loopback(re.sub(r":\d+$", "", headers.get("host", "localhost"))):
                return None
            return refusal(
                "Without a token it answers only as localhost. Set one to use another name.", HTTPStatus.FORBIDDEN
            )
        cookies = re.findall(rf"(?:^|; *){COOKIE}=(\w+)", headers.get("cookie", ""))
        if self.is_token(headers.get("authorization", "").removeprefix("Bearer ")) or any(
            _same(each, self._pass) for each in cookies
        ):
            return None
        return refusal("It needs the token: open /?token=..., or send it as a bearer token.", HTTPStatus.UNAUTHORIZED)

    def is_token(self, given: str) -> bool:
        return bool(self._token and _same(given, self._token))

    @property
    def cookie(self) -> str:
        return f"{COOKIE}={self._pass}; Path=/; Max-Age=2592000; HttpOnly; SameSite=Lax"


def _same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode())
