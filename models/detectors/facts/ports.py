"""InfiniBand and RoCE ports that drop, flap, slow down or have symbol errors. One that was never up is ignored."""

import math

from gpuvigil.models.core.diagnosis import Diagnosis, Findings, duration
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FactDetector
from gpuvigil.models.detectors.node.link_degraded import LinkDegradedSettings
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.surroundings import Port
from gpuvigil.schemas.telemetry import MAX_PORTS, Resolve
from gpuvigil.schemas.units import HOUR_S

STABLE_S = 1800.0


@state
class PortHistory:
    last: Port = stored("last")
    time: float = stored("time")
    up_at: float | None = stored("up_at", default=None)
    best_gbps: float = stored("best_gbps", default=0.0)
    full_rate_at: float = stored("full_rate_at", default=0.0)
    flaps: float = stored("flaps", default=0.0)  # this count and the next decay within an hour
    symbol_errors: float = stored("symbol_errors", default=0.0)

    def repeats_flawless(self, port: Port, time: float) -> bool:
        """Takes a report that is the same as the last, if the port is up at its full rate with no errors."""
        if port is not self.last or self.flaps or self.symbol_errors or self.full_rate_at != self.time or not port.up:
            return False
        self.time = self.up_at = self.full_rate_at = time
        return True

    def observe(self, port: Port, time: float) -> None:
        fade = math.exp(-(time - self.time) / HOUR_S)
        downed = _growth(self.last.link_downed_total, port.link_downed_total)
        self.flaps = fade * self.flaps + max(downed, self.last.up and not port.up)
        self.symbol_errors = fade * self.symbol_errors + _growth(
            self.last.symbol_errors_total, port.symbol_errors_total
        )
        # Time in which the node was off is not time in which the port was down.
        if port.up or (self.up_at and time - self.time > HOUR_S / 4):
            self.up_at = time
        if not (port.up and port.rate_gbps) or port.rate_gbps >= self.best_gbps:
            self.best_gbps, self.full_rate_at = max(self.best_gbps, port.up * (port.rate_gbps or 0)), time
        self.last, self.time = port, time

    def trouble(self, settings: LinkDegradedSettings) -> str | None:
        if self.up_at and self.time - self.up_at >= settings.port_down_s:
            return f"has been down for {duration(self.time - self.up_at)}"
        if self.flaps >= settings.flaps_per_hour - 0.5:
            return f"went down {self.flaps:.0f} times in the last hour"
        if self.time - self.full_rate_at >= settings.port_down_s:
            return f"runs at {self.last.rate_gbps:.0f} Gb/s, down from {self.best_gbps:.0f}"
        if self.symbol_errors > settings.symbol_errors_per_hour:
            return f"had about {self.symbol_errors:,.0f} symbol errors in the last hour"
        return None


def _growth(before: int | None, now: int | None) -> int:
    return 0 if before is None or now is None else max(now - before, 0)


@state
class Ports(FactDetector):
    histories: dict[str, PortHistory] = stored("histories", factory=dict)
    finding: Finding | None = stored("finding", default=None)
    troubled_at: float = stored("troubled_at", default=0.0)

    def observe(self, sample: Sample, earlier: Findings, policy: Policy) -> Findings:
        if sample.has_readings and (ports := sample.record.ports):
            self._observe_ports(ports, sample, policy)
        return {(Kind.LINK_DEGRADED, WHOLE_NODE): self.finding} if self.finding else {}

    def dismiss(self, command: Resolve, key: str) -> None:
        if command.alert.kind == Kind.LINK_DEGRADED and key == WHOLE_NODE and command.relearn:
            self.histories, self.finding = {}, None

    def _observe_ports(self, ports: list[Port], sample: Sample, policy: Policy) -> None:
        troubles = {}
        for port in ports:
            history = self.histories.get(port.name)
            if history and history.repeats_flawless(port, sample.time):
                continue
            if not history and len(self.histories) < MAX_PORTS:
                history = self.histories[port.name] = PortHistory(port, sample.time)
            if history:
                history.observe(port, sample.time)
                if trouble := history.trouble(policy.settings(LinkDegradedSettings, sample.record, None)):
                    troubles[port.name] = trouble
        if troubles:
            self.troubled_at = sample.time
            self.finding = self.finding or _diagnose(troubles, self.histories).as_fact(
                Kind.LINK_DEGRADED, sample, WHOLE_NODE, sample.time
            )
        elif sample.time - self.troubled_at >= STABLE_S:
            self.finding = None


def _diagnose(troubles: dict[str, str], histories: dict[str, PortHistory]) -> Diagnosis:
    name, trouble = next(iter(troubles.items()))
    first = histories[name].last
    text = f"has a bad {'RoCE' if first.link_layer == 'Ethernet' else 'InfiniBand'} port: {name} {trouble}"
    return Diagnosis(Severity.WARNING, Action.INSPECT, text, {"ports": list(troubles)})
