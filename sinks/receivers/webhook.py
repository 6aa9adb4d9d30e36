"""Plain webhooks, signed according to the Standard Webhooks specification."""

import base64
import binascii
import hmac
import time
from urllib.parse import quote

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.health import Heartbeat
from gpuvigil.sinks.receivers.base import Receiver

_BASE64_PREFIX = "whsec_"


class Webhook(Receiver):
    def read_secrets(self) -> None:
        super().read_secrets()
        secret = self._secret
        try:
            self._key = (
                base64.b64decode(f"{secret[len(_BASE64_PREFIX) :]}==")
                if secret.startswith(_BASE64_PREFIX)
                else secret.encode()
            )
        except (binascii.Error, ValueError):
            raise InputError(
                f"The secret of {self.name} begins with {_BASE64_PREFIX}, so base64 must follow."
            ) from None

    def send(self, alert: Alert, earlier: Alert | None) -> None:
        self._post(f"{quote(alert.id, safe='')}-{alert.revision}", alert.encode(), self.link_to(alert))

    def _post(self, message_id: str, body: bytes, link: str | None = None) -> None:
        headers = {"webhook-id": message_id, "webhook-timestamp": str(int(time.time()))}
        if self._key:
            signed = ".".join([*headers.values(), ""]).encode() + body
            headers["webhook-signature"] = f"v1,{base64.b64encode(hmac.digest(self._key, signed, 'sha256')).decode()}"
        self._http.request(
            "POST", body=body, headers=headers | ({"Link": f'<{link}>; rel="alternate"'} if link else {})
        )


class DeadMan(Webhook):
    """A dead man's switch: a service that alerts when the calls stop. It gets no alerts except the test."""

    def send_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._post(f"heartbeat-{heartbeat.time.timestamp():.0f}", heartbeat.encode())
