"""Live telemetry from any number of dcgm-exporters. One that is slow or down does not delay the others."""

import logging
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from gpuvigil.collectors.assemble import assemble
from gpuvigil.collectors.dcgm.endpoint import Endpoint, EndpointError
from gpuvigil.collectors.dcgm.exposition import read_sample
from gpuvigil.collectors.dcgm.repeats import RepeatedScrapeFilter
from gpuvigil.collectors.dcgm.series import SeriesReader
from gpuvigil.collectors.dcgm.xid_store import XidStore
from gpuvigil.collectors.dcgm.xids import XidTracker
from gpuvigil.collectors.record_builder import RecordBuilder
from gpuvigil.collectors.site_values import SiteValues
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.schemas.telemetry import Telemetry

log = logging.getLogger(__name__)

PORT = 9400
INTERVAL_S = 5.0
TIMEOUT_S = 5.0
KEEP_EVERY_NTH_REPEAT = 7
MAX_THREADS = 128


class Exporter:
    def __init__(
        self, url: str, cluster: str, site_values: SiteValues, node: str | None = None, store: XidStore | None = None
    ) -> None:
        """Exporters share `site_values`, so that one may serve a site's metrics for the GPUs of another.

        Only a collector that publishes should pass `store`, or it would skip the Xids that another command had read.
        """
        self.endpoint = Endpoint(url, PORT)
        self._series = SeriesReader(node or self.endpoint.host[:255], site_values.metrics)
        self._store = store
        self._xids = XidTracker(store.load if store else None)
        self._builder = RecordBuilder(cluster, site_values.metrics, xids=self._xids)
        self._site_values = site_values

    def scrape(self) -> list[Telemetry]:
        """Raises `GpuvigilError`. A proxy in front of several exporters gives several records."""
        body = self.endpoint.fetch(self.endpoint.path or "/metrics", TIMEOUT_S)
        now = time.time()
        samples = list(filter(None, map(read_sample, body.decode(errors="replace").splitlines())))
        rows = filter(None, (self._series.row(now, each.name, each.labels, each.value) for each in samples))
        records = list(assemble(rows, self._builder))
        site_samples = [
            own for each in samples for own in self._series.site.samples(now, each.name, each.labels, each.value)
        ]
        if not records and not site_samples:
            raise EndpointError("it serves no DCGM metrics of a GPU")
        for sample in site_samples:
            self._site_values.update(sample)
        return list(map(self._site_values.add_to, records))

    def save_xids(self, node: str) -> None:
        """Call this between scrapes, once the node's record has been passed on."""
        if self._store:
            self._store.save(node, self._xids.nodes.get(node, {}))


class Exporters:
    def __init__(self, exporters: Sequence[Exporter], labels: dict[str, str], interval_s: float) -> None:
        self._exporters = exporters
        self._labels = labels or None
        self._interval_s = interval_s
        self._repeats = RepeatedScrapeFilter(KEEP_EVERY_NTH_REPEAT * interval_s)
        self._running: dict[Future[list[Telemetry]], Exporter] = {}
        self._errors: dict[Exporter, str] = {}
        self._has_succeeded = False
        self._unsaved: tuple[Exporter, str] | None = None

    def records(self) -> Generator[Telemetry | None, None, None]:
        """Yields records, and None after each round of scrapes.

        Raises `GpuvigilError` if no exporter answers at the start.
        """
        pool = ThreadPoolExecutor(min(len(self._exporters), MAX_THREADS))
        try:
            while True:
                busy = set(self._running.values())
                self._running |= {pool.submit(each.scrape): each for each in self._exporters if each not in busy}
                yield from self._finished_by(time.monotonic() + self._interval_s)
                yield None
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def save_xids(self) -> None:
        """Call this once the last record that was yielded has been passed on."""
        if self._unsaved:
            (exporter, node), self._unsaved = self._unsaved, None
            exporter.save_xids(node)

    def _finished_by(self, deadline: float) -> Iterator[Telemetry]:
        while self._running and (left_s := deadline - time.monotonic()) > 0:
            for scrape in wait(self._running, left_s, FIRST_COMPLETED).done:
                exporter = self._running.pop(scrape)
                for record in self._outcome(scrape, exporter):
                    self._unsaved = exporter, record.node
                    if self._repeats.is_new(record):
                        yield record.model_copy(update={"labels": self._labels})
                    self.save_xids()
        time.sleep(max(deadline - time.monotonic(), 0))

    def _outcome(self, scrape: Future[list[Telemetry]], exporter: Exporter) -> list[Telemetry]:
        try:
            records = scrape.result()
        except GpuvigilError as error:
            is_first_failure = exporter not in self._errors
            self._errors[exporter] = message = f"Cannot scrape {exporter.endpoint}: {error}."
            if not self._has_succeeded and len(self._errors) == len(self._exporters):
                raise GpuvigilError(f"{message} Check that dcgm-exporter listens there.") from None
            if is_first_failure:
                log.warning("%s Retrying.", message)
            return []
        if self._errors.pop(exporter, None):
            log.info("%s answers again.", exporter.endpoint)
        self._has_succeeded = True
        return records
