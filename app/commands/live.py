"""Live sources on the command line."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from gpuvigil.collectors.live import LiveNode
from gpuvigil.commands.running import until
from gpuvigil.config import Settings
from gpuvigil.monitor import Monitor
from gpuvigil.schemas.telemetry import Telemetry


def counted(records: Iterator[Telemetry | None], monitor: Monitor) -> Iterator[Telemetry]:
    return monitor.watching(records, "records_collected", "Telemetry records that the source has given.")


@contextmanager
def this_node(
    settings: Settings, stop: threading.Event, *, saves_cursor: bool = False
) -> Iterator[Iterator[Telemetry]]:
    node = LiveNode(settings, saves_cursor=saves_cursor)
    signal.signal(signal.SIGUSR1, lambda *_: node.release(settings.release_s))
    signal.signal(signal.SIGUSR2, lambda *_: node.release(0))
    with closing(node):
        yield node.records(stop)
        node.save_cursor()


@contextmanager
def exporters(
    urls: Sequence[str], settings: Settings, stop: threading.Event, *, saves_xids: bool = False
) -> Iterator[Iterator[Telemetry | None]]:
    from gpuvigil.collectors.dcgm.exporters import INTERVAL_S, Exporter, Exporters
    from gpuvigil.collectors.dcgm.xid_store import XidStore
    from gpuvigil.collectors.site_values import SiteValues

    given = settings.model_fields_set
    node = settings.node if "node" in given and len(urls) == 1 else None
    site_values = SiteValues(settings.metrics)
    store = XidStore(settings.state_dir, settings.topic_prefix, settings.cluster) if saves_xids else None
    scraped = [Exporter(url, settings.cluster, site_values, node, store) for url in dict.fromkeys(urls)]
    interval_s = settings.interval_s if "interval_s" in given else INTERVAL_S
    source = Exporters(scraped, settings.labels, interval_s)
    with closing(source.records()) as rounds:
        yield until(stop, rounds)
        source.save_xids()
