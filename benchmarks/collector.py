"""What `collect` costs its node: 8 fake GPUs at 1 Hz, with every source but Slurm, publishing to real Kafka."""

import argparse
import os
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.results_page import show
from tests.support import nvml
from tests.support.commands import GPUVIGIL, Background
from tests.support.host import FakeHost
from tests.support.kafka import Kafka
from tests.support.topics import read_json

GPUS = 8
SECONDS = 180
WARM_UP_S = 15
TRAINING = "import time, gpuvigil\nwhile True: gpuvigil.report_step(samples=8); time.sleep(0.5)"


def family(pid: int) -> list[int]:
    children = (int(each) for path in Path(f"/proc/{pid}/task").glob("*/children") for each in path.read_text().split())
    return [pid, *children]


def cpu_s(pid: int) -> float:
    """Of all its threads, those that have ended too."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_mb(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def measure(seconds: int, stack: ExitStack) -> None:
    def folder() -> Path:
        return Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def start(*arguments: str, **options: object) -> Background:
        command = Background(folder(), arguments, **{"program": GPUVIGIL} | options)
        stack.callback(command.kill)
        return command

    kafka, host, gpus = Kafka(folder()), FakeHost(folder()), nvml.FakeNvml(nvml.build(folder()), folder())
    stack.callback(kafka.kill)
    kafka.start()
    gpus.set("gpus", GPUS)
    gpus.set("generation", nvml.HOPPER)
    for gpu in range(GPUS):
        pid = start("-c", TRAINING, program=sys.executable, env=host.env).process.pid
        gpus.set(f"pid_{gpu}", pid)
        host.process(pid, "0::/system.slice/slurmstepd.scope/job_1/step_0/user/task_0")
        host.write(f"sys/class/infiniband/mlx5_{gpu}/ports/1/state", "4: ACTIVE")

    collector = start("collect", env=gpus.env | host.env | {"GPUVIGIL_BROKERS": kafka.plain})
    collector.wait_for_log("Publishing")
    time.sleep(WARM_UP_S)
    pids = family(collector.process.pid)
    before = list(map(cpu_s, pids))
    time.sleep(seconds)
    shares = [(cpu_s(pid) - spent) / seconds for pid, spent in zip(pids, before, strict=True)]
    peaks = list(map(peak_mb, pids))

    records = read_json(kafka.plain, "gpu.telemetry")
    print(f"{len(records)} records of {len(records[-1]['gpus'])} GPUs and {len(records[-1]['metrics'])} metrics\n")
    header = "| Process | Share of one core | Peak resident memory |\n|---|---|---|"
    rows = zip(("Collector", "NVML child", "Together"), [*shares, sum(shares)], [*peaks, sum(peaks)], strict=True)
    lines = [f"| {name} | {100 * share:.2f} % | {peak:.0f} MB |" for name, share, peak in rows]
    show("collector", [header, *lines], is_standard=seconds == SECONDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=SECONDS)
    with ExitStack() as cleanup:
        measure(parser.parse_args().seconds, cleanup)
