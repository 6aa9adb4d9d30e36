"""Holds back `job_hung` on a job's other nodes while one node saves or evaluates the model.

A node whose GPUs all spin cannot see that a rank elsewhere is still at work.
"""

from collections.abc import Iterable, Sequence

from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetDetector, FleetWindow
from gpuvigil.models.detectors.node.job_hung import SPINNING_PCT, WARNING_IF_WORKING, JobHungSettings
from gpuvigil.schemas.jobs import workload_of
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Finding, NodeReport


@state
class SavingRank(FleetDetector):
    # By job, when one of its ranks last showed work while the others were spinning.
    worked_at: dict[str, float] = stored("worked_at", factory=dict)

    def observe_window(self, window: FleetWindow) -> None:
        jobs = window.fleet.jobs
        self.worked_at = {job: time for job, time in self.worked_at.items() if job in jobs}
        for job, groups in jobs.items():
            # The node stage leaves a GPU that spins out of comparisons.
            working = sum(
                index in group.compared or 0 < busy < SPINNING_PCT
                for group in groups
                for index, busy in group.utilization.items()
            )
            if working == 1 and len(groups) > 1:
                self.worked_at[job] = window.start

    def findings(self, reports: Sequence[NodeReport], window: FleetWindow) -> Iterable[Finding]:
        return ()

    def explains(self, finding: Finding, report: NodeReport, window: FleetWindow) -> bool:
        if finding.kind != Kind.JOB_HUNG or not finding.jobs:
            return False
        settings = window.policy.tuning_of(finding, report).settings
        assert isinstance(settings, JobHungSettings)
        since, worked_at = finding.since.timestamp(), self.worked_at.get(workload_of(finding.jobs[0]), 0)
        # Nodes stop within a window or two of each other, which is no sign of work.
        is_working = worked_at > max(window.start - settings.fire_after_s, since + settings.fire_after_s / 3)
        return is_working and window.start - since < WARNING_IF_WORKING * settings.fire_after_s
