"""The host's CPU use, network drops and inlet temperature, which help to explain why a GPU waits or runs hot."""

import re
import time
from pathlib import Path

from gpuvigil.collectors.source import read_text
from gpuvigil.schemas.surroundings import Host

_IDLE, _IOWAIT = 3, 4
# The guest times that follow are counted in the user times already.
_CPU_TIMES = 8
_RECEIVE_DROPS, _TRANSMIT_DROPS = 3, 11
# Virtual interfaces repeat the counts of a physical one, or drop packets by design.
_VIRTUAL = re.compile("lo$|veth|docker|br|virbr|cali|cni|flannel|lxc|cilium|tunl|vxlan|kube|bond|team|ovs|tap")
_INLET = re.compile("inlet|intake|ambient", re.I)


class HostStats:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._cpu: list[int] = []
        self._drops: dict[str, int] = {}
        self._read_at = 0.0
        labels = sorted((root / "sys/class/hwmon").glob("*/temp*_label"))
        self._inlets = [path.with_name(path.name.replace("_label", "_input")) for path in labels if _is_inlet(path)]

    def read(self) -> Host:
        cpu, iowait = self._cpu_shares()
        return Host(
            cpu_pct=cpu, iowait_pct=iowait, network_drops_per_s=self._drop_rate(), inlet_temperature_c=self._inlet()
        )

    def _cpu_shares(self) -> tuple[float | None, float | None]:
        with (self._root / "proc/stat").open() as stat:
            before, self._cpu = self._cpu, [int(word) for word in stat.readline().split()[1 : 1 + _CPU_TIMES]]
        # The kernel's I/O wait counter can decrease.
        spent = [max(now - then, 0) for now, then in zip(self._cpu, before, strict=False)]
        if len(spent) <= _IOWAIT or not (total := sum(spent)):
            return None, None
        return round(100 * (total - spent[_IDLE] - spent[_IOWAIT]) / total, 1), round(100 * spent[_IOWAIT] / total, 1)

    def _drop_rate(self) -> float | None:
        # Process 1 is in the host's network namespace, even if this process is in a container.
        table = read_text(self._root / "proc/1/net/dev") or read_text(self._root / "proc/net/dev")
        rows = ((name.strip(), rest.split()) for name, _, rest in (row.partition(":") for row in table.splitlines()))
        before, since, self._read_at = self._drops, self._read_at, time.monotonic()
        self._drops = {
            name: int(counts[_RECEIVE_DROPS]) + int(counts[_TRANSMIT_DROPS])
            for name, counts in rows
            if len(counts) > _TRANSMIT_DROPS and not _VIRTUAL.match(name)
        }
        growth = [max(drops - before[name], 0) for name, drops in self._drops.items() if name in before]
        return round(sum(growth) / (self._read_at - since), 1) if growth else None

    def _inlet(self) -> float | None:
        celsius = (int(text) / 1000 for text in map(read_text, self._inlets) if re.fullmatch("[0-9]{1,6}", text))
        return max((each for each in celsius if 0 < each < 100), default=None)


def _is_inlet(label: Path) -> bool:
    return bool(_INLET.search(read_text(label)))
