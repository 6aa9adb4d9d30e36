"""Runs the engine in this process, for `replay` and `watch`."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from gpuvigil.commands.recorded import RecordCounts
from gpuvigil.config import Settings
from gpuvigil.display import AlertPrinter, plural, say
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording

BATCH_SIZE = 2048
RISKS_SHOWN = 3


class LocalRun:
    """Prints an engine's alerts as they come, and a summary at the end."""

    def __init__(self, settings: Settings, *, as_json: bool, html: Path | None = None, partitions: int = 1) -> None:
        from gpuvigil.models.engine import Engine, collect_garbage_rarely
        from gpuvigil.plugins import load_detectors

        collect_garbage_rarely()
        self.engine, self.coverage = Engine(load_detectors(settings), partitions), RecordCounts()
        self._printer = AlertPrinter(as_json=as_json)
        self._page = _Page(html, settings) if html else None

    def play(self, records: Iterable[Telemetry], *, live: bool = False) -> None:
        entries = as_recording(self.coverage.counting(records), recording="local")
        while batch := list(islice(entries, 1 if live else BATCH_SIZE)):
            had_a_window = bool(self.engine.blind)
            self.show(self.engine.process(batch))
            for line in _blind_spots(self.engine.blind, "Blind for now") if live and not had_a_window else ():
                say(line)
        self.finish()

    def show(self, alerts: list[Alert]) -> None:
        for alert in alerts:
            self._printer.show(alert)
        if self._page:
            self._page.add(self.engine.summaries, alerts)

    def finish(self) -> None:
        notes = list(self._notes())
        for line in notes:
            say(line)
        if self._page:
            self._page.write(notes)

    def _notes(self) -> Iterator[str]:
        from gpuvigil.models.alerts.composition import name_of

        yield f"{self.coverage}; {self._printer.tally()}."
        for place, risk in enumerate(self.engine.riskiest[:RISKS_SHOWN], 1):
            yield f"Risk {place}: {name_of(risk.subject)}: {'; '.join(risk.reasons)}."
        yield from _blind_spots(self.engine.blind, "Blind")
        if not self.coverage.has_readings:
            yield "There are no readings, so only Xids and lost GPUs could show."
        elif not self.engine.blind:
            yield "That is too few samples for a window, so only Xids and lost GPUs could show."


class _Page:
    def __init__(self, path: Path, settings: Settings) -> None:
        from gpuvigil.dashboard.database import Database
        from gpuvigil.dashboard.store import Store

        self._path, self._store = path, Store(Database.open(None), settings)

    def add(self, summaries: list[Summary], alerts: list[Alert]) -> None:
        from gpuvigil.dashboard.present import ReceivedSummary

        if summaries or alerts:
            self._store.add([ReceivedSummary(each, time.time()) for each in summaries], alerts)

    def write(self, notes: list[str]) -> None:
        from gpuvigil.dashboard.standalone import standalone_page

        self._store.roll_up()
        self._path.write_text(standalone_page(self._store, notes), "utf-8")
        say(f"Wrote {self._path}.")


def check_html_path(path: Path) -> None:
    """Checks the --html path before the replay starts, and refuses to overwrite a recording named there by mistake."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"Cannot write {path}. --html takes the name of a file, in a folder that exists.")
    if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"--html would overwrite {path}, which is no HTML file. Name the page first, then the recordings."
        )


def _blind_spots(by_node: dict[str, dict[str, str]], heading: str) -> Iterator[str]:
    nodes_blind = Counter(spot for spots in by_node.values() for spot in spots.items())
    kinds: dict[tuple[str, int], list[str]] = defaultdict(list)
    for (kind, reason), nodes in nodes_blind.items():
        kinds[reason, nodes].append(kind)
    for (reason, nodes), names in kinds.items():
        where = "" if nodes == len(by_node) else f" on {plural(nodes, 'node')}"
        yield f"{heading}{where}: {', '.join(names)} ({reason})."
