"""Runs the engine in this process, for `replay` and `watch`."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from gpuvigil.commands.recorded import Coverage
from gpuvigil.display import AlertPrinter, plural, say
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording


def run_engine(records: Iterable[Telemetry], *, as_json: bool, batch_size: int) -> None:
    from gpuvigil.models.engine import Engine

    engine, printer, coverage = Engine(), AlertPrinter(as_json=as_json), Coverage()
    entries = as_recording(coverage.counting(records), recording="local")
    while batch := list(islice(entries, batch_size)):
        for alert in engine.process(batch):
            printer.show(alert)

    say(f"{coverage}; {printer.tally()}.")
    blind = Counter(reason for reasons in engine.blind.values() for reason in reasons.items())
    for (kind, reason), nodes in blind.items():
        where = "" if nodes == len(coverage.nodes) else f" on {plural(nodes, 'node')}"
        say(f"Blind to {kind}{where}: it {reason}.")
    if not engine.blind:
        say("That is too few samples for a window, so only Xids and lost GPUs could show.")
