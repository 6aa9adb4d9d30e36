"""A node whose driver differs from that of most nodes with its GPU model."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.features.node_traits import DRIVER, Census
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding

MIXED_FOR_S = 120.0
# How long after one node's upgrade the next is expected to go down for its own, and may stay down.
ROLLING_S = 1800.0


@dataclass
class Cohort:
    usual: str
    counts: dict[str, int]
    mixed_since: float | None = None
    upgraded_at: float | None = None
    upgraded_to: str | None = None


@dataclass
class Drivers:
    cohorts: dict[str, Cohort] = field(default_factory=dict)

    def judge(self, census: Census, now: float) -> None:
        counted: dict[str, Counter[str]] = defaultdict(Counter)
        for model, traits in census.nodes.values():
            if DRIVER in traits:
                counted[model][traits[DRIVER]] += 1
        self.cohorts = {model: _follow(self.cohorts.get(model), counts, now) for model, counts in counted.items()}

    def findings_on(self, node: str, census: Census, now: float) -> list[Finding]:
        cohort, driver = self._cohort_of(node, census), census.trait(node, DRIVER)
        if not (cohort and driver and cohort.mixed_since) or driver == cohort.usual:
            return []
        if now - cohort.mixed_since < MIXED_FOR_S:
            return []
        text = f"runs driver {driver}, where most nodes with its GPUs run {cohort.usual}"
        diagnosis = Diagnosis(Severity.INFO, Action.INSPECT, text, {"driver": driver, "usual_driver": cohort.usual})
        return [diagnosis.as_finding(Kind.DRIVER_DRIFT, node, None, cohort.mixed_since)]

    def is_its_turn(self, silent: Finding, census: Census, now: float) -> bool:
        """Whether a node that has gone quiet is probably the next in a rolling upgrade."""
        node, since = silent.subject.node, silent.since.timestamp()
        cohort = self._cohort_of(node, census)
        if not (cohort and cohort.upgraded_at) or census.trait(node, DRIVER) == cohort.upgraded_to:
            return False
        return since - cohort.upgraded_at < ROLLING_S and now - since < ROLLING_S

    def _cohort_of(self, node: str, census: Census) -> Cohort | None:
        return self.cohorts.get(census.nodes[node].model) if node in census.nodes else None


def _follow(cohort: Cohort | None, counts: Counter[str], now: float) -> Cohort:
    cohort = cohort or Cohort(max(counts), dict(counts))
    risen = [driver for driver, count in counts.items() if count > cohort.counts.get(driver, 0)]
    if risen and any(counts[driver] < count for driver, count in cohort.counts.items()):
        cohort.upgraded_at, cohort.upgraded_to = now, max(risen)
    # At a tie, the one that was usual stays so.
    cohort.usual = max(counts, key=lambda driver: (counts[driver], driver == cohort.usual, driver))
    cohort.counts, cohort.mixed_since = dict(counts), (cohort.mixed_since or now) if len(counts) > 1 else None
    return cohort
