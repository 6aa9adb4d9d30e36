"""Finds the GPUs that a fatal PCIe error hit, in the kernel's AER and DPC messages."""

import re
from pathlib import Path

MAX_DEVICES = 1024
# The kernel names each device behind the faulty link within this long, as it tries to recover them.
RECOVERY_S = 5.0

_ADDRESS = r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_DEVICE_LINE = re.compile(rf"(?<![\w-])(?P<driver>[\w-]{{1,40}}) (?P<device>{_ADDRESS}): (?P<text>.*)")
_SEVERITY = re.compile(r"Uncorrect(?:ed|able) \((?P<non>Non-)?Fatal\)|\bERR_(?P<dpc_non>NON)?FATAL\b")
# A root port also logs the errors of the devices below it.
_SOURCE = re.compile(rf"received(?::| from) (?:(?P<device>{_ADDRESS})|id=)")
_NOT_RECOVERED = re.compile(r"can't recover|no AER-aware driver")
_BRIDGE = re.compile(r"PCI bridge to \[bus (?P<first>[0-9a-f]{2})(?:-(?P<last>[0-9a-f]{2}))?\]")
# NVIDIA's vendor id with a display class, as logged at boot. NVSwitches have another class.
_GPU_FOUND = re.compile(r"\[10de:[0-9a-f]{4}\] type 00 class 0x03")


def is_about_pcie(text: str) -> bool:
    return any(mark in text for mark in ("AER", "PCIe Bus Error", "DPC: ")) and bool(_DEVICE_LINE.search(text))


class PcieErrors:
    """Learns which addresses are GPUs, and their bridges, from the log and from the `sysfs` of a live node."""

    def __init__(self, sysfs: Path | None = None) -> None:
        self._sysfs = sysfs
        self._gpus: set[str] = set()
        self._buses: dict[str, tuple[str, str]] = {}  # by bridge, the first and the last behind it
        self._fatal_at: float | None = None

    def add_gpu(self, pci: str) -> None:
        if len(self._gpus) < MAX_DEVICES:
            self._gpus.add(pci)

    def gpus_hit(self, text: str, time: float) -> list[str]:
        line = _DEVICE_LINE.search(text)
        if not line:
            return []
        device, message, is_gpu = line["device"], line["text"], line["driver"] == "nvidia"
        if is_gpu or _GPU_FOUND.search(message):
            self.add_gpu(_slot(device))
        if (bridge := _BRIDGE.search(message)) and (device in self._buses or len(self._buses) < MAX_DEVICES):
            self._buses[device] = bridge["first"], bridge["last"] or bridge["first"]
        if severity := _SEVERITY.search(message):
            self._fatal_at = None if severity["non"] or severity["dpc_non"] else time
            source = (_SOURCE.search(message) or line)["device"]
            return self._at_or_behind(source) if source and self._fatal_at is not None else []
        follows_fatal = self._fatal_at is not None and abs(time - self._fatal_at) <= RECOVERY_S
        return [_slot(device)] if follows_fatal and is_gpu and _NOT_RECOVERED.search(message) else []

    def _at_or_behind(self, device: str) -> list[str]:
        first, last = self._buses.get(device, ("", ""))
        hit = {
            gpu for gpu in self._gpus if gpu == _slot(device) or (gpu[:4] == device[:4] and first <= gpu[5:7] <= last)
        }
        if self._sysfs:
            # Each link leads to the GPU's own folder, which lies within those of its bridges.
            links = self._sysfs.glob("bus/pci/drivers/nvidia/*:*:*.*")
            hit |= {_slot(link.name) for link in links if device in link.resolve().parts}
        return sorted(hit)


def _slot(device: str) -> str:
    return device.partition(".")[0]
