"""A logistic model of a hard fault within the horizon, which starts from the hazard and learns where that is wrong.

River has the loss and takes each step. The gradient is summed on arrays, since a batch may span 100,000 GPUs.
"""

import math
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.forecast.hazard import FITTED
from gpuvigil.models.forecast.inputs import AGE, INPUTS, Cases

INTERCEPT = "intercept"
MAX_WEIGHTS = 20_000
# The share of a weight's past gradients that each training batch forgets, so that learning never stops.
FORGETS = 0.003

_STEPS = {name: [f"{name}:{step:g}" for step in each.steps] for name, each in INPUTS.items()}


class StepSize(NamedTuple):
    """A weight moves by `rate` times its gradient, divided by the root of `caution` plus its past squared gradients."""

    rate: float
    caution: float


# A symptom can multiply the odds a thousandfold, and few GPUs show it. A rack's effect is small, and racks are many.
OF_THE_FLEET, OF_FAULTS, OF_SYMPTOMS, OF_TRAITS = (
    StepSize(0.3, 1.0),
    StepSize(0.05, 1.0),
    StepSize(0.5, 0.1),
    StepSize(0.15, 1.0),
)
_FROM_FAULTS = ("faulty_s", "sound_s", "faults_in_month", "neighbours")


@state
class Logistic:
    weights: dict[str, float] = stored("weights", factory=dict)  # less their first values
    squares: dict[str, float] = stored("squares", factory=dict)  # the optimiser's state

    def effects(self, cases: Cases) -> Floats:
        """What each input, and then each trait, adds to each GPU's log odds."""
        weight = self.weights.get
        of_inputs = [
            np.cumsum([0, *(each.first_weight + weight(step, 0) for step in _STEPS[name])])[cases.levels[:, column]]
            for column, (name, each) in enumerate(INPUTS.items())
        ]
        of_traits = np.array([weight(name, 0.0) for name in cases.traits.names])[cases.traits.ids]
        return np.column_stack([*of_inputs, of_traits])

    def hazard_ratios(self, cases: Cases) -> Floats:
        """The faults that each GPU's past makes the hazard expect, over those of one with a clean past."""
        ratios: Floats = 1 + cases.repeats / self._base(cases)
        return ratios

    def probabilities(self, cases: Cases) -> Floats:
        return np.exp(-np.logaddexp(0, -self._log_odds(cases)))

    def of_a_clean_gpu(self) -> float:
        """The probability for a GPU with no past, no symptom and no trait."""
        odds = FITTED.of_a_clean_gpu * math.exp(self.weights.get(INTERCEPT, 0))
        return odds / (1 + odds)

    def learn(self, cases: Cases, failed: Mask, weights: Floats) -> None:
        # River takes half a second to load, and a short run never learns.
        from river.optim.losses import Log

        errors = weights * Log().gradient(failed.astype(float), np.clip(self._log_odds(cases), -30, 30))
        # As in a Cox model, traits and age explain only who failed. How many did is left to the intercept.
        observed = weights * failed
        expected = errors + observed
        contrasts = expected * observed.sum() / expected.sum() - observed

        self._step(OF_THE_FLEET, {INTERCEPT: float((errors / self.hazard_ratios(cases)).sum())})
        for column, (name, steps) in enumerate(_STEPS.items()):
            if (levels := cases.levels[:, column]).any():
                by_level = np.bincount(levels, contrasts if name == AGE else errors)
                pace = OF_TRAITS if name == AGE else OF_FAULTS if name in _FROM_FAULTS else OF_SYMPTOMS
                self._step(pace, dict(zip(steps, np.cumsum(by_level[:0:-1])[::-1].tolist(), strict=False)))
        names, ids = cases.traits
        by_trait = np.bincount(ids.ravel(), np.repeat(contrasts, ids.shape[1]), len(names)).tolist()
        self._step(OF_TRAITS, {name: each for name, each in zip(names, by_trait, strict=True) if name and each})
        if len(self.weights) > MAX_WEIGHTS:
            self.weights = dict(nlargest(MAX_WEIGHTS, self.weights.items(), key=lambda item: abs(item[1])))
            self.squares = {name: self.squares[name] for name in self.weights}

    def _base(self, cases: Cases) -> Floats | float:
        """The base rate. The intercept scales only this, since frequent first faults do not imply frequent repeats."""
        return cases.gpus * FITTED.of_a_clean_gpu * math.exp(self.weights.get(INTERCEPT, 0))

    def _log_odds(self, cases: Cases) -> Floats:
        log_odds: Floats = np.log(self._base(cases) + cases.repeats) + self.effects(cases).sum(-1)
        return log_odds

    def _step(self, pace: StepSize, gradient: dict[Any, float]) -> None:
        from river.optim import RMSProp

        # RMSProp keeps the mean of the squared gradients, whereas `caution` is on the scale of their sum.
        optimiser = RMSProp(lr=pace.rate * FORGETS**0.5, rho=1 - FORGETS, eps=pace.caution * FORGETS)
        optimiser.g2 = {name: self.squares.get(name, 0.0) for name in gradient}
        weights: dict[Any, float] = {name: self.weights.get(name, 0.0) for name in gradient}
        optimiser.step(weights, gradient)
        self.weights |= weights
        self.squares |= optimiser.g2
