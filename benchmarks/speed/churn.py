"""A worker's memory over a simulated week, in which jobs come and go. Both stages, with no broker."""

import gc
import sys
from itertools import count, islice
from typing import NamedTuple

from benchmarks.speed.fleet import GANG_NODES
from gpuvigil.broker.topics import Topics
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.simulator.faults import random_faults
from gpuvigil.simulator.fleet import Fleet
from gpuvigil.streams.stages import LOG_APPEND_TIME, Place, SummariesToAlerts, TelemetryToSummaries

GPUS = 256
STEP_S = 10
DAYS = 7
BATCH = 2048


class _Record(NamedTuple):
    offset: int
    timestamp: int
    value: bytes
    topic: str = "bench"
    partition: int = 0
    timestamp_type: int = LOG_APPEND_TIME


class Day(NamedTuple):
    jobs: int  # so far
    objects: int
    checkpoint_bytes: int


def run() -> list[Day]:
    place = Place(Topics("bench"), 0, 1, Registry(), GPUS)
    nodes, fleet = TelemetryToSummaries(place, None), SummariesToAlerts(place, None)
    faults = random_faults(GPUS, DAYS * 86_400, seed=0)
    sound = sorted(set(range(GPUS // 8)) - {fault.node for fault in faults})
    simulated = Fleet(GPUS, 0, faults, step_s=STEP_S, gangs=[sound[:GANG_NODES]])
    records, offsets = simulated.records(DAYS * 86_400), count()
    days, jobs, latest_jobs = [], 0, {}
    while batch := list(islice(records, BATCH)):
        for record in batch:
            present = {job for gpu in record.gpus for job in gpu.jobs or ()}
            jobs += len(present - latest_jobs.get(record.node, set()))
            latest_jobs[record.node] = present
        summaries = nodes.process(
            [_Record(next(offsets), round(each.time.timestamp() * 1000), each.encode()) for each in batch]
        )
        fleet.process([_Record(0, 0, each.value) for each in summaries])
        if (batch[-1].time - simulated.start).total_seconds() + STEP_S >= (len(days) + 1) * 86_400:
            del batch, summaries
            gc.collect()
            days.append(Day(jobs, sys.getallocatedblocks(), len(nodes.snapshot()) + len(fleet.snapshot())))
    return days
