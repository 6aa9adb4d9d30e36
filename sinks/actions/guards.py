"""The checks that can forbid an action. Each returns the reason for refusing, or None."""

import math
from collections.abc import Collection, Mapping

from gpuvigil.schemas.alerts import LATE, Alert
from gpuvigil.schemas.timeline import RESEND_S
from gpuvigil.sinks.actions.action_log import CAP_REACHED, MAY_BE_OVER
from gpuvigil.sinks.actions.scheduler import Nodes
from gpuvigil.sinks.actions.settings import ActionSettings

# Heartbeats come every 30 s, and tell of a time up to a minute ago.
HEARTBEAT_LAG_S = 120.0


def why_not_act(alert: Alert, cluster: str) -> str | None:
    if alert.cluster != cluster:
        return f"it is an alert of cluster {alert.cluster}, and actions are for {cluster}"
    if alert.recorded:
        return "the alert comes from a recording"
    return "the alert is suppressed" if alert.suppressed else None


def why_not_now(
    alert: Alert, written_at: float, judged_until: float | None, now: float, max_age_s: float
) -> str | None:
    """Says why an open alert's fault is not known to hold now. `judged_until` is the time of the workers' heartbeat."""
    if LATE in alert.evidence:
        return f"{MAY_BE_OVER}, since its node's backlog is still being judged"
    if now - alert.time.timestamp() <= max_age_s:
        return None
    if judged_until and now - judged_until > max(max_age_s, HEARTBEAT_LAG_S):
        return f"{MAY_BE_OVER}, since the workers have stopped or are over max_age_s behind"
    if now - written_at > RESEND_S + max_age_s:
        return f"{MAY_BE_OVER}, since the workers have stopped repeating its alert"
    return None


def why_not_hold(alert: Alert, settings: ActionSettings) -> str | None:
    if alert.kind not in settings.kinds:
        return f"{alert.kind} is not among the kinds"
    return None if alert.severity in settings.severities else f"{alert.severity} is not among the severities"


def why_not_hold_another(
    node: str, held: Collection[str], fleets: Mapping[str, Nodes], settings: ActionSettings
) -> str | None:
    """Applies the caps on nodes out of service.

    `max_share_out` counts nodes that are out for any reason. Unless it is zero, it always allows one node.
    """
    known = {scheduler: nodes for scheduler, nodes in fleets.items() if nodes.find(node)}
    if fleets and not known:
        return f"it is no node of {' or '.join(fleets)}"
    # A node that was thrown away never shows a repair, and must not use up the cap for good.
    held = [each for each in held if not fleets or any(nodes.find(each) for nodes in fleets.values())]
    if len(held) >= settings.max_nodes_out:
        return (
            f"{CAP_REACHED}: gpuvigil holds {len(held):,} of the nodes, and max_nodes_out is {settings.max_nodes_out}"
        )
    for scheduler, nodes in known.items():
        out = {name for name, is_out in nodes.is_out.items() if is_out} | set(filter(None, map(nodes.find, held)))
        allowed = max(math.floor(round(settings.max_share_out * len(nodes.is_out), 6)), settings.max_share_out > 0)
        if len(out) >= allowed and nodes.find(node) not in out:
            return (
                f"{CAP_REACHED}: {scheduler} has {len(out):,} of its {len(nodes.is_out):,} nodes out, "
                f"and max_share_out is {settings.max_share_out:g}"
            )
    return None
