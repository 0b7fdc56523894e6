"""Outcomes that are one of K classes, encoded as 0 to K - 1.

`eta` has the K - 1 predictors on its first axis, and `log_odds_matrix @ eta` gives the log odds that are reported. The
predictors are coordinates in which independent priors treat all classes alike. With two classes, both families are
the Bernoulli family.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.linalg import helmert
from scipy.special import expit

from jaxvcm import energy
from jaxvcm.core.arrays import Array, Values, get_namespace
from jaxvcm.core.families.base import ResponseFamily, SupportRule
from jaxvcm.core.links import CONTINUITY_CORRECTION, LINKS
from jaxvcm.core.predictors import PredictorLayout

MIN_GAP_PER_SHARE = 0.25  # a class with a share s of the weight has cutpoints about 4 s apart, or more


class ClassFamily(ResponseFamily):
    """The entry of `FAMILIES` has two classes. A design holds the result of `bind_outcome`."""

    link = LINKS["logit"]
    is_builtin = True
    has_classes = True
    is_ordered: bool

    def __init__(self, class_count: int = 2):
        self.class_count = class_count

    def bind_outcome(self, level_count: int, weights: Array) -> Self:
        return type(self)(level_count)

    @property
    def is_discrete(self) -> bool:
        return True

    @property
    @abstractmethod
    def layout(self) -> PredictorLayout: ...

    @property
    @abstractmethod
    def log_odds_matrix(self) -> np.ndarray:
        """The invertible map from the predictors to the log odds, of shape `(K - 1, K - 1)`."""

    @abstractmethod
    def compute_marginal_log_odds(self, class_weights: np.ndarray) -> np.ndarray:
        """Return finite log odds for a model without covariates, from the total weight of each class."""

    @abstractmethod
    def compute_probabilities(self, eta: Array) -> Array:
        """Return the probability of each class, along the first axis."""

    @abstractmethod
    def compute_probability_slopes(self, eta: np.ndarray) -> np.ndarray:
        """Return the Jacobian of `compute_probabilities`, of shape `(K, K - 1, rows)`."""

    @abstractmethod
    def label_log_odds(self, labels: Sequence[object]) -> list[object]:
        """Return the name of each log odds, from the `labels` of the classes."""

    def compute_log_odds(self, eta: Array) -> Array:
        return get_namespace(eta).tensordot(self.log_odds_matrix.astype(eta.dtype), eta, 1)

    def get_support_rules(self, trials: Array, outcome_name: str, trials_name: str | None) -> list[SupportRule]:
        return []

    def build_distribution(self, eta: Array, trials: Array, parameters: Values) -> dist.Distribution:
        return dist.CategoricalProbs(jnp.moveaxis(self.compute_probabilities(eta), 0, -1), validate_args=False)

    def compute_working_weights(self, score: Array, observed_information: Array, parameters: Values) -> Array:
        """Return the observed information, since the log-likelihood is concave."""
        return observed_information

    def compute_mean(self, eta: Array, trials: Array) -> Array:
        """Return the mean index of the class."""
        return np.tensordot(np.arange(self.class_count), self.compute_probabilities(eta), 1)

    def sample_classes(self, rng: np.random.Generator, eta: np.ndarray) -> np.ndarray:
        """Return a class index for each entry of a predictor."""
        cumulative = np.cumsum(self.compute_probabilities(eta)[:-1], axis=0)
        return np.sum(cumulative < rng.random(eta.shape[1:]), axis=0)

    def compute_tail_probabilities(
        self, y: np.ndarray, eta: np.ndarray, trials: Array, parameters: Values
    ) -> tuple[np.ndarray, np.ndarray]:
        probabilities = self.compute_probabilities(eta)
        is_above = np.arange(self.class_count)[:, None] > y
        return np.sum(probabilities * ~is_above, axis=0), np.sum(probabilities * is_above, axis=0)


class Categorical(ClassFamily):
    """The K-state canonical distribution: the energy of a class is minus its log odds against the first.

    The classes are the vertices of a regular simplex with unit edges in the space of the predictors. Independent
    priors on those give the log odds of every pair of classes the same prior, whichever class is first.
    """

    name = "categorical"
    is_ordered = False

    @property
    def layout(self) -> PredictorLayout:
        return PredictorLayout(copy_count=self.class_count - 1)

    @property
    def log_odds_matrix(self) -> np.ndarray:
        return np.linalg.cholesky((np.eye(self.class_count - 1) + 1) / 2)

    def compute_marginal_log_odds(self, class_weights: np.ndarray) -> np.ndarray:
        log_weights = np.log(class_weights + CONTINUITY_CORRECTION)
        return log_weights[1:] - log_weights[0]

    def label_log_odds(self, labels: Sequence[object]) -> list[object]:
        return list(labels[1:])

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        predictors = jnp.unstack(jnp.asarray(eta))
        energies = [jnp.zeros_like(predictors[0])]
        energies += [-_combine(row[: index + 1], predictors) for index, row in enumerate(self.log_odds_matrix.tolist())]
        observed_energy = sum(jnp.where(y == index, level, 0) for index, level in enumerate(energies))
        return -observed_energy - energy.log_partition(jnp.stack(energies, axis=-1))

    def compute_probabilities(self, eta: Array) -> Array:
        xp = get_namespace(eta)
        log_odds = xp.concatenate([xp.zeros_like(eta[:1]), self.compute_log_odds(eta)])
        odds = xp.exp(log_odds - log_odds.max(axis=0))
        return odds / odds.sum(axis=0)

    def compute_probability_slopes(self, eta: np.ndarray) -> np.ndarray:
        probabilities = self.compute_probabilities(eta)
        vertices = np.pad(self.log_odds_matrix, ((1, 0), (0, 0)))
        return probabilities[:, None] * ((vertices[:, None] - vertices).mT @ probabilities)


class Ordinal(ClassFamily):
    """The proportional-odds model: the log odds that the class is above k are x'b - cutpoint_k.

    The first predictor is x'b minus the mean cutpoint, and the others are orthonormal contrasts of the cutpoints. Where
    the cutpoints of a class are less than `min_gap` apart, or cross, its log probability is continued linearly. The
    log-likelihood is thus concave and finite everywhere, and no solver needs a constraint.
    """

    name = "ordinal"
    is_ordered = True

    def __init__(self, class_count: int = 2, min_gap: float = 2.0**-12):
        super().__init__(class_count)
        self.min_gap = min_gap

    def bind_outcome(self, level_count: int, weights: Array) -> Self:
        """`min_gap` is a power of two, so that similar data share compiled programs."""
        min_share = np.min(weights) / np.sum(weights)
        return type(self)(level_count, float(2 ** np.floor(np.log2(MIN_GAP_PER_SHARE * min_share))))

    @property
    def layout(self) -> PredictorLayout:
        return PredictorLayout(constant_count=self.class_count - 2)

    @property
    def log_odds_matrix(self) -> np.ndarray:
        return np.column_stack([np.ones(self.class_count - 1), helmert(self.class_count - 1).T])

    def compute_marginal_log_odds(self, class_weights: np.ndarray) -> np.ndarray:
        below = np.cumsum(class_weights)[:-1]
        return np.log((class_weights.sum() - below + CONTINUITY_CORRECTION) / (below + CONTINUITY_CORRECTION))

    def label_log_odds(self, labels: Sequence[object]) -> list[object]:
        return [f"{lower}|{upper}" for lower, upper in pairwise(labels)]

    def log_kernel(self, y: Array, eta: Array, trials: Array, parameters: Values) -> Array:
        # sigmoid(a) - sigmoid(a - gap) = sigmoid(a) sigmoid(gap - a) (1 - exp(-gap)), which does not cancel.
        first, *contrasts = jnp.unstack(jnp.asarray(eta))
        class_index = jnp.asarray(y).astype(jnp.int32)

        def look_up(table: np.ndarray) -> Array:
            columns = [jnp.asarray(column, first.dtype).at[class_index].get(mode="clip") for column in table.T]
            return _combine(columns, contrasts)

        matrix = np.pad(self.log_odds_matrix[:, 1:], ((1, 1), (0, 0)), "edge")
        log_odds = first + look_up(matrix[:-1])
        gap = look_up(matrix[:-1] - matrix[1:])
        has_lower, has_upper = y > 0, y < self.class_count - 1
        valid_gap = jnp.where(gap > self.min_gap, gap, self.min_gap)
        log_width = jnp.log(-jnp.expm1(-valid_gap)) + (gap - valid_gap) / float(np.expm1(self.min_gap))
        return (
            jnp.where(has_lower, energy.log_sigmoid(log_odds), 0)
            + jnp.where(has_upper, energy.log_sigmoid(gap - log_odds), 0)
            + jnp.where(has_lower & has_upper, log_width, 0)
        )

    def compute_probabilities(self, eta: Array) -> Array:
        """A draw whose cutpoints cross gives the class between them a probability of zero."""
        xp = get_namespace(eta)
        sigmoid = expit if xp is np else energy.sigmoid
        log_odds = xp.minimum.accumulate(self.compute_log_odds(eta), axis=0)
        above, below = sigmoid(log_odds), sigmoid(-log_odds)
        return xp.concatenate([below[:1], -above[:-1] * below[1:] * xp.expm1(xp.diff(log_odds, axis=0)), above[-1:]])

    def compute_probability_slopes(self, eta: np.ndarray) -> np.ndarray:
        log_odds = self.compute_log_odds(eta)
        slopes = (expit(log_odds) * expit(-log_odds))[:, None] * self.log_odds_matrix[:, :, None]
        return -np.diff(slopes, axis=0, prepend=0, append=0)


def _combine(weights: Sequence[Array], predictors: Sequence[Array]) -> Array:
    """Return the weighted sum elementwise, which XLA fuses, unlike a product of matrices."""
    return sum(weight * predictor for weight, predictor in zip(weights, predictors))
