"""NVML and the kernel log both tell of most Xids. Each occurrence counts once."""

import time
from collections.abc import Iterable, Mapping

from gpuvigil.schemas.telemetry import Event, Gpu

ECHO_S = 10.0


class XidMerge:
    def __init__(self) -> None:
        # By GPU and code: how many more the kernel log has told than NVML, and when either last did.
        self._leads: dict[tuple[int | None, int | None], tuple[int, float]] = {}

    def merge(self, logged: Iterable[Event], from_nvml: Iterable[Event], gpus: Mapping[int, Gpu]) -> list[Event]:
        """The kernel log goes first, since it says more."""
        placed = (_placed(event, gpus) for event in logged)
        events = [event for event in placed if self._is_new(event, 1)]
        return events + [event for event in from_nvml if self._is_new(event, -1)]

    def _is_new(self, event: Event, side: int) -> bool:
        if event.type != "xid":
            return True
        now, key = time.monotonic(), (event.gpu, event.code)
        self._leads = {each: lead for each, lead in self._leads.items() if now - lead[1] < ECHO_S}
        lead, _ = self._leads.get(key, (0, now))
        self._leads[key] = lead + side, now
        return lead * side >= 0


def _placed(event: Event, gpus: Mapping[int, Gpu]) -> Event:
    index = next((gpu.index for gpu in gpus.values() if gpu.pci == event.pci), None)
    return event.model_copy(update={"gpu": index}) if event.type == "xid" else event
