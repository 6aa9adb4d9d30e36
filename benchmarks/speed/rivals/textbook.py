"""The pipeline of the tutorials: a record per GPU, pydantic, and River's rolling statistics and trees for each GPU."""

from datetime import datetime

from pydantic import BaseModel
from river import anomaly, stats, utils

WINDOW = 60
# Each with its highest value, since the trees want features between 0 and 1.
WATCHED = {
    "utilization_pct": 100,
    "memory_utilization_pct": 100,
    "memory_used_bytes": 1e11,
    "temperature_c": 100,
    "power_w": 800,
    "sm_clock_mhz": 2100,
}


class Sample(BaseModel):
    node: str
    time: datetime
    index: int
    uuid: str
    pci: str
    model: str
    jobs: list[str] = []
    metrics: dict[str, float | None]


class Watcher:
    def __init__(self) -> None:
        self._means = {name: utils.Rolling(stats.Mean, WINDOW) for name in WATCHED}
        self._variances = {name: utils.Rolling(stats.Var, WINDOW) for name in WATCHED}
        self._trees = anomaly.HalfSpaceTrees(seed=0)

    def score(self, sample: Sample) -> float:
        features = {}
        for name, highest in WATCHED.items():
            value, mean, variance = (sample.metrics.get(name) or 0) / highest, self._means[name], self._variances[name]
            mean.update(value)
            variance.update(value)
            features[f"{name}.mean"], features[f"{name}.variance"] = mean.get(), variance.get()
        score = self._trees.score_one(features)
        self._trees.learn_one(features)
        return score


_watchers: dict[str, Watcher] = {}


def score(value: bytes) -> float:
    sample = Sample.model_validate_json(value)
    if sample.uuid not in _watchers:
        _watchers[sample.uuid] = Watcher()
    return _watchers[sample.uuid].score(sample)
