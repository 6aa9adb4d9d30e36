"""Reads this machine once, and says whether it is fit for work."""

import logging
import math
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, get_args

from gpuvigil.collectors.live import LiveNode
from gpuvigil.collectors.settings import SourceName
from gpuvigil.collectors.source import SourceError
from gpuvigil.config import Settings
from gpuvigil.models.detectors.facts.unexpected_hardware import compare
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.replay.coverage import Coverage
from gpuvigil.schemas.answers import Fitness, NodeFitness
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.schemas.kinds import VITAL, Kind
from gpuvigil.verify.boot_log import logged_faults
from gpuvigil.verify.findings import faults_in, in_words

_SOURCES_OFF = [name for name in get_args(SourceName) if name != "ports"]
_UP_AFTER_THE_DRIVER = {"ports", "nvlinks"}
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Checked(NamedTuple):
    node: NodeFitness
    needs_no_gpus: bool = False  # it shows none, and nothing here says that it should
    is_starting: bool = False  # it has just booted, and lacks only what may yet come up


def check_this_machine(settings: Settings, registry: Registry, *, vouches: bool) -> Checked:
    logging.getLogger("gpuvigil.collectors").setLevel(logging.ERROR)
    where = {"cluster": settings.cluster, "node": settings.node}
    expected = registry.policy.expectation(settings.cluster, settings.node, tuple(settings.labels.items()))
    has_just_booted = _uptime_s(settings.host_root) < settings.boot_grace_s
    few_sources = settings.model_copy(update={"sources_off": [*settings.sources_off, *_SOURCES_OFF]})
    try:
        with closing(LiveNode(few_sources)) as node:
            record = node.first_record(node.nvml.read_first())
    except GpuvigilError as error:
        needs_gpus = bool(expected.gpus) or _has_a_gpu_on_its_bus(settings.host_root)
        return Checked(NodeFitness(**where, fitness="unknown", reasons=[str(error)]), not needs_gpus, has_just_booted)
    # A node with no ports at all has none up.
    record = record.model_copy(update={"ports": record.ports or []}) if settings.reads("ports") else record
    coverage = Coverage(registry, ["nvml"])
    coverage.note(record)
    unchecked = {kind: why for kind, why in coverage.lacking().items() if kind in VITAL}
    faults = faults_in([record], registry)
    if settings.reads("kernel_log"):
        try:
            logged = logged_faults(record, registry, settings.host_root, settings.state_dir, vouches=vouches)
            faults += [finding for finding in logged if finding not in faults]
        except SourceError as error:
            unchecked[Kind.XID] = str(error).partition(",")[0]

    comparisons = list(compare(expected, record, record.ports))
    # An idle link's generation says nothing.
    unread = sorted(
        {comparison.setting for comparison in comparisons if comparison.is_met is None} - {"pcie_generation"}
    )
    doubts = [f"the driver is {record.driver_status}"] if record.driver_status else []
    doubts = doubts or [
        *(f"GPU {gpu.index} is {gpu.status}" for gpu in record.gpus if gpu.status),
        *(f"{setting} is expected, and cannot be read" for setting in unread),
    ]
    fitness: Fitness = "unfit" if faults else "unknown" if doubts else "fit"
    may_come_up = all(finding.kind in (Kind.LINK_DEGRADED, Kind.UNEXPECTED_HARDWARE) for finding in faults) and all(
        comparison.setting in _UP_AFTER_THE_DRIVER for comparison in comparisons if comparison.is_met is False
    )
    reasons = [*dict.fromkeys(map(in_words, faults))] or doubts
    return Checked(
        NodeFitness(**where, fitness=fitness, reasons=reasons, unchecked=unchecked, gpus=record.gpus),
        is_starting=fitness != "fit" and has_just_booted and may_come_up,
    )


def _uptime_s(root: Path) -> float:
    try:
        return float((root / "proc/uptime").read_text().split()[0])
    except OSError:
        return math.inf


def _has_a_gpu_on_its_bus(root: Path) -> bool:
    """One that another driver has taken, as for a screen or a virtual machine, is not for jobs."""
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            is_free = (device / "driver").resolve().name in ("nvidia", "driver")
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS) and is_free:
                return True
    return False
