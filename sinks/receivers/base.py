import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from urllib.parse import urlencode

from gpuvigil.net.credentials import read_secret
from gpuvigil.net.http import Http
from gpuvigil.schemas.alerts import Alert
from gpuvigil.sinks.settings import ReceiverSettings, Route


class Receiver(ABC):
    """Its methods raise `RefusedError` or `UnavailableError`."""

    default_url = ""

    def __init__(self, settings: ReceiverSettings, dashboard_url: str | None = None) -> None:
        self.settings, self.name, self._dashboard_url = settings, settings.name, dashboard_url
        self.read_secrets()
        # Copies of `notify` compare these through Kafka. The hash is a slow one, since an address may hold a password.
        address = f"{settings.type} {self._url} {self._secret}".encode()
        self.destination = hashlib.scrypt(address, salt=b"gpuvigil", n=2**13, r=8, p=1, dklen=6).hex()
        conditions = settings.model_dump_json(include={"name", *Route.model_fields})
        self.work_id = hashlib.sha256(f"{self.destination} {conditions}".encode()).hexdigest()[:12]

    def link_to(self, alert: Alert) -> str | None:
        """The alert's page. A token in the dashboard's address is left out."""
        if not self._dashboard_url:
            return None
        return f"{self._dashboard_url.partition('?')[0].rstrip('/')}/#alert?{urlencode({'id': alert.id})}"

    def read_secrets(self) -> None:
        """Called again when a delivery fails, since a key may have been rotated. Raises `InputError`."""
        settings = self.settings
        self._secret = (read_secret(settings.secret, settings.secret_file) or "").strip()
        self._url = read_secret(settings.url, settings.url_file) or self.default_url
        self._http = Http(self.name, self._url, settings.ca_file)

    @abstractmethod
    def send(self, alert: Alert, earlier: Alert | None) -> None:
        """`earlier` is the last revision that this receiver was sent."""

    def refresh(self, open_alerts: Sequence[Alert]) -> None:
        """Resends the open alerts, for a service in which they would otherwise expire."""
