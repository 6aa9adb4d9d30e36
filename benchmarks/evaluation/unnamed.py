"""`anomaly` on real runs: how seldom it speaks on healthy ones, and what it finds of the faults that nobody named."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.evaluation import injected, real, workloads
from benchmarks.evaluation.ablation import OF_SIGNALS, SHIPPED, replay_variants
from benchmarks.evaluation.added_metrics import with_added_metrics
from benchmarks.evaluation.cases import Label
from benchmarks.evaluation.laid_over import lay_over
from benchmarks.evaluation.unnamed_faults import FIRST, FOURTH, SECOND, THIRD
from benchmarks.evaluation.workloads import Run
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.units import MINUTE_S

TUNED_ON = FIRST | SECOND | THIRD
FAULTS = TUNED_ON | FOURTH
# So that the repositories with many runs do not decide the figure.
RUNS_PER_REPOSITORY = 4
LEAD_IN_S = 60 * MINUTE_S


class Trial(NamedTuple):
    variant: str
    fault: str
    is_unseen: bool
    delay_s: float | None
    is_named: bool  # another kind of alert came on that GPU instead
    has_bystander: bool


class Sound(NamedTuple):
    variant: str
    is_unseen: bool
    gpu_days: float
    false_alerts: list[str]


def _every_other(names: Sequence[str]) -> set[str]:
    return set(names[1::2])


@cache
def _unseen() -> set[str]:
    """The repositories and files that were set aside while `anomaly` was built."""
    return {*workloads.SET_ASIDE} | _every_other(real.ORDINARY_RUNS) | _every_other(list(real.FAULTS))


def _sound(traces: Path, variants: Sequence[str]) -> list[Sound]:
    """An alert on a GPU that has a label is not counted, and nor is that GPU's time."""
    runs = (
        workloads.runs(traces)
        + workloads.more_runs(traces)
        + [Run(name, *real.load(traces, name), []) for name in (*real.FAULTS, *real.ORDINARY_RUNS)]
    )
    return [
        Sound(variant, run.repository in _unseen(), _sound_gpu_days(run), _false_alerts(run, alerts))
        for variant, each in replay_variants([run.records for run in runs], variants).items()
        for run, alerts in zip(runs, each, strict=True)
    ]


def _sound_gpu_days(run: Run) -> float:
    labelled = sum(
        (max(each.end for each in own) - min(each.start for each in own)) / 86_400
        for gpu in range(len(run.records[0].gpus))
        if (own := [each for each in run.faults + run.unclear if gpu in each.gpus])
    )
    return run.gpu_days - labelled


def _false_alerts(run: Run, alerts: list[Alert]) -> list[str]:
    def is_labelled(alert: Alert, gpu: int | None) -> bool:
        return any(
            gpu in each.gpus and each.start <= alert.time.timestamp() <= each.end for each in run.faults + run.unclear
        )

    false = {
        alert.id: f"{run.name}: {alert.summary}"
        for alert in alerts
        if alert.kind == Kind.ANOMALY and alert.state == "firing"
        if not all(is_labelled(alert, each.gpu) for each in alert.subjects)
    }
    return list(false.values())


@cache
def _full_runs(traces: Path) -> list[Run]:
    dense = [Run(name, injected.lengthened(traces, name)[0], [], []) for name in real.ORDINARY_RUNS]
    runs = [run for run in workloads.runs(traces) + dense if not (run.faults or run.unclear)]
    return [with_added_metrics(run) for run in runs if len(run.records) > 60]


def _trials(traces: Path, fault: str, seed: int, variants: Sequence[str]) -> list[Trial]:
    laid, used = [], Counter()
    for run in _full_runs(traces):
        if used[run.repository] < RUNS_PER_REPOSITORY and (faulty := lay_over(run, fault, seed, FAULTS)):
            used[run.repository] += 1
            records, label = faulty
            laid.append((run, [each for each in records if each.time.timestamp() > label.start - LEAD_IN_S], label))
    return [
        Trial(variant, fault, run.repository in _unseen(), *_judged(alerts, label))
        for variant, each in replay_variants([records for _, records, _ in laid], variants).items()
        for (run, _, label), alerts in zip(laid, each, strict=True)
    ]


def _judged(alerts: list[Alert], label: Label) -> tuple[float | None, bool, bool]:
    after = [each for each in alerts if each.state == "firing" and each.time.timestamp() >= label.start]
    anomalies = [each for each in after if each.kind == Kind.ANOMALY]

    def gpus(alert: Alert) -> set[int | None]:
        return {each.gpu for each in alert.subjects}

    delays = [each.time.timestamp() - label.start for each in anomalies if gpus(each) == label.gpus]
    delay_s = min((each for each in delays if each <= label.deadline - label.start), default=None)
    is_named = delay_s is None and any(each.category == "hardware" and gpus(each) == label.gpus for each in after)
    return delay_s, is_named, any(gpus(each) - label.gpus for each in anomalies)


def _found(trials: Sequence[Trial]) -> str:
    found = sum(each.delay_s is not None for each in trials)
    return f"{found}/{len(trials)} = {found / len(trials):.2f}" if trials else "none fits"


def _fault_row(name: str, trials: list[Trial]) -> str:
    delays = [each.delay_s for each in trials if each.delay_s is not None]
    cells = (
        name,
        *(_found([each for each in trials if each.is_unseen == is_unseen]) for is_unseen in (True, False)),
        f"{median(delays) / MINUTE_S:.0f} min" if delays else "",
        sum(each.is_named for each in trials),
        sum(each.has_bystander for each in trials),
    )
    return "| " + " | ".join(map(str, cells)) + " |"


def report(traces: Path, seed: int, run_all: Callable[[list[Any]], list[Any]], *, with_ablation: bool) -> Iterator[str]:
    variants = list(OF_SIGNALS) if with_ablation else [SHIPPED]
    sound, *by_fault = run_all(
        [partial(_sound, traces, variants), *(partial(_trials, traces, name, seed, variants) for name in FAULTS)]
    )
    trials = [each for own in by_fault for each in own]

    yield from (
        "",
        "### Real: `anomaly` on healthy runs",
        "",
        "| Runs | GPU-days | False alerts |",
        "| --- | --- | --- |",
    )
    shipped = [each for each in sound if each.variant == SHIPPED]
    for name, is_unseen in (("Set aside", True), ("Used for tuning", False)):
        own = [each for each in shipped if each.is_unseen == is_unseen]
        yield f"| {name} | {sum(each.gpu_days for each in own):.0f} | {sum(len(each.false_alerts) for each in own)} |"
    yield ""
    yield from (f"- {alert}" for each in shipped for alert in each.false_alerts)

    yield from ("", "### Injected: faults that nobody named", "")
    yield "| Fault | Found in runs set aside | In runs used for tuning | Median delay | Named otherwise | Bystanders |"
    yield "| --- " * 6 + "|"
    for title, names in (
        ("of the fourth set", FOURTH),
        ("of the third", THIRD),
        ("of the second", SECOND),
        ("of the first", FIRST),
    ):
        own = [each for each in trials if each.variant == SHIPPED and each.fault in names]
        yield from (_fault_row(name, [each for each in own if each.fault == name]) for name in names)
        yield _fault_row(f"**All {title}**", own)
    yield _fault_row(
        "**All of the first three sets**", [t for t in trials if t.variant == SHIPPED and t.fault in TUNED_ON]
    )

    if with_ablation:
        yield from ("", "### What learning adds", "")
        yield from (
            "| Model of the signals | Injected faults found | Bystanders | False alerts on healthy runs |",
            "| --- " * 4 + "|",
        )
        for variant in variants:
            own = [each for each in trials if each.variant == variant]
            false = sum(len(each.false_alerts) for each in sound if each.variant == variant)
            yield f"| {variant} | {_found(own)} | {sum(each.has_bystander for each in own)} | {false} |"
