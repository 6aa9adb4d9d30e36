"""The open alerts, how those of held nodes have ended, and how long each node has been quiet."""

from collections import defaultdict
from collections.abc import Collection

from gpuvigil.broker.subscriber import RepeatFilter
from gpuvigil.schemas.alerts import UNREPAIRED, Alert
from gpuvigil.schemas.kinds import Resolution, Severity
from gpuvigil.sinks.text import nodes_of

_BY_AN_OPERATOR = (Resolution.BY_HAND, Resolution.FALSE_ALARM)


class KnownAlerts:
    """An alert blocks the release of its nodes if it is critical or of a listed kind, even while it is suppressed.

    It does so while it is open, and after that for as long as it says that its fault awaits a repair.
    """

    def __init__(self, cluster: str, kinds: Collection[str], topic_id: str | None) -> None:
        self._cluster, self._kinds, self.topic_id = cluster, kinds, topic_id
        self._repeats = RepeatFilter()
        self.latest: dict[str, Alert] = {}
        self.open: dict[str, Alert] = {}
        self.written_at: dict[str, float] = {}  # by id, when the workers last sent it
        self.faulty_since: dict[str, float] = {}  # by node, the onset of its latest blocking alert
        self._ever_on: dict[str, set[str]] = defaultdict(set)  # by node, the ids of the live alerts that have named it
        self._quiet_since: dict[str, float] = {}

    def update(self, alert: Alert, written_at: float) -> None:
        if not self._repeats.is_new(alert):
            if alert.id in self.latest:
                self.written_at[alert.id] = written_at
            return
        before = self._nodes_blocked_by(self.latest.get(alert.id))
        self.latest[alert.id], self.written_at[alert.id] = alert, written_at
        self.open.pop(alert.id, None)
        if alert.state == "firing":
            self.open[alert.id] = alert
        for node in nodes_of(alert) if self.is_live(alert) else ():
            self._ever_on[node].add(alert.id)
        now = self._nodes_blocked_by(alert)
        for node in now:
            self.faulty_since[node] = max(self.faulty_since.get(node, 0), alert.started_at.timestamp())
        self._quiet_since |= dict.fromkeys(before - now, written_at)
        if alert.resolution in _BY_AN_OPERATOR and self.can_block(alert):
            # This also applies to an alert that had already resolved, so that an operator can skip the quiet period.
            self._quiet_since |= dict.fromkeys(nodes_of(alert), 0.0)

    def on(self, node: str) -> list[Alert]:
        """The live alerts that name the node, or once did."""
        return [self.latest[each] for each in sorted(self._ever_on.get(node, ()))]

    def quiet_since(self, node: str, default: float) -> float | None:
        """When the node's last blocking alert ended. None while there is one, and 0 if an operator closed it."""
        is_blocked = any(node in self._nodes_blocked_by(alert) for alert in self.on(node))
        return None if is_blocked else self._quiet_since.get(node, default)

    def is_live(self, alert: Alert) -> bool:
        return alert.cluster == self._cluster and not alert.recorded

    def can_block(self, alert: Alert) -> bool:
        return self.is_live(alert) and (alert.kind in self._kinds or alert.severity is Severity.CRITICAL)

    def forget_ended(self, except_on: Collection[str]) -> None:
        kept = {alert.id for node in except_on for alert in self.on(node)}
        if ended := {alert.id for alert in self.latest.values() if not stands(alert)} - kept:
            for alert_id in ended:
                del self.latest[alert_id], self.written_at[alert_id]
            left = {node: ids - ended for node, ids in self._ever_on.items()}
            self._ever_on = defaultdict(set, {node: ids for node, ids in left.items() if ids})

    def _nodes_blocked_by(self, alert: Alert | None) -> set[str]:
        return set(nodes_of(alert)) if alert and stands(alert) and self.can_block(alert) else set()


def stands(alert: Alert) -> bool:
    return alert.state == "firing" or UNREPAIRED in alert.evidence
