"""Keeps the list of faults that a node is held for. An alert that goes away clears none: that takes evidence."""

from functools import partial

from gpuvigil.schemas.actions import CLEAR, KEEP
from gpuvigil.schemas.alerts import NODES_GONE, UNREPAIRED, Alert, place_of
from gpuvigil.schemas.faults import covers_repair, makes_unfit, shows_repair
from gpuvigil.schemas.kinds import Resolution
from gpuvigil.sinks.actions.action_log import PASSED, ActionLog, AlertRevision, Fault, Hold
from gpuvigil.sinks.actions.known_alerts import KnownAlerts, stands
from gpuvigil.sinks.text import nodes_of


def review_faults(node: str, hold: Hold, alerts: KnownAlerts, action_log: ActionLog) -> bool:
    """Records a held node's new faults, and the evidence for those that are over. Returns whether there were any."""
    before = dict(hold.faults)
    for alert in alerts.on(node):
        # It may also have come and gone while `notify` was away.
        is_unseen = alert.id not in hold.cleared and alert.time.timestamp() > hold.since and not _is_over(alert, node)
        if (is_unseen or _stands_on(alert, node)) and alerts.can_block(alert) and makes_unfit(alert):
            _keep(node, hold, alert, action_log)
    for fault in list(hold.faults.values()):
        _review(node, hold, fault, alerts, action_log)
    return before.keys() != hold.faults.keys()


def _review(node: str, hold: Hold, fault: Fault, alerts: KnownAlerts, action_log: ActionLog) -> None:
    alert = alerts.latest.get(fault.cause.alert_id)
    write = partial(action_log.write, CLEAR, cause=AlertRevision.of(alert) if alert else fault.cause, node=node)
    if alert and alert.state == "firing" and node in nodes_of(alert):
        return
    if alert and _is_over(alert, node):
        is_named = node in nodes_of(alert)
        write(
            "done", reason=f"its alert ended as {alert.resolution}" if is_named else "it has left its alert, recovered"
        )
    elif alert and (heir := _heir_of(alert, node, hold, alerts)):
        _keep(node, hold, heir, action_log)
        write("done", reason=f"the fault goes on as alert {heir.id}")
    elif not (alert and _stands_on(alert, node)) and action_log.passed_at.get(node, 0) > fault.added_at:
        write("done", reason=PASSED)
    elif (doubt := _doubt(alert, node)) != fault.doubt:
        write("refused", reason=doubt)


def _keep(node: str, hold: Hold, alert: Alert, action_log: ActionLog) -> None:
    if alert.id not in hold.faults:
        action_log.write(KEEP, "done", AlertRevision.of(alert), f"{alert.kind}: {alert.summary}", node=node)


def _stands_on(alert: Alert, node: str) -> bool:
    return stands(alert) and node in nodes_of(alert)


def _is_over(alert: Alert, node: str) -> bool:
    nodes, gone, count = nodes_of(alert), alert.evidence.get(NODES_GONE), alert.evidence.get("nodes")
    if isinstance(gone, list) and node in gone:
        return False
    # An alert on very many nodes does not list them all.
    is_listed_whole = not isinstance(count, int) or count <= len(nodes)
    return shows_repair(alert) or (node not in nodes and is_listed_whole)


def _heir_of(alert: Alert, node: str, hold: Hold, alerts: KnownAlerts) -> Alert | None:
    """The alert that names this one's cause, that it was merged into, or that has found its fault again."""
    if alert.merged_into or UNREPAIRED in alert.evidence:
        return alerts.latest.get(alert.merged_into or "")
    places = {place_of(subject) for subject in alert.subjects if subject.node == node}
    for other in alerts.on(node):
        is_later = other.state == "firing" or (other.time >= alert.time and other.id not in hold.cleared)
        shared = places.intersection(map(place_of, other.subjects))
        is_its_cause = alert.resolution == Resolution.SUPERSEDED and makes_unfit(other) and other.kind != alert.kind
        is_the_same = other.kind == alert.kind and covers_repair(other, alert) and shared == places
        if other is not alert and is_later and shared and (is_its_cause or is_the_same):
            return other
    return None


def _doubt(alert: Alert | None, node: str) -> str:
    remedy = f"The node stays out until a repair is seen, or it passes `gpuvigil verify {node}`"
    if not alert:
        return f"its alert is no longer on the topic, which shows no repair. {remedy}"
    ending = f"its alert ended as {alert.resolution}" if node in nodes_of(alert) else "it has left its alert"
    return f"{ending}, which shows no repair. {remedy}"
