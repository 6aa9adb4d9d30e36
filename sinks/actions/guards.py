"""When nothing may be done. Each guard gives its reason, or None."""

import math
from collections.abc import Collection, Mapping

from gpuvigil.schemas.alerts import Alert
from gpuvigil.sinks.actions.ledger import AT_THE_CAP
from gpuvigil.sinks.actions.scheduler import Nodes
from gpuvigil.sinks.actions.settings import ActionSettings


def against_any_action(alert: Alert, settings: ActionSettings, cluster: str, now: float) -> str | None:
    if alert.cluster != cluster:
        return f"it is an alert of cluster {alert.cluster}, and actions are for {cluster}"
    if alert.suppressed:
        return "the alert is suppressed"
    if (age_s := now - alert.time.timestamp()) > settings.max_age_s:
        return f"the alert is {age_s / 60:,.0f} min old, which is over max_age_s"
    return None


def against_holding(alert: Alert, settings: ActionSettings) -> str | None:
    if alert.kind not in settings.kinds:
        return f"{alert.kind} is not among the kinds"
    return None if alert.severity in settings.severities else f"{alert.severity} is not among the severities"


def against_one_more(
    node: str, held: Collection[str], fleets: Mapping[str, Nodes], settings: ActionSettings
) -> str | None:
    """The share counts the nodes that are out for any reason. A fleet that is whole can always spare one."""
    known = {scheduler: nodes for scheduler, nodes in fleets.items() if nodes.find(node)}
    if fleets and not known:
        return f"it is no node of {' or '.join(fleets)}"
    if len(held) >= settings.max_nodes_out:
        return f"{AT_THE_CAP}: gpuvigil holds {len(held):,} of the nodes, and max_nodes_out is {settings.max_nodes_out}"
    for scheduler, nodes in known.items():
        out = {name for name, is_out in nodes.is_out.items() if is_out} | set(filter(None, map(nodes.find, held)))
        allowed = max(math.floor(round(settings.max_share_out * len(nodes.is_out), 6)), settings.max_share_out > 0)
        if len(out) >= allowed and nodes.find(node) not in out:
            return (
                f"{AT_THE_CAP}: {scheduler} has {len(out):,} of its {len(nodes.is_out):,} nodes out, "
                f"and max_share_out is {settings.max_share_out:g}"
            )
    return None
