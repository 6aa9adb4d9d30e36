"""The largest fleet, in real time, through Kafka, two workers and `serve`."""

import os
import re
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed import tape as tapes
from benchmarks.speed.rig import Pipeline, peak_mb
from benchmarks.speed.tape import Tape, producer, send
from benchmarks.speed.xids import Xids
from tests.support.commands import Background
from tests.support.kafka import Kafka
from tests.support.metrics import Metrics

GPUS, SECONDS = 100_000, 1200
STEP_S, PERIOD_S, WORKERS = 10, 120, 2
HALLS = 4  # each is a cluster


class Outcome(NamedTuple):
    worst_lag_s: list[float]  # in each period
    heartbeat_age_s: list[float]
    serve_lag: list[float]
    costs: dict[str, tuple[float, float]]  # cores, and peak memory
    xid_delays_s: list[float]
    xids_lost: int
    checkpoint_mb: float


def _send(pipeline: Pipeline, tape: Tape, xids: Xids) -> None:
    """The nodes' samples are spread evenly over the interval. One node in each interval logs an Xid."""
    to, copies = producer(pipeline.brokers), GPUS // tapes.GPUS
    unlucky_nodes, first = xids.unlucky_nodes(GPUS, SECONDS // STEP_S), time.time()
    for second, unlucky in zip(range(0, SECONDS, STEP_S), unlucky_nodes, strict=True):
        for copy in range(copies):
            due = first + second + STEP_S * copy / copies
            time.sleep(max(due - time.time(), 0))
            now, hall = datetime.fromtimestamp(due, UTC).isoformat(), b'"cluster":"hall-%d"' % (copy % HALLS)
            for key, value in tape.live_copy(second, copy, now):
                record = value.replace(b'"cluster":"bench"', hall, 1)
                send(to, pipeline.topics.telemetry, xids.log(key, record, due) if key == unlucky else record, key)
            to.poll(0)
    to.flush()


def _cpu_s(command: Background) -> float:
    user, system = Path(f"/proc/{command.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def run(kafka: Kafka) -> Outcome:
    tape = Tape(SECONDS, STEP_S)
    with Pipeline(kafka) as pipeline:
        workers = [pipeline.start_worker() for _ in range(WORKERS)]
        serve = pipeline.start("serve", "--port", 0)
        serve.wait_for_log("The dashboard is at")
        workers[0].wait_for(lambda: all(re.search("Processing [1-7] of", each.stderr) for each in workers))
        commands = {f"Worker {number}": each for number, each in enumerate(workers, 1)} | {"`serve`": serve}
        xids, before, began = Xids(pipeline, tape), {name: _cpu_s(each) for name, each in commands.items()}, time.time()
        sender = threading.Thread(target=_send, args=(pipeline, tape, xids), daemon=True)
        sender.start()
        periods: dict[int, list[tuple[float, ...]]] = {}
        while sender.join(10) or sender.is_alive():
            scrapes = [Metrics(each) for each in workers]
            lag_s = max((lag for each in scrapes for lag in each.all("lag_seconds", stage="node")), default=0)
            beats = [beat for each in scrapes for beat in each.all("heartbeat_timestamp_seconds") if beat]
            now = (
                lag_s,
                time.time() - min(beats, default=time.time()),
                Metrics(serve, "gpus=false").sum("history_lag_records"),
            )
            periods.setdefault(int(min(time.time() - began, SECONDS - 1) // PERIOD_S), []).append(now)
        seconds = time.time() - began
        costs = {name: ((_cpu_s(each) - before[name]) / seconds, peak_mb(each)) for name, each in commands.items()}
        catch_up_until = time.time() + 300
        while xids.lost and time.time() < catch_up_until:
            time.sleep(1)
        xids.close()
    worst = ([max(each[column] for each in period) for period in periods.values()] for column in range(3))
    checkpoint_mb = max(size for each in scrapes for size in each.all("checkpoint_bytes")) / 1e6
    return Outcome(*worst, costs, xids.delays_s(xids.logged_at), xids.lost, checkpoint_mb)
