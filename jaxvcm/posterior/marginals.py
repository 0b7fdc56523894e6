"""The marginal posterior of some quantities: as draws, or as a normal or Student t distribution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import ndtri, stdtrit

from jaxvcm.core.arrays import Array
from jaxvcm.core.links import IDENTITY_LINK, Link

GAUSSIAN_DRAW_COUNT = 4000
DRAW_CHUNK_ROWS = 128  # for chunks of shape (rows, draws)
SUMMARY_COLUMNS = ["estimate", "sd", "lower", "upper"]
QUADRATURE_NODE_COUNT = 7
NOISE_NODE_COUNT = 31
MIN_DRAW_DEGREES_OF_FREEDOM = 5
MIN_VARIANCE_SHARE = 1e-3
EIGENVALUE_TOLERANCE = 1e-12  # relative to the largest


def draw_standard_normal(stream_name: str, *shape: int) -> np.ndarray:
    """Return standard normal values that are the same on every call, and independent between streams."""
    return np.random.default_rng(list(stream_name.encode())).standard_normal(shape)


def compute_critical_value(prob: float, degrees_of_freedom: Array = np.inf) -> Array:
    """Return the half-width of the central interval of a Student t, or of a standard normal."""
    level = (1 + prob) / 2
    return ndtri(level) if np.all(np.isinf(degrees_of_freedom)) else stdtrit(degrees_of_freedom, level)


def select_neighbors(values: np.ndarray, rank: float) -> np.ndarray:
    """Return each row's order statistics below and above the fractional `rank`. It reorders the rows in place."""
    values.partition(int(rank), axis=1)  # NumPy vectorizes a partition for one rank only
    return np.array([values[:, int(rank)], values[:, min(int(rank) + 1, values.shape[1] - 1) :].min(axis=1)])


def interpolate_neighbors(neighbors: np.ndarray, rank: float) -> np.ndarray:
    return neighbors[0] + rank % 1 * (neighbors[1] - neighbors[0])


def compute_moments(draws: np.ndarray) -> np.ndarray:
    """Return the mean and the sd of each row. It overwrites `draws`."""
    mean = draws.mean(axis=1)
    draws -= mean[:, None]
    return np.array([mean, np.sqrt(np.vecdot(draws, draws) / (draws.shape[1] - 1))])


class Marginal(Protocol):
    @property
    def draws(self) -> np.ndarray:
        """Shape `(quantities, draws)`."""

    def summarize(self, prob: float, link: Link = IDENTITY_LINK) -> np.ndarray:
        """Return `SUMMARY_COLUMNS` of the inverse link of each quantity, in shape `(4, quantities)`."""

    def compute_estimate(self, link: Link) -> np.ndarray:
        """Return the first row of `summarize`."""

    def shift(self, offset: Array) -> Marginal:
        """Add `offset`, a scalar or one value for each quantity."""

    def drop_dependence(self) -> Marginal:
        """Return a marginal whose draws are right only for each quantity alone, which is cheaper."""

    def add_noise(self, loading: Array, scale: np.ndarray, stream_name: str) -> Marginal:
        """Add `loading * scale * e`, with e standard normal. `scale` has one value for each draw, or is a scalar."""


@dataclass(frozen=True, eq=False)
class EmpiricalMarginal:
    draws: np.ndarray

    def summarize(self, prob: float, link: Link = IDENTITY_LINK) -> np.ndarray:
        draws = link.inverse(self.draws).astype(float, order="C")
        ranks = [(draws.shape[1] - 1) * level for level in ((1 - prob) / 2, (1 + prob) / 2)]
        quantiles = [interpolate_neighbors(select_neighbors(draws, rank), rank) for rank in ranks]
        return np.vstack([compute_moments(draws), quantiles])

    def compute_estimate(self, link: Link) -> np.ndarray:
        return link.inverse(self.draws).mean(axis=1)

    def shift(self, offset: Array) -> EmpiricalMarginal:
        return replace(self, draws=self.draws + np.reshape(offset, (-1, 1))) if np.any(offset) else self

    def drop_dependence(self) -> EmpiricalMarginal:
        return self

    def add_noise(self, loading: Array, scale: np.ndarray, stream_name: str) -> EmpiricalMarginal:
        noise = scale * draw_standard_normal(stream_name, self.draws.shape[1])
        return EmpiricalMarginal(self.draws + np.outer(loading, noise))


@dataclass(frozen=True, eq=False)
class GaussianMarginal:
    """`mean` and `sd` have shape `(quantities,)`. `compute_covariance` is called only if joint draws are needed.

    With `is_plug_in`, the estimate on the response scale is the inverse link of `mean`, with a delta-method sd.
    Otherwise it is the mean of the inverse link, by Gauss-Hermite quadrature. Either way it averages over the part
    `noise_variance` of the variance, which is that of a new group's effect rather than uncertainty.
    """

    mean: np.ndarray
    sd: np.ndarray
    degrees_of_freedom: Array = np.inf
    compute_covariance: Callable[[], np.ndarray] | None = None
    is_plug_in: bool = True
    noise_variance: Array = 0.0

    def summarize(self, prob: float, link: Link = IDENTITY_LINK) -> np.ndarray:
        half_width = compute_critical_value(prob, self.degrees_of_freedom) * self.sd
        if self.is_plug_in or link.is_identity:
            estimate = link.inverse(self.mean)
            sd = link.compute_inverse_derivative(estimate) * self.sd
            if np.any(self.noise_variance) and not link.is_identity:
                nodes, weights = get_quadrature_rule(NOISE_NODE_COUNT)
                noise = np.sqrt(np.reshape(self.noise_variance, (-1, 1))) * nodes
                estimate = link.inverse(self.mean[:, None] + noise) @ weights
                values = link.inverse(self.mean[:, None] + self.sd[:, None] * nodes)
                sd = np.where(
                    self.noise_variance > 0, np.sqrt((values - (values @ weights)[:, None]) ** 2 @ weights), sd
                )
        else:
            nodes, weights = get_quadrature_rule(QUADRATURE_NODE_COUNT)
            values = link.inverse(self.mean[:, None] + self.sd[:, None] * nodes)
            estimate = values @ weights
            sd = np.sqrt((values - estimate[:, None]) ** 2 @ weights)
        return np.array([estimate, sd, link.inverse(self.mean - half_width), link.inverse(self.mean + half_width)])

    def compute_estimate(self, link: Link) -> np.ndarray:
        return replace(self, degrees_of_freedom=np.inf).summarize(0.5, link)[0]

    def shift(self, offset: Array) -> GaussianMarginal:
        return replace(self, mean=self.mean + offset)

    def drop_dependence(self) -> GaussianMarginal:
        return replace(self, compute_covariance=None)

    def add_noise(self, loading: Array, scale: np.ndarray, stream_name: str) -> GaussianMarginal:
        """Degrees of freedom for each quantity are those of clusters, which do not apply to the noise."""
        noise_variance = loading**2 * np.mean(scale**2)
        variance = self.sd**2 + noise_variance
        degrees_of_freedom = self.degrees_of_freedom
        if np.ndim(degrees_of_freedom):
            degrees_of_freedom = (
                degrees_of_freedom * (variance / np.maximum(self.sd**2, MIN_VARIANCE_SHARE * variance)) ** 2
            )
        return replace(
            self,
            sd=np.sqrt(variance),
            degrees_of_freedom=degrees_of_freedom,
            compute_covariance=None,
            noise_variance=self.noise_variance + noise_variance,
        )

    @cached_property
    def draws(self) -> np.ndarray:
        """Without `compute_covariance`, only each quantity's own distribution is right."""
        if self.compute_covariance is None:
            return self.mean[:, None] + self.sd[:, None] * draw_standard_normal("marginal", GAUSSIAN_DRAW_COUNT)
        scale = np.where(self.sd > 0, self.sd, 1)[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(self.compute_covariance() / scale / scale.T)
        is_kept = eigenvalues > EIGENVALUE_TOLERANCE * eigenvalues[-1]
        root = scale * eigenvectors[:, is_kept] * np.sqrt(eigenvalues[is_kept])
        deviations = root @ draw_standard_normal("joint", root.shape[1], GAUSSIAN_DRAW_COUNT)
        deviations *= draw_student_t_scales(float(np.median(self.degrees_of_freedom)), GAUSSIAN_DRAW_COUNT)
        return self.mean[:, None] + deviations


def draw_student_t_scales(degrees_of_freedom: float, draw_count: int) -> Array:
    """Return factors that turn normal draws into Student t draws.

    Below `MIN_DRAW_DEGREES_OF_FREEDOM`, where moments do not exist, they have the same 95% interval instead.
    """
    if np.isinf(degrees_of_freedom):
        return 1.0
    draw_df = max(degrees_of_freedom, MIN_DRAW_DEGREES_OF_FREEDOM)
    inflation = compute_critical_value(0.95, degrees_of_freedom) / compute_critical_value(0.95, draw_df)
    return inflation / np.sqrt(np.random.default_rng(1).chisquare(draw_df, draw_count) / draw_df)


def get_quadrature_rule(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gauss-Hermite nodes and weights for an expectation under the standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return nodes, weights / weights.sum()


def pool_marginals(marginals: Sequence[Marginal]) -> Marginal:
    """Return the mixture in which each marginal's weight is its number of draws."""
    if len(marginals) == 1:
        return marginals[0]
    return EmpiricalMarginal(np.hstack([marginal.draws for marginal in marginals]))


def mix_moments(marginals: Sequence[Marginal], weights: np.ndarray) -> GaussianMarginal:
    """Return the normal distribution with the mean and variance of the mixture."""
    means, sds = np.array([marginal.summarize(0.5)[:2] for marginal in marginals]).swapaxes(0, 1)
    mean = weights @ means
    return GaussianMarginal(mean, np.sqrt(weights @ (sds**2 + (means - mean) ** 2)), is_plug_in=False)


def adopt_uncertainty(table: np.ndarray, other_table: np.ndarray) -> np.ndarray:
    """Return the estimates of `table` with the uncertainty of `other_table`, where that is known.

    Both have the rows `SUMMARY_COLUMNS`. The sd is about the estimate, and the interval is extended to contain it.
    """
    estimate = table[0]
    center, sd, lower, upper = other_table
    adopted = np.array(
        [estimate, np.hypot(sd, center - estimate), np.minimum(lower, estimate), np.maximum(upper, estimate)]
    )
    return np.where(np.isnan(center), table, adopted)
