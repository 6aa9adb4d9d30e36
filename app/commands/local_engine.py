"""Runs the engine in this process, for `replay` and `watch`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice

from gpuvigil.commands.recorded import Coverage
from gpuvigil.config import Settings
from gpuvigil.display import AlertPrinter, plural, say
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording

BATCH_SIZE = 2048
RISKS_SHOWN = 3


def run_engine(records: Iterable[Telemetry], settings: Settings, *, as_json: bool, live: bool) -> None:
    from gpuvigil.models.composition import name_of
    from gpuvigil.models.engine import Engine, collect_garbage_rarely
    from gpuvigil.models.policy import Policy

    collect_garbage_rarely()
    engine, printer, coverage = Engine(Policy(settings)), AlertPrinter(as_json=as_json), Coverage()
    entries = as_recording(coverage.counting(records), recording="local")
    while batch := list(islice(entries, 1 if live else BATCH_SIZE)):
        had_a_window = bool(engine.blind)
        for alert in engine.process(batch):
            printer.show(alert)
        if live and not had_a_window:
            _say_blind_spots(engine.blind, "Blind for now")

    say(f"{coverage}; {printer.tally()}.")
    for place, risk in enumerate(engine.riskiest[:RISKS_SHOWN], 1):
        say(f"Risk {place}: {name_of(risk.subject)}: {'; '.join(risk.reasons)}.")
    _say_blind_spots(engine.blind, "Blind")
    if not coverage.has_readings:
        say("There are no readings, so only Xids and lost GPUs could show.")
    elif not engine.blind:
        say("That is too few samples for a window, so only Xids and lost GPUs could show.")


def _say_blind_spots(by_node: dict[str, dict[str, str]], heading: str) -> None:
    nodes_blind = Counter(spot for spots in by_node.values() for spot in spots.items())
    kinds: dict[tuple[str, int], list[str]] = defaultdict(list)
    for (kind, reason), nodes in nodes_blind.items():
        kinds[reason, nodes].append(kind)
    for (reason, nodes), names in kinds.items():
        where = "" if nodes == len(by_node) else f" on {plural(nodes, 'node')}"
        say(f"{heading}{where}: {', '.join(names)} ({reason}).")
