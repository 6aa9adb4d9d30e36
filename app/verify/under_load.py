"""How a GPU read under load, and where that falls short of its past and its peers."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_low

from gpuvigil.models.core.samples import BUSY_PCT
from gpuvigil.models.features.baselines.hot_spot import ROOM_C
from gpuvigil.schemas.answers import UNDER_LOAD_METRICS, UnderLoad
from gpuvigil.schemas.metrics import is_plausible
from gpuvigil.schemas.telemetry import Gpu, Telemetry

# The margins of `cooling_degraded` and `slow_gpu`. Against the past they allow for another program and room.
HOTTER_THAN_PAST_C, HOTTER_THAN_PEERS_C = 12.0, 21.0
SLOWER = 0.87
WEAKER, DRAWS_LESS = 0.75, 0.97
LONGEST_INTERVAL_S = 60.0

_LINKS = {
    "pcie_generation": "its PCIe generation is",
    "pcie_width": "its PCIe width is",
    "nvlinks_up": "its NVLinks up are",
}


def under_load(records: Sequence[Telemetry], gpu: Gpu) -> tuple[UnderLoad, float]:
    """How it read, and for how long it was loaded. Only the later half counts, since heat takes time to build."""

    def reading(record: Telemetry, metric: str) -> float | None:
        place = next((place for place, each in enumerate(record.gpus) if each.index == gpu.index), None)
        value = record.metrics[metric][place] if place is not None and metric in record.metrics else None
        return value if value is not None and is_plausible(metric, value) else None

    loaded = [pair for pair in pairwise(records) if (reading(pair[1], "utilization_pct") or 0) >= BUSY_PCT]
    seconds = sum(min((now.time - before.time).total_seconds(), LONGEST_INTERVAL_S) for before, now in loaded)
    later = [now for _, now in loaded[len(loaded) // 2 :]]
    medians = {
        name: _middle([reading(record, metric) for record in later]) for name, metric in UNDER_LOAD_METRICS.items()
    }
    return UnderLoad(gpu=gpu.index, model=gpu.model, **medians), seconds


def shortfalls(own: UnderLoad, on_node: Sequence[UnderLoad], sound: Sequence[UnderLoad]) -> Iterator[str]:
    """Against its slot's healthy past, and against like GPUs on its node or, failing those, on other nodes."""
    past, cohort = (
        next((measured for measured in sound if (measured.gpu, measured.model) == (slot, own.model)), None)
        for slot in (own.gpu, None)
    )
    if past:
        yield from _against(own, past, "this slot had", HOTTER_THAN_PAST_C, has_links=True)
    peers = [measured for measured in on_node if measured.model == own.model and measured.gpu != own.gpu]
    if peers:
        typical = UnderLoad(
            gpu=None,
            model=own.model,
            **{name: _middle([getattr(measured, name) for measured in peers]) for name in UNDER_LOAD_METRICS},
        )
        # A slot may be narrower than its neighbours by design, which only its past can show.
        yield from _against(own, typical, "its peers have", HOTTER_THAN_PEERS_C, has_links=not past and len(peers) > 1)
        if own.power_w and typical.power_w and own.power_w < WEAKER * typical.power_w:
            yield f"GPU {own.gpu} draws {own.power_w:.0f} W under load, where its peers draw {typical.power_w:.0f} W"
    if cohort and not past:
        yield from _against(own, cohort, "other nodes have", HOTTER_THAN_PEERS_C, has_links=False)


def _against(own: UnderLoad, other: UnderLoad, whose: str, hotter_c: float, *, has_links: bool) -> Iterator[str]:
    name = f"GPU {own.gpu}"
    for field, words in _LINKS.items() if has_links else ():
        if (now := getattr(own, field)) is not None and now < round(usual := getattr(other, field) or 0):
            yield f"{name}: {words} {now:.0f} under load, where {whose} {usual:.0f}"
    if not (own.power_w and other.power_w):
        return
    heavier = max(own.power_w / other.power_w, 1)
    if own.temperature_c and other.temperature_c:
        expected = ROOM_C + (other.temperature_c - ROOM_C) * heavier
        if own.temperature_c > expected + hotter_c:
            yield f"{name} runs at {own.temperature_c:.0f} °C, where {whose} {expected:.0f} °C at that power"
    # A harder program meets the power limit at a lower clock. A GPU that is held back draws less as well.
    is_held_back = own.power_w < DRAWS_LESS * other.power_w
    if own.clock_mhz and other.clock_mhz and is_held_back and own.clock_mhz < SLOWER * other.clock_mhz:
        yield f"{name} runs at {own.clock_mhz:.0f} MHz under load, where {whose} {other.clock_mhz:.0f} MHz"


def _middle(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median_low(known) if known else None
