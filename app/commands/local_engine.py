"""Runs the engine in this process, for `replay` and `watch`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice

from gpuvigil.commands.recorded import Coverage
from gpuvigil.config import Settings
from gpuvigil.display import AlertPrinter, plural, say
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording


def run_engine(records: Iterable[Telemetry], settings: Settings, *, as_json: bool, batch_size: int) -> None:
    from gpuvigil.models.engine import Engine
    from gpuvigil.models.policy import Policy

    engine, printer, coverage = Engine(Policy(settings)), AlertPrinter(as_json=as_json), Coverage()
    entries = as_recording(coverage.counting(records), recording="local")
    while batch := list(islice(entries, batch_size)):
        for alert in engine.process(batch):
            printer.show(alert)

    say(f"{coverage}; {printer.tally()}.")
    nodes_blind = Counter(spot for spots in engine.blind.values() for spot in spots.items())
    kinds: dict[tuple[str, int], list[str]] = defaultdict(list)
    for (kind, reason), nodes in nodes_blind.items():
        kinds[reason, nodes].append(kind)
    for (reason, nodes), names in kinds.items():
        where = "" if nodes == len(coverage.nodes) else f" on {plural(nodes, 'node')}"
        say(f"Blind{where}: {', '.join(names)} ({reason}).")
    if not engine.blind:
        say("That is too few samples for a window, so only Xids and lost GPUs could show.")
