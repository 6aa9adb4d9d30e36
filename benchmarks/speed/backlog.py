"""CPU per GPU sample, working through a backlog."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.rig import PARTITIONS, Pipeline, peak_mb
from benchmarks.speed.tape import GPUS, Tape
from tests.support.kafka import Kafka
from tests.support.metrics import Metrics
from tests.support.topics import read_topic

ROOT = Path(__file__).parents[2]
QUIX_PYTHON = ROOT / ".venv/quix/bin/python"
SECONDS = 600
TEXTBOOK_SECONDS = 60
WARM_UP = 0.2
CHECKPOINT_EVERY_S = 60
POLL_S = 0.5


class Run(NamedTuple):
    cpu_us: float  # per GPU sample
    wall_s: float
    peak_mb: float
    checkpoints: float  # of each partition
    checkpoint_bytes: float  # per GPU
    shares: tuple[int, ...]  # each worker's partitions


def rival_us(name: str, kafka: Kafka, tape: Tape) -> float:
    with Pipeline(kafka) as pipeline:
        topic = pipeline.topics.telemetry
        if name == "floor":
            records, samples = tape.publish_backlog(kafka.plain, topic, PARTITIONS, GPUS, SECONDS), GPUS * SECONDS
            warm_up = WARM_UP * records
        else:
            records = samples = tape.publish_per_gpu(kafka.plain, topic, TEXTBOOK_SECONDS)
            # A fetch takes much of one partition at a time, and every GPU's trees must have been built.
            warm_up = records / 2
        python = QUIX_PYTHON if name == "on_quix" else sys.executable
        command = [python, "-m", f"benchmarks.speed.rivals.{name}", kafka.plain, topic, f"{warm_up:.0f}", str(records)]
        env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "ignore"}
        seconds = subprocess.run(command, cwd=kafka.folder, env=env, check=True, stdout=subprocess.PIPE).stdout
    return float(seconds) * records / samples * 1e6


def gpuvigil(kafka: Kafka, tape: Tape, gpus: int, workers: int, expected_wall_s: float) -> Run:
    """Checkpoints are due as often for each second of telemetry as they are live. An unchanged partition skips one."""
    with Pipeline(kafka) as pipeline:
        records = tape.publish_backlog(kafka.plain, pipeline.topics.telemetry, PARTITIONS, gpus, SECONDS)
        interval_s = expected_wall_s * CHECKPOINT_EVERY_S / SECONDS
        started = [pipeline.start_worker(checkpoint_interval_s=interval_s) for _ in range(workers)]

        def scrape(after_s: float = POLL_S) -> list[Metrics]:
            time.sleep(after_s)
            return [Metrics(worker) for worker in started]

        def total(scrapes: list[Metrics], name: str, **labels: str) -> float:
            return sum(each.sum(name, **labels) for each in scrapes)

        def left(scrapes: list[Metrics]) -> float:
            is_settled = sum(len(each.all("nodes")) for each in scrapes) == PARTITIONS and all(
                each.all("nodes") for each in scrapes
            )
            return total(scrapes, "lag_records", stage="node") if is_settled else 0

        def read(scrapes: list[Metrics]) -> float:
            return total(scrapes, "records_read_total", stage="node")

        while not 0 < left(warm := scrape()) <= (1 - WARM_UP) * records:
            pass
        # A fetch is counted when it is done. To start in the middle of one would leave out some of its cost.
        while read(first := scrape(after_s=0)) == read(warm):
            pass
        began_at, sizes = time.monotonic(), 0.0
        while total(last := scrape(), "nodes") or total(last, "lag_records") > 2 * PARTITIONS:
            sizes = max(sizes, total(last, "checkpoint_bytes"))
        wall_s = time.monotonic() - began_at
        share = (read(last) - read(first)) / records
        cpu_s = total(last, "process_cpu_seconds_total") - total(first, "process_cpu_seconds_total")
        manifests = [
            each for each in read_topic(kafka.plain, pipeline.topics.checkpoints) if _is_a_manifest(each.key())
        ]
        return Run(
            cpu_us=cpu_s / (share * gpus * SECONDS) * 1e6,
            wall_s=wall_s / share,
            peak_mb=max(map(peak_mb, started)),
            checkpoints=len(manifests) / PARTITIONS,
            checkpoint_bytes=sizes / gpus,
            shares=tuple(len(each.all("nodes")) for each in last),
        )


def _is_a_manifest(key: bytes) -> bool:
    return key.startswith(b"node/") and key.count(b"/") == 2
