"""Hardware that differs from the site's `[[expect]]`. It needs no past, so it sees a node that boots without a GPU."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpuvigil.models.core.diagnosis import Diagnosis, Findings
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.models.core.samples import BUSY_PCT
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FactDetector
from gpuvigil.models.policy import Policy
from gpuvigil.models.settings import Expectation
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import is_plausible
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.surroundings import Port
from gpuvigil.schemas.telemetry import Telemetry

RESOLVE_AFTER_S = 60.0
CHECK_EVERY_S = 5.0

_LINKS = {
    "pcie_width": ("pcie_link_width", "PCIe lanes"),
    "pcie_generation": ("pcie_link_generation", "as its PCIe generation"),
    "nvlinks": ("nvlink_links_up", "NVLinks up"),
}


class Comparison(NamedTuple):
    setting: str
    gpu: int | None
    is_met: bool | None  # None if the source does not say
    text: str


@state
class UnexpectedHardware(FactDetector):
    differences: dict[str, tuple[int | None, str, float]] = stored("differences", factory=dict)  # GPU, text and time
    finding: Finding | None = stored("finding", default=None)
    ports: list[Port] | None = stored("ports", default=None)
    checked_at: float = stored("checked_at", default=0.0)

    def observe(self, sample: Sample, earlier: Findings, policy: Policy) -> Findings:
        if not (policy.config.expect or self.finding):
            return {}
        self.ports = self.ports if sample.record.ports is None else sample.record.ports
        if sample.has_readings and sample.record.gpus and sample.time - self.checked_at >= CHECK_EVERY_S:
            self.checked_at = sample.time
            self._check(sample, policy, has_lost_a_gpu=any(kind == Kind.GPU_LOST for kind, _ in earlier))
        return {(Kind.UNEXPECTED_HARDWARE, WHOLE_NODE): self.finding} if self.finding else {}

    def _check(self, sample: Sample, policy: Policy, *, has_lost_a_gpu: bool) -> None:
        before, differences = self.differences, {}
        for comparison in compare(expectation_of(sample.record, policy), sample.record, self.ports):
            key = f"{comparison.setting}/{comparison.gpu}"
            # A GPU that was seen to go has its own alert.
            is_told = comparison.setting == "gpus" and (has_lost_a_gpu or not sample.all_answer)
            if comparison.is_met is False and not is_told:
                differences[key] = comparison.gpu, comparison.text, sample.time
            elif key in before and (comparison.is_met is None or sample.time - before[key][2] < RESOLVE_AFTER_S):
                differences[key] = before[key]
        self.differences = differences
        if differences.keys() != before.keys():
            self.finding = self._diagnose(sample) if differences else None

    def _diagnose(self, sample: Sample) -> Finding:
        texts = [text for _, text, _ in self.differences.values()]
        severity = Severity.CRITICAL if "gpus/None" in self.differences else Severity.WARNING
        text = f"is not as expected: {texts[0]}" + f", and {len(texts) - 1} more" * (len(texts) > 1)
        diagnosis = Diagnosis(severity, Action.INSPECT, text, {"differences": texts})
        since = self.finding.since.timestamp() if self.finding else sample.time
        return diagnosis.as_finding(Kind.UNEXPECTED_HARDWARE, sample.record.node, None, since)


def expectation_of(record: Telemetry, policy: Policy) -> Expectation:
    return policy.expectation(record.cluster, record.node, tuple((record.labels or {}).items()))


def compare(expected: Expectation, record: Telemetry, ports: Sequence[Port] | None) -> Iterator[Comparison]:
    """Counts, rates and generations are the least that will do."""
    if count := expected.gpus:
        yield Comparison("gpus", None, len(record.gpus) >= count, f"it has {len(record.gpus)} GPUs, not {count}")
    if expected.driver:
        yield _by_pattern("driver", None, record.driver_version, expected.driver)
    if expected.ports or expected.port_rate_gbps:
        yield _compare_ports(expected.ports or 1, expected.port_rate_gbps or 0, ports)
    for place, gpu in enumerate(record.gpus):
        for setting in ("model", "vbios"):
            if pattern := getattr(expected, setting):
                yield _by_pattern(setting, gpu.index, getattr(gpu, setting), pattern)
        if expected.ecc is not None:
            is_met = None if gpu.ecc is None else gpu.ecc == expected.ecc
            yield Comparison("ecc", gpu.index, is_met, f"GPU {gpu.index} has ECC {'on' if gpu.ecc else 'off'}")
        for setting, (metric, words) in _LINKS.items():
            if least := getattr(expected, setting):
                found = _reading(record, metric, place)
                is_met = None if found is None else found >= least
                # An idle GPU slows its link to save power.
                if setting == "pcie_generation" and not is_met and not _is_busy(record, place):
                    is_met = None
                yield Comparison(
                    setting, gpu.index, is_met, f"GPU {gpu.index} has {found or 0:.0f} {words}, not {least}"
                )


def _by_pattern(setting: str, gpu: int | None, found: str | None, pattern: str) -> Comparison:
    whose = "its" if gpu is None else f"GPU {gpu}'s"
    is_met = fnmatchcase(found, pattern) if found else None
    return Comparison(setting, gpu, is_met, f"{whose} {setting.replace('vbios', 'VBIOS')} is {found}, not {pattern}")


def _compare_ports(count: int, rate_gbps: float, ports: Sequence[Port] | None) -> Comparison:
    good = sum(port.up and (port.rate_gbps or 0) >= rate_gbps for port in ports or ())
    at_rate = f" at {rate_gbps:g} Gb/s" * bool(rate_gbps)
    return Comparison(
        "ports", None, None if ports is None else good >= count, f"it has {good} ports up{at_rate}, not {count}"
    )


def _reading(record: Telemetry, metric: str, place: int) -> float | None:
    value = record.metrics[metric][place] if metric in record.metrics else None
    return value if value is not None and is_plausible(metric, value) else None


def _is_busy(record: Telemetry, place: int) -> bool:
    return (_reading(record, "utilization_pct", place) or 0) >= BUSY_PCT
