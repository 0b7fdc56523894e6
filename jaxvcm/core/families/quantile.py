"""A conditional quantile. Its log kernel is minus a loss, which defines no distribution of the outcome.

`trials` is the reciprocal of each row's scale; see `core.pinball`. The error model estimates it.
"""

from collections.abc import Mapping
from numbers import Real

import numpyro.distributions as dist

from jaxvcm.core.arrays import Array, Values, get_namespace
from jaxvcm.core.families.base import ResponseFamily
from jaxvcm.core.pinball import PinballLoss
from jaxvcm.errors import DataError

KERNEL_WEIGHT = 0.9
MAJORIZER_WEIGHT = 0.5


class Quantile(ResponseFamily):
    name = "quantile"
    is_builtin = True
    has_row_dispersion = True
    dispersion_name = "sigma"
    dispersion_power = 2.0
    loss: PinballLoss

    def __init__(self, tau: float = 0.5):
        if not (isinstance(tau, Real) and 0 < float(tau) < 1):
            raise DataError(
                f"tau must be one number between 0 and 1, such as 0.9 for the 90th percentile; got {tau!r}."
            )
        self.loss = PinballLoss(float(tau))

    @property
    def label(self) -> str:
        return f"quantile (tau={self.loss.tau:g})"

    def get_options(self) -> dict[str, float]:
        return {"tau": self.loss.tau}

    def replace_options(self, options: Mapping[str, float]) -> ResponseFamily:
        return Quantile(**self.get_options() | dict(options))

    def require_distribution(self, operation: str) -> None:
        raise DataError(
            f"{operation} needs the outcome's distribution, but family='quantile' models one quantile of it. For an "
            "interval of new observations, fit a low and a high tau."
        )

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        self.require_distribution("Simulating outcomes")
        raise AssertionError

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        return -self.loss.compute_smoothed(trials * (y - eta))

    def compute_row_information(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        """Far from the rows the curvature vanishes, so add a weight that keeps a step proportional to the distance."""
        residuals = trials * (y - eta)
        information = self.loss.information
        majorizer = information / (get_namespace(residuals).abs(residuals) + 1 / information)
        return trials**2 * (KERNEL_WEIGHT * self.loss.compute_curvature(residuals) + MAJORIZER_WEIGHT * majorizer)

    def compute_mean(self, eta: Array, trials: Array) -> Array:
        return eta

    def weight_rows(self, weights: Array, trials: Array, variance_ratio: Array) -> tuple[Array, Array]:
        return weights, trials * variance_ratio**-0.5

    def scale_variance(
        self, eta: Array, trials: Array, parameters: Values, variance_ratio: Array
    ) -> tuple[ResponseFamily, Values]:
        return QuantileScore(self.loss.tau), {"sigma": variance_ratio**0.5}


class QuantileScore(Quantile):
    """The exact loss over the scale `sigma`, by which predictions are scored. It is not fitted."""

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        return -self.loss.compute_exact((y - eta) / parameters["sigma"])
