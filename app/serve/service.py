"""Runs `serve`: reads Kafka into the history, and serves the dashboard from it."""

import secrets
import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from urllib.parse import urlencode

from gpuvigil.config import Settings
from gpuvigil.dashboard.access import is_loopback
from gpuvigil.dashboard.metrics import FleetMetrics
from gpuvigil.dashboard.server import start_dashboard
from gpuvigil.display import say
from gpuvigil.history.database import Database
from gpuvigil.history.ingest import Ingest
from gpuvigil.history.store import Store
from gpuvigil.net.credentials import read_secret
from gpuvigil.net.listening import LOOPBACK, Address
from gpuvigil.net.monitor import Monitor
from gpuvigil.reloading import Reloading
from gpuvigil.running import new_monitor, prepare_topics, stop_on_signal
from gpuvigil.schemas.base import collect_garbage_rarely
from gpuvigil.schemas.errors import InputError, UnreachableError
from gpuvigil.serve.address import address_file, checked_token, token_of
from gpuvigil.sinks.otlp import Otlp

_LIVE = ("gpu_hour_prices", "currency", "keep_windows_days", "keep_hours_days", "retired_clusters")
_LOOPBACK_OF = {"0.0.0.0": LOOPBACK, "::": "::1"}


def run_serve(config: Path | None, load: Callable[[], Settings], wanted: Address, *, new_token: bool) -> None:
    """`load` reads the settings, and is called again when `config` changes."""
    settings = load()
    token = secrets.token_urlsafe(24) if new_token else token_of(settings)
    write_token = checked_token(read_secret(settings.write_token, settings.write_token_file))
    if write_token and write_token == token:
        raise InputError("write_token must differ from token, or whoever may read could write.")
    if not (token or is_loopback(wanted.host)):
        remedy = "Set GPUVIGIL_TOKEN or token_file, or pass --new-token."
        raise InputError(f"To serve on {wanted.host} it needs a token. {remedy}")
    exporter = Otlp(settings.otlp_url, settings.otlp_headers) if settings.otlp_url else None
    collect_garbage_rarely()
    stop, monitor = stop_on_signal(), new_monitor("serve", settings)
    with closing(Database.open(settings.history_path)) as database:
        store = Store(database, settings)
        ingest = Ingest(settings, store, monitor.registry)
        Reloading(config, load, partial(setattr, store, "settings"), _LIVE).watch(monitor.registry, stop)
        writing = (write_token, settings) if write_token else None
        server = start_dashboard(store, monitor, wanted, token, or_any_port=False, writing=writing)
        url = f"http://{Address(_LOOPBACK_OF.get(wanted.host, wanted.host), server.port)}"
        login_url = f"{url}/?{urlencode({'token': token})}" if new_token else url
        _write_private(address_file(settings), login_url)
        say(f"The dashboard is at {login_url}. History is kept in {settings.history_path}.")
        if exporter:
            arguments = [monitor.registry, FleetMetrics(store)], settings.otlp_interval_s, stop
            threading.Thread(target=exporter.export_regularly, args=arguments, daemon=True).start()
        try:
            if _await_kafka(settings, stop, monitor):
                ingest.run(stop, monitor.note_progress)
        finally:
            server.shutdown()
            address_file(settings).unlink(missing_ok=True)


def _await_kafka(settings: Settings, stop: threading.Event, monitor: Monitor) -> bool:
    """The history is wanted most in an outage, so it is served meanwhile. Returns False if told to stop."""
    for attempt in count():
        monitor.note_progress()
        try:
            prepare_topics(settings, settings.topics.for_dashboard)
        except UnreachableError as error:
            if not attempt:
                say(f"warning: {error} Until it answers, the pages show the history, and say that they are blind.")
        else:
            return True
        if stop.wait(1):
            break
    return False


def _write_private(path: Path, login_url: str) -> None:
    path.unlink(missing_ok=True)
    path.touch(0o600)
    path.write_text(login_url)
