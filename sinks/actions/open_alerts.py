"""Tracks the open alerts, and how long each node has been without one that blocks its release."""

from collections.abc import Collection

from gpuvigil.broker.subscriber import RepeatFilter
from gpuvigil.schemas.alerts import UNREPAIRED, Alert
from gpuvigil.schemas.kinds import Resolution, Severity
from gpuvigil.sinks.text import nodes_of

_BY_AN_OPERATOR = (Resolution.BY_HAND, Resolution.FALSE_ALARM)


class OpenAlerts:
    """An alert blocks the release of its nodes if it is critical or of a listed kind, even while it is suppressed.

    So does one that was closed by hand while its fault still held.
    """

    def __init__(self, cluster: str, kinds: Collection[str]) -> None:
        self._cluster, self._kinds = cluster, kinds
        self._repeats = RepeatFilter()
        self.open: dict[str, Alert] = {}
        self._blocking: dict[str, set[str]] = {}
        self._quiet_since: dict[str, float] = {}
        self._unrepaired: dict[str, Alert] = {}
        self.faulty_since: dict[str, float] = {}  # by node, the onset of its latest blocking alert

    def update(self, alert: Alert, written_at: float) -> None:
        if not self._repeats.is_new(alert):
            return
        earlier = self.open.pop(alert.id, None) or self._unrepaired.pop(alert.id, None)
        blocks = alert.state == "firing" or UNREPAIRED in alert.evidence
        if blocks:
            (self.open if alert.state == "firing" else self._unrepaired)[alert.id] = alert
        before, now = self._nodes_blocked_by(earlier), self._nodes_blocked_by(alert if blocks else None)
        for node in now:
            self.faulty_since[node] = max(self.faulty_since.get(node, 0), alert.started_at.timestamp())
            self._blocking.setdefault(node, set()).add(alert.id)
        for node in before - now:
            self._blocking[node].discard(alert.id)
            self._quiet_since[node] = written_at
        if alert.resolution in _BY_AN_OPERATOR:
            # This also applies to an alert that had already resolved, so that an operator can skip the quiet period.
            self._quiet_since |= dict.fromkeys(self._nodes_blocked_by(alert), 0.0)

    def quiet_since(self, node: str, default: float) -> float | None:
        """When the node's last blocking alert ended. None while one is open, and 0 if an operator closed it."""
        return None if self._blocking.get(node) else self._quiet_since.get(node, default)

    def _nodes_blocked_by(self, alert: Alert | None) -> set[str]:
        if not alert or alert.cluster != self._cluster:
            return set()
        return set(nodes_of(alert)) if alert.kind in self._kinds or alert.severity is Severity.CRITICAL else set()
