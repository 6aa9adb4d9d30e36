"""The signals that `anomaly` scores. Each is zero for a GPU that does as expected, whatever its job.

They are scaled so that healthy GPUs scatter by 1 at most. The node stage computes them, and they travel in the window's
summary as `signal.NAME`. One that is far from zero brings `observed.NAME` and `expected.NAME`, in its unit.
"""

from functools import cache
from typing import NamedTuple

from gpuvigil.models.features.readings import Reading, all_readings
from gpuvigil.schemas.kinds import Kind

SIGNAL, OBSERVED, EXPECTED = "signal.", "observed.", "expected."
SWING, STUCK = "_swing", "_stuck"
# A signal this large brings its readings, for an alert to quote and the dashboard to draw.
NOTABLE = 2.0
# A departure that does no harm, however sure it is, gives at most this. That raises no alert.
HARMLESS = 2.0
# These say how a job uses its GPUs. Any other built-in finding on a GPU explains its signals.
NOT_EXPLAINED_BY = frozenset({Kind.OOM_RISK, Kind.INPUT_BOUND, Kind.IDLE_ALLOCATED})
_OF_THE_WORK = ("load", "cores", "traffic", "links")


class Signal(NamedTuple):
    title: str
    unit: str
    is_of_the_work: bool  # the job sets it, and not the hardware
    metric: str
    wording: str = "its {title} is {observed}, where {expected} was expected"

    def describe(self, observed: float | None, expected: float | None) -> str:
        if observed is None or expected is None:
            return f"its {self.title} is unusual"
        return self.wording.format(title=self.title, observed=self._amount(observed), expected=self._amount(expected))

    def shows(self, observed: float | None, expected: float | None) -> bool:
        """A signal is an average, and outlasts the departure of its reading."""
        return observed is None or expected is None or self._amount(observed) != self._amount(expected)

    def _amount(self, value: float) -> str:
        return f"{value:,.0f} {self.unit}".strip() if abs(value) >= 10 else f"{value:.2g} {self.unit}".strip()


# These come from the baselines that the named detectors use.
_OF_BASELINES = {
    "heat": Signal(
        "temperature", "°C", False, "temperature_c", "it runs at {observed}, where its power explains {expected}"
    ),
    "heat_among_peers": Signal(
        "temperature", "°C", False, "temperature_c", "it runs at {observed}, where its peers would run at {expected}"
    ),
    "clock": Signal("clock under load", "MHz", False, "sm_clock_mhz"),
    "wobble": Signal("range of power under load", "W", True, "power_w"),
}


@cache
def all_signals(site_metrics: tuple[str, ...] = ()) -> dict[str, Signal]:
    return _OF_BASELINES | {
        name: signal for reading in all_readings(site_metrics) for name, signal in _signals_of(reading).items()
    }


def _signals_of(reading: Reading) -> dict[str, Signal]:
    level = Signal(reading.title, reading.unit.symbol, reading.noise.group in _OF_THE_WORK, reading.metric)
    signals = {reading.name: level}
    if reading.noise.can_swing:
        signals[reading.name + SWING] = level._replace(title=f"swing of {reading.title}")
    if reading.noise.can_stick:
        wording = f"its {reading.title} is stuck, though it should have moved by {{expected}} in all"
        signals[reading.name + STUCK] = level._replace(title=f"movement of {reading.title}", wording=wording)
    return signals
