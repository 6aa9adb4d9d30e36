"""Runs the load of `verify`, and gathers a node's telemetry meanwhile."""

import getpass
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import IO, NamedTuple

from pydantic_core import to_json

from gpuvigil.broker.reader import TopicReader, decoded
from gpuvigil.config import Settings
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import Telemetry, decode_telemetry
from gpuvigil.verify.load_output import outcome_of

# An Xid at the very end of the load takes this long to arrive.
AFTERMATH_S = 2.0
# An exporter's readings can be 30 s old, and are passed on every 35 s if they do not change.
READING_WAIT_S = 90.0
IDLE_BELOW_PCT = 10
OUTPUT_BYTES = 4 << 20


class Trial(NamedTuple):
    records: list[Telemetry]
    failures: list[str]  # what the program found
    trouble: str | None  # why it did not end well
    doubt: str | None  # why it proves nothing


class _Telemetry:
    """One live node's records, from now on."""

    def __init__(self, settings: Settings, cluster: str, node: str) -> None:
        self._key, self._name = (cluster, node, None), to_json(node)
        self.reader = reader = TopicReader(settings, settings.topics.telemetry, threading.Event())
        reader.start({partition: end for partition, (_, end) in reader.bounds().items()})
        self.records: list[Telemetry] = []
        self.latest: Telemetry | None = None  # of those with readings

    def gather(self, seconds: float, until: Callable[[], object] = bool) -> None:
        deadline = time.monotonic() + seconds
        while not until() and time.monotonic() < deadline:
            for _, entry in decoded(
                (record for record in self.reader.read() if self._name in record.value), decode_telemetry
            ):
                if isinstance(entry, Telemetry) and (entry.cluster, entry.node, entry.recording) == self._key:
                    self.records.append(entry)
                    self.latest = entry if entry.gpus else self.latest

    def busy_gpus(self) -> str:
        pairs = (
            zip(self.latest.gpus, self.latest.metrics.get("utilization_pct", ()), strict=False) if self.latest else ()
        )
        return ", ".join(str(gpu.index) for gpu, busy_pct in pairs if (busy_pct or 0) >= IDLE_BELOW_PCT)


def run_trial(settings: Settings, cluster: str, node: str, command: Sequence[str]) -> Trial:
    """The load is the trial's own if the GPUs are idle before and after the command, and run no other user's job."""
    telemetry, timeout_s = _Telemetry(settings, cluster, node), settings.verify.timeout_s
    with closing(telemetry.reader), tempfile.TemporaryFile() as output:
        telemetry.gather(READING_WAIT_S, until=lambda: telemetry.latest)
        if not telemetry.latest:
            return Trial(telemetry.records, [], None, "no readings came from it")
        if busy := telemetry.busy_gpus():
            return Trial([], [], None, f"GPU {busy} is busy already, so the load was not started")
        process = _start([each.replace("{node}", node) for each in command], output)
        try:
            telemetry.gather(timeout_s, until=lambda: process.poll() is not None)
            status = process.poll()
        finally:
            _end(process)
        telemetry.gather(AFTERMATH_S)
        telemetry.gather(READING_WAIT_S, until=lambda: not telemetry.busy_gpus())
        output.seek(max(output.seek(0, os.SEEK_END) - OUTPUT_BYTES, 0))
        outcome = outcome_of(output.read().decode(errors="replace"), settings.verify.passes_if)
    trouble = f"the load did not end within {timeout_s:g} s" if status is None else f"the load exited with {status}"
    records = sorted(telemetry.records, key=lambda record: record.time)
    return Trial(records, outcome.failures, trouble if status != 0 else None, _other_load(telemetry) or outcome.doubt)


def _other_load(telemetry: _Telemetry) -> str | None:
    if busy := telemetry.busy_gpus():
        return f"GPU {busy} stayed busy after the command had ended, so its load may be another's"
    own = (None, "root", getpass.getuser(), os.environ.get("SUDO_USER"))
    others = (job for record in telemetry.records for job in record.jobs or () if job.user not in own)
    return next((f"job {job.id} of {job.user} was on the node, so the load may be that job's" for job in others), None)


def _start(command: Sequence[str], output: IO[bytes]) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GPUVIGIL_")}
    try:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, env=environment, start_new_session=True
        )
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from None


def _end(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM comes first, so that srun can cancel its job."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
