"""Turns the NVIDIA drivers' kernel messages into events, for the live log and for saved ones."""

import re
from typing import NamedTuple

from gpuvigil.schemas.metrics import FELL_OFF_THE_BUS, RECOVERY_ASKED
from gpuvigil.schemas.telemetry import Event

SAME_LOSS_S = 60.0
MAX_ADDRESSES = 256

_PCI = r"(?P<pci>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_PCI}[^)]{{0,40}}\): (?P<code>[0-9]{{1,9}})\b(?P<text>.*)", re.I)
_SXID = re.compile(rf"\bSXid \((?:PCI:)?{_PCI}[^)]{{0,40}}\): (?P<code>[0-9]{{1,9}}), (?P<text>.*)", re.I)
_UUID_LINE = re.compile(rf"NVRM: GPU at (?:PCI:)?{_PCI}(?:\.\d)?: GPU-(?P<uuid>[0-9a-f-]{{36}})", re.I)
# When a lost GPU is reported over three lines, only the first has its address.
_ADDRESS_LINE = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_PCI}", re.I)
_FELL_OFF_LINE = re.compile(r"NVRM: (?:GPU \S+ (?:GPU )?has )?fallen off the bus", re.I)
_FATAL_WORD = re.compile(r"\b(non-?)?fatal(?:,|\s+XC)", re.I)
_NEW_RECOVERY = re.compile(r"\bto 0x([0-9a-f]{1,2})\b", re.I)
_KMSG_RECORD = re.compile(r"([0-9]{1,4}),([0-9]{1,20}),([0-9]{1,16}),[^;]*;(.*)")


class KmsgRecord(NamedTuple):
    is_kernel: bool  # privileged programs can write to the log too
    sequence: int
    uptime_s: float
    text: str


def read_kmsg_record(line: str) -> KmsgRecord | None:
    match = _KMSG_RECORD.match(line)
    return match and KmsgRecord(int(match[1]) < 8, int(match[2]), int(match[3]) / 1e6, match[4])


def is_from_nvidia(text: str) -> bool:
    lower = text.lower()
    return "nvrm: " in lower or "sxid (" in lower


class KernelMessages:
    """Parses one node's messages, which must come in order."""

    def __init__(self) -> None:
        self._uuids: dict[str, str] = {}
        self._lost_at: dict[str, float] = {}
        self._last_address: str | None = None

    def event(self, text: str, time: float) -> Event | None:
        if not is_from_nvidia(text):
            return None
        if len(self._uuids) + len(self._lost_at) > MAX_ADDRESSES:
            self._uuids, self._lost_at = {}, {}
        if match := _XID.search(text):
            return self._xid(_address(match), int(match["code"]), match["text"], time)
        if match := _SXID.search(text):
            # The Severity and Data lines that follow a report repeat its code.
            fatal = _is_fatal(match["text"][:16])
            return None if fatal is None else Event(type="sxid", code=match["code"], pci=_address(match), fatal=fatal)
        if match := _UUID_LINE.search(text):
            self._uuids[_address(match)] = f"GPU-{match['uuid'].lower()}"
        if match := _ADDRESS_LINE.search(text):
            self._last_address = _address(match)
        if self._last_address and _FELL_OFF_LINE.search(text):
            return self._xid(self._last_address, FELL_OFF_THE_BUS, "", time)
        return None

    def _xid(self, pci: str, code: int, text: str, time: float) -> Event | None:
        if code == FELL_OFF_THE_BUS:
            # The driver logs a lost GPU twice, with the Xid and without.
            if abs(time - self._lost_at.get(pci, -SAME_LOSS_S)) < SAME_LOSS_S:
                return None
            self._lost_at[pci] = time
        recovery = _NEW_RECOVERY.search(text) if code == RECOVERY_ASKED else None
        return Event(
            type="xid",
            code=code,
            pci=pci,
            uuid=self._uuids.get(pci),
            fatal=_is_fatal(text),
            recovery_action=recovery and int(recovery[1], 16),
        )


def _address(match: re.Match[str]) -> str:
    return match["pci"][-len("0000:00:00") :].lower()


def _is_fatal(text: str) -> bool | None:
    match = _FATAL_WORD.search(text)
    return match and not match[1]
