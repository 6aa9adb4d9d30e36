"""A linear model for each GPU, fitted online by a Kalman filter, that knows how sure it is."""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, known, otherwise
from gpuvigil.models.core.gpu_state import Declaration, Memory, Remember


class Fit:
    """Stored as departures from the prior, so that a blank memory is the prior itself."""

    @staticmethod
    def remembers(terms: int) -> Declaration:
        return {"coefficients": Remember(0, terms), "certainty": Remember(0, terms**2)}

    def __init__(self, memory: Memory, prior: Floats, prior_spread: Floats) -> None:
        self._memory, self._prior, self._prior_covariance = memory, prior, np.diag(prior_spread**2)
        self._departures = memory["coefficients"]
        self._certainty = memory["certainty"].reshape(*self._departures.shape, len(prior))

    @property
    def coefficients(self) -> Floats:
        return self._prior + self._departures

    def forget(self, terms: Mask) -> None:
        if terms.any():
            self._departures = np.where(terms, 0, self._departures)
            self._certainty = np.where(terms[..., :, None] | terms[..., None, :], 0, self._certainty)

    def predict(self, terms: Floats) -> tuple[Floats, Floats]:
        """The value, and its standard error."""
        variance = (self._leverage(terms) * terms).sum(-1)
        return (self.coefficients * terms).sum(-1), np.sqrt(np.maximum(variance, 0))

    def learn(self, terms: Floats, residual: Floats, noise: Floats, drift: Floats) -> None:
        """A NaN residual teaches nothing. `drift` is how far the constant term may have wandered."""
        leverage = self._leverage(terms)
        gain = np.where(known(residual)[..., None], leverage / ((leverage * terms).sum(-1) + noise**2)[..., None], 0)
        certainty = self._certainty + gain[..., :, None] * otherwise(leverage, 0)[..., None, :]
        certainty[..., 0, 0] -= drift**2
        self._memory["coefficients"] = self._departures + gain * otherwise(residual, 0)[..., None]
        self._memory["certainty"] = certainty.reshape(*residual.shape, -1)

    def _leverage(self, terms: Floats) -> Floats:
        leverage: Floats = ((self._prior_covariance - self._certainty) * terms[..., None, :]).sum(-1)
        return leverage
