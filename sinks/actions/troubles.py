"""The alerts that are open, and since when each node has been quiet."""

from collections.abc import Collection

from gpuvigil.broker.subscriber import RepeatFilter
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Resolution, Severity
from gpuvigil.sinks.text import nodes_of

_BY_AN_OPERATOR = (Resolution.BY_HAND, Resolution.FALSE_ALARM)


class Troubles:
    """A node is in trouble while it has an alert that is critical or of a listed kind, suppressed or not."""

    def __init__(self, cluster: str, kinds: Collection[str]) -> None:
        self._cluster, self._kinds = cluster, kinds
        self._repeats = RepeatFilter()
        self.open: dict[str, Alert] = {}
        self._troubled_by: dict[str, set[str]] = {}
        self._quiet_since: dict[str, float] = {}

    def note(self, alert: Alert, written_at: float) -> None:
        if not self._repeats.is_new(alert):
            return
        earlier = self.open.pop(alert.id, None)
        if alert.state == "firing":
            self.open[alert.id] = alert
        before, now = self._nodes_troubled_by(earlier), self._nodes_troubled_by(self.open.get(alert.id))
        for node in now:
            self._troubled_by.setdefault(node, set()).add(alert.id)
        for node in before - now:
            self._troubled_by[node].discard(alert.id)
            self._quiet_since[node] = written_at
        if alert.resolution in _BY_AN_OPERATOR:
            # Also of an alert that had ended by itself: the operator need not wait out the quiet period.
            self._quiet_since |= dict.fromkeys(self._nodes_troubled_by(alert), 0.0)

    def quiet_since(self, node: str, unknown: float) -> float | None:
        """None while it is in trouble, and 0 if an operator has closed its last alert."""
        return None if self._troubled_by.get(node) else self._quiet_since.get(node, unknown)

    def _nodes_troubled_by(self, alert: Alert | None) -> set[str]:
        if not alert or alert.cluster != self._cluster:
            return set()
        return set(nodes_of(alert)) if alert.kind in self._kinds or alert.severity is Severity.CRITICAL else set()
