"""Inference servers: real pods that have only GPU readings, and simulated Deployments with their own metrics."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.evaluation.workloads import replay_apart
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.recording import Recording
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.units import DAY_S, HOUR_S, MINUTE_S
from gpuvigil.simulator.fleet import START, Fleet, node_name
from gpuvigil.simulator.serving import Deployment, ReplicaFault

FLEETS, DAYS, STEPS_S = 8, 2, (15, 30)
# The nodes of each Deployment, and the GPUs of each of its replicas.
SHAPES = ((1, 1), (2, 1), (1, 2), (3, 2), (3, 4), (4, 8))
FAULT_EVERY_S, FAULT_S, AFTERMATH_S, SLOWER_BY = 8 * HOUR_S, 30 * MINUTE_S, 15 * MINUTE_S, 0.4


class Outcome(NamedTuple):
    gpu_days: float
    delays_s: list[tuple[Kind, float | None]]
    false_warnings: list[str]
    tickets: list[str]


def trial(seed: int, step_s: int, days: float = DAYS) -> Outcome:
    rng, nodes, deployments = np.random.default_rng([seed, 10]), count(), []
    for number, (size, gpus_each) in enumerate(SHAPES):
        starts = np.arange(0, days * DAY_S - FAULT_EVERY_S + 1, FAULT_EVERY_S)
        faults = [
            ReplicaFault(
                int(rng.integers(3)), start + rng.uniform(1, 7) * HOUR_S, FAULT_S, rng.choice([SLOWER_BY, np.inf])
            )
            for start in starts
        ]
        own = [next(nodes) for _ in range(size)]
        deployments.append(Deployment(f"model{number}", own, int(rng.integers(1 << 30)), faults, gpus_each))
    fleet = Fleet(8 * next(nodes), seed, step_s=step_s, deployments=deployments)
    (alerts,) = replay_apart([fleet.records(days * DAY_S)])

    calls = {}
    for alert in (each for each in alerts if each.state == "firing"):
        for subject in alert.subjects:
            call = alert.id, alert.severity != "info", subject.node, subject.gpu
            calls.setdefault(call, ((alert.time - START).total_seconds(), alert))
    delays, explained = [], set()
    for deployment in deployments:
        for kind, node, gpus, (_, start_s, seconds, _) in deployment.labelled():
            own = {
                (name, is_warning, at, gpu): time - start_s
                for (name, is_warning, at, gpu), (time, alert) in calls.items()
                if (at, alert.kind) == (node_name(node), kind)
                and gpu in gpus
                and 0 <= time - start_s < seconds + AFTERMATH_S
            }
            explained |= own.keys()
            delays.append(
                (kind, min((delay for call, delay in own.items() if call[1] and delay < seconds), default=None))
            )
    others = {call[:2]: f"{alert.kind}: {alert.summary}" for call, (_, alert) in calls.items() if call not in explained}
    false, tickets = ([text for call, text in others.items() if call[1] == is_warning] for is_warning in (True, False))
    return Outcome(sum(each.gpu_seconds for each in deployments) / DAY_S, delays, false, tickets)


def real_tickets(traces: Path) -> dict[str, list[str]]:
    """The pods that get an alert, by the label that such a ticket has. One with no label is false."""
    folder = traces / "inference"
    with (folder / "labels.csv").open(encoding="utf-8") as file:
        verdicts = {row["file"]: row["verdict"] for row in csv.DictReader(file)}
    files, found = sorted(folder.glob("*.csv.gz")), {"true": [], "unclear": [], "false": []}
    for path, alerts in zip(
        files, replay_apart([Recording([each], ReadOptions()).records() for each in files]), strict=True
    ):
        found[verdicts.get(path.name, "false")] += [path.name] * len({alert.id for alert in alerts})
    return found


def report(traces: Path | None, seed: int, run_all: Callable[[list[Any]], list[Outcome]]) -> Iterator[str]:
    if traces:
        tickets = {verdict: len(own) for verdict, own in real_tickets(traces).items()}
        yield "### Real: 69 pods with no server metrics\n"
        yield "They get {true} true ticket, {unclear} unclear and {false} false.\n".format(**tickets)
    outcomes = run_all([partial(trial, seed + 4 * FLEETS + fleet, STEPS_S[fleet % 2]) for fleet in range(FLEETS)])
    yield f"### Simulated: {sum(each.gpu_days for each in outcomes):,.0f} GPU-days\n"
    yield from ("| Fault | Warned of | Delay: median, longest |", "| --- " * 3 + "|")
    for kind, name in ((Kind.SERVER_STALLED, "A replica stalls"), (Kind.SERVER_SLOW, "A replica is 40 % slow")):
        own = [delay for each in outcomes for which, delay in each.delays_s if which == kind]
        found = [delay / MINUTE_S for delay in own if delay is not None]
        yield f"| {name} | {len(found)}/{len(own)} | {median(found):.1f} and {max(found):.1f} min |"
    false, tickets = ([text for each in outcomes for text in getattr(each, name)] for name in Outcome._fields[2:])
    yield f"\nFalse warnings of any kind: {len(false)}.\n"
    yield from (f"- {text}" for text in false)
    kinds = Counter(text.partition(":")[0] for text in tickets)
    yield f"\nOther tickets: {', '.join(f'{number} `{kind}`' for kind, number in kinds.most_common()) or 'none'}."
