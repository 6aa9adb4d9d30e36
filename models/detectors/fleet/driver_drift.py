"""A node whose driver differs from that of most nodes with its GPU model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetDetector, FleetWindow
from gpuvigil.models.features.node_traits import DRIVER, NodeTraits
from gpuvigil.models.settings import DetectorSettings, Seconds
from gpuvigil.schemas.alerts import Evidence
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding, NodeReport

# How long after one node's upgrade the next is expected to go down for its own, and may stay down.
ROLLING_S = 1800.0
# A node that has been silent for this long runs no driver.
GONE_S = 2 * ROLLING_S


class DriverDriftSettings(DetectorSettings):
    kind = Kind.DRIVER_DRIFT

    fire_after_s: Seconds = 120


@state
class Versions:
    """The drivers of the nodes that have one GPU model."""

    usual: str = stored("usual")
    counts: dict[str, int] = stored("counts")
    mixed_since: float | None = stored("mixed_since", default=None)
    upgraded_at: float | None = stored("upgraded_at", default=None)
    upgraded_to: str | None = stored("upgraded_to", default=None)


@state
class DriverDrift(FleetDetector):
    by_model: dict[str, Versions] = stored("cohorts", factory=dict)

    def observe_window(self, window: FleetWindow) -> None:
        counted: dict[str, Counter[str]] = defaultdict(Counter)
        for node, (model, traits) in window.traits.nodes.items():
            if DRIVER in traits and not (node in window.facts and _is_gone(node, window)):
                counted[model][traits[DRIVER]] += 1
        self.by_model = {model: _update(self.by_model.get(model), own, window.start) for model, own in counted.items()}

    def findings(self, reports: Sequence[NodeReport], window: FleetWindow) -> Iterable[Finding]:
        for report in reports:
            versions, driver = self._versions_of(report.node, window.traits), window.traits.trait(report.node, DRIVER)
            if (
                not (versions and driver and versions.mixed_since)
                or driver == versions.usual
                or _is_gone(report.node, window)
            ):
                continue
            settings = window.policy.settings(DriverDriftSettings, report, next(iter(report.gpus), None))
            if window.start - versions.mixed_since >= settings.fire_after_s:
                text = f"runs driver {driver}, where most nodes with its GPUs run {versions.usual}"
                evidence: Evidence = {"driver": driver, "usual_driver": versions.usual}
                diagnosis = Diagnosis(Severity.INFO, Action.INSPECT, text, evidence)
                yield diagnosis.as_finding(Kind.DRIVER_DRIFT, report.node, None, versions.mixed_since)

    def explains(self, finding: Finding, report: NodeReport, window: FleetWindow) -> bool:
        """A node that goes silent with the old driver during a rolling upgrade is probably being upgraded."""
        node, since = finding.subject.node, finding.since.timestamp()
        versions = self._versions_of(node, window.traits) if finding.kind == Kind.NODE_SILENT else None
        if not (versions and versions.upgraded_at) or window.traits.trait(node, DRIVER) == versions.upgraded_to:
            return False
        return since - versions.upgraded_at < ROLLING_S and window.start - since < ROLLING_S

    def _versions_of(self, node: str, traits: NodeTraits) -> Versions | None:
        return self.by_model.get(traits.nodes[node].model) if node in traits.nodes else None


def _is_gone(node: str, window: FleetWindow) -> bool:
    silences = (finding for finding in window.facts.get(node, ()) if finding.kind == Kind.NODE_SILENT)
    return any(window.start - finding.since.timestamp() > GONE_S for finding in silences)


def _update(versions: Versions | None, counts: Counter[str], now: float) -> Versions:
    versions = versions or Versions(max(counts), dict(counts))
    risen = [driver for driver, count in counts.items() if count > versions.counts.get(driver, 0)]
    if risen and any(counts[driver] < count for driver, count in versions.counts.items()):
        versions.upgraded_at, versions.upgraded_to = now, max(risen)
    # At a tie, the one that was usual stays so.
    versions.usual = max(counts, key=lambda driver: (counts[driver], driver == versions.usual, driver))
    versions.counts, versions.mixed_since = dict(counts), (versions.mixed_since or now) if len(counts) > 1 else None
    return versions
