"""The posterior of the coefficient vector: draws, or a Gaussian about a point estimate, behind one interface.

`hyperparameters` holds the family's parameters and the terms' scales. `prior_sd`, of shape `(innovations,)`, is the
prior sd that the tests use, at the typical hyperparameters; 0 marks a fixed innovation.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.linalg.grouped_covariance import Covariance, GroupedCovariance, transform_covariance
from jaxvcm.linalg.products import to_sparse
from jaxvcm.posterior.grouped_marginal import GroupedMarginal
from jaxvcm.posterior.marginals import EmpiricalMarginal, GaussianMarginal, Marginal
from jaxvcm.posterior.satterthwaite import ClusterLeverages, GroupScale
from jaxvcm.posterior.surrogates import SurrogateCheck

# The policy for replacing draws by their first two moments, in predictions and in criteria.
MIN_MOMENT_PREDICTION_ROWS = 20_000
MIN_MOMENT_CRITERION_ROWS = 10_001  # lower, because a criterion also checks each row's variance
MAX_MOMENT_COEFFICIENTS = 5_000  # the covariance matrix is dense
MAX_NORMALITY_Z_SCORE = 6  # of the skewness and the kurtosis of each coefficient
MIN_RECIPROCAL_DEGREES_OF_FREEDOM = 1e-12
MIN_NORMALITY_DRAWS = 1000  # fewer draws do not widen the bounds


class ImportanceDiagnostics(NamedTuple):
    """Diagnostics of the importance ratios of a posterior to its Laplace approximation."""

    pareto_k: float
    relative_ess: float
    max_mean_shift: float  # in posterior sds, beyond Monte Carlo error


@dataclass(frozen=True, eq=False)
class PosteriorDraws:
    """`coefficients` has shape `(chains, draws, coefficients)`, and each other array `(chains, draws)`.

    NUTS sets `sample_stats`, and the Laplace approximation `importance`. `row_count` is the number of fitted rows.
    """

    coefficients: np.ndarray
    hyperparameters: Values
    prior_sd: np.ndarray
    sample_stats: Values = field(default_factory=dict)
    importance: ImportanceDiagnostics | None = None
    row_count: int = 0
    surrogate_checks: tuple[SurrogateCheck, ...] = ()

    @property
    def draw_count(self) -> int:
        """The number of draws of all chains."""
        return self.coefficients.shape[0] * self.coefficients.shape[1]

    @property
    def flat_coefficients(self) -> np.ndarray:
        """Shape `(draw_count, coefficients)`."""
        return self.coefficients.reshape(self.draw_count, -1)

    @property
    def flat_hyperparameters(self) -> Values:
        """Each of shape `(draw_count,)`."""
        return {name: values.ravel() for name, values in self.hyperparameters.items()}

    @property
    def divergence_count(self) -> int:
        return int(np.sum(self.sample_stats.get("diverging", 0)))

    @cached_property
    def mean(self) -> np.ndarray:
        return self.flat_coefficients.mean(axis=0)

    @cached_property
    def covariance(self) -> np.ndarray:
        return np.atleast_2d(np.cov(self.flat_coefficients.T))

    @cached_property
    def _transposed_coefficients(self) -> np.ndarray:
        return np.ascontiguousarray(self.flat_coefficients.T)

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether predictions may use two moments. It depends on the fit alone, not on the rows to predict."""
        if self.row_count < MIN_MOMENT_PREDICTION_ROWS or len(self.mean) > MAX_MOMENT_COEFFICIENTS:
            return False
        draws = self.flat_coefficients
        standardized = (draws - self.mean) / (draws.std(axis=0) + np.finfo(float).tiny)
        squares = standardized * standardized
        skewness_error = np.sqrt(6 / max(self.draw_count, MIN_NORMALITY_DRAWS))
        max_skewness = np.abs((squares * standardized).mean(axis=0)).max()
        max_excess_kurtosis = (squares**2).mean(axis=0).max() - 3
        return bool(max(max_skewness, max_excess_kurtosis / 2) < MAX_NORMALITY_Z_SCORE * skewness_error)

    def get_hyperparameter_medians(self) -> Values:
        return {name: np.median(values) for name, values in self.hyperparameters.items()}

    def project(self, matrix: sparse.csr_array) -> Marginal:
        """Return the marginal of `matrix @ coefficients`."""
        return EmpiricalMarginal(matrix @ self._transposed_coefficients)

    def predict_linear(self, rows: DesignMatrix) -> Marginal:
        """Return the marginal of each row's linear predictor."""
        if self.is_gaussian:
            sd = np.sqrt(rows.compute_row_variance(self.covariance))
            return GaussianMarginal(rows.compute_predictor(self.mean), sd, is_plug_in=False)
        return self.project(to_sparse(rows, len(self.mean))).shift(rows.offset)

    def to_draws(self) -> PosteriorDraws:
        return self

    def thin_draws(self, draw_count: int) -> PosteriorDraws:
        """Return one chain of `draw_count` evenly spaced draws."""
        index = np.linspace(0, self.draw_count - 1, draw_count).round().astype(int)
        return PosteriorDraws(
            coefficients=self.flat_coefficients[None, index],
            hyperparameters={name: values[None, index] for name, values in self.flat_hyperparameters.items()},
            prior_sd=self.prior_sd,
        )


@dataclass(frozen=True, eq=False)
class GaussianPosterior:
    """A point estimate and its covariance. `degrees_of_freedom` is finite where Student's t applies.

    Each hyperparameter is a scalar. Under clusters, `degrees_of_freedom` has shape `(coefficients,)`. A quantity then
    gets its own from `leverages`, or else the harmonic mean of its coefficients', weighted by their variances.
    The uncertainty of `group_scales` lowers them further. `scale_root`, of shape `(coefficients, rank)`, is then a root
    of the part of `covariance` that the scales' uncertainty has added.
    """

    mean: np.ndarray
    covariance: Covariance
    hyperparameters: Values
    prior_sd: np.ndarray
    degrees_of_freedom: Array = np.inf
    leverages: ClusterLeverages | None = None
    group_scales: tuple[GroupScale, ...] = ()
    scale_root: np.ndarray | None = None

    is_gaussian: ClassVar[bool] = True

    @property
    def flat_hyperparameters(self) -> Values:
        """Each of shape `(1,)`."""
        return {name: np.ravel(value) for name, value in self.hyperparameters.items()}

    def get_hyperparameter_medians(self) -> Values:
        return self.hyperparameters

    def get_degrees_of_freedom(self, matrix: sparse.csr_array) -> Array:
        if self.leverages is not None:
            return self.leverages.compute_degrees_of_freedom(matrix)
        return self._average_degrees_of_freedom(matrix) if np.ndim(self.degrees_of_freedom) else self.degrees_of_freedom

    def _average_degrees_of_freedom(self, matrix: sparse.csr_array) -> np.ndarray:
        squares = matrix * matrix
        variances = np.maximum(self.covariance.diagonal(), 0)
        reciprocal = squares @ (variances / self.degrees_of_freedom)
        return np.divide(squares @ variances, reciprocal, out=np.ones(len(reciprocal)), where=reciprocal > 0)

    def project(self, matrix: sparse.csr_array) -> GaussianMarginal:
        covariance = self.covariance
        if isinstance(covariance, GroupedCovariance):
            variance = covariance.compute_variance(matrix)
        else:
            variance = np.maximum(np.ravel((matrix * (matrix @ covariance)).sum(axis=1)), 0)
        degrees_of_freedom = self._allow_for_group_scales(self.get_degrees_of_freedom(matrix), matrix.dot, variance)
        marginal_type = GroupedMarginal if isinstance(covariance, GroupedCovariance) else GaussianMarginal
        return marginal_type(
            mean=matrix @ self.mean,
            sd=np.sqrt(variance),
            degrees_of_freedom=degrees_of_freedom,
            compute_covariance=lambda: transform_covariance(covariance, matrix),
        )

    def predict_linear(self, rows: DesignMatrix) -> Marginal:
        sd = np.sqrt(rows.compute_row_variance(self.covariance))
        degrees_of_freedom = self.degrees_of_freedom
        if np.ndim(degrees_of_freedom):
            degrees_of_freedom = self._average_degrees_of_freedom(to_sparse(rows, len(self.mean)))
        degrees_of_freedom = self._allow_for_group_scales(degrees_of_freedom, rows.matvec, sd**2)
        return GaussianMarginal(rows.compute_predictor(self.mean), sd, degrees_of_freedom)

    def _allow_for_group_scales(
        self, degrees_of_freedom: Array, multiply: Callable[[np.ndarray], np.ndarray], variance: np.ndarray
    ) -> Array:
        """`multiply` applies the linear functions, whose variances are `variance`, to each column of a matrix."""
        if not self.group_scales:
            return degrees_of_freedom

        @cache
        def get_covariance(start: int, stop: int) -> np.ndarray:
            selector = sparse.eye_array(stop - start, len(self.mean), k=start, format="csr")
            covariance = selector @ self.covariance
            if self.scale_root is not None:  # the derivative in a scale is that of the covariance given the scales
                covariance = covariance - self.scale_root[start:stop] @ self.scale_root.T
            return multiply(np.ascontiguousarray(covariance.T))

        reciprocal = 1 / degrees_of_freedom
        for scale in self.group_scales:
            reciprocal = reciprocal + scale.compute_reciprocal_degrees_of_freedom(get_covariance, variance)
        return 1 / np.clip(reciprocal, MIN_RECIPROCAL_DEGREES_OF_FREEDOM, 1)

    def to_draws(self) -> PosteriorDraws:
        sd = np.sqrt(np.maximum(self.covariance.diagonal(), 0))
        marginal_type = GroupedMarginal if isinstance(self.covariance, GroupedCovariance) else GaussianMarginal
        draws = marginal_type(self.mean, sd, compute_covariance=lambda: self.covariance).draws
        shape = (1, draws.shape[1])
        return PosteriorDraws(
            coefficients=draws.T[None],
            hyperparameters={name: np.full(shape, value) for name, value in self.hyperparameters.items()},
            prior_sd=self.prior_sd,
        )


type Posterior = PosteriorDraws | GaussianPosterior
