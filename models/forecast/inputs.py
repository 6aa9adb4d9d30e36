"""What the failure predictor knows of a GPU, and how each input is put in words.

Each input is cut into steps, and each step that a GPU has reached adds a weight of its own to its log odds. So
the model learns the shape of an effect, and one wild reading counts no more than the highest step.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuvigil.models.core.arrays import Floats
from gpuvigil.models.core.diagnosis import duration
from gpuvigil.models.forecast.hazard import FITTED
from gpuvigil.models.forecast.past import REMEMBERED_S, FaultTable, Rows
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.units import DAY_S, HOUR_S

MAX_LABELS = 8
# A label with more values than this, such as a ticket's number, names no group that could be learned from.
MAX_VALUES = 2000
MONTH_S = 30 * DAY_S
# The last hour's errors over those of the last four. Below this range they have levelled off, and above it is a burst.
STEADY_RISE = 1.1, 1.7
# The share by which a GPU heats up more than it did over the last day, from which that counts as rising.
WARMING = 0.04

Values = dict[str, Floats]  # by input, with NaN where it does not apply


class Input(NamedTuple):
    """With descending steps, smaller values reach further. Inputs with the same wording give one reason."""

    steps: tuple[float, ...]
    words: Callable[[Mapping[str, float]], str]
    first_weight: float = 0.0  # of each step, before anything is learned


def _hours(*steps: float) -> tuple[float, ...]:
    return tuple(step * HOUR_S for step in steps)


def _count(number: float, noun: str) -> str:
    return f"{number:.0f} {noun}{'s' * (number != 1)}"


def fault_words(of: Mapping[str, float]) -> str:
    if of["faulty_s"] >= 0:
        latest = "it has a hard fault now" + f", and has had it for {duration(of['faulty_s'])}" * (of["faulty_s"] > 60)
    elif of["sound_s"] >= 0:
        latest = f"its last hard fault ended {duration(of['sound_s'])} ago"
    else:
        return "it has had no hard fault"
    return latest + f" ({of['faults_in_month']:.0f} in 30 days)" * (of["faults_in_month"] > 1)


def _error_words(of: Mapping[str, float]) -> str:
    times = f", {of['error_growth']:.1f} times its average of the last day" * (of["error_growth"] >= 1.3)
    return f"it corrects about {of['errors_per_hour']:,.0f} memory errors an hour{times}"


def _heat_words(of: Mapping[str, float]) -> str:
    rising = ", and rising" * (of["warming_pct"] >= 100 * WARMING)
    return f"it heats up {of['heat_pct']:.0f} % more than it used to, beside the others of its node{rising}"


def _residual_words(of: Mapping[str, float]) -> str:
    return f"it heats up {of['residual_pct']:.0f} % more than its load explains"


def _remap_words(of: Mapping[str, float]) -> str:
    lately = f", the last {duration(of['remapped_s'])} ago" if of["remapped_s"] >= 0 else ""
    return f"it has remapped {_count(of['remapped_rows'], 'row')} after uncorrectable errors{lately}"


def _lesser_fault(kind: Kind) -> Input:
    def words(of: Mapping[str, float]) -> str:
        return f"it had {kind} until {duration(of[kind])} ago" if of[kind] > HOUR_S else f"it has {kind}"

    return Input(_hours(72, 12), words, 0.5)


LESSER_KINDS = (
    Kind.XID,
    Kind.MEMORY_ERRORS,
    Kind.OVERHEATING,
    Kind.COOLING_DEGRADED,
    Kind.SLOW_GPU,
    Kind.POWER_UNSTABLE,
    Kind.FAN_UNSTABLE,
    Kind.LINK_DEGRADED,
)
AGE = "age_s"

# The hazard already counts past hard faults, so their steps begin at 0 and learn where it is wrong. The other first
# weights are judgement, since no public record has both failures and telemetry in number.
INPUTS: dict[str, Input] = {
    "faulty_s": Input(_hours(0, 24, 72, 240), fault_words),
    "sound_s": Input(_hours(720, 240, 72, 24, 6), fault_words),
    "faults_in_month": Input((2, 3, 5), fault_words),
    "neighbours": Input((1, 3), lambda of: f"{_count(of['neighbours'], 'other GPU')} of its node failed this week"),
    "errors_per_hour": Input((10, 30, 100, 300, 1000), _error_words, 0.3),
    "error_surge": Input((0.8, *STEADY_RISE), _error_words),
    "rising_errors_per_hour": Input((40, 70, 100, 150, 220, 330, 500, 1000), _error_words, 0.4),
    "error_growth": Input((1.3, 1.7, 2.2, 3.3), _error_words),
    "remapped_rows": Input((1, 4, 16), _remap_words, 0.5),
    "remapped_s": Input(_hours(336, 72), _remap_words, 0.5),
    "residual_pct": Input((15, 30, 50), _residual_words, 0.3),
    "heat_pct": Input((10, 20, 30, 40, 50), _heat_words, 0.3),
    "rising_heat_pct": Input((20, 25, 30, 35, 40, 50), _heat_words, 0.4),
    "warming_pct": Input((4, 8, 12, 16), _heat_words, 0.1),
    "due_s": Input(_hours(336, 168, 72), lambda of: f"a trend would meet its limit in {duration(of['due_s'])}", 0.5),
    **{kind.value: _lesser_fault(kind) for kind in LESSER_KINDS},
    AGE: Input(
        tuple(months * MONTH_S for months in (1, 3, *range(6, 73, 6))),
        lambda of: f"GPUs that have served {of[AGE] / MONTH_S:.0f} months fail more often here",
    ),
}


class Traits(NamedTuple):
    """What each GPU is and where it stands, as `name=value`. `ids` index `names`, whose first entry means none."""

    names: list[str]
    ids: Rows

    @classmethod
    def of(cls, gpus: Sequence[Sequence[str]]) -> "Traits":
        names = dict.fromkeys(name for own in gpus for name in own)
        values = Counter(name.partition("=")[0] for name in names)
        kept = ["", *(name for name in names if values[name.partition("=")[0]] <= MAX_VALUES)]
        numbers, width = {name: number for number, name in enumerate(kept)}, MAX_LABELS + 3
        rows = [[numbers.get(name, 0) for name in own] + [0] * (width - len(own)) for own in gpus]
        ids = np.array(rows, np.intp).reshape(-1, width)
        return cls(kept, ids[:, ids.any(0)])


def traits_of(model: str | None, slot: object, since: float, labels: Mapping[str, str]) -> list[str]:
    """GPUs that enter service in one year are taken for one batch."""
    built_in = {"model": model, "slot": slot, "first year": utc(since).year}
    chosen = sorted((name != "rack", name, value) for name, value in labels.items() if value)[:MAX_LABELS]
    return [
        *(f"{name}={value}" for name, value in built_in.items() if value is not None),
        *(f"{name}={value}" for _, name, value in chosen if built_in.get(name) is None),
    ]


class Cases(NamedTuple):
    """The model's inputs for a set of GPUs."""

    repeats: Floats  # the faults that the hazard expects to follow from past ones
    levels: NDArray[np.uint8]  # by GPU and input, how many steps it has reached
    traits: Traits
    gpus: Floats | float = 1.0  # how many each row stands for

    def pick(self, rows: Rows) -> "Cases":
        traits, gpus = self.traits._replace(ids=self.traits.ids[rows]), np.broadcast_to(self.gpus, len(self.repeats))
        return Cases(self.repeats[rows], self.levels[rows], traits, gpus[rows])


def levels_of(values: Values, count: int) -> NDArray[np.uint8]:
    levels = np.zeros((count, len(INPUTS)), np.uint8)
    for column, (name, (steps, *_)) in enumerate(INPUTS.items()):
        if name in values:
            rows, sign = np.flatnonzero(~np.isnan(values[name])), -1 if steps[0] > steps[-1] else 1
            levels[rows, column] = np.searchsorted(sign * np.array(steps), sign * values[name][rows], "right")
    return levels


def from_faults(faults: FaultTable, nodes: Rows, now: float) -> tuple[Floats, Values]:
    """The repeats that the hazard expects, and the inputs that come from hard faults."""
    known = (faults.start <= now) & (now - faults.end < REMEMBERED_S)
    rows, age_s, end, count = faults.rows[known], now - faults.start[known], faults.end[known], len(nodes)
    # The risk fades while a fault lasts, and is fresh again when its GPU returns to service.
    quiet_s = now - np.where(end >= now, faults.resumed[known], end)
    repeats = np.bincount(rows, FITTED.added_within_horizon(np.maximum(quiet_s, 0)), count).astype(float)

    faulty_s, sound_s = np.full((2, count), np.nan)
    np.fmin.at(sound_s, rows, now - end)
    np.fmin.at(faulty_s, rows[end >= now], age_s[end >= now])
    sound_s[sound_s <= 0] = np.nan
    failed = np.bincount(rows[age_s < 7 * DAY_S], minlength=count) > 0
    return repeats, {
        "faulty_s": faulty_s,
        "sound_s": sound_s,
        "faults_in_month": np.bincount(rows[age_s < MONTH_S], minlength=count).astype(float),
        "neighbours": np.bincount(nodes, failed)[nodes] - failed,
    }
