"""Tokens for SASL's OAUTHBEARER, from an OIDC provider or from a function such as that of Amazon's MSK."""

import json
import logging
import pkgutil
import threading
import time
from base64 import b64encode
from contextlib import closing
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote_plus

from gpuvigil.broker.settings import KafkaSettings, sasl_password
from gpuvigil.schemas.errors import GpuvigilError, InputError, UnreachableError

log = logging.getLogger(__name__)

RETRY_S = 10.0
# For a provider that does not say how long its tokens last.
USUAL_LIFE_S = 300.0


class Token(NamedTuple):
    value: str
    expires_at: float


class Tokens:
    """All clients of a process share a token, which is renewed when half of its life is over."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._token: Token | None = None
        self._renew_at = 0.0

    def current(self) -> Token:
        """Only the first failure raises `GpuvigilError`. After a later one it gives the last token."""
        with self._lock:
            if not self._token or time.time() >= self._renew_at:
                try:
                    self._token = self._from_function() if self._settings.oauth_token_function else self._from_oidc()
                    self._renew_at = (time.time() + self._token.expires_at) / 2
                except GpuvigilError as error:
                    if not self._token:
                        raise
                    log.warning("%s Retrying.", error)
                    self._renew_at = time.time() + RETRY_S / 2
            # librdkafka would refuse an expired token, and ask for no other.
            return self._token._replace(expires_at=max(self._token.expires_at, time.time() + RETRY_S))

    def _from_function(self) -> Token:
        name = self._settings.oauth_token_function or ""
        try:
            function = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"Cannot load oauth_token_function: {error}. Install it beside gpuvigil.") from None
        try:
            value, expires_at = function(**self._settings.oauth_token_arguments)
            # Amazon's signer counts in milliseconds.
            return Token(str(value), expires_at / 1000 if expires_at > 1e11 else expires_at)
        except Exception as error:
            raise GpuvigilError(f"{name} gave no token and time of expiry: {error!r}.") from None

    def _from_oidc(self) -> Token:
        """OAuth 2's grant of client credentials."""
        from gpuvigil.net.http import Http, HttpError, UntrustedError

        settings = self._settings
        client = f"{quote_plus(settings.sasl_username or '')}:{quote_plus(sasl_password(settings) or '')}"
        form = {"grant_type": "client_credentials", "scope": settings.oauth_scope}
        failure, remedy = "Cannot get a token from oauth_token_url", "Check sasl_username, its password and oauth_scope"
        try:
            with closing(Http("oauth_token_url", str(settings.oauth_token_url), settings.oauth_ca_file)) as http:
                content = http.request(
                    "POST", "", form, {"Authorization": f"Basic {b64encode(client.encode()).decode()}"}
                )
        except UntrustedError as error:
            raise GpuvigilError(f"{failure}: {error}. Set oauth_ca_file.") from None
        except HttpError as error:
            if not error.status or error.status >= 500 or error.status == HTTPStatus.TOO_MANY_REQUESTS:
                raise UnreachableError(f"{failure}: {error}.") from None
            raise GpuvigilError(f"{failure}: {error}. {remedy}.") from None
        try:
            answer = json.loads(content)
            return Token(answer["access_token"], time.time() + float(answer.get("expires_in") or USUAL_LIFE_S))
        except (ValueError, KeyError, TypeError):
            raise GpuvigilError(f"{failure}: its answer has no token. {remedy}.") from None


_shared: dict[str, Tokens] = {}


def tokens_for(settings: KafkaSettings) -> Tokens:
    login = (value for name, value in settings if name.startswith(("oauth_", "sasl_")))
    return _shared.setdefault(repr((*login, hash(settings.sasl_password))), Tokens(settings))
