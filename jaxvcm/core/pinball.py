"""The pinball loss max(tau r, (tau - 1) r), smoothed as h softplus(r / h) - (1 - tau) r (Fasiolo et al. 2021).

Residuals r are in units of the *scale* tau (1 - tau) / f, where f is the outcome's density at its quantile. In these
units the score's variance equals the expected curvature, as for a log-likelihood. The bandwidth h has them too.
"""

from dataclasses import dataclass

from jaxvcm.core.arrays import Array, get_namespace

FITTING_BANDWIDTH = 0.25
WINDOW_FACTOR = 1.5


@dataclass(frozen=True)
class PinballLoss:
    tau: float

    @property
    def information(self) -> float:
        """The variance of one row's score."""
        return self.tau * (1 - self.tau)

    def compute_exact(self, residuals: Array) -> Array:
        return residuals * (self.tau - (residuals < 0))

    def compute_smoothed(self, residuals: Array, bandwidth: float = FITTING_BANDWIDTH) -> Array:
        xp = get_namespace(residuals)
        distance = xp.where(residuals < 0, -residuals, residuals) / bandwidth
        return self.compute_exact(residuals) + bandwidth * xp.log1p(xp.exp(-distance))

    def compute_score(self, residuals: Array, bandwidth: float = FITTING_BANDWIDTH) -> Array:
        """Return the derivative of `compute_smoothed` in the residuals."""
        return self.tau + (get_namespace(residuals).tanh(residuals / (2 * bandwidth)) - 1) / 2

    def compute_curvature(self, residuals: Array, bandwidth: float = FITTING_BANDWIDTH) -> Array:
        """Return the second derivative of `compute_smoothed`, which is a logistic kernel."""
        return (1 - get_namespace(residuals).tanh(residuals / (2 * bandwidth)) ** 2) / (4 * bandwidth)

    def compute_window(self, row_count: float) -> float:
        """Return the half-width, in log odds about tau, of the ranks from which the scale is estimated."""
        return WINDOW_FACTOR * (row_count * self.information) ** -0.2

    def compute_degrees_of_freedom(self, row_count: float) -> float:
        """Return those of the estimated scale: half of the rows in the window."""
        return self.compute_window(row_count) * row_count * self.information
