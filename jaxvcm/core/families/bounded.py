"""Families of continuous outcomes with a bounded support: gamma on (0, inf), and beta on (0, 1).

`trials` multiplies each row's precision, so the log density has no term that can be summed over distinct outcomes.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from jaxvcm import energy
from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.families.base import MIN_TAIL_PROBABILITY, ParameterSpec, ResponseFamily, SupportRule
from jaxvcm.core.links import MeanLogLink, ProportionLogitLink
from jaxvcm.core.special import compute_stirling_error, compute_trigamma

GAMMA_DISPERSION = ParameterSpec(
    support=dist.constraints.positive,
    build_prior=lambda unit: dist.Exponential(1.0, validate_args=False),
    get_initial_value=lambda unit: 0.5,
    log_search_radius=30.0,
)
BETA_PRECISION = ParameterSpec(
    support=dist.constraints.positive,
    build_prior=lambda unit: dist.HalfCauchy(10.0, validate_args=False),
    get_initial_value=lambda unit: 5.0,
    log_search_radius=30.0,
)


class BoundedFamily(ResponseFamily):
    """The variance increases with phi^`dispersion_power`."""

    is_builtin = True
    has_row_dispersion = True
    dispersion_name = "phi"

    def compute_mean(self, eta: Array, trials: Array) -> Array:
        return self.link.inverse(eta)

    def scale_variance(
        self, eta: Array, trials: Array, parameters: Values, variance_ratio: Array
    ) -> tuple[ResponseFamily, Values]:
        return self, {"phi": parameters["phi"] * variance_ratio**self.dispersion_power}

    def weight_rows(self, weights: Array, trials: Array, variance_ratio: Array) -> tuple[Array, Array]:
        return weights, trials / variance_ratio


class Gamma(BoundedFamily):
    """The variance is phi mean^2, and the shape is 1 / phi."""

    name = "gamma"
    link = MeanLogLink()

    @property
    def parameter_specs(self) -> Mapping[str, ParameterSpec]:
        return {"phi": GAMMA_DISPERSION}

    def get_support_rules(self, trials: Array, outcome_name: str, trials_name: str | None) -> list[SupportRule]:
        return [
            SupportRule("positive for family='gamma'. Use family='gaussian' or 'student_t'", lambda y: y >= 0),
            SupportRule(
                "positive for family='gamma'. Model the zeros with family='bernoulli' and the other rows with "
                "family='gamma', or use family='quantile'",
                lambda y: y > 0,
            ),
        ]

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        shape = trials / parameters["phi"]
        return dist.Gamma(shape, shape * jnp.exp(-eta), validate_args=False)

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        shape = trials / parameters["phi"]
        log_ratio = jnp.log(y) - eta
        normalizer = jnp.log(shape / (2 * jnp.pi)) / 2 - compute_stirling_error(shape)
        return shape * (log_ratio - jnp.expm1(log_ratio)) + normalizer - jnp.log(y)

    def compute_row_information(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        return jnp.ones_like(eta) * trials / parameters["phi"]

    def compute_variance(self, eta: Array, trials: Array, parameters: Values) -> Array:
        return parameters["phi"] / trials * np.exp(2 * eta)

    def sample_on_host(
        self, rng: np.random.Generator, eta: np.ndarray, trials: Array, parameters: Values
    ) -> np.ndarray:
        shape = trials / parameters["phi"]
        return rng.gamma(shape, np.exp(eta) / shape)

    def compute_tail_probabilities(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = trials / parameters["phi"]
        standardized = shape * y * np.exp(-eta)
        return special.gammainc(shape, standardized), special.gammaincc(shape, standardized)


class Beta(BoundedFamily):
    """The shapes are phi mean and phi (1 - mean), and the variance is mean (1 - mean) / (1 + phi)."""

    name = "beta"
    link = ProportionLogitLink()
    dispersion_power = -1.0
    is_biased_by_dispersion = True

    @property
    def parameter_specs(self) -> Mapping[str, ParameterSpec]:
        return {"phi": BETA_PRECISION}

    def get_support_rules(self, trials: Array, outcome_name: str, trials_name: str | None) -> list[SupportRule]:
        return [
            SupportRule(
                f"a proportion between 0 and 1 for family='beta'. For percentages write I({outcome_name} / 100); "
                "rescale other bounds likewise",
                lambda y: (y >= 0) & (y <= 1),
            ),
            SupportRule(
                "strictly between 0 and 1 for family='beta'. For successes out of attempts use family='binomial'. "
                f"Otherwise replace it by ({outcome_name} * (n - 1) + 0.5) / n, where n is the number of rows",
                lambda y: (y > 0) & (y < 1),
            ),
        ]

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        shapes = (trials * parameters["phi"] * energy.sigmoid(sign * eta) for sign in (1, -1))
        return dist.Beta(*shapes, validate_args=False)

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        """Stirling's formula cancels the terms of size phi log(phi) analytically."""
        precision = trials * parameters["phi"]
        total = jnp.log(precision / (2 * jnp.pi)) / 2 + compute_stirling_error(precision)
        for log_y, log_mean in (jnp.log(y), energy.log_sigmoid(eta)), (jnp.log1p(-y), energy.log_sigmoid(-eta)):
            shape = precision * jnp.exp(log_mean)
            total += shape * (log_y - log_mean) - log_y + log_mean / 2 - compute_stirling_error(shape)
        return total

    def compute_row_information(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        precision = trials * parameters["phi"]
        mean, complement = energy.sigmoid(eta), energy.sigmoid(-eta)
        trigamma_sum = compute_trigamma(precision * mean) + compute_trigamma(precision * complement)
        return (precision * mean * complement) ** 2 * trigamma_sum

    def compute_variance(self, eta: Array, trials: Array, parameters: Values) -> Array:
        return special.expit(eta) * special.expit(-eta) / (1 + trials * parameters["phi"])

    def sample_on_host(
        self, rng: np.random.Generator, eta: np.ndarray, trials: Array, parameters: Values
    ) -> np.ndarray:
        return rng.beta(*_compute_beta_shapes(eta, trials * parameters["phi"]))

    def compute_tail_probabilities(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values
    ) -> tuple[np.ndarray, np.ndarray]:
        shapes = _compute_beta_shapes(eta, trials * parameters["phi"])
        return special.betainc(*shapes, y), special.betaincc(*shapes, y)


def _compute_beta_shapes(eta: np.ndarray, precision: Array) -> list[np.ndarray]:
    return [precision * special.expit(sign * eta) + MIN_TAIL_PROBABILITY for sign in (1, -1)]
