"""NVML and the kernel log both report most Xids. This counts each occurrence once."""

import time
from collections.abc import Iterable, Mapping

from gpuvigil.schemas.telemetry import Event, Gpu

DUPLICATE_WINDOW_S = 10.0


class XidMerge:
    def __init__(self) -> None:
        # By GPU and code: how many more the kernel log has reported than NVML, and the time of the last report.
        self._surplus: dict[tuple[int | None, int | None], tuple[int, float]] = {}

    def merge(self, logged: Iterable[Event], from_nvml: Iterable[Event], gpus: Mapping[int, Gpu]) -> list[Event]:
        """The kernel log's events take precedence, since they have more detail."""
        indexed = (_with_gpu_index(event, gpus) for event in logged)
        events = [event for event in indexed if self._is_new(event, 1)]
        return events + [event for event in from_nvml if self._is_new(event, -1)]

    def _is_new(self, event: Event, side: int) -> bool:
        if event.type != "xid":
            return True
        now, key = time.monotonic(), (event.gpu, event.code)
        self._surplus = {
            each: surplus for each, surplus in self._surplus.items() if now - surplus[1] < DUPLICATE_WINDOW_S
        }
        surplus, _ = self._surplus.get(key, (0, now))
        self._surplus[key] = surplus + side, now
        return surplus * side >= 0


def _with_gpu_index(event: Event, gpus: Mapping[int, Gpu]) -> Event:
    index = next((gpu.index for gpu in gpus.values() if gpu.pci == event.pci), None)
    return event.model_copy(update={"gpu": index}) if event.type == "xid" else event
