"""Turns librdkafka's stream of errors into one line that names the cause."""

import logging
import re
import time
from typing import Any, Protocol

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import ClusterMetadata

from gpuvigil.broker.settings import KafkaSettings, librdkafka_config
from gpuvigil.broker.tokens import tokens_for
from gpuvigil.schemas.errors import GpuvigilError, UnreachableError

log = logging.getLogger(__name__)

REPEAT_WARNING_S = 60.0

_REMEDIES = {
    KafkaError._AUTHENTICATION: "Check sasl_mechanism, sasl_username and the password, or the oauth_ settings.",
    KafkaError._SSL: "Check tls_ca_file, the client certificate, and that this port speaks TLS.",
    KafkaError._RESOLVE: "Check the host name in --brokers.",
}
_PERMANENT_ERRORS = (KafkaError._AUTHENTICATION, KafkaError._SSL)


class StoppedError(Exception):
    """A thread was told to stop while it waited."""


class Client(Protocol):
    def list_topics(self, topic: str | None = ..., timeout: float = ...) -> ClusterMetadata: ...
    def poll(self, timeout: float, /) -> object: ...


def raise_if_denied(error: KafkaError | None, *, in_group: bool = False) -> None:
    """Raises if Kafka denied access.

    librdkafka looks up a group's coordinator even when it joins no group, so a group's denial counts only
    `in_group`.
    """
    denials = [KafkaError.TOPIC_AUTHORIZATION_FAILED, *[KafkaError.GROUP_AUTHORIZATION_FAILED] * in_group]
    if error and error.code() in denials:
        raise GpuvigilError(
            f"Kafka denies access: {error.str().rstrip('.')}. See `gpuvigil topics --print` for the ACLs."
        )


class Connection:
    """Watches the errors of one client, which is built from `config()`."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._error: KafkaError | None = None
        self._next_warning_at = float("inf")

    def config(self) -> dict[str, Any]:
        config = librdkafka_config(self._settings) | {"error_cb": self._on_error, "log_level": 0}
        if self._settings.sasl_mechanism == "OAUTHBEARER":
            tokens = tokens_for(self._settings)
            tokens.current()  # A failure in the callback would be reported as a timeout.
            config["oauth_cb"] = lambda _: (*tokens.current(), "gpuvigil", self._settings.oauth_extensions)
        return config

    def establish(self, client: Client) -> ClusterMetadata:
        deadline = time.monotonic() + self._settings.connect_timeout_s
        while True:
            try:
                metadata = client.list_topics(timeout=min(2.0, self._settings.connect_timeout_s))
            except KafkaException:
                client.poll(0)
                if self._error and self._error.code() in _PERMANENT_ERRORS:
                    raise GpuvigilError(self._diagnosis()) from None
                if time.monotonic() > deadline:
                    raise UnreachableError(self._diagnosis()) from None
            else:
                client.poll(0)
                self._next_warning_at = 0.0
                return metadata

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._error = error
        elif time.monotonic() >= self._next_warning_at:
            self._next_warning_at = time.monotonic() + REPEAT_WARNING_S
            log.warning("Lost Kafka at %s: %s. Retrying.", self._settings.brokers, self._cause())

    def _cause(self) -> str:
        text = self._error.str() if self._error else "no answer"
        return " ".join(re.sub(r"^\S+: | \(after \d+ms.*", "", text).split())

    def _diagnosis(self) -> str:
        if self._error and self._error.code() in _REMEDIES:
            remedy = _REMEDIES[self._error.code()]
        elif "refused" in self._cause():
            remedy = "Start Kafka, or name your broker with --brokers."
        else:
            remedy = "Check --brokers, and that the TLS and SASL settings match what this port expects."
        return f"Cannot connect to Kafka at {self._settings.brokers}: {self._cause()}. {remedy}"
