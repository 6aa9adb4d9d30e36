"""What the files under /proc/driver/nvidia say of a node's GPUs. They are there even when nvidia-smi fails."""

import re
from itertools import count

from gpuvigil.collectors.rows import Row
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE, short_pci

_GPU_FILE = re.compile(r"/gpus/([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d)/information", re.I)
_ENTRY = re.compile(r"(Model|GPU UUID|Video BIOS|GPU Excluded|Blacklisted):\s*(.{1,255})", re.I)
_VERSION = re.compile(r"NVRM version: .{0,80}?\s(\d{3}\.[\d.]{1,20})\s", re.I)
_LABELS = {"model": "model", "gpu uuid": "uuid"}


class DriverFiles:
    def __init__(self) -> None:
        self._gpus: dict[str, dict[str, str]] = {}  # by address
        self._driver: dict[str, str] = {}

    def add(self, title: str, line: str) -> None:
        """`title` is the first line of the bug report's section, which names the file."""
        if "/proc/driver/nvidia/" not in title:
            return
        if version := _VERSION.match(line):
            self._driver = {"driver_version": version[1]}
        elif (file := _GPU_FILE.search(title)) and (entry := _ENTRY.match(line)):
            address = short_pci(file[1])
            if address in self._gpus or len(self._gpus) < MAX_GPUS_PER_NODE:
                self._gpus.setdefault(address, {})[entry[1].lower()] = entry[2]

    def name_gpus(self, rows: list[Row]) -> list[Row]:
        """Adds the model, the UUID and the driver's version where nvidia-smi gave none."""
        # An error that names only an address leaves the index to be guessed. nvidia-smi counts in order of address.
        indices = {address: index for index, address in enumerate(sorted(self._gpus))}
        if all(row.labels.get("pci") in indices and not row.values for row in rows):
            rows = [row._replace(gpu=indices[row.labels["pci"]]) for row in rows]
        return [row._replace(labels=self._labels(row.labels.get("pci", "")) | row.labels) for row in rows]

    def unlisted(self, listed: list[Row], time: float, node: str) -> list[Row]:
        """The GPUs that the driver could not start, which nvidia-smi leaves out with no error.

        A healthy GPU is left out too if it is hidden from the user, but the driver has read that one's firmware.
        """
        addresses, taken = {row.labels.get("pci") for row in listed}, {row.gpu for row in listed}
        free = (index for index in count() if index not in taken)
        return [
            Row(time, node, next(free), {"pci": address, "status": "lost"}, {})
            for address, entries in sorted(self._gpus.items())
            if address not in addresses and _is_unread(entries)
        ][: MAX_GPUS_PER_NODE - len(taken)]

    def _labels(self, address: str) -> dict[str, str]:
        entries = self._gpus.get(address, {})
        known = {key: text for key, text in entries.items() if "?" not in text and text != "Unknown"}
        return self._driver | {label: known[key] for key, label in _LABELS.items() if key in known}


def _is_unread(entries: dict[str, str]) -> bool:
    is_excluded = entries.get("gpu excluded", entries.get("blacklisted", "")).lower() == "yes"
    return not is_excluded and "?" in entries.get("gpu uuid", "") + entries.get("video bios", "")
