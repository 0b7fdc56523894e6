"""The interface of a response distribution p(y | eta, parameters), where eta is the linear predictor.

`y` and `eta` have shape `(rows,)`, or broadcast against each other. `trials` has that shape or is the scalar 1.
A family without attempts may use `trials` for each row's relative precision; see `weight_rows`.
`parameters` maps the name of each further parameter to its value.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import ndtri

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.links import IDENTITY_LINK, Link
from jaxvcm.core.pinball import PinballLoss
from jaxvcm.errors import DataError

MIN_TAIL_PROBABILITY = 1e-300
SIMULATION_COUNT = 500  # per row, for a family with no distribution function
SIMULATION_CHUNK_ROWS = 2048


class ParameterSpec(NamedTuple):
    """A scalar parameter of a family. The two functions take the scale of the outcome.

    Under maximum likelihood the logarithm of a positive parameter is flat within `log_search_radius` of its initial
    value. With None, the parameter keeps its prior.
    """

    support: dist.constraints.Constraint
    build_prior: Callable[[float], dist.Distribution]
    get_initial_value: Callable[[float], float]
    log_search_radius: float | None = 10.0
    is_relative_to_count: bool = False  # it acts through its product with the mean, which divides its lower limit

    @property
    def is_positive(self) -> bool:
        return bool(getattr(self.support, "lower_bound", -1) >= 0)


class SupportRule(NamedTuple):
    """`contains(y)` marks the valid outcomes. `description` completes the sentence "y must be ..."."""

    description: str
    contains: Callable[[np.ndarray], np.ndarray]


class ResponseFamily(ABC):
    """A subclass needs `name` and `build_distribution`; the other methods have generic defaults."""

    name: str
    link: Link = IDENTITY_LINK
    is_builtin = False  # it can be saved by name
    is_binary = False  # the outcome may be two labels
    has_classes = False  # it is a `ClassFamily`, whose `eta` has a leading axis of predictors
    uses_trials = False
    is_location_family = False  # the density depends on y and eta only through y - eta, and has a scale `sigma`
    is_quadratic = False  # the log density is exactly quadratic in eta
    has_fixed_dispersion = False  # the mean determines the variance, and the link is canonical
    dispersion_name: str | None = None  # what `dispersion=` models the logarithm of, if the family allows it
    dispersion_power = 1.0  # the variance increases with this power of it
    has_row_dispersion = False  # the likelihood can give each row its own dispersion, as precision weights do
    is_biased_by_dispersion = False  # the estimate of the mean is consistent only under the right dispersion
    loss: PinballLoss | None = None  # set if the log kernel is minus a loss, and not that of a distribution

    def __eq__(self, other: object) -> bool:
        """Compare by value, so that a copy shares the original's compiled programs."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, link={self.link.name!r})"

    @property
    def parameter_specs(self) -> Mapping[str, ParameterSpec]:
        return {}

    @property
    def is_discrete(self) -> bool:
        return False

    @property
    def is_smooth(self) -> bool:
        """Whether the score is continuous in eta, so that second derivatives measure the information."""
        return True

    def bind_outcome(self, level_count: int, weights: Array) -> Self:
        """Return the family for an outcome with `level_count` labels, on rows with `weights` of shape `(rows,)`."""
        return self

    @property
    def label(self) -> str:
        """The name, with any options."""
        return self.name

    def get_options(self) -> dict[str, float]:
        """Return the arguments of `Model` that configure the family."""
        return {}

    def replace_options(self, options: Mapping[str, float]) -> ResponseFamily:
        if options:
            raise DataError(
                f"{', '.join(options)}= applies to family='quantile'; got {self.name!r}. Change the family."
            )
        return self

    def require_distribution(self, operation: str) -> None:
        """Raise a `DataError` if the family defines no distribution of the outcome."""
        return

    def build_default_priors(self, unit: float) -> dict[str, dist.Distribution]:
        """Return the priors of the further parameters, for an outcome whose scale is `unit`."""
        return {name: spec.build_prior(unit) for name, spec in self.parameter_specs.items()}

    def get_support_rules(self, trials: Array, outcome_name: str, trials_name: str | None) -> list[SupportRule]:
        return [SupportRule("numeric. For two labels use family='bernoulli'", np.isfinite)]

    @abstractmethod
    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution: ...

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        """Return the terms of the log density that depend on `eta`."""
        return self.build_distribution(eta, trials, parameters).log_prob(y)

    def log_normalizer(self, y: Array, trials: Array, parameters: Values) -> Array:
        """Return the other terms, which a sampler sums over distinct outcomes or omits."""
        return 0.0

    def log_prob(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        return self.log_kernel(y, eta, trials, parameters) + self.log_normalizer(y, trials, parameters)

    def compute_working_weights(self, score: Array, observed_information: Array, parameters: Values) -> Array:
        """Return each row's nonnegative weight for iteratively reweighted least squares."""
        return jnp.maximum(observed_information, 0) if self.is_smooth else jnp.square(score)

    def compute_row_information(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array | None:
        """Return working weights that depend on `eta`, or None for those of `compute_working_weights`."""
        return None

    def weight_rows(self, weights: Array, trials: Array, variance_ratio: Array) -> tuple[Array, Array]:
        """Return the `weights` and `trials` that fit rows with `variance_ratio` times the variance.

        The default is a quasi-likelihood. A location family's rows are whitened instead.
        """
        return weights / variance_ratio, trials

    def compute_mean(self, eta: Array, trials: Array) -> Array:
        return trials * self.link.inverse(eta)

    def compute_variance(self, eta: Array, trials: Array, parameters: Values) -> Array:
        return np.asarray(self.build_distribution(eta, trials, parameters).variance)

    def scale_variance(
        self, eta: Array, trials: Array, parameters: Values, variance_ratio: Array
    ) -> tuple[ResponseFamily, Values]:
        """Return a family and row parameters with the same mean, and `variance_ratio` times the variance."""
        return self, parameters

    def sample_on_host(
        self, rng: np.random.Generator, eta: np.ndarray, trials: Array, parameters: Values
    ) -> np.ndarray | None:
        """Return an outcome for each `eta` by NumPy, where that is far faster than `build_distribution`; else None."""
        return None

    def compute_tail_probabilities(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return P(Y <= y) and P(Y > y), each accurate near zero, or None if there is no closed form."""
        return None

    def compute_quantile_residuals(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values, uniform: np.ndarray
    ) -> np.ndarray:
        """Return randomized quantile residuals (Dunn and Smyth 1996). `uniform` has a U(0, 1) value for each row."""
        tails = self.compute_tail_probabilities(y, eta, trials, parameters)
        if tails is None:
            return self._simulate_quantile_residuals(y, eta, trials, parameters, uniform)
        lower, upper = tails
        if self.is_discrete:
            previous_tails = self.compute_tail_probabilities(y - 1, eta, trials, parameters)
            assert previous_tails is not None
            lower = previous_tails[0] + uniform * (lower - previous_tails[0])
            upper = previous_tails[1] + uniform * (upper - previous_tails[1])
        smaller_tail = np.maximum(np.minimum(lower, upper), MIN_TAIL_PROBABILITY)
        return np.where(lower < upper, 1, -1) * ndtri(smaller_tail)

    def _simulate_quantile_residuals(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values, uniform: np.ndarray
    ) -> np.ndarray:
        ranks = np.empty(len(y))
        trials = np.broadcast_to(trials, y.shape)
        for start in range(0, len(y), SIMULATION_CHUNK_ROWS):
            rows = slice(start, start + SIMULATION_CHUNK_ROWS)
            distribution = self.build_distribution(jnp.asarray(eta[rows]), trials[rows], parameters)
            rng_key = jax.random.key(start, impl="threefry2x32")  # the only implementation with a Poisson sampler
            outcomes = np.asarray(distribution.sample(rng_key, (SIMULATION_COUNT,)))
            tie_count = np.sum(outcomes == y[rows], axis=0)
            ranks[rows] = np.sum(outcomes < y[rows], axis=0) + uniform[rows] * (tie_count + 1)
        return ndtri(ranks / (SIMULATION_COUNT + 1))
