"""A linear model for each GPU, fitted online by a Kalman filter, with the uncertainty of its predictions."""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, known, otherwise
from gpuvigil.models.core.gpu_state import Column, Columns, GpuState


class Fit:
    """Stored as departures from the prior, so that a blank row is the prior itself."""

    @staticmethod
    def columns(terms: int) -> Columns:
        return {"coefficients": Column(0, terms), "certainty": Column(0, terms**2)}

    def __init__(self, state: GpuState, prior: Floats, prior_spread: Floats) -> None:
        self._state, self._prior, self._prior_covariance = state, prior, np.diag(prior_spread**2)
        self._departures = state["coefficients"]
        self._certainty = state["certainty"].reshape(*self._departures.shape, len(prior))

    @property
    def coefficients(self) -> Floats:
        return self._prior + self._departures

    def reset(self, terms: Mask) -> None:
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
        self._state["coefficients"] = self._departures + gain * otherwise(residual, 0)[..., None]
        self._state["certainty"] = certainty.reshape(*residual.shape, -1)

    def _leverage(self, terms: Floats) -> Floats:
        leverage: Floats = ((self._prior_covariance - self._certainty) * terms[..., None, :]).sum(-1)
        return leverage
