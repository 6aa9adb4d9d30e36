"""Load-adjusted features: zero for a GPU that does as expected, whatever its job.

Each is scaled so that sound GPUs scatter by about 1. The node stage works them out, and they travel
in the window's summary.
"""

import numpy as np

from gpuvigil.models.arrays import Floats, only
from gpuvigil.models.baselines import Expected
from gpuvigil.models.memory import Declaration, Memory
from gpuvigil.models.window import Window

REMEMBERS: Declaration = {}

# What a high value means, and what a low one does.
SIGNALS = {
    "signal.heat": ("warmer than its power explains", "cooler than its power explains"),
    "signal.clock": ("a slower clock than expected", "a faster clock than expected"),
    "signal.power": ("more power than its peers", "less power than its peers"),
    "signal.power_jitter": ("less steady power than its peers", "steadier power than its peers"),
}


def load_adjusted_signals(window: Window, expected: Expected, memory: Memory) -> dict[str, Floats]:
    power, thermal, clock = expected.power, expected.thermal, expected.clock
    quiet = 0.015 * power.ceiling
    signals = {
        "signal.heat": 4 * thermal.excess / thermal.margin,
        "signal.clock": clock.shortfall / 0.03,
        "signal.power": np.log(window.mean["power_w"] / power.peers_draw) / 0.08,
        "signal.power_jitter": np.log((power.jitter + quiet) / (power.peers_jitter + quiet)) / 0.25,
    }
    return {name: only(power.steady & power.loaded, values) for name, values in signals.items()}
