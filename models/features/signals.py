"""Load-adjusted features: zero for a GPU that does as expected, whatever its job.

Each is scaled so that sound GPUs scatter by about 1, or less where the samples are noisy. The node stage computes
them, and they travel in the window's summary.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, known, only
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines import Baselines

# What a high value means, and what a low one does.
SIGNALS = {
    "signal.heat": ("warmer than its power explains", "cooler than its power explains"),
    "signal.heat_among_peers": ("warmer than its peers", "cooler than its peers"),
    "signal.clock": ("a slower clock than expected", "a faster clock than expected"),
    "signal.power": ("more power than its peers", "less power than its peers"),
    "signal.wobble": ("less steady power than its peers", "steadier power than its peers"),
}


def load_adjusted_signals(window: Window, baselines: Baselines) -> dict[str, Floats]:
    power, thermal, clock = baselines.power, baselines.thermal, baselines.clock
    signals = {
        # A GPU that is much cooler than it used to be has been repaired.
        "signal.heat": np.maximum(4 * thermal.excess / thermal.margin, -2),
        "signal.heat_among_peers": (window.mean["temperature_c"] - thermal.like_peers) / 7,
        "signal.clock": clock.shortfall / np.hypot(0.035, 2 * clock.shortfall_error),
        "signal.power": np.log(window.mean["power_w"] / power.peers_draw) / 0.08,
        "signal.wobble": 3 * power.recent_excess_swing,
    }
    return {
        name: only(power.steady & (power.loaded | known(power.peers_draw)), values) for name, values in signals.items()
    }
