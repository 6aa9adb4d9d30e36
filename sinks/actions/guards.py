"""The checks that can forbid an action. Each returns the reason for refusing, or None."""

import math
from collections.abc import Collection, Mapping

from gpuvigil.schemas.alerts import Alert
from gpuvigil.sinks.actions.action_log import CAP_REACHED
from gpuvigil.sinks.actions.scheduler import Nodes
from gpuvigil.sinks.actions.settings import ActionSettings


def why_not_act(alert: Alert, settings: ActionSettings, cluster: str, now: float) -> str | None:
    if alert.cluster != cluster:
        return f"it is an alert of cluster {alert.cluster}, and actions are for {cluster}"
    if alert.suppressed:
        return "the alert is suppressed"
    if (age_s := now - alert.time.timestamp()) > settings.max_age_s:
        return f"the alert is {age_s / 60:,.0f} min old, which is over max_age_s"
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
