"""The Cholesky factor L L' = A of a block-arrow matrix A = Gram + diagonal, at a cost linear in the group count.

The grouped terms are eliminated first, and the Schur complement of the dense part is then factorized.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from scipy.linalg import lapack

from jaxvcm.core.arrays import Array, get_namespace, pytree
from jaxvcm.linalg.elimination import SmallGram, invert_factor_by_elimination
from jaxvcm.linalg.gram import Gram

JITTER_ULPS = 8  # lifts the diagonal above its own rounding error, which matters in directions with no data
MAX_DIRECT_INVERSE_SIZE = 63

type Inverter = Callable[[Array], tuple[Array, Array]]


@pytree
class Elimination:
    """One grouped term's column of the factor.

    `pivot` has shape `(G,)`, `later_entries` `(later grouped terms, G)`, and `dense` `(G, D)`.
    """

    pivot: Array
    later_entries: Array
    dense: Array


@pytree
class Cholesky:
    """Vectors lie along the last axis. `inverse_dense` is the inverse factor of the Schur complement."""

    inverse_dense: Array
    eliminations: tuple[Elimination, ...]
    log_determinant: Array

    def _split(self, vector: Array) -> tuple[Array, Array]:
        """Split the last axis into shapes `(..., D)` and `(..., K, G)`."""
        dense_size = len(self.inverse_dense)
        shape = (len(self.eliminations), len(self.eliminations[0].pivot) if self.eliminations else 0)
        return vector[..., :dense_size], vector[..., dense_size:].reshape(*vector.shape[:-1], *shape)

    def whiten(self, vector: Array) -> Array:
        """Return L^-1 v."""
        head, tails = self._split(vector)
        parts = []
        for elimination in self.eliminations:
            parts.append(tails[..., 0, :] / elimination.pivot)
            head = head - parts[-1] @ elimination.dense
            tails = tails[..., 1:, :] - elimination.later_entries * parts[-1][..., None, :]
        return get_namespace(self, vector).concatenate([head @ self.inverse_dense.T, *parts], -1)

    def solve_upper(self, vector: Array) -> Array:
        """Return L'^-1 v, which has covariance A^-1 if v is standard normal."""
        head, tails = self._split(vector)
        return self._substitute_backward(head @ self.inverse_dense, tails)

    def _substitute_backward(self, head: Array, tails: Array) -> Array:
        """Complete `solve_upper`, given its dense part `head`."""
        xp = get_namespace(self, head, tails)
        parts: list[Array] = []
        for index, elimination in reversed(list(enumerate(self.eliminations))):
            later_sum = xp.sum(elimination.later_entries * xp.stack(parts, -2), -2) if parts else 0
            parts.insert(0, (tails[..., index, :] - later_sum - head @ elimination.dense.T) / elimination.pivot)
        return xp.concatenate([head, *parts], -1)

    def solve(self, vector: Array) -> Array:
        return self.solve_upper(self.whiten(vector))

    def compute_compressed_root(self) -> np.ndarray:
        """Return R, of shape `(D + K, size)`, with v' A^-1 v = |R v|^2 for any v that involves at most one group.

        Groups are conditionally independent, so one row holds a grouped term's column of L'^-1 for all of them.
        """
        term_count = len(self.eliminations)
        if not term_count:
            return self.inverse_dense
        head = np.pad(self.inverse_dense, ((0, term_count), (0, 0)))
        return self._substitute_backward(head, np.eye(len(head), term_count, -len(self.inverse_dense))[:, :, None])


def factorize(gram: Gram, diagonal: Array) -> Cholesky:
    xp = get_namespace(gram, diagonal)
    dense_diagonal, group_diagonals = gram.split(diagonal)
    dense_diagonal = dense_diagonal + JITTER_ULPS * np.finfo(gram.dense.dtype).eps * xp.abs(xp.diagonal(gram.dense))
    dense = gram.dense
    cross = gram.cross
    blocks = gram.blocks
    eliminations = []
    log_determinant = 0.0
    for index in range(len(cross)):
        pivot = xp.sqrt(blocks[0, 0] + group_diagonals[index])
        later_entries = blocks[1:, 0] / pivot
        elimination = Elimination(pivot, later_entries, cross[0] / pivot[:, None])
        dense = dense - elimination.dense.T @ elimination.dense
        cross = cross[1:] - later_entries[:, :, None] * elimination.dense
        blocks = blocks[1:, 1:] - later_entries[:, None] * later_entries
        eliminations.append(elimination)
        log_determinant += 2 * xp.sum(xp.log(pivot))
    invert = invert_factor_by_elimination if isinstance(gram, SmallGram) else _invert_factor_by_library
    invert_factor = _invert_factor_on_host if xp is np else partial(_invert_factor, invert)
    inverse_dense, dense_log_determinant = invert_factor(dense, dense_diagonal)
    return Cholesky(inverse_dense, tuple(eliminations), log_determinant + dense_log_determinant)


def _invert_factor_on_host(matrix: np.ndarray, diagonal: np.ndarray) -> tuple[np.ndarray, float]:
    total = np.array(matrix.T, np.result_type(matrix, diagonal), order="F")  # LAPACK then works in place
    total[np.diag_indices(len(total))] += diagonal
    factor, info = lapack.dpotrf(total, lower=1, overwrite_a=1)
    if info:
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    log_determinant = 2 * np.sum(np.log(np.diagonal(factor)))
    return lapack.dtrtri(factor, lower=1, overwrite_c=1)[0], log_determinant


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _invert_factor(invert: Inverter, matrix: Array, diagonal: Array) -> tuple[Array, Array]:
    """Return the inverse Cholesky factor of `matrix` + diag(`diagonal`), and the log determinant of that sum."""
    return invert(matrix + jnp.diag(diagonal))


def _invert_factor_by_library(matrix: Array) -> tuple[Array, Array]:
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    return _invert_triangular(factor), 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))


def _invert_triangular(factor: Array) -> Array:
    """Invert recursively by blocks, because a solve against the identity spends most of its time on zeros."""
    size = len(factor)
    if size <= MAX_DIRECT_INVERSE_SIZE:
        return jax.lax.linalg.triangular_solve(factor, jnp.eye(size, dtype=factor.dtype), left_side=True, lower=True)
    half = size // 2
    top_left = _invert_triangular(factor[:half, :half])
    bottom_right = _invert_triangular(factor[half:, half:])
    bottom_left = -bottom_right @ (factor[half:, :half] @ top_left)
    return jnp.block([[top_left, jnp.zeros_like(bottom_left.T)], [bottom_left, bottom_right]])


@partial(_invert_factor.defjvp, symbolic_zeros=True)
def _invert_factor_jvp(
    invert: Inverter, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Reuse the inverse, so that the derivative of the log determinant in `diagonal` needs no cubic work."""
    inverse, log_determinant = _invert_factor(invert, *primals)
    matrix_tangent, diagonal_tangent = tangents
    size = len(inverse)
    if isinstance(diagonal_tangent, SymbolicZero):
        diagonal_tangent = jnp.zeros(size, inverse.dtype)
    product = inverse * diagonal_tangent
    if not isinstance(matrix_tangent, SymbolicZero):
        product = product + inverse @ matrix_tangent
    lower_mask = np.tri(size, dtype=inverse.dtype) - np.eye(size, dtype=inverse.dtype) / 2
    inverse_tangent = -((product @ inverse.T) * lower_mask) @ inverse
    return (inverse, log_determinant), (inverse_tangent, jnp.sum(product * inverse))
