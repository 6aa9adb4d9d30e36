"""The operator's settings, as answers to the engine's questions."""

from functools import lru_cache
from typing import NamedTuple

from gpuvigil.models.detectors.facts.xid_table import UNKNOWN, XIDS, Xid
from gpuvigil.models.online.river_model import check_model
from gpuvigil.models.settings import AnomalySettings, DetectionSettings, XidOverride
from gpuvigil.schemas.kinds import Kind, Severity
from gpuvigil.schemas.summaries import Finding, NodeReport


class Tuning(NamedTuple):
    enabled: bool = True
    severity: Severity | None = None
    sensitivity: float = 1.0


_DEFAULT = Tuning()


class Policy:
    def __init__(self, settings: DetectionSettings | None = None) -> None:
        self._settings = settings = settings or DetectionSettings()
        self.anomaly = settings.anomaly
        self.silent_after_s, self.forget_after_s = settings.silent_after_s, settings.forget_after_s
        self.xids = XIDS | {code: _overridden(XIDS.get(code, UNKNOWN), each) for code, each in settings.xids.items()}
        self.has_rules = bool(settings.rules)
        self._look_up = lru_cache(maxsize=1 << 18)(self._apply_rules)
        if self.anomaly != AnomalySettings():
            check_model(self.anomaly)

    def tuning(self, kind: Kind, node: str, model: str | None, labels: dict[str, str] | None) -> Tuning:
        return self._look_up(kind, node, model, tuple((labels or {}).items())) if self.has_rules else _DEFAULT

    def tuning_of(self, finding: Finding, report: NodeReport) -> Tuning:
        return self.tuning(finding.kind, report.node, _model_of(finding, report), report.labels)

    def suppresses(self, finding: Finding, report: NodeReport) -> bool:
        if report.booted_at and 0 <= (report.time - report.booted_at).total_seconds() < self._settings.boot_grace_s:
            return True
        return any(
            window.start <= report.time < window.end
            and window.selects(report.node, _model_of(finding, report), report.labels or {})
            for window in self._settings.maintenance
        )

    def _apply_rules(self, kind: Kind, node: str, model: str | None, labels: tuple[tuple[str, str], ...]) -> Tuning:
        """Later rules win, setting by setting."""
        tuning = _DEFAULT
        for rule in self._settings.rules:
            if rule.covers(kind) and rule.selects(node, model, dict(labels)):
                tuning = tuning._replace(**rule.model_dump(include=set(Tuning._fields), exclude_none=True))
        return tuning


def _model_of(finding: Finding, report: NodeReport) -> str | None:
    """For a finding on the whole node, its first GPU's."""
    return next((gpu.model for gpu in report.gpus if finding.subject.gpu in (gpu.index, None)), None)


def _overridden(xid: Xid, override: XidOverride) -> Xid:
    if override.kind == "ignore":
        return xid._replace(kind=None)
    kind = Kind(override.kind) if override.kind else xid.kind or Kind.XID
    return xid._replace(kind=kind, **override.model_dump(exclude={"kind"}, exclude_none=True))
