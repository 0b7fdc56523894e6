"""The marginal of many linear functions of posterior draws, summarized without sorting all draws of each.

Under the identity link, the mean and sd follow from the draws' moments. For the quantiles, similar functions are put
into blocks. A box around a block's functions bounds their values at each draw, and only the few draws whose bounds
allow them to be a quantile are evaluated. The result is that of all draws.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import Array
from jaxvcm.core.links import IDENTITY_LINK, Link
from jaxvcm.posterior.marginals import (
    DRAW_CHUNK_ROWS,
    EmpiricalMarginal,
    compute_moments,
    draw_standard_normal,
    interpolate_neighbors,
    select_neighbors,
)

BLOCK_ROWS = 512
RUN_ROWS = 16 * BLOCK_ROWS  # rows that share one dense matrix
LINK_CHUNK_ROWS = 16  # their draws fit in a CPU's cache
MAX_DENSE_COLUMNS = 200
MAX_COLUMNS_PER_NONZERO = 6  # of a row
WHITENING_JITTER = 1e-6  # makes the correlation matrix invertible; any invertible map gives the same result
BOUND_TOLERANCE = 1e-9  # for rounding, in sds


@dataclass(frozen=True, eq=False)
class LinearMarginal:
    """The marginal of `matrix @ coefficients + offset`. `coefficients` has shape `(coefficients, draws)`."""

    matrix: sparse.csr_array
    coefficients: np.ndarray
    offset: Array = 0.0

    @property
    def draws(self) -> np.ndarray:
        return self.matrix @ self.coefficients + np.reshape(self.offset, (-1, 1))

    def summarize(self, prob: float, link: Link = IDENTITY_LINK) -> np.ndarray:
        # Rows with the same nonzero columns have the same key.
        pattern = sparse.csr_array((np.ones(self.matrix.nnz), self.matrix.indices, self.matrix.indptr))
        order = np.argsort(pattern @ np.arange(pattern.shape[1]) ** 2, kind="stable")
        table = np.empty((4, len(order)))
        for start in range(0, len(order), RUN_ROWS):
            row_index = order[start : start + RUN_ROWS]
            offset = np.broadcast_to(self.offset, len(order))[row_index]
            table[:, row_index] = _summarize_run(self.matrix[row_index], self.coefficients, offset, prob, link)
        return table

    def compute_estimate(self, link: Link) -> np.ndarray:
        if not link.is_identity:
            return self.summarize(0.95, link)[0]
        return self.matrix @ self.coefficients.mean(axis=1) + self.offset

    def shift(self, offset: Array) -> LinearMarginal:
        return replace(self, offset=self.offset + offset)

    def drop_dependence(self) -> LinearMarginal:
        return self

    def add_noise(self, loading: Array, scale: np.ndarray, stream_name: str) -> LinearMarginal:
        noise = scale * draw_standard_normal(stream_name, self.coefficients.shape[1])
        column = sparse.csr_array(loading * np.ones((1, self.matrix.shape[0]))).T
        matrix = sparse.hstack([self.matrix, column.tocsr()], format="csr")
        return replace(self, matrix=matrix, coefficients=np.vstack([self.coefficients, noise]))


def _summarize_run(
    matrix: sparse.csr_array, coefficients: np.ndarray, offset: np.ndarray, prob: float, link: Link
) -> np.ndarray:
    """Return `SUMMARY_COLUMNS`. A matrix with many columns, as of groups, is faster to multiply by every draw."""
    row_count = matrix.shape[0]
    columns = np.flatnonzero(np.bincount(matrix.indices))
    if not 0 < len(columns) <= min(MAX_DENSE_COLUMNS, MAX_COLUMNS_PER_NONZERO * matrix.nnz / row_count):
        chunks = (slice(start, start + DRAW_CHUNK_ROWS) for start in range(0, row_count, DRAW_CHUNK_ROWS))
        marginals = (EmpiricalMarginal(matrix[chunk] @ coefficients).shift(offset[chunk]) for chunk in chunks)
        return np.hstack([marginal.summarize(prob, link) for marginal in marginals])
    dense_matrix = matrix[:, columns].toarray()
    mean = coefficients[columns].mean(axis=1)
    deviations = coefficients[columns] - mean[:, None]
    rank = (deviations.shape[1] - 1) * (1 - prob) / 2
    sd, neighbors = _summarize_deviations(dense_matrix, deviations, rank)
    center = dense_matrix @ mean + offset
    moments = [center, sd] if link.is_identity else _compute_link_moments(dense_matrix, deviations, center, link)
    return np.vstack([moments, interpolate_neighbors(link.inverse(center + neighbors), rank)])


def _compute_link_moments(matrix: np.ndarray, deviations: np.ndarray, center: np.ndarray, link: Link) -> np.ndarray:
    matrix, deviations = np.column_stack([matrix, center]), np.vstack([deviations, np.ones(deviations.shape[1])])
    chunks = (matrix[start : start + LINK_CHUNK_ROWS] for start in range(0, len(matrix), LINK_CHUNK_ROWS))
    return np.hstack([compute_moments(link.inverse(chunk @ deviations)) for chunk in chunks])


def _summarize_deviations(matrix: np.ndarray, deviations: np.ndarray, rank: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the sd of each row of `matrix @ deviations`, and its order statistics beside `rank` from either end.

    The latter have shape `(2 neighbors, 2 ends, rows)`.
    """
    covariance = deviations @ deviations.T / (deviations.shape[1] - 1)
    sd = np.sqrt(np.maximum(np.vecdot(matrix @ covariance, matrix), 0))
    # In whitened coordinates, the distance between two functions is the sd of their difference.
    unit = np.sqrt(np.diagonal(covariance))
    unit = np.where(unit > 0, unit, 1)
    root = np.linalg.cholesky(covariance / np.outer(unit, unit) + WHITENING_JITTER * np.eye(len(unit)))
    whitened = (np.linalg.inv(root) / unit) @ deviations
    functions = matrix @ (unit[:, None] * root) / np.where(sd > 0, sd, 1)[:, None]
    neighbors = np.empty((2, 2, len(matrix)))
    for block in _split_similar_rows(functions, np.arange(len(matrix))):
        block_functions = functions[block]
        center, radius = _bound_draws(block_functions, whitened)
        for side, sign in enumerate((1, -1)):
            candidates, skipped_count = _find_candidates(sign * center, radius, int(rank))
            values = (sign * block_functions) @ whitened.take(candidates, axis=1)
            neighbors[:, side, block] = sign * select_neighbors(values, rank - skipped_count)
    return sd, sd * neighbors


def _bound_draws(functions: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and radius of an interval that contains each column of `functions @ draws`."""
    centered = functions - functions.mean(axis=0)
    axes = np.linalg.eigh(centered.T @ centered).eigenvectors.T
    coordinates = axes @ functions.T
    lower, upper = coordinates.min(axis=1), coordinates.max(axis=1)
    rotated = axes @ draws
    center = (lower + upper) / 2 @ rotated
    return center, (upper - lower) / 2 @ np.abs(rotated, out=rotated) + BOUND_TOLERANCE


def _find_candidates(center: np.ndarray, radius: np.ndarray, rank: int) -> tuple[np.ndarray, int]:
    """Return the indices of the draws that can have `rank` or the next one, and the number that are surely lower."""
    lower, upper = center - radius, center + radius
    next_rank = min(rank + 1, len(center) - 1)
    index = np.flatnonzero(lower <= np.partition(upper, next_rank)[next_rank])
    is_candidate = upper[index] >= np.partition(lower[index], rank)[rank]
    return index[is_candidate], len(index) - int(is_candidate.sum())


def _split_similar_rows(functions: np.ndarray, row_index: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the leaves of a tree that halves `row_index` along the direction between two distant `functions`."""
    if len(row_index) <= BLOCK_ROWS:
        yield row_index
        return
    first = functions[np.argmin(functions @ functions[0])]  # the functions have unit length
    second = functions[np.argmin(functions @ first)]
    middle = len(row_index) // 2
    order = np.argpartition(functions @ (first - second), middle)
    for half in order[:middle], order[middle:]:
        yield from _split_similar_rows(functions[half], row_index[half])
