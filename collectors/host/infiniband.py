"""InfiniBand and RoCE ports, from sysfs. Each counter read is a query to the device, so few are read."""

import re
from pathlib import Path

from gpuvigil.collectors.source import AbsentError, read_text
from gpuvigil.schemas.surroundings import Port
from gpuvigil.schemas.telemetry import MAX_PORTS

WORD_BYTES = 4

# Each counter's file and its width in bits. They stop at their maximum rather than wrap.
_COUNTERS = {
    "link_downed_total": ("link_downed", 8),
    "link_recoveries_total": ("link_error_recovery", 8),
    "symbol_errors_total": ("symbol_error", 16),
    "receive_errors_total": ("port_rcv_errors", 16),
}
_TRAFFIC = {"tx_bytes_total": "port_xmit_data", "rx_bytes_total": "port_rcv_data"}
_RATE = re.compile(r"[0-9]{1,5}(\.[0-9]+)?(?= Gb/sec)")


def read_ports(root: Path) -> list[Port]:
    folders = sorted((root / "sys/class/infiniband").glob("*/ports/*"))
    if not folders:
        raise AbsentError("this node has no such ports")
    return list(filter(None, map(_port, folders[:MAX_PORTS])))


def _port(folder: Path) -> Port | None:
    state = read_text(folder / "state")
    if not state:
        return None
    counts, saturated = {}, []
    for name, (file, bits) in _COUNTERS.items():
        counts[name] = _count(folder / "counters" / file)
        saturated += [name] * (counts[name] == 2**bits - 1)
    for name, file in _TRAFFIC.items():
        words = _count(folder / "counters_ext" / f"{file}_64") or _count(folder / "counters" / file)
        counts[name] = None if words is None else words * WORD_BYTES % 2**63
        saturated += [name] * (words == 2**32 - 1)
    rate = _RATE.match(read_text(folder / "rate"))
    return Port(
        name=f"{folder.parents[1].name}/{folder.name}",
        up="ACTIVE" in state,
        link_layer=read_text(folder / "link_layer")[:255] or None,
        rate_gbps=rate and float(rate[0]),
        saturated=saturated or None,
        **counts,
    )


def _count(path: Path) -> int | None:
    """A device with no counters says "N/A (no PMA)"."""
    text = read_text(path)
    return int(text) % 2**63 if re.fullmatch(r"[0-9]{1,20}", text) else None
