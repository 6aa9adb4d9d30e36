"""This node's GPUs as telemetry, once per interval, whatever state the driver is in."""

import logging
import time
from collections.abc import Generator
from datetime import UTC, datetime, timedelta
from typing import Any

from gpuvigil.collectors.nvml.child import Child
from gpuvigil.schemas.base import EARLIEST
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.schemas.telemetry import Gpu, Telemetry, by_metric, short_pci

log = logging.getLogger(__name__)

DEADLINE_S = 2.0
# Without persistence mode, the driver takes seconds to wake each GPU.
START_DEADLINE_S = 10.0
FIRST_RESTART_S = 10.0
LONGEST_RESTART_S = 600.0
MAX_STUCK_CHILDREN = 3


def nvml_records(
    cluster: str, node: str, labels: dict[str, str], interval_s: float
) -> Generator[Telemetry, None, None]:
    """Raises `GpuvigilError` if there is no driver at the start. Later trouble is reported in the records."""
    reader = _Reader({"cluster": cluster, "node": node, "labels": labels or None})
    try:
        yield reader.read_first()
        while True:
            # On the clock's own beat, so that all nodes close their windows together.
            time.sleep(interval_s - time.time() % interval_s)
            yield reader.read()
    finally:
        reader.close()


def _booted_at(now: datetime) -> datetime:
    # Worked out each time, since the clock is often set only after the collector has started.
    uptime_s = time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
    return max(now - timedelta(seconds=uptime_s), EARLIEST).replace(microsecond=0)


class _Reader:
    def __init__(self, identity: dict[str, Any]) -> None:
        self._identity = identity
        self._child: Child | None = Child()
        self._stuck: list[Child] = []
        self._known: dict[int, Gpu] = {}
        self._trouble: str | None = None
        self._troubled_since = 0.0
        self._restart_after_s = FIRST_RESTART_S

    def read_first(self) -> Telemetry:
        assert self._child
        reply = self._child.sample(START_DEADLINE_S)
        if reply and "error" in reply:
            raise GpuvigilError(f"Cannot read the GPUs: {reply['error']}")
        if reply and not reply["gpus"]:
            raise GpuvigilError("Cannot read the GPUs: the driver sees none. Check `nvidia-smi -L`.")
        return self._record(reply)

    def read(self) -> Telemetry:
        if self._trouble and time.monotonic() - self._troubled_since > self._restart_after_s:
            self._restart()
        return self._record(self._child.sample(DEADLINE_S) if self._child else None)

    def close(self) -> None:
        if self._child:
            self._child.stop()

    def _restart(self) -> None:
        """A hung call cannot be cancelled, and a GPU that came back needs NVML started afresh."""
        if self._child:
            self._child.stop()
            self._stuck.append(self._child)
        self._stuck = [child for child in self._stuck if not child.has_ended()]
        self._child = Child() if len(self._stuck) < MAX_STUCK_CHILDREN else None
        self._troubled_since = time.monotonic()
        self._restart_after_s = min(2 * self._restart_after_s, LONGEST_RESTART_S)

    def _record(self, reply: dict[str, Any] | None) -> Telemetry:
        now = datetime.now(UTC)
        header = self._identity | {"time": now, "booted_at": _booted_at(now)}
        if reply is None or "error" in reply:
            self._note(f"cannot read the GPUs: {reply['error']}" if reply else "the driver does not answer.")
            status = "unavailable" if reply else "stalled"
            return Telemetry.model_validate(header | {"driver_status": status, "gpus": []})

        gpus = [self._identify(entry) for entry in reply["gpus"]]
        self._note(" ".join(f"GPU {gpu.index} is {gpu.status}." for gpu in gpus if gpu.status) or None)
        metrics = by_metric([entry.get("metrics", {}) for entry in reply["gpus"]])
        return Telemetry.model_validate(header | reply | {"gpus": gpus, "metrics": metrics})

    def _identify(self, entry: dict[str, Any]) -> Gpu:
        """A GPU that is lost can no longer say who it is."""
        index = entry["index"]
        if entry.get("uuid") or index not in self._known:
            self._known = {at: gpu for at, gpu in self._known.items() if not gpu.uuid or gpu.uuid != entry.get("uuid")}
            pci = short_pci(entry["pci"]) if entry.get("pci") else None
            self._known[index] = Gpu(
                index=index, uuid=entry.get("uuid") or None, pci=pci, model=entry.get("model") or None
            )
        return self._known[index].model_copy(update={"status": entry.get("status")})

    def _note(self, trouble: str | None) -> None:
        if trouble == self._trouble:
            return
        log.warning("NVML: %s", trouble or "every GPU answers again.")
        if not self._trouble:
            self._troubled_since = time.monotonic()
        if not trouble:
            self._restart_after_s = FIRST_RESTART_S
        self._trouble = trouble
