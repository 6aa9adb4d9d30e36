"""Stores the anomaly scores of each window, and keeps each GPU's latest at hand."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuvigil.history.database import Database
from gpuvigil.history.rows import Row
from gpuvigil.schemas.summaries import Scores, Summary
from gpuvigil.schemas.units import HOUR_S

# The models, by their columns, with their titles.
MODELS = {"residuals": "By its load and ranks", "own_past": "By its job's past"}
# Scores wait for the whole cluster's window, so they come this many of a node's windows after its readings.
WINDOWS_BEHIND = 3


class Score(NamedTuple):
    recording: str | None
    time: float
    threshold: float
    residuals: float | None
    own_past: float | None

    @property
    def by_model(self) -> dict[str, float]:
        return {model: score for model in MODELS if (score := getattr(self, model)) is not None}

    @property
    def value(self) -> float:
        return max(self.residuals or 0.0, self.own_past or 0.0)

    @property
    def shares(self) -> dict[str, float]:
        """They add up to 1. A model that is ten times as sure as the other has ten times its share."""
        highest = self.value
        weights = {model: 10 ** (score - highest) for model, score in self.by_model.items()}
        total = sum(weights.values())
        return {model: round(weight / total, 3) for model, weight in weights.items()}


class LatestScores:
    def __init__(self) -> None:
        self._by_gpu: dict[tuple[str, str, int], Score] = {}

    def load(self, database: Database) -> None:
        query = f"""SELECT DISTINCT ON (cluster, node, gpu) cluster, node, gpu, {", ".join(Score._fields)} FROM scores
            JOIN (SELECT cluster, max(time) AS newest FROM scores GROUP BY cluster) USING (cluster)
            WHERE time >= newest - {HOUR_S} ORDER BY time DESC"""
        for row in database.rows(query):
            numbers = (row[name] and round(row[name], 2) for name in Score._fields[2:])
            self._by_gpu[row["cluster"], row["node"], row["gpu"]] = Score(row["recording"], row["time"], *numbers)

    def of(self, summary: Summary, gpu: int) -> Score | None:
        """None if no model has scored the GPU lately, as when it is idle."""
        score = self._by_gpu.get((summary.cluster, summary.node, gpu))
        is_recent = score and summary.start.timestamp() - score.time <= WINDOWS_BEHIND * max(summary.seconds, 30)
        return score if score and is_recent and score.recording == summary.recording else None

    def add(self, change: Database, records: Iterable[Scores]) -> None:
        """A restarted worker repeats some, which are left out."""
        rows: list[Row] = []
        for record in records:
            for node in record.nodes:
                start = node.start.timestamp()
                where = {"cluster": record.cluster, "node": node.node, "last_at": start + node.seconds}
                columns = node.gpus, node.jobs, node.threshold, node.residuals, node.own_past
                for gpu, jobs, threshold, residuals, own_past in zip(*columns, strict=False):
                    key = record.cluster, node.node, gpu
                    score, last = Score(record.recording, start, threshold, residuals, own_past), self._by_gpu.get(key)
                    if last and last.recording == score.recording and start <= last.time:
                        continue
                    self._by_gpu[key] = score
                    row = where | score._asdict() | {"gpu": gpu, "anomaly_score": score.value}
                    rows += [row | {"job": job} for job in jobs] or [row]
        change.insert("scores", rows)

    def forget(self, cluster: str, node: str, gpus: Iterable[int]) -> None:
        for gpu in gpus:
            self._by_gpu.pop((cluster, node, gpu), None)
