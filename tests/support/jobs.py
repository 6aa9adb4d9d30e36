"""Scripted jobs that do more or less work."""

import random

from tests.support.scenes import heated


def working(share, t=0, gpu=0):
    """The readings of a GPU that does this share of a job's full work."""
    noise = random.Random(f"{t} {gpu}").gauss
    readings = {
        "utilization_pct": round(96 * share * noise(1, 0.01)),
        "memory_utilization_pct": round(50 * share * noise(1, 0.02)),
    }
    return readings | heated(600 * (0.25 + 0.75 * share))
