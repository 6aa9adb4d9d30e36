"""The scores as Markdown."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.evaluation.contenders import ANOMALY_ALONE, GPUVIGIL, Outcome
from benchmarks.evaluation.scoring import Result, Score, score
from gpuvigil.models.core.diagnosis import duration
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind

THERMAL_CLOCK_AND_POWER = {Kind.COOLING_DEGRADED, Kind.OVERHEATING, Kind.SLOW_GPU, Kind.POWER_UNSTABLE}

LISTED = 4


def _recall(results: list[Result], *, with_delay: bool = True) -> str:
    delays = [result.delay_s for result in results if result.delay_s is not None]
    found = f"{len(delays)}/{len(results)}"
    if not with_delay:
        return f"{found} = {len(delays) / len(results):.2f}" if results else found
    return f"{found}, {duration(median(delays))}" if delays else found


def _precision(each: Score) -> str:
    calls = each.true_calls + len(each.false_calls)
    return f"{each.true_calls}/{calls} = {each.true_calls / calls:.2f}" if calls else "no alerts"


def _false_rate(each: Score, *, loud_only: bool) -> str:
    count = sum(call.loud or not loud_only for _, call in each.false_calls)
    return f"{1000 * count / each.gpu_days:,.{0 if count > each.gpu_days / 100 else 1}f}"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def report(part: str, outcomes: list[Outcome], contenders: Sequence[str]) -> Iterator[str]:
    scores = {name: score(outcomes, name) for name in contenders}
    alone, columns = scores.pop(ANOMALY_ALONE, None), list(scores.values())
    first = columns[0]
    yield f"### {part[0].upper()}{part[1:]}: {len(outcomes)} cases, {first.gpu_days:,.0f} healthy GPU-days\n"
    yield row("Found, and median delay", *scores)
    yield row(*["---"] * (len(scores) + 1))
    for name in sorted({str(result.label.row) for result in first.results}):
        yield row(name, *(_recall([result for result in each.results if result.label.row == name]) for each in columns))
    yield row("**Recall**", *(_recall(each.results, with_delay=False) for each in columns))
    yield row("**Precision**", *map(_precision, columns))
    yield row("**False per 1,000 GPU-days**", *(_false_rate(each, loud_only=False) for each in columns))
    yield row("**Of those, warning or above**", *(_false_rate(each, loud_only=True) for each in columns))
    yield ""
    if alone:
        relevant = [result for result in alone.results if result.label.kind in THERMAL_CLOCK_AND_POWER]
        false = len(alone.false_calls)
        yield f"`anomaly` alone finds {_recall(relevant, with_delay=False)} of the thermal, clock and power faults,"
        yield f"with {false} false alerts: {100 * false / alone.gpu_days:.2f} per 100 GPU-days.\n"
    if GPUVIGIL in scores:
        yield from _mistakes(scores[GPUVIGIL])


def _mistakes(own: Score) -> Iterator[str]:
    misses = Counter(f"{result.label.row} ({result.case})" for result in own.results if result.delay_s is None)
    for miss, count in misses.items():
        yield f"- Missed: {miss}{f', {count} times' * (count > 1)}"
    places = defaultdict(list)
    for case, call in own.false_calls:
        what = f"{call.what}, {'warning or above' if call.loud else 'info'}"
        places[what].append(f"{case}, {call.node}, {utc(call.time):%m-%d %H:%M}")
    for what, each in places.items():
        yield f"- False: {what} ({'; '.join(each) if len(each) <= LISTED else f'{len(each)} times'})"
    if misses or own.false_calls:
        yield ""
