"""Location-scale families: y = eta + sigma e."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from scipy.special import stdtr

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.families.base import ParameterSpec, ResponseFamily

SIGMA = ParameterSpec(
    support=dist.constraints.positive,
    build_prior=lambda unit: dist.HalfNormal(2.5 * unit, validate_args=False),
    get_initial_value=lambda unit: unit,
    log_search_radius=30.0,
)
NU = ParameterSpec(
    support=dist.constraints.positive,
    build_prior=lambda unit: dist.Gamma(2.0, 0.1, validate_args=False),
    get_initial_value=lambda unit: 8.0,
)


class LocationScaleFamily(ResponseFamily):
    is_builtin = True
    is_location_family = True
    has_row_dispersion = True
    dispersion_name = "sigma"
    dispersion_power = 2.0

    def scale_variance(
        self, eta: Array, trials: Array, parameters: Values, variance_ratio: Array
    ) -> tuple[ResponseFamily, Values]:
        return self, parameters | {"sigma": parameters["sigma"] * variance_ratio**0.5}


class Gaussian(LocationScaleFamily):
    name = "gaussian"
    is_quadratic = True

    @property
    def parameter_specs(self) -> Mapping[str, ParameterSpec]:
        return {"sigma": SIGMA}

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        return dist.Normal(eta, parameters["sigma"], validate_args=False)

    def compute_variance(self, eta: Array, trials: Array, parameters: Values) -> Array:
        return np.ones_like(eta) * parameters["sigma"] ** 2

    def compute_quantile_residuals(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values, uniform: np.ndarray
    ) -> np.ndarray:
        return (y - eta) / parameters["sigma"]


class StudentT(LocationScaleFamily):
    name = "student_t"

    @property
    def parameter_specs(self) -> Mapping[str, ParameterSpec]:
        return {"sigma": SIGMA, "nu": NU}

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        return dist.StudentT(parameters["nu"], eta, parameters["sigma"])

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        nu = parameters["nu"]
        return -(nu + 1) / 2 * jnp.log1p(jnp.square((y - eta) / parameters["sigma"]) / nu)

    def log_normalizer(self, y: Array, trials: Array, parameters: Values) -> Array:
        nu = parameters["nu"]
        return gammaln((nu + 1) / 2) - gammaln(nu / 2) - jnp.log(jnp.sqrt(nu * jnp.pi) * parameters["sigma"])

    def compute_working_weights(self, score: Array, observed_information: Array, parameters: Values) -> Array:
        """Return the Fisher information, since the observed information is negative for outliers."""
        nu = parameters["nu"]
        return jnp.full_like(score, (nu + 1) / (nu + 3) / parameters["sigma"] ** 2)

    def compute_tail_probabilities(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values
    ) -> tuple[np.ndarray, np.ndarray]:
        standardized = (y - eta) / parameters["sigma"]
        return stdtr(parameters["nu"], standardized), stdtr(parameters["nu"], -standardized)
