"""The faults that the kernel has logged since this machine booted, and that no repair has followed.

One reading cannot show a reset, so each check leaves the GPUs' energy counters in a file for the next to compare with.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from pydantic import ValidationError

from gpuvigil.collectors.host.kmsg import STARTING_S, Kmsg
from gpuvigil.models.detectors.facts.driver_stalled import LOG_QUIET_S
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.schemas.base import Model, Record
from gpuvigil.schemas.faults import repair_for
from gpuvigil.schemas.kinds import REPAIRS, Action, Kind
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import Event, EventType, Gpu, Telemetry, without_repeats
from gpuvigil.schemas.units import DAY_S
from gpuvigil.verify.findings import faults_in

log = logging.getLogger(__name__)

# On average a GPU has drawn at least this share of what it now draws at idle.
LEAST_SHARE_OF_IDLE = 0.5
# A GPU's first check cannot see a reset of long ago. One that still needed it would show that in its readings by now.
UNSEEN_RESET_S = DAY_S


class Slot(Model):
    """Times are seconds since the boot."""

    uuid: str | None = None
    energy_j: float | None = None
    reset_at: float = -1.0
    replaced_at: float = -1.0


class LastCheck(Record):
    boot_id: str
    checked_at: float = 0.0
    vouched_at: float = -1.0  # when an operator last said that all faults were repaired
    slots: dict[str, Slot] = {}  # by PCI address


def logged_faults(
    record: Telemetry, registry: Registry, root: Path, state_dir: Path, *, vouches: bool
) -> list[Finding]:
    """Raises `SourceError` if the log cannot be read."""
    with closing(Kmsg(root, None)) as kmsg:
        logged, boot_id, now = list(kmsg.since_boot()), kmsg.boot_id, time.monotonic()
    path = state_dir / "check.json"
    before = _load(path, boot_id)
    slots = {gpu.pci: _slot(gpu, record, before, now) for gpu in record.gpus if gpu.pci}
    vouched_at = now if vouches else before.vouched_at
    check = LastCheck(boot_id=boot_id, checked_at=now, vouched_at=vouched_at, slots=before.slots | slots)
    _save(path, check)
    faults = []
    for repair in (None, *REPAIRS):
        if events := without_repeats([*_not_mended_by(repair, logged, check)]):
            found = faults_in([record.model_copy(update={"events": events})], registry)
            faults += [finding for finding in found if _repair_of(finding) == repair]
    return faults


def _repair_of(fault: Finding) -> Action | None:
    """A lost GPU that answers after a reset has come back without its reboot."""
    return Action.RESET_GPU if fault.kind == Kind.GPU_LOST else repair_for(fault)


def _not_mended_by(repair: Action | None, logged: list[tuple[float, Event]], check: LastCheck) -> Iterator[Event]:
    """The events that came after the last such repair. A fault that needs none ends by going quiet."""
    loaded_at = max((at for at, event in logged if event.type == EventType.DRIVER_LOADED), default=-1.0)
    for at, event in logged:
        slot = check.slots.get(event.pci or "", Slot())
        mended_at = {
            None: max(loaded_at, slot.reset_at, check.checked_at - LOG_QUIET_S),
            Action.RESET_GPU: max(loaded_at, slot.reset_at),
            Action.REBOOT: loaded_at,
            Action.REPLACE: -1.0,
        }[repair]
        # NVML has just started. It would have run into a mismatch, and has tried again to initialise each GPU.
        is_outdated = event.type == EventType.INIT_FAILED and check.checked_at - at > STARTING_S
        is_disproved = is_outdated or event.type in (EventType.API_MISMATCH, EventType.DRIVER_LOADED)
        if at > max(mended_at, slot.replaced_at, check.vouched_at) and not is_disproved:
            yield event


def _slot(gpu: Gpu, record: Telemetry, check: LastCheck, now: float) -> Slot:
    """A reset takes the energy counter back to zero, so the energy over the power is roughly the time since one."""
    before, place = check.slots.get(gpu.pci or "", Slot()), record.gpus.index(gpu)
    energy_j, power_w, utilization_pct = (
        record.metrics[name][place] if name in record.metrics else None
        for name in ("energy_j", "power_w", "utilization_pct")
    )
    reset_at = before.reset_at if gpu.pci in check.slots else now - UNSEEN_RESET_S
    if energy_j is not None and power_w:
        if energy_j < (before.energy_j or 0):
            reset_at = max(check.checked_at, now - energy_j / power_w)
        elif utilization_pct == 0:
            reset_at = max(reset_at, now - energy_j / (LEAST_SHARE_OF_IDLE * power_w))
    is_another = bool(gpu.uuid and before.uuid) and gpu.uuid != before.uuid
    return Slot(
        uuid=gpu.uuid or before.uuid,
        energy_j=before.energy_j if energy_j is None else energy_j,
        reset_at=reset_at,
        replaced_at=now if is_another else before.replaced_at,
    )


def _load(path: Path, boot_id: str) -> LastCheck:
    with suppress(OSError, ValidationError):
        if (check := LastCheck.model_validate_json(path.read_bytes())).boot_id == boot_id:
            return check
    return LastCheck(boot_id=boot_id)


def _save(path: Path, check: LastCheck) -> None:
    staged = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.write_bytes(check.encode())
        staged.replace(path)
    except OSError as error:
        log.warning("Cannot write %s: %s. A later check may miss a GPU's reset. Set state_dir.", path, error.strerror)
