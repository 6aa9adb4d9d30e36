"""A window's reports of training steps, as one for each process."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median_high, median_low

from gpuvigil.schemas.surroundings import Steps


def per_process(reports: Iterable[Steps]) -> list[Steps]:
    grouped: dict[tuple[object, ...], list[Steps]] = defaultdict(list)
    for report in reports:
        grouped[report.job, report.rank, *report.gpus].append(report)
    return [_joined(own) for own in grouped.values()]


def _joined(reports: list[Steps]) -> Steps:
    """Where there are two medians it takes the quicker, since a pause can only make a step slower."""
    joined: dict[str, float] = {"count": min(sum(report.count for report in reports), 2**31 - 1)}
    for names, middle in ((("step_s", "collective_s"), median_low), (("samples_per_s", "tokens_per_s"), median_high)):
        for name in names:
            if values := [value for report in reports if (value := getattr(report, name)) is not None]:
                joined[name] = middle(values)
    return reports[-1].model_copy(update=joined)
