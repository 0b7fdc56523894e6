"""Weighted least squares on the indicator columns D of several factors: a solution of D'WD a = D'W v.

The largest factor's block of D'WD is diagonal, and is eliminated. The Schur complement of the others is factorized if
it is small, and otherwise solved by preconditioned conjugate gradients.
"""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve, lapack

from jaxvcm.core.arrays import Array
from jaxvcm.errors import DataError
from jaxvcm.linalg.products import to_array
from jaxvcm.runtime.threads import raise_if_cancelled

MAX_FACTORIZED_LEVELS = 2000
MIN_DENSE_FILL = 0.1  # of the table of the largest factor by the others
RANK_TOLERANCE = 1e-11  # on the Schur complement, scaled by the levels' weights
RESIDUAL_TOLERANCE = 1e-12  # relative, for conjugate gradients
MAX_ITERATIONS = 20_000


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Return whether each level of `inner` occurs with only one level of `outer`. Both are indices from 0."""
    outer_by_inner = np.zeros(inner.max() + 1, outer.dtype)
    outer_by_inner[inner] = outer
    return bool(np.array_equal(outer_by_inner[inner], outer))


def build_indicators(
    level_indices: list[np.ndarray], level_counts: list[int], weights: Array = 1.0
) -> sparse.csr_array:
    """Return WD, of shape `(rows, sum(level_counts))`."""
    row_count = len(level_indices[0])
    starts = np.cumsum([0, *level_counts], dtype=np.int32)
    index = np.column_stack([level_index + start for level_index, start in zip(level_indices, starts)])
    values = np.repeat(weights * np.ones(row_count), len(level_indices))
    row_starts = np.arange(0, index.size + 1, len(level_indices), dtype=np.int32 if index.size < 2**31 else np.int64)
    return sparse.csr_array((values, index.ravel(), row_starts), shape=(row_count, starts[-1]))


class FactorSolver:
    """The first factor is the largest. Every level has a positive weight in `level_weights`."""

    def __init__(self, level_indices: list[np.ndarray], level_counts: list[int], weights: Array):
        self.indicators = build_indicators(level_indices, level_counts, weights)
        self.level_weights = self.indicators.T @ np.ones(len(level_indices[0]))
        self._level_indices = level_indices
        self._level_counts = level_counts
        self._size = level_counts[0]
        self._factor = None
        if len(level_counts) == 1:
            return
        others = build_indicators(level_indices[1:], level_counts[1:])
        weighted_first = build_indicators(level_indices[:1], level_counts[:1], weights)
        self._cross = sparse.csr_array(weighted_first.T) @ others
        self._inner = sparse.diags_array(self.level_weights[self._size :], format="csr")
        if len(level_counts) > 2:
            self._inner = others.T @ build_indicators(level_indices[1:], level_counts[1:], weights)
        if self._cross.nnz > MIN_DENSE_FILL * np.prod(self._cross.shape):
            self._cross = self._cross.toarray()
        self._means = self._cross * (1 / self.level_weights[: self._size, None])
        if sparse.issparse(self._means):
            self._means = sparse.csr_array(self._means)
        if others.shape[1] <= MAX_FACTORIZED_LEVELS:
            self._factorize()

    def _factorize(self) -> None:
        schur_complement = to_array(self._inner) - to_array(self._cross.T @ self._means)
        norms = np.sqrt(self.level_weights[self._size :])
        scaled = schur_complement / norms / norms[:, None]
        factor, pivots, rank, _ = lapack.dpstrf(scaled, tol=RANK_TOLERANCE)
        self._independent_index = pivots[: rank if np.diagonal(scaled).max() > RANK_TOLERANCE else 0] - 1
        rank = len(self._independent_index)
        self._factor = np.triu(factor[:rank, :rank]) * norms[self._independent_index]

    @cached_property
    def rank(self) -> int:
        """The rank of D. It is an upper bound for three or more factors whose Schur complement is not factorized."""
        if self._factor is not None:
            return self._size + len(self._factor)
        return self._size + sum(
            count - max(self._count_connected_sets(index, other) for other in range(index))
            for index, count in enumerate(self._level_counts[1:], 1)
        )

    def _count_connected_sets(self, first: int, second: int) -> int:
        from scipy.sparse.csgraph import connected_components

        size = self._level_counts[first] + self._level_counts[second]
        edges = (self._level_indices[first], self._level_counts[first] + self._level_indices[second])
        return connected_components(sparse.coo_array((np.ones(len(edges[0])), edges), (size, size)), directed=False)[0]

    def solve(self, sums: np.ndarray) -> np.ndarray:
        """Return a solution a for each column of `sums` = D'W v, of shape `(levels, columns)`."""
        solution = sums / self.level_weights[:, None]
        if len(self._level_counts) == 1:
            return solution
        reduced = sums[self._size :] - self._means.T @ sums[: self._size]
        if self._factor is None:
            others = self._solve_iteratively(reduced, np.vecdot(sums, solution, axis=0))
        else:
            others = np.zeros_like(reduced)
            if len(self._factor):
                others[self._independent_index] = cho_solve((self._factor, False), reduced[self._independent_index])
        solution[: self._size] -= self._means @ others
        solution[self._size :] = others
        return solution

    def _solve_iteratively(self, residual: np.ndarray, reference_squares: np.ndarray) -> np.ndarray:
        """A column stops changing once its preconditioned residual is negligible beside `reference_squares`."""
        preconditioner = 1 / self.level_weights[self._size :, None]
        solution = np.zeros_like(residual)
        direction = preconditioner * residual
        squares = np.vecdot(residual, direction, axis=0)
        for _ in range(MAX_ITERATIONS):
            raise_if_cancelled()
            is_active = squares > RESIDUAL_TOLERANCE**2 * reference_squares
            if not is_active.any():
                return solution
            product = self._inner @ direction - self._cross.T @ (self._means @ direction)
            step = is_active * squares / np.where(is_active, np.vecdot(direction, product, axis=0), 1)
            solution += step * direction
            residual = residual - step * product
            previous_squares, squares = squares, np.vecdot(residual, preconditioner * residual, axis=0)
            ratio = is_active * squares / np.where(is_active, previous_squares, 1)
            direction = preconditioner * residual + ratio * direction
        raise DataError(
            f"The absorbed effects have not converged after {MAX_ITERATIONS:,} iterations, because few rows connect "
            "their levels. Absorb fewer factors, or their combination a:b."
        )
