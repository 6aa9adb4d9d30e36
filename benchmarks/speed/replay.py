"""CPU per GPU sample of `replay`, on a large log of nvidia-smi."""

import os
import resource
import subprocess
import tempfile
from pathlib import Path

from gpuvigil.schemas.units import DAY_S, MIB
from gpuvigil.simulator.faults import random_faults
from gpuvigil.simulator.fleet import Fleet
from tests.support.commands import GPUVIGIL

SAMPLES = 8 * DAY_S
HOURS = (6, 24, 72)
_HEADER = (
    "timestamp, index, name, uuid, temperature.gpu, utilization.gpu [%], utilization.memory [%], "
    "memory.used [MiB], memory.total [MiB], power.draw [W], clocks.current.sm [MHz], clocks_event_reasons.active"
)
_CELLS = {
    "temperature_c": "{:.0f}".format,
    "utilization_pct": "{:.0f} %".format,
    "memory_utilization_pct": "{:.0f} %".format,
    "memory_used_bytes": lambda value: f"{value / MIB:.0f} MiB",
    "memory_total_bytes": lambda value: f"{value / MIB:.0f} MiB",
    "power_w": "{:.2f} W".format,
    "sm_clock_mhz": "{:.0f} MHz".format,
    "clock_event_reasons": lambda value: f"0x{int(value):016X}",
}


def write_log(path: Path, gpus: int, samples: int) -> Path:
    """At 1 Hz, with each GPU's row stamped a few milliseconds after the one before. Several nodes get a column."""
    seconds, has_hosts = samples // gpus, gpus > 8
    with path.open("w") as file:
        print("host, " * has_hosts + _HEADER, file=file)
        for record in Fleet(gpus, 0, random_faults(gpus, seconds, seed=0)).records(seconds):
            for place, gpu in enumerate(record.gpus):
                stamp = f"{record.time:%Y/%m/%d %H:%M:%S}.{100 + 4 * place + record.time.second:03d}"
                values = (record.metrics[name][place] if name in record.metrics else None for name in _CELLS)
                cells = (
                    "[N/A]" if value is None else cell(value)
                    for value, cell in zip(values, _CELLS.values(), strict=True)
                )
                print(*[record.node] * has_hosts, stamp, gpu.index, gpu.model, gpu.uuid, *cells, sep=", ", file=file)
    return path


def cpu_us(log: Path) -> float:
    """The whole command, from its start."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    # A forked command would be no child of this process, and would skip its imports.
    subprocess.run([GPUVIGIL, "replay", log, "--json"], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / SAMPLES * 1e6


def peak_mb_over(hours: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        log = write_log(Path(folder, "node.csv"), 8, 8 * 3600 * hours)
        process = subprocess.Popen([GPUVIGIL, "replay", log], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024 / 1e6
