"""The errors that nvidia-smi prints in place of a faulty GPU's values."""

from collections.abc import Iterable

from gpuvigil.collectors.recordings.smi.fields import RECOVERIES
from gpuvigil.schemas.metrics import METRICS

PERFORMANCE_STATE = "pstate"

_LOST, _NEEDS_RESET = "gpu is lost", "gpu requires reset"
_FAILURES = ("err!", "unknown error")
_CORE_READINGS = {"temperature_c", "power_w", "utilization_pct", "sm_clock_mhz", PERFORMANCE_STATE}


def mentions_gpu_error(text: str) -> bool:
    lower = text.lower()
    return any(error in lower for error in (_LOST, _NEEDS_RESET, *_FAILURES))


def read_gpu_errors(cells: Iterable[tuple[str, str]], labels: dict[str, str], values: dict[str, float]) -> None:
    """Marks a GPU as lost. `cells` are its metrics' names and texts, and `values` its readings.

    A healthy GPU can fail on one reading, as under WSL, so two must fail. They must be core readings if the GPU
    gives any reading, and its temperature and its power if it still gives another core reading.
    """
    failed = set()
    for metric, cell in cells:
        text = cell.lower()
        if _LOST in text:
            labels["status"] = "lost"
        if _NEEDS_RESET in text:
            values["recovery_action"] = values.get("recovery_action") or RECOVERIES["reset"]
        elif metric not in values and any(error in text for error in _FAILURES):
            failed.add(metric)
    failed &= _CORE_READINGS if values else {*METRICS, PERFORMANCE_STATE}
    if len(failed) > 1 and (_CORE_READINGS.isdisjoint(values) or failed >= {"temperature_c", "power_w"}):
        labels["status"] = "lost"
