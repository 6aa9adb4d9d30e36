"""Ranks GPUs by their probability of a hard fault, and says what in their history speaks against them."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import islice

import numpy as np

from gpuvigil.models.core.diagnosis import duration
from gpuvigil.models.features.trends import BOUNDS
from gpuvigil.models.forecast.predictor import Outlook, Predictor
from gpuvigil.models.forecast.reasons import LEAST_EFFECT, reasons_for
from gpuvigil.models.forecast.roster import UNTIL
from gpuvigil.models.forecast.scorecard import rounded
from gpuvigil.schemas.health import Risk, Trend
from gpuvigil.schemas.units import DAY_S, HOUR_S

RANKED = 100
# A node that has gone dark may have done so because of its GPU.
RANKED_WHILE_AWAY_S = 7 * DAY_S

_TREND_WORDS = {
    "temperature": ("it runs ever warmer than its peers", "its limit"),
    "corrected_errors": ("its corrected memory errors multiply", "1,000 an hour"),
    "remapped_rows": ("it keeps remapping rows", "the last spare one"),
}

Due = dict[str, tuple[float, ...]]  # by trend, the times of its `BOUNDS`


def ranking(predictor: Predictor, outlook: Outlook, due: Mapping[str, Due], now: float) -> list[Risk]:
    """The GPUs whose probability stands out, the likeliest first. One that was taken out of its node is left out."""
    roster, probabilities = predictor.roster, outlook.probabilities
    stands_out = probabilities >= math.exp(LEAST_EFFECT) * predictor.model.of_a_clean_gpu()
    rows = np.flatnonzero(stands_out & (now - roster.table[:, UNTIL] < RANKED_WHILE_AWAY_S))
    ordered: list[int] = rows[np.argsort(-probabilities[rows], kind="stable")].tolist()
    present = list(islice((row for row in ordered if not roster.was_taken_out(roster.seats[row].key)), RANKED))
    risks = {row: risk_of(row, predictor, outlook, due, now) for row in present}
    unexplained = [row for row, risk in risks.items() if not risk.reasons]
    reasons = reasons_for(unexplained, outlook, predictor.model) if unexplained else {}
    # A GPU that is like the rest of a fleet that fails often has no reason, and does not stand out.
    return [
        risk if risk.reasons else risk.model_copy(update={"reasons": reasons[row]})
        for row, risk in risks.items()
        if risk.reasons or row in reasons
    ]


def risk_of(row: int, predictor: Predictor, outlook: Outlook, due: Mapping[str, Due], now: float) -> Risk:
    """Its reasons are the GPU's own faults, trends and remapped rows."""
    seat, probability = predictor.roster.seats[row], float(outlook.probabilities[row])
    trends, reasons = _trends(due.get(seat.key, {}), now), []
    if faults := predictor.past.incidents(seat.key):
        names = Counter(fault.name for fault in faults).most_common(4)
        listed = ", ".join(f"{name}{f' {count} times' * (count > 1)}" for name, count in names)
        healthy_s = now - predictor.past.last_held(seat.key)
        when = f"{duration(healthy_s)} ago" if healthy_s > HOUR_S else "within the past hour"
        reasons.append(f"it has had {listed}, last seen {when}")
    for trend in trends:
        what, limit = _TREND_WORDS[trend.signal]
        span = f"{duration(trend.soonest_h * HOUR_S)} to {duration(trend.latest_h * HOUR_S)}"
        reasons.append(f"{what}, and would reach {limit} in {span}")
    if (remapped := outlook.values["remapped_rows"][row]) > 0:
        reasons.append(f"it has remapped {remapped:.0f} row{'s' * int(remapped > 1)} after uncorrectable errors")
    score = round(probability / predictor.model.of_a_clean_gpu(), 2)
    return Risk(subject=seat.subject, score=score, reasons=reasons, trends=trends, probability=rounded(probability))


def _trends(due: Due, now: float) -> list[Trend]:
    return [
        Trend(
            signal=name, **{bound: round(max(at - now, 0) / HOUR_S, 1) for bound, at in zip(BOUNDS, own, strict=True)}
        )
        for name, own in sorted(due.items(), key=lambda item: item[1][1])
    ]
