"""What counts as a hard fault: the event that forecasts predict and that survival curves count."""

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Action, Kind, Resolution, Severity
from gpuvigil.schemas.summaries import Finding


def is_hard_fault(fault: Finding | Alert) -> bool:
    """A hardware fault that takes a GPU out of service: it is critical, or the GPU has to be replaced.

    A warning that asks for a reset, such as a pending row remap, is none, since the GPU works on until it is free.
    Nor is a driver that was upgraded without a reboot, a false alarm, or what happens during maintenance.
    """
    if isinstance(fault, Alert) and (fault.suppressed or fault.resolution == Resolution.FALSE_ALARM):
        return False
    return (
        fault.category == "hardware"
        and fault.kind != Kind.FAILURE_RISK
        and fault.evidence.get("status") != "api_mismatch"
        and (fault.severity is Severity.CRITICAL or fault.action == Action.REPLACE)
    )


def is_unfit_for(category: str, severity: Severity) -> bool:
    """Whether such a fault makes a node unfit for work."""
    return (
        severity is not Severity.INFO if category == "hardware" else (category, severity) == ("site", Severity.CRITICAL)
    )
