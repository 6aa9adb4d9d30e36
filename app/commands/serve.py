import secrets
import threading
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

from typer import Option

from gpuvigil.broker.settings import read_secret
from gpuvigil.commands import options
from gpuvigil.commands.running import new_monitor, prepare_topics, stop_on_signal
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import say
from gpuvigil.listening import LOOPBACK, Address
from gpuvigil.monitor import Monitor
from gpuvigil.reloading import Reloading
from gpuvigil.schemas.base import collect_garbage_rarely
from gpuvigil.schemas.errors import InputError, UnreachableError

SERVE_PORT = 9643
MIN_TOKEN_LENGTH = 16
_LIVE = ("gpu_hour_prices", "currency", "keep_windows_days", "keep_hours_days", "retired_clusters")
_LOOPBACK_OF = {"0.0.0.0": LOOPBACK, "::": "::1"}


def serve(
    port: options.Port = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any other than loopback needs a token.")] = LOOPBACK,
    new_token: Annotated[bool, Option("--new-token", help="Generate a token, and print it in the address.")] = False,
    history: options.History = None,
    otlp: Annotated[str | None, Option(metavar="URL", help="Also send the metrics there, by OTLP over HTTP.")] = None,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    create_topics: options.CreateTopics = None,
    config: options.Config = None,
) -> None:
    """Keep the fleet's history, and serve the dashboard, its API and per-GPU metrics."""
    from gpuvigil.dashboard.access import is_loopback
    from gpuvigil.dashboard.database import Database
    from gpuvigil.dashboard.ingest import Ingest
    from gpuvigil.dashboard.metrics import FleetMetrics
    from gpuvigil.dashboard.store import Store
    from gpuvigil.sinks.otlp import Otlp
    from gpuvigil.web import start_dashboard

    load = partial(
        load_settings,
        config,
        brokers=brokers,
        topic_prefix=topic_prefix,
        create_topics=create_topics,
        history_file=history,
        otlp_url=otlp,
    )
    settings = load()
    token = secrets.token_urlsafe(24) if new_token else token_of(settings)
    write_token = _checked(read_secret(settings.write_token, settings.write_token_file))
    if write_token and write_token == token:
        raise InputError("write_token must differ from token, or whoever may read could write.")
    if not (token or is_loopback(host)):
        raise InputError(f"To serve on {host} it needs a token. Set GPUVIGIL_TOKEN or token_file, or pass --new-token.")
    exporter = Otlp(settings.otlp_url, settings.otlp_headers) if settings.otlp_url else None
    collect_garbage_rarely()
    stop, monitor = stop_on_signal(), new_monitor("serve", settings)
    with closing(Database.open(settings.history_path)) as database:
        store = Store(database, settings)
        ingest = Ingest(settings, store, monitor.registry)
        Reloading(config, load, partial(setattr, store, "settings"), _LIVE).watch(monitor.registry, stop)
        wanted = Address(host.strip("[]"), SERVE_PORT if port is None else port)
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


def token_of(settings: Settings) -> str | None:
    return _checked(read_secret(settings.token, settings.token_file))


def _checked(token: str | None) -> str | None:
    if token is not None and (len(token := token.strip()) < MIN_TOKEN_LENGTH or not token.isascii()):
        raise InputError(f"The token must be at least {MIN_TOKEN_LENGTH} ASCII characters. Try `openssl rand -hex 16`.")
    return token


def address_file(settings: Settings) -> Path:
    """Holds the server's address. DuckDB locks the history file, so `report` has to ask the server instead."""
    return settings.history_path.with_name(f"{settings.history_path.name}.url")


def _write_private(path: Path, login_url: str) -> None:
    path.unlink(missing_ok=True)
    path.touch(0o600)
    path.write_text(login_url)
