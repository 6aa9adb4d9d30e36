"""Did real failures give any sign? On the GWDG recordings, the only ones at hand with both telemetry and failures.

Each is too short to learn from, so the forecasts come from the predictor's first weights.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.evaluation import real
from benchmarks.evaluation.cases import Label
from benchmarks.evaluation.report import row
from gpuvigil.models.engine import Engine
from gpuvigil.models.forecast.reasons import percent
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording
from gpuvigil.schemas.units import HOUR_S


def _signs(records: list[Telemetry], failure: Label) -> tuple[str, ...]:
    """As of an hour before."""
    engine, before = Engine(), (each for each in records if each.time.timestamp() <= failure.start - HOUR_S)
    alerts = [each for each in engine.process(as_recording(before, "signs")) if each.category == "hardware"]
    kinds = {each.kind for each in alerts if any(subject.gpu in failure.gpus for subject in each.subjects)}
    likeliest = next(each for each in engine.forecasts if each.subject.gpu in failure.gpus)
    return str(len(failure.gpus)), ", ".join(sorted(kinds)) or "none", percent(likeliest.probability)


def report(traces: Path) -> Iterator[str]:
    yield "### Real, GWDG: GPUs that fell off the bus\n"
    yield row("Recording", "GPUs lost", "Earlier hardware alerts", "Highest forecast an hour before")
    yield row(*["---"] * 4)
    for name in real.FAULTS:
        records, labels = real.load(traces, name)
        yield from (row(name, *_signs(records, each)) for each in labels if each.kind == Kind.GPU_LOST)
    yield ""
