"""Runs the load of `verify`, and gathers a node's telemetry meanwhile."""

import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import IO, NamedTuple

from pydantic_core import to_json

from gpuvigil.broker.reader import TopicReader, decoded
from gpuvigil.collectors.dcgm.diagnostic import read_diagnostic
from gpuvigil.config import Settings
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import Telemetry, decode_telemetry

# An Xid at the very end of the load takes this long to arrive.
AFTERMATH_S = 2.0
OUTPUT_BYTES = 4 << 20
# gpu-burn and nccl-tests. Some versions of them exit with 0 all the same.
_WRONG_RESULTS = re.compile(r"GPU \d+: FAULTY|Out of bounds values : \d+ FAILED")


class Trial(NamedTuple):
    records: list[Telemetry]
    failures: list[str]  # what the program found
    trouble: str | None  # why it did not end well


def run_trial(settings: Settings, cluster: str, node: str, command: Sequence[str]) -> Trial:
    records: list[Telemetry] = []
    name = to_json(node)

    def gather(reader: TopicReader) -> None:
        for _, entry in decoded((each for each in reader.read() if name in each.value), decode_telemetry):
            if isinstance(entry, Telemetry) and (entry.cluster, entry.node, entry.recording) == (cluster, node, None):
                records.append(entry)

    with (
        closing(TopicReader(settings, settings.topics.telemetry, threading.Event())) as reader,
        tempfile.TemporaryFile() as output,
    ):
        reader.start({partition: end for partition, (_, end) in reader.bounds().items()})
        process, deadline = (
            _start([each.replace("{node}", node) for each in command], output),
            time.monotonic() + settings.verify.timeout_s,
        )
        try:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                gather(reader)
        finally:
            _end(process)
        deadline = time.monotonic() + AFTERMATH_S
        while time.monotonic() < deadline:
            gather(reader)
        output.seek(max(output.seek(0, os.SEEK_END) - OUTPUT_BYTES, 0))
        text = output.read().decode(errors="replace")
    return Trial(sorted(records, key=lambda each: each.time), *_outcome(text, status, settings.verify.timeout_s))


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


def _outcome(output: str, status: int | None, timeout_s: float) -> tuple[list[str], str | None]:
    diagnostic = read_diagnostic(output)
    failures = (
        [*diagnostic.failures()]
        if diagnostic
        else [f"the load says: {each}" for each in _WRONG_RESULTS.findall(output)]
    )
    if diagnostic and diagnostic.runtime_error:
        return failures, f"dcgmi could not run: {diagnostic.runtime_error}"
    if status is None:
        return failures, f"the load did not end within {timeout_s:g} s"
    return failures, f"the load exited with {status}" if status else None
