"""Calls against labels.

A call is true if it comes during a fault and names no healthy GPU. gpuvigil must also name the right kind;
a baseline gets credit for any rule at all, and is excused its bystanders. Every other call is false.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.evaluation.cases import Call, Label
from benchmarks.evaluation.contenders import ANOMALY_ALONE, GPUVIGIL, Outcome

# A fault that lasts a moment is still reported a scrape or a window later.
GRACE_S = 300.0


class Result(NamedTuple):
    case: str
    label: Label
    delay_s: float | None  # None: missed


@dataclass
class Score:
    results: list[Result] = field(default_factory=list)
    true_calls: int = 0
    false_calls: list[tuple[str, Call]] = field(default_factory=list)
    gpu_days: float = 0.0


def _concerns(call: Call, label: Label, contender: str) -> bool:
    named = call.named_at.keys() - {None}
    return (
        call.node == label.node
        and (contender != GPUVIGIL or call.what in label.right_kinds)
        and (contender not in (GPUVIGIL, ANOMALY_ALONE) or named <= label.gpus)
    )


def _named_at(call: Call, label: Label) -> float | None:
    times = [time for gpu, time in call.named_at.items() if gpu is None or gpu in label.gpus]
    return min((time for time in times if label.start <= time <= label.end + GRACE_S), default=None)


def score(outcomes: list[Outcome], contender: str) -> Score:
    total = Score()
    for outcome in outcomes:
        calls, true = outcome.calls[contender], set()
        for label in outcome.labels:
            hits = {
                place: time
                for place, call in enumerate(calls)
                if _concerns(call, label, contender) and (time := _named_at(call, label)) is not None
            }
            true |= hits.keys()
            first = min(hits.values(), default=None)
            # `anomaly` waits for the named detectors by design, so their deadlines are not its own.
            deadline = label.deadline if contender != ANOMALY_ALONE else None
            in_time = first is not None and first <= (deadline or label.end + GRACE_S)
            total.results.append(Result(outcome.name, label, first - label.start if in_time else None))
        total.true_calls += len(true)
        total.false_calls += [(outcome.name, call) for place, call in enumerate(calls) if place not in true]
        total.gpu_days += outcome.gpu_days
    return total
