"""One job on eight nodes, built from real 1 Hz runs or simulated, with a fault on some of them.

The real nodes are the four ordinary runs on 8 H100s, twice each. They are lined up so that they start training
together, and each is given air of its own, up to 3 °C warmer or cooler.
"""

import heapq
import random
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from benchmarks.evaluation import injected
from benchmarks.evaluation.injected import CONTEXT_W, Readings, Victim
from gpuvigil.models.engine import Engine
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.telemetry import Telemetry, by_metric
from gpuvigil.schemas.timeline import as_recording
from gpuvigil.schemas.units import MINUTE_S
from gpuvigil.simulator.faults import Fault
from gpuvigil.simulator.fleet import START, Fleet, node_name

RUNS = ("019b", "021d", "021e", "021h")
NODES = 8
LOAD_AT_S, ONSET_S, SECONDS = 5 * MINUTE_S, 11 * MINUTE_S, 24 * MINUTE_S
SOURCES = ("real, job named", "real, no job names", "simulated")

Effect = Callable[[Victim, Readings], Readings | None]


def _slow(victim: Victim, now: Readings) -> Readings:
    if now["utilization_pct"] < 50:
        return victim.drawing(now, now["power_w"])
    slower = {"sm_clock_mhz": round(0.8 * now["sm_clock_mhz"])}
    return victim.drawing(now, CONTEXT_W + 0.8 * (now["power_w"] - CONTEXT_W)) | slower


def _warms(victim: Victim, now: Readings) -> Readings:
    return now | {"temperature_c": round(now["temperature_c"] + 14 * min(victim.age_s / (3 * MINUTE_S), 1))}


def _hot(_: Victim, now: Readings) -> Readings:
    return now | {"temperature_c": now["temperature_c"] + 20}


class Trouble(NamedTuple):
    kinds: tuple[Kind, ...]
    nodes: int = 0
    effect: Effect = lambda _, now: now
    scenario: str = ""
    from_the_start: bool = False


TROUBLES = {
    "eight healthy nodes": Trouble(()),
    # With no names, nothing says whose job it holds back.
    "one node 20 % slow from the start": Trouble((Kind.STRAGGLER, Kind.SLOW_GPU), 1, _slow, "slow_node", True),
    "one node 20 °C hot from the start": Trouble((Kind.COOLING_DEGRADED,), 1, _hot, "hot_node", True),
    "five warm by 14 °C in 3 min": Trouble((Kind.COOLING_DEGRADED,), 5, _warms, "air_warms"),
    "one node goes dark": Trouble((Kind.NODE_SILENT,), 1, lambda *_: None, "reboot"),
}


class Verdict(NamedTuple):
    trouble: str
    source: str
    is_right: bool
    delay_s: float | None  # until every faulty node was named, from the fault or the load, whichever is later
    alerts: list[str]


def _real_node(traces: Path, node: int, trouble: Trouble | None, job: str | None, seed: str) -> Iterator[Telemetry]:
    records, training = injected.lengthened(traces, RUNS[node % len(RUNS)])
    records = records[training - LOAD_AT_S :][:SECONDS]
    rng = random.Random(f"{seed} {node}")
    air_c, phase_s = rng.randint(-3, 3), rng.random()
    onset = 0 if trouble and trouble.from_the_start else ONSET_S
    victims = injected.victims_of(records, range(8), ONSET_S, seed)
    for place, record in enumerate(records):
        readings = [now | {"temperature_c": now["temperature_c"] + air_c} for now in injected.per_gpu(record)]
        if trouble and place >= onset:
            for victim in victims.values():
                victim.age_s = place - onset
            readings = [trouble.effect(victims[gpu.index], now) for gpu, now in zip(record.gpus, readings, strict=True)]
        if all(readings):
            gpus = [gpu.model_copy(update={"jobs": job and [job]}) for gpu in record.gpus]
            time = START + timedelta(seconds=place + phase_s)
            yield Telemetry(node=node_name(node), time=time, gpus=gpus, metrics=by_metric(readings))


def alerts_for(traces: Path | None, name: str, source: str, seed: int) -> tuple[list[Alert], set[str]]:
    trouble = TROUBLES[name]
    faulty = random.Random(f"{name} {seed}").sample(range(NODES), trouble.nodes)
    if traces and source != "simulated":
        job = "7" if source == SOURCES[0] else None
        nodes = (_real_node(traces, node, trouble if node in faulty else None, job, str(seed)) for node in range(NODES))
        records = heapq.merge(*nodes, key=attrgetter("time"))
    else:
        onset = 0 if trouble.from_the_start else ONSET_S
        faults = [Fault(trouble.scenario, node, list(range(8)), onset, SECONDS, size=0) for node in faulty]
        records = Fleet(8 * NODES, seed, faults, gangs=[range(NODES)]).records(SECONDS)
    return Engine().process(as_recording(records, "evaluation")), set(map(node_name, faulty))


def judge(traces: Path | None, name: str, source: str, seed: int) -> Verdict:
    """Right is one alert of the right kind that comes to name those nodes and no other; for healthy nodes, none."""
    (revisions, faulty), trouble = alerts_for(traces, name, source, seed), TROUBLES[name]
    loud = [alert for alert in revisions if alert.severity != "info"]
    named = [{subject.node for subject in alert.subjects} for alert in loud]
    complete = next((alert for alert, nodes in zip(loud, named, strict=True) if nodes == faulty), None)
    is_one = len({alert.id for alert in loud}) == 1 and loud[0].kind in trouble.kinds and set().union(*named) == faulty
    begins_s = ONSET_S if not trouble.from_the_start else LOAD_AT_S * (source != "simulated")
    delay_s = (complete.time - START).total_seconds() - begins_s if complete else None
    kinds = [f"{alert.kind} ({alert.severity})" for alert in {alert.id: alert for alert in revisions}.values()]
    return Verdict(name, source, bool(is_one and complete) if faulty else not loud, delay_s, kinds)


def trials(traces: Path | None, first_seed: int, count: int = 5) -> list[Callable[[], Verdict]]:
    sources = SOURCES if traces else SOURCES[-1:]
    seeds = range(first_seed, first_seed + count)
    return [partial(judge, traces, name, source, seed) for name in TROUBLES for source in sources for seed in seeds]
