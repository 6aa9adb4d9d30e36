"""Faults that no named detector is written for. Each has 15 minutes, and its size is drawn from a range."""

from collections.abc import Callable

import numpy as np

from benchmarks.evaluation.laid_over import WORKING_PCT, Fault, Onset, Series
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.units import MINUTE_S


def _fault(effect: Callable[[Onset], None], *needs: str, fits=lambda after, gpu: True) -> Fault:
    def on_one_gpu(onset: Onset) -> list[int]:
        effect(onset)
        return [onset.gpu]

    return Fault(Kind.ANOMALY, (15, 15), on_one_gpu, needs, fits)


def _is_a_rank(after: Series, gpu: int) -> bool:
    """Some other GPU works too, and holds about as much memory."""
    memory, busy = np.nanmean(after["memory_used_bytes"], 0), np.nanmean(after["utilization_pct"], 0)
    return bool(((busy >= WORKING_PCT) & (np.abs(memory / memory[gpu] - 1) < 0.25)).sum() > 1)


def _temperature_changes(after: Series, gpu: int) -> bool:
    """Otherwise a stuck sensor reads as a healthy one does."""
    low, high = np.nanquantile(after["temperature_c"][:, gpu], [0.05, 0.95])
    return bool(high - low >= 3)


def _own(onset: Onset, metric: str) -> np.ndarray:
    return onset.after[metric][:, onset.gpu]


def _scale(onset: Onset, metric: str, low: float, high: float) -> float:
    share = onset.rng.uniform(low, high)
    _own(onset, metric)[:] *= share
    return share


def _memory_runs_hot(onset: Onset) -> None:
    _own(onset, "memory_temperature_c")[:] += np.round(onset.rng.uniform(8, 18) * (1 - np.exp(-onset.age_s / MINUTE_S)))


def _tensor_cores_stop(onset: Onset) -> None:
    _scale(onset, "tensor_active_pct", 0, 0.1)
    onset.settle(onset.gpu, _scale(onset, "power_w", 0.88, 1))


def _talks_over_pcie(onset: Onset) -> None:
    moved = np.minimum(_own(onset, "nvlink_bytes_per_s") / 2, 20e9)
    for metric in ("pcie_tx_bytes_per_s", "pcie_rx_bytes_per_s"):
        _own(onset, metric)[:] += moved
    _scale(onset, "nvlink_bytes_per_s", 0, 0)


def _temperature_oscillates(onset: Onset) -> None:
    wave = onset.rng.uniform(4, 8) * np.sin(2 * np.pi * onset.age_s / onset.rng.uniform(40, 5 * MINUTE_S))
    for metric in ("temperature_c", "memory_temperature_c"):
        _own(onset, metric)[:] += np.round(wave)


def _temperature_sticks(onset: Onset) -> None:
    _own(onset, "temperature_c")[:] = onset.before["temperature_c"][-1, onset.gpu]


# The models were built with these in view.
FIRST = {
    "memory runs 8 to 18 °C hot": _fault(_memory_runs_hot),
    "one rank stops using its tensor cores": _fault(_tensor_cores_stop, fits=_is_a_rank),
    "one rank talks over PCIe, not NVLink": _fault(_talks_over_pcie, "nvlink_bytes_per_s", fits=_is_a_rank),
    "the temperature oscillates by 4 to 8 °C": _fault(_temperature_oscillates),
    "the temperature sensor sticks": _fault(_temperature_sticks, fits=_temperature_changes),
}


def _memory_clock_falls(onset: Onset) -> None:
    share = _scale(onset, "memory_clock_mhz", 0.5, 0.85)
    _own(onset, "dram_active_pct")[:] = np.minimum(_own(onset, "dram_active_pct") / share, 100)


def _fan_runs_away(onset: Onset) -> None:
    _own(onset, "fan_pct")[:] = 100
    onset.settle(onset.gpu, 0.9)


def _voltage_sags(onset: Onset) -> None:
    _own(onset, "core_voltage_mv")[:] *= 1 - onset.rng.uniform(0.1, 0.2) * np.minimum(onset.age_s / (5 * MINUTE_S), 1)


def _loses_multiprocessors(onset: Onset) -> None:
    share = _scale(onset, "sm_active_pct", 0.4, 0.65)
    for metric in ("sm_occupancy_pct", "tensor_active_pct"):
        _own(onset, metric)[:] *= share
    onset.settle(onset.gpu, _scale(onset, "power_w", 0.75, 0.9))


def _power_reads_high(onset: Onset) -> None:
    _scale(onset, "power_w", 1.25, 1.45)


def _stray_copies(onset: Onset) -> None:
    _own(onset, "pcie_rx_bytes_per_s")[:] += onset.rng.uniform(3e9, 10e9)
    more = onset.rng.uniform(10, 25)
    for metric in ("dram_active_pct", "memory_utilization_pct"):
        _own(onset, metric)[:] = np.minimum(_own(onset, metric) + more, 100)


def _nvlink_flaps(onset: Onset) -> None:
    _own(onset, "nvlink_bytes_per_s")[onset.age_s / onset.rng.uniform(MINUTE_S, 3 * MINUTE_S) % 1 < 0.6] = 0


def _temperature_reads_low(onset: Onset) -> None:
    _own(onset, "temperature_c")[:] -= round(onset.rng.uniform(10, 18))


def _fan_has_room(after: Series, gpu: int) -> bool:
    return bool(np.nanmean(after["fan_pct"][:, gpu]) <= 80)


# These were written once the models were first fixed. What they missed on the tuning runs then led to changes.
SECOND = {
    "the memory clock falls by 15 to 50 %": _fault(_memory_clock_falls),
    "the fan runs away to 100 %": _fault(_fan_runs_away, "fan_pct", fits=_fan_has_room),
    "a site's own metric sags by 10 to 20 %": _fault(_voltage_sags, fits=_is_a_rank),
    "one rank loses half of its SMs": _fault(_loses_multiprocessors, fits=_is_a_rank),
    "the power sensor reads 25 to 45 % high": _fault(_power_reads_high, fits=_is_a_rank),
    "a stray process copies to one rank": _fault(_stray_copies, fits=_is_a_rank),
    "one rank's NVLink traffic comes and goes": _fault(_nvlink_flaps, "nvlink_bytes_per_s", fits=_is_a_rank),
    "the temperature sensor reads 10 to 18 °C low": _fault(_temperature_reads_low),
}


def _memory_sensor_sticks(onset: Onset) -> None:
    _own(onset, "memory_temperature_c")[:] = onset.before["memory_temperature_c"][-1, onset.gpu]


def _power_sensor_sticks(onset: Onset) -> None:
    _own(onset, "power_w")[:] = round(onset.usual("power_w", onset.gpu), 2)


def _occupancy_collapses(onset: Onset) -> None:
    _scale(onset, "sm_occupancy_pct", 0.2, 0.5)


def _memory_traffic_stalls(onset: Onset) -> None:
    share = _scale(onset, "dram_active_pct", 0.2, 0.5)
    _own(onset, "memory_utilization_pct")[:] *= share


def _voltage_turns_noisy(onset: Onset) -> None:
    size = onset.rng.uniform(0.05, 0.1)
    _own(onset, "core_voltage_mv")[:] *= [onset.rng.gauss(1, size) for _ in onset.age_s]


def _sends_to_the_host(onset: Onset) -> None:
    _own(onset, "pcie_tx_bytes_per_s")[:] += onset.rng.uniform(2e9, 8e9)


# These were a fair test of an earlier model, and have been tuned on since.
THIRD = {
    "the memory's temperature sensor sticks": _fault(_memory_sensor_sticks, fits=_temperature_changes),
    "the power sensor sticks": _fault(_power_sensor_sticks),
    "one rank's occupancy falls by 50 to 80 %": _fault(_occupancy_collapses, fits=_is_a_rank),
    "one rank's memory traffic falls by 50 to 80 %": _fault(_memory_traffic_stalls, fits=_is_a_rank),
    "a site's own metric turns noisy": _fault(_voltage_turns_noisy, fits=_is_a_rank),
    "one rank streams its memory to the host": _fault(_sends_to_the_host, fits=_is_a_rank),
}


def _fan_slows(onset: Onset) -> None:
    _scale(onset, "fan_pct", 0.3, 0.6)
    onset.settle(onset.gpu, 1.05)


def _fan_runs(after: Series, gpu: int) -> bool:
    return bool(np.nanmean(after["fan_pct"][:, gpu]) >= 40)


def _utilization_reads_low(onset: Onset) -> None:
    _scale(onset, "utilization_pct", 0.4, 0.65)


def _memory_heat_cycles(onset: Onset) -> None:
    is_hot = onset.age_s / onset.rng.uniform(2 * MINUTE_S, 4 * MINUTE_S) % 1 < 0.5
    _own(onset, "memory_temperature_c")[:] += round(onset.rng.uniform(10, 20)) * is_hot


def _nvlink_retransmits(onset: Onset) -> None:
    _scale(onset, "nvlink_bytes_per_s", 2, 4)


def _falls_back_on_slow_kernels(onset: Onset) -> None:
    share = _scale(onset, "tensor_active_pct", 0.3, 0.6)
    _own(onset, "dram_active_pct")[:] = np.minimum(_own(onset, "dram_active_pct") * (2 - share), 100)


def _memory_sensor_drifts(onset: Onset) -> None:
    drift = onset.rng.uniform(15, 25) * np.minimum(onset.age_s / (5 * MINUTE_S), 1)
    _own(onset, "memory_temperature_c")[:] -= np.round(drift)


# These were written and first run when the models were final.
FOURTH = {
    "the fan slows by 40 to 70 %": _fault(_fan_slows, "fan_pct", fits=_fan_runs),
    "one rank's utilisation reads 35 to 60 % low": _fault(_utilization_reads_low, fits=_is_a_rank),
    "the memory runs 10 to 20 °C hot, half of the time": _fault(_memory_heat_cycles),
    "one rank sends everything 2 to 4 times over NVLink": _fault(
        _nvlink_retransmits, "nvlink_bytes_per_s", fits=_is_a_rank
    ),
    "one rank falls back on slow kernels": _fault(_falls_back_on_slow_kernels, fits=_is_a_rank),
    "the memory's temperature sensor drifts 15 to 25 °C low": _fault(_memory_sensor_drifts),
}
