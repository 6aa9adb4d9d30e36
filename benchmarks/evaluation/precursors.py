"""Does the predictor learn which signs end in a failure? On simulated fleets that wear out, through the whole engine.

Each fleet starts with the prior alone. Its alerts are judged against the simulator's truth in the second half.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from statistics import median
from typing import NamedTuple

from benchmarks.evaluation.report import row
from gpuvigil.models.engine import Engine
from gpuvigil.models.forecast.hazard import HORIZON_S
from gpuvigil.models.forecast.scorecard import wilson_interval
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import collect_garbage_rarely
from gpuvigil.schemas.health import TrackRecord
from gpuvigil.schemas.kinds import Kind, Severity
from gpuvigil.schemas.timeline import as_recording
from gpuvigil.schemas.units import DAY_S, HOUR_S
from gpuvigil.simulator.fleet import START, Fleet, node_name
from gpuvigil.simulator.wear import Defect, draw_defects

FLEETS, GPUS, DAYS, STEP_S = 2, 512, 120, 1800
GPU_DAYS_PER_FAILURE = 200
# A later warning leaves no time to act.
LEAST_LEAD_S = HOUR_S


class Warned(NamedTuple):
    node: str
    gpu: int
    time_s: float


class Result(NamedTuple):
    warnings: list[tuple[str, bool]]  # what was wrong with each GPU that an alert named, and whether it then failed
    leads_s: list[tuple[str, float | None]]  # each failure, and how long before it an alert came
    first_alert_s: float | None
    record: TrackRecord | None


def wearing_fleet(seed: int) -> Fleet:
    fleet = Fleet(GPUS, seed, step_s=STEP_S)
    fleet.defects = draw_defects(fleet.hardware, DAYS * DAY_S, GPU_DAYS_PER_FAILURE, seed)
    return fleet


def trial(seed: int) -> Result:
    collect_garbage_rarely()
    fleet, engine, alerts = wearing_fleet(seed), Engine(), []
    entries = as_recording(fleet.records(DAYS * DAY_S), "wear")
    while batch := list(islice(entries, 2048)):
        alerts += [each for each in engine.process(batch) if each.kind == Kind.FAILURE_RISK]
    return judge(alerts, fleet.defects, engine.track_record)


def trials(seed: int) -> list[Callable[[], Result]]:
    return [partial(trial, seed + number) for number in range(FLEETS)]


def _warnings(alerts: Iterable[Alert]) -> Iterator[Warned]:
    """Each time that an alert at warning comes to name a GPU."""
    named: dict[str, set[tuple[str, int]]] = {}
    for alert in alerts:
        is_loud = alert.severity is Severity.WARNING and not alert.resolution
        gpus = {(each.node, each.gpu) for each in alert.subjects if is_loud}
        yield from (Warned(*each, (alert.time - START).total_seconds()) for each in gpus - named.get(alert.id, set()))
        named[alert.id] = gpus


def judge(alerts: Iterable[Alert], defects: Sequence[Defect], record: TrackRecord | None) -> Result:
    def is_on(defect: Defect, warned: Warned) -> bool:
        return node_name(defect.node) == warned.node and warned.gpu in defect.gpus

    warnings, start_s, end_s = list(_warnings(alerts)), DAYS * DAY_S / 2, DAYS * DAY_S
    outcomes = []
    for warned in (each for each in warnings if start_s <= each.time_s < end_s - HORIZON_S):
        own = [each for each in defects if is_on(each, warned)]
        cause = next((each.name for each in own if each.start_s <= warned.time_s < each.end_s), "nothing")
        outcomes.append((cause, any(each.fails and 0 < each.end_s - warned.time_s <= HORIZON_S for each in own)))
    leads_s = []
    for defect in (each for each in defects if each.fails and start_s <= each.end_s < end_s):
        leads = (defect.end_s - each.time_s for each in warnings if is_on(defect, each))
        leads_s.append((defect.name, max((each for each in leads if LEAST_LEAD_S <= each <= HORIZON_S), default=None)))
    return Result(outcomes, leads_s, min((each.time_s for each in warnings), default=None), record)


def _share(hits: Sequence[bool]) -> str:
    if not hits:
        return "none"
    low, high = wilson_interval(sum(hits), len(hits))
    return f"{sum(hits)}/{len(hits)} = {sum(hits) / len(hits):.3f} ({low:.2f} to {high:.2f})"


def report(results: Sequence[Result]) -> Iterator[str]:
    warnings, leads = ([each for result in results for each in result[part]] for part in (0, 1))
    failures = {
        "Failures with a precursor": ("decay", "cooling"),
        "Of those, memory": ("decay",),
        "Of those, cooling": ("cooling",),
        "Sudden failures": ("sudden",),
    }
    yield f"### Simulated: {len(results)} fleets of {GPUS} GPUs, judged on the last {DAYS // 2} of {DAYS} days\n"
    yield row("At 72 h", "Share, and its 95 % range", "Median lead")
    yield row(*["---"] * 3)
    yield row("Alerts that a failure followed", _share([came_true for _, came_true in warnings]), "")
    for title, names in failures.items():
        own = [lead_s for name, lead_s in leads if name in names]
        lead = f"{median(filter(None, own)) / HOUR_S:.0f} h" if any(own) else ""
        yield row(f"{title}: foreseen", _share([each is not None for each in own]), lead)
    yield ""
    false = Counter(cause for cause, came_true in warnings if not came_true)
    causes = ", ".join(f"{count} {name}" for name, count in false.most_common())
    yield f"- False alerts, by what the GPU had: {causes or 'none'}"
    firsts = (f"{each.first_alert_s / DAY_S:.0f}" if each.first_alert_s else "never" for each in results)
    yield f"- The day of each fleet's first alert: {', '.join(firsts)}"
    for record in (each.record for each in results if each.record):
        yield f"- A fleet's own record: precision {record.precision}, recall {record.recall}, lift {record.lift}"
    yield ""
