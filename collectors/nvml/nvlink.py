"""One GPU's NVLinks. Each GPU generation has its counters in different fields, so these are tried in turn."""

import time

import pynvml as nvml

from gpuvigil.collectors.nvml.calls import Handle, Values, field_values, optional

LINK_COUNT, LINK_STATE = 91, 165
MAX_LINKS = 72
ALL_LINKS = 0xFFFFFFFF
# For each metric: its field up to Hopper, its field from Blackwell, and its id in the older counter call.
_ERRORS = {
    "nvlink_replays_total": (161, None, 0),
    "nvlink_recoveries_total": (162, 215, 1),
    "nvlink_crc_errors_total": (163, 208, 2),
}
_TRAFFIC_KIB, _TRAFFIC_BYTES = (138, 139), (202, 204)


class NvLinks:
    def __init__(self) -> None:
        self._errors: dict[str, dict[int, float]] = {name: {} for name in _ERRORS}
        self._traffic: tuple[float, float] | None = None

    def read(self, handle: Handle) -> Values:
        (count,) = field_values(handle, [LINK_COUNT])
        links = range(min(int(count or 0), MAX_LINKS))
        if not links:
            return {}
        return self._states(handle, links) | self._count_errors(handle, links) | self._rate(handle, links)

    @staticmethod
    def _states(handle: Handle, links: range) -> Values:
        # The field distinguishes a sleeping link from one that is down. The older call does not.
        states = _per_link(handle, LINK_STATE, links)
        for link in () if states else links:
            with optional():
                states[link] = nvml.nvmlDeviceGetNvLinkState(handle, link)
        return {"nvlink_links_up": sum(map(bool, states.values()))} if states else {}

    def _count_errors(self, handle: Handle, links: range) -> Values:
        for name, (field, newer_field, counter) in _ERRORS.items():
            counts = _per_link(handle, field, links) or _per_link(handle, newer_field, links)
            with optional():
                for link in () if counts else links:
                    counts[link] = nvml.nvmlDeviceGetNvLinkErrorCounter(handle, link, counter)
            # A link that is down keeps its count, or its return would look like a burst of errors.
            self._errors[name] |= counts
        return {name: sum(counts.values()) for name, counts in self._errors.items() if counts}

    def _rate(self, handle: Handle, links: range) -> Values:
        in_kib = field_values(handle, [(field, ALL_LINKS) for field in _TRAFFIC_KIB])
        totals = [1024 * kib for kib in in_kib if kib is not None]
        totals = totals or [each for field in _TRAFFIC_BYTES for each in _per_link(handle, field, links).values()]
        before, now = self._traffic, (time.monotonic(), sum(totals))
        self._traffic = now if totals else None
        if not (totals and before) or now[1] < before[1]:
            return {}
        return {"nvlink_bytes_per_s": round((now[1] - before[1]) / (now[0] - before[0]))}


def _per_link(handle: Handle, field: int | None, links: range) -> dict[int, float]:
    values = field_values(handle, [(field, link) for link in links]) if field else []
    return {link: value for link, value in enumerate(values) if value is not None}
