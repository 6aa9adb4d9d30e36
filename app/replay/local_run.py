"""Runs the engine in this process, for `replay` and `watch`."""

import time
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from gpuvigil.config import Settings
from gpuvigil.display import AlertPrinter, say
from gpuvigil.replay.recorded import RecordCounts
from gpuvigil.schemas.alerts import Alert, name_of
from gpuvigil.schemas.base import collect_garbage_rarely
from gpuvigil.schemas.summaries import Scores, Summary
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording

BATCH_SIZE = 2048
RISKS_SHOWN = 3


class LocalRun:
    """Prints an engine's alerts as they come, and a summary at the end."""

    def __init__(
        self,
        settings: Settings,
        sources: Collection[str],
        *,
        as_json: bool,
        html: Path | None = None,
        partitions: int = 1,
    ) -> None:
        from gpuvigil.models.engine import Engine
        from gpuvigil.plugins import load_detectors
        from gpuvigil.replay.coverage import Coverage

        collect_garbage_rarely()
        registry = load_detectors(settings)
        self.engine, self._coverage = Engine(registry, partitions), Coverage(registry, sources)
        self.counts = RecordCounts()
        self._printer = AlertPrinter(as_json=as_json)
        self._page = _Page(html, settings) if html else None

    def note(self, record: Telemetry) -> Telemetry:
        self.counts.count(record)
        self._coverage.note(record)
        return record

    def play(self, records: Iterable[Telemetry], *, live: bool = False) -> None:
        from gpuvigil.replay.coverage import blind_spots

        entries = as_recording(map(self.note, records), recording="local")
        while batch := list(islice(entries, 1 if live else BATCH_SIZE)):
            had_a_window = bool(self.engine.blind)
            alerts = self.engine.process(batch)
            # Live records go through the engine as a recording does.
            self.show([alert.model_copy(update={"recorded": False}) for alert in alerts] if live else alerts)
            for line in blind_spots(self.engine.blind.values(), "Blind for now") if live and not had_a_window else ():
                say(line)
        self.finish()

    def show(self, alerts: list[Alert]) -> None:
        for alert in alerts:
            self._printer.show(alert)
        if self._page:
            self._page.add(self.engine.summaries, alerts, self.engine.scores())

    def finish(self) -> None:
        notes = list(self._notes())
        for line in notes:
            say(line)
        if self._page:
            self._page.write(notes)

    def _notes(self) -> Iterator[str]:
        yield f"{self.counts}; {self._printer.tally()}."
        for place, risk in enumerate(self.engine.riskiest[:RISKS_SHOWN], 1):
            yield f"Risk {place}: {name_of(risk.subject)}: {'; '.join(risk.reasons)}."
        yield from self._coverage.lines(self.engine.blind)


class _Page:
    def __init__(self, path: Path, settings: Settings) -> None:
        from gpuvigil.history.database import Database
        from gpuvigil.history.store import Store

        self._path, self._store = path, Store(Database.open(None), settings)

    def add(self, summaries: list[Summary], alerts: list[Alert], scores: list[Scores]) -> None:
        from gpuvigil.history.present import ReceivedSummary

        if summaries or alerts or scores:
            self._store.add([ReceivedSummary(summary, time.time()) for summary in summaries], alerts, scores=scores)

    def write(self, notes: list[str]) -> None:
        from gpuvigil.dashboard.standalone import standalone_page

        self._store.roll_up()
        self._path.write_text(standalone_page(self._store, notes), "utf-8")
        say(f"Wrote {self._path}.")
