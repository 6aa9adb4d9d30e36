"""The part of the configuration that steers detection."""

from fnmatch import fnmatchcase
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator, model_validator

from gpuvigil.schemas.kinds import Action, Kind, Severity


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Selector(_Strict):
    """Matches what meets every condition that is given. Values are shell patterns."""

    nodes: list[str] = []
    models: list[str] = []
    labels: dict[str, str] = {}

    def selects(self, node: str, model: str | None, labels: dict[str, str]) -> bool:
        return (
            _matches(node, self.nodes)
            and _matches(model or "", self.models)
            and all(name in labels and fnmatchcase(labels[name], pattern) for name, pattern in self.labels.items())
        )


def _matches(text: str, patterns: list[str]) -> bool:
    return not patterns or any(fnmatchcase(text, pattern) for pattern in patterns)


class Rule(Selector):
    kinds: list[str] = []
    enabled: bool | None = None
    severity: Severity | None = None
    sensitivity: float | None = Field(None, ge=0.1, le=10)

    @field_validator("kinds")
    @classmethod
    def _known(cls, kinds: list[str]) -> list[str]:
        if unknown := set(kinds) - {*Kind, *(kind.category for kind in Kind)}:
            raise ValueError(f"{min(unknown)} is no kind or category; the kinds are {', '.join(Kind)}")
        return kinds

    def covers(self, kind: Kind) -> bool:
        return not self.kinds or kind in self.kinds or kind.category in self.kinds


class Maintenance(Selector):
    start: AwareDatetime
    end: AwareDatetime

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.end <= self.start:
            raise ValueError("its end must come after its start")
        return self


class XidOverride(_Strict):
    kind: Literal["xid", "app_fault", "ignore"] | None = None
    severity: Severity | None = None
    action: Action | None = None


class AnomalySettings(_Strict):
    alerts_per_100_gpu_days: float = Field(0.5, gt=0, le=1000)
    model: str = "HalfSpaceTrees"
    parameters: dict[str, bool | int | float | str] = {}


class DetectionSettings(BaseModel):
    rules: list[Rule] = []
    maintenance: list[Maintenance] = []
    boot_grace_s: float = Field(600, ge=0, le=86_400)
    silent_after_s: float = Field(120, ge=60, le=86_400)
    forget_after_s: float = Field(7 * 86_400, ge=600)
    xids: dict[int, XidOverride] = {}
    anomaly: AnomalySettings = AnomalySettings()
