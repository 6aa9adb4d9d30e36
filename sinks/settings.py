"""The receivers, and which alerts each of them gets."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FilePath, SecretStr, field_validator, model_validator

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import CATEGORIES, Severity
from gpuvigil.sinks.actions.settings import ActionSettings

ReceiverType = Literal["alertmanager", "slack", "pagerduty", "webhook", "dead_man"]


class Route(BaseModel):
    """Takes the alerts that meet every condition that is given. Names are shell patterns."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    severities: list[Severity] = []
    categories: list[str] = []
    kinds: list[str] = []
    clusters: list[str] = []
    nodes: list[str] = []
    users: list[str] = []
    jobs: list[str] = []
    labels: dict[str, str] = {}

    @field_validator("categories")
    @classmethod
    def _known(cls, categories: list[str]) -> list[str]:
        if unknown := set(categories).difference(CATEGORIES):
            raise ValueError(f"{min(unknown)} is no category; they are {', '.join(CATEGORIES)}")
        return categories

    def takes(self, alert: Alert) -> bool:
        conditions: list[tuple[Iterable[str], list[str]]] = [
            ([alert.severity], [*self.severities]),
            ([alert.category], self.categories),
            ([alert.kind], self.kinds),
            ([alert.cluster], self.clusters),
            ((subject.node for subject in alert.subjects), self.nodes),
            (alert.users, self.users),
            (alert.jobs, self.jobs),
            *((alert.labels.get(name, ()), [pattern]) for name, pattern in self.labels.items()),
        ]
        return all(
            any(fnmatchcase(value, pattern) for value in values for pattern in patterns)
            for values, patterns in conditions
            if patterns
        )


class ReceiverSettings(Route):
    name: str = Field(pattern=r"^[A-Za-z0-9._-]{1,64}$")
    type: ReceiverType
    url: SecretStr | None = None
    url_file: FilePath | None = None
    urls: list[SecretStr] = Field([], max_length=32)
    secret: SecretStr | None = None
    secret_file: FilePath | None = None
    ca_file: FilePath | None = None
    resend_s: float = Field(30, ge=1, le=600)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "pagerduty" and not (self.secret or self.secret_file):
            raise ValueError(f"{self.name} needs its routing key in secret or secret_file")
        if self.urls and (self.type != "alertmanager" or self.url or self.url_file):
            raise ValueError(f"{self.name} has urls, which is for the peers of an Alertmanager, in place of url")
        if self.type != "pagerduty" and not (self.url or self.url_file or self.urls):
            raise ValueError(f"{self.name} needs url or url_file")
        return self

    def peers(self) -> list[Self]:
        """Each of `urls` is a receiver of its own, so that one which is down holds back no other."""
        own = (
            {"name": numbered_name(self.name, number), "url": url, "urls": []}
            for number, url in enumerate(self.urls, 1)
        )
        return [self.model_copy(update=each) for each in own] or [self]


def numbered_name(name: str, number: int) -> str:
    return name if number == 1 else f"{name}-{number}"


class NotifySettings(BaseModel):
    receivers: list[ReceiverSettings] = []
    webhook_secret: SecretStr | None = None
    actions: ActionSettings | None = None

    @field_validator("receivers")
    @classmethod
    def _named_apart(cls, receivers: list[ReceiverSettings]) -> list[ReceiverSettings]:
        peers = [peer for receiver in receivers for peer in receiver.peers()]
        if len({receiver.name for receiver in peers}) < len(peers):
            raise ValueError("two receivers have the same name")
        return peers
