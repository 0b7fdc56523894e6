"""Satterthwaite's degrees of freedom, 2 v^2 / Var(v), for the variance v of a linear function of the coefficients.

Under CR2 (Bell and McCaffrey 2002; Pustejovsky and Tipton 2018), v is a quadratic form in the noise. With O its
covariance matrix over the clusters under the working model, df = tr(O)^2 / tr(O^2).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

MAX_STORED_VALUES = 1e7
MAX_OPERATIONS_PER_FUNCTION = 3e7
MAX_CHUNK_VALUES = 2**23
TINY = np.finfo(float).tiny ** 0.25


class GroupScale(NamedTuple):
    """The estimated sd of the coefficients from `start` to `stop`, and the standard error of its logarithm.

    If they are correlated with other blocks of that size, `precision_row` has each block's start, their own included,
    and its entry in their row of the prior precision.
    """

    start: int
    stop: int
    value: float
    log_error: float
    precision_row: tuple[tuple[int, float], ...] = ()

    def compute_reciprocal_degrees_of_freedom(
        self, get_covariance: Callable[[int, int], np.ndarray], variance: np.ndarray
    ) -> np.ndarray:
        """`get_covariance(start, stop)` returns that of each function with those effects, `(functions, groups)`."""
        covariance = get_covariance(self.start, self.stop)
        product = covariance / self.value**2
        if self.precision_row:
            size = self.stop - self.start
            product = sum(entry * get_covariance(start, start + size) for start, entry in self.precision_row)
        share = np.vecdot(covariance, product) / np.maximum(variance, TINY)
        return 2 * (np.clip(share, -1, 1) * self.log_error) ** 2


@dataclass(frozen=True, eq=False, kw_only=True)
class ClusterLeverages:
    """The eigenvalues `leverage` and eigenvectors `directions` of each cluster's share of the information.

    `directions` has shape `(sum of direction_counts, rank)`, in the coordinates that `root` maps to coefficients.
    `penalty`, of shape `(rank, rank)`, is the part of the covariance that is not estimated from the clusters.
    """

    root: np.ndarray
    penalty: np.ndarray
    leverage: np.ndarray
    directions: np.ndarray
    direction_counts: np.ndarray

    @property
    def is_tractable(self) -> bool:
        shape = (len(self.direction_counts), self.root.shape[1])
        return (
            self.directions.size < MAX_STORED_VALUES and shape[0] * shape[1] * min(shape) < MAX_OPERATIONS_PER_FUNCTION
        )

    def compute_degrees_of_freedom(self, matrix: sparse.csr_array) -> np.ndarray:
        """Return the degrees of freedom of each row of `matrix`, a linear function of the coefficients."""
        functions = matrix @ self.root
        functions /= np.linalg.norm(functions, axis=1, keepdims=True) + TINY
        chunk_size = max(1, MAX_CHUNK_VALUES // (len(self.direction_counts) * self.root.shape[1]))
        chunks = [functions[start : start + chunk_size] for start in range(0, len(functions), chunk_size)]
        return np.concatenate([np.zeros(0), *map(self._compute_chunk, chunks)])

    def _compute_chunk(self, functions: np.ndarray) -> np.ndarray:
        cluster_count = len(self.direction_counts)
        adjusted = (functions @ self.directions.T) * np.sqrt(self.leverage / (1 - self.leverage))
        # O = diag(diagonal) - factors factors'.
        diagonal = np.empty((len(functions), cluster_count))
        factors = np.empty((len(functions), cluster_count, functions.shape[1]))
        stops = np.cumsum(self.direction_counts)
        for cluster, span in enumerate(map(slice, stops - self.direction_counts, stops, strict=True)):
            diagonal[:, cluster] = np.sum(adjusted[:, span] ** 2, axis=1)
            factors[:, cluster] = (adjusted[:, span] * np.sqrt(self.leverage[span])) @ self.directions[span]
        norms = np.sum(factors**2, axis=2)
        products = factors @ factors.mT if cluster_count < functions.shape[1] else factors.mT @ factors
        trace_of_square = np.sum(diagonal * (diagonal - 2 * norms), axis=1) + np.sum(products**2, axis=(1, 2))
        variance = np.sum(diagonal - norms, axis=1) + np.sum((functions @ self.penalty) * functions, axis=1)
        return np.clip(variance**2 / np.maximum(trace_of_square, TINY), 1, cluster_count - 1)
