"""Families of counts: Bernoulli and binomial with the logit link, Poisson and negative binomial with the log link."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from scipy import special

from jaxvcm import energy
from jaxvcm.core.arrays import Array, Values, get_namespace
from jaxvcm.core.families.base import MIN_TAIL_PROBABILITY, ParameterSpec, ResponseFamily, SupportRule
from jaxvcm.core.links import LINKS
from jaxvcm.core.special import compute_log_gamma_ratio

MIN_EXCESS_VARIANCE = 1e-4  # relative; counts are never predicted with less variance than their family's
MIN_BETA_CONCENTRATION = 0.1
MAX_POISSON_RATE = 1e18  # NumPy's limit

ALPHA = ParameterSpec(
    support=dist.constraints.positive,
    build_prior=lambda unit: dist.Exponential(1.0, validate_args=False),
    get_initial_value=lambda unit: 0.3,
    is_relative_to_count=True,
)


def is_count(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values == np.round(values))


class CountFamily(ResponseFamily):
    is_builtin = True

    @property
    def is_discrete(self) -> bool:
        return True

    def get_support_rules(self, trials: Array, outcome_name: str, trials_name: str | None) -> list[SupportRule]:
        return [SupportRule(f"a count (0, 1, 2, ...) for family={self.name!r}", is_count)]


class TwoStateFamily(CountFamily):
    """The number of successes in `trials` draws from the two-state canonical distribution."""

    link = LINKS["logit"]
    has_fixed_dispersion = True

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        # Each trial contributes -log Z, and each failure also minus the energy gap eta.
        return trials * energy.log_sigmoid(eta) - (trials - y) * eta

    def compute_variance(self, eta: Array, trials: Array, parameters: Values) -> Array:
        return trials * special.expit(eta) * special.expit(-eta)

    def compute_tail_probabilities(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values
    ) -> tuple[np.ndarray, np.ndarray]:
        return _compute_beta_tails(y, trials - y, eta)


class Bernoulli(TwoStateFamily):
    name = "bernoulli"
    is_binary = True

    def get_support_rules(self, trials: Array, outcome_name: str, trials_name: str | None) -> list[SupportRule]:
        description = f"0 or 1 for family='bernoulli'. For two other codes write C({outcome_name})"
        return [SupportRule(description, lambda y: (y == 0) | (y == 1))]

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        return dist.BernoulliLogits(eta)


class Binomial(TwoStateFamily):
    name = "binomial"
    uses_trials = True
    dispersion_name = "dispersion"

    def get_support_rules(self, trials: Array, outcome_name: str, trials_name: str | None) -> list[SupportRule]:
        upper_bound = SupportRule(f"at most {trials_name!r}", lambda y: y <= trials)
        return [*super().get_support_rules(trials, outcome_name, trials_name), upper_bound]

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        return dist.BinomialLogits(eta, jnp.asarray(trials).astype(int))

    def log_normalizer(self, y: Array, trials: Array, parameters: Values) -> Array:
        return gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)

    def scale_variance(
        self, eta: Array, trials: Array, parameters: Values, variance_ratio: Array
    ) -> tuple[ResponseFamily, Values]:
        xp = get_namespace(eta, variance_ratio)
        concentration = (trials - 1) / xp.maximum(variance_ratio - 1, MIN_EXCESS_VARIANCE) - 1
        return BetaBinomial(), {"concentration": xp.maximum(concentration, MIN_BETA_CONCENTRATION)}


class BetaBinomial(CountFamily):
    """The predictive distribution of an overdispersed binomial. It is not fitted, so it is not in `FAMILIES`."""

    name = "beta_binomial"
    link = LINKS["logit"]

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        shapes = (parameters["concentration"] * energy.sigmoid(sign * eta) for sign in (1, -1))
        return dist.BetaBinomial(*shapes, jnp.asarray(trials).astype(int))

    def sample_on_host(
        self, rng: np.random.Generator, eta: np.ndarray, trials: Array, parameters: Values
    ) -> np.ndarray:
        shapes = (parameters["concentration"] * special.expit(sign * eta) + MIN_TAIL_PROBABILITY for sign in (1, -1))
        return rng.binomial(int(trials), rng.beta(*shapes))

    def compute_tail_probabilities(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values
    ) -> tuple[np.ndarray, np.ndarray]:
        from scipy.stats import betabinom

        successes, failures = (parameters["concentration"] * special.expit(sign * eta) for sign in (1, -1))
        return betabinom.cdf(y, trials, successes, failures), betabinom.cdf(trials - y - 1, trials, failures, successes)


class Poisson(CountFamily):
    name = "poisson"
    link = LINKS["log"]
    has_fixed_dispersion = True
    dispersion_name = "dispersion"

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        return dist.Poisson(jnp.exp(eta))

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        return y * eta - jnp.exp(eta)

    def log_normalizer(self, y: Array, trials: Array, parameters: Values) -> Array:
        return -gammaln(y + 1)

    def compute_variance(self, eta: Array, trials: Array, parameters: Values) -> Array:
        return np.exp(eta)

    def scale_variance(
        self, eta: Array, trials: Array, parameters: Values, variance_ratio: Array
    ) -> tuple[ResponseFamily, Values]:
        return NegativeBinomial().scale_variance(eta, trials, {"alpha": 0.0}, variance_ratio)

    def compute_tail_probabilities(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = np.maximum(y, 0) + 1
        mean = np.exp(eta)
        return np.where(y < 0, 0, special.gammaincc(shape, mean)), np.where(y < 0, 1, special.gammainc(shape, mean))


class NegativeBinomial(CountFamily):
    """The NB2 parameterization: the variance is mean + alpha mean^2."""

    name = "negative_binomial"
    dispersion_name = "dispersion"
    link = LINKS["log"]

    @property
    def parameter_specs(self) -> Mapping[str, ParameterSpec]:
        return {"alpha": ALPHA}

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        return dist.NegativeBinomial2(jnp.exp(eta), 1 / parameters["alpha"])

    def sample_on_host(
        self, rng: np.random.Generator, eta: np.ndarray, trials: Array, parameters: Values
    ) -> np.ndarray:
        alpha = parameters["alpha"]
        return rng.poisson(np.minimum(rng.gamma(1 / alpha, alpha * np.exp(eta)), MAX_POISSON_RATE))

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        alpha = parameters["alpha"]
        return y * eta - (y + 1 / alpha) * jnp.log1p(alpha * jnp.exp(eta))

    def log_normalizer(self, y: Array, trials: Array, parameters: Values) -> Array:
        return compute_log_gamma_ratio(1 / parameters["alpha"], y) - gammaln(y + 1)

    def compute_variance(self, eta: Array, trials: Array, parameters: Values) -> Array:
        mean = np.exp(eta)
        return mean + parameters["alpha"] * mean**2

    def scale_variance(
        self, eta: Array, trials: Array, parameters: Values, variance_ratio: Array
    ) -> tuple[ResponseFamily, Values]:
        xp = get_namespace(eta, variance_ratio)
        mean = xp.exp(eta)
        excess_variance = xp.maximum(variance_ratio * (1 + parameters["alpha"] * mean) - 1, MIN_EXCESS_VARIANCE)
        return self, {"alpha": excess_variance / mean}

    def compute_tail_probabilities(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values
    ) -> tuple[np.ndarray, np.ndarray]:
        alpha = parameters["alpha"]
        return _compute_beta_tails(y, 1 / alpha, eta + np.log(alpha))


def _compute_beta_tails(y: np.ndarray, failures: Array, logit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return P(Y <= y) and P(Y > y) = I_p(y + 1, failures), the regularized incomplete beta at p = expit(logit)."""
    first_shape = np.maximum(y, 0) + 1
    second_shape = np.maximum(failures, MIN_TAIL_PROBABILITY)
    lower = np.where(failures > 0, special.betainc(second_shape, first_shape, special.expit(-logit)), 1)
    upper = np.where(failures > 0, special.betainc(first_shape, second_shape, special.expit(logit)), 0)
    return np.where(y < 0, 0, lower), np.where(y < 0, 1, upper)
