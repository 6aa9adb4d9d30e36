"""Chooses a finding's runbook, so that it asks for no more than the alert's action does."""

from gpuvigil.schemas.kinds import Action, Kind, Severity, runbook_of
from gpuvigil.schemas.summaries import Finding

_WATCH = (
    "Nothing has to be done now, and the node can stay in service. "
    "If this keeps returning, save the output of nvidia-bug-report.sh and run dcgmi diag -r 3 when the GPU is free."
)
_RESET_WHEN_FREE = (
    "Keep new jobs off this GPU, and reset it (nvidia-smi -r) once its work has ended. "
    "If the code returns after the reset, send the output of nvidia-bug-report.sh to the vendor."
)

# A kind's own runbook is written for its worst case. These replace it in alerts that are not critical.
_MILDER: dict[tuple[str, str], str] = {
    (Kind.XID, Action.INSPECT): (
        "Read the kernel log around this code, and save the output of nvidia-bug-report.sh. "
        "Run dcgmi diag -r 3 when the GPU is next free, and send both to the vendor if the code returns."
    ),
    (Kind.XID, Action.CHECK_JOB): "Read the log of the job on this GPU, and the kernel log around this code.",
    (Kind.XID, Action.RESTART_JOB): (
        "Restart the job from its last checkpoint; other work on the node can go on. "
        "Reset the GPU when it is next free, and tell the vendor if the code returns after that."
    ),
    (Kind.XID, Action.RESET_GPU): _RESET_WHEN_FREE,
    (Kind.APP_FAULT, Action.RESET_GPU): _RESET_WHEN_FREE,
    (Kind.GPU_LOST, Action.INSPECT): (
        "Run nvidia-smi on the node and read its kernel log. If the GPU answers, restart the exporter or logger, "
        "which may be serving old readings. If it does not, drain the node and power-cycle it."
    ),
    (Kind.JOB_HUNG, Action.CHECK_JOB): (
        "Check whether the job's log still advances, or ask its owner. "
        "If it has stopped, dump each rank's stack (py-spy dump) to see what they wait for."
    ),
}
# Their own runbooks already ask only for watching.
_WATCHED_KINDS = (Kind.FAILURE_RISK, Kind.ANOMALY)


def runbook_for(finding: Finding) -> str:
    """The finding's own runbook comes first, then one for its action, then its kind's."""
    if finding.runbook:
        return finding.runbook
    if finding.action == Action.WATCH and finding.kind in set(Kind).difference(_WATCHED_KINDS):
        return _WATCH
    milder = None if finding.severity is Severity.CRITICAL else _MILDER.get((finding.kind, finding.action))
    return milder or runbook_of(finding.kind)
