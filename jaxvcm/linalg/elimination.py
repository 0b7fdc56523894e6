"""The inverse Cholesky factor of a small matrix by blocked Gaussian elimination, in XLA's own operations.

Unlike a LAPACK call, it can be part of a single CPU kernel, and its updates of rank `BLOCK_SIZE` stay in cache.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax

from jaxvcm.core.arrays import Array, pytree
from jaxvcm.linalg.gram import Gram
from jaxvcm.runtime.xla import call_as_single_kernel

BLOCK_SIZE = 6
MAX_SMALL_SIZE = 96  # LAPACK is faster for a larger matrix

_take = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_store = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


@pytree
class SmallGram(Gram):
    """A Gram matrix that a CPU factorizes by `invert_factor_by_elimination`."""


def invert_factor_by_elimination(matrix: Array) -> tuple[Array, Array]:
    """Return the inverse of the lower Cholesky factor of `matrix`, and the log determinant of `matrix`."""
    return call_as_single_kernel(_eliminate, matrix)


def _eliminate(matrix: Array) -> tuple[Array, Array]:
    """Work in place at a unit diagonal. That leaves the pivots there, and the inverse unit lower factor below."""
    size = len(matrix)
    index = jnp.arange(size)
    scale = lax.rsqrt(jnp.diagonal(matrix))

    def eliminate_block(block_index: Array, reduced: Array) -> Array:
        def add_pivot(offset: Array, panel: tuple[Array, Array]) -> tuple[Array, Array]:
            multipliers, rows = panel
            pivot_index = block_index * BLOCK_SIZE + offset
            column = _take(multipliers, pivot_index, axis=1)
            row = _take(reduced, pivot_index) - sum(column[each] * rows[each] for each in range(BLOCK_SIZE - 1))
            multiplier = jnp.where(index > pivot_index, row / _take(row, pivot_index), 0)
            return _store(multipliers, multiplier, offset), _store(rows, row + (index == pivot_index), offset)

        zeros = jnp.zeros((BLOCK_SIZE, size), matrix.dtype)
        multipliers, rows = lax.fori_loop(0, BLOCK_SIZE, add_pivot, (zeros, zeros))
        return reduced - sum(multipliers[each][:, None] * rows[each] for each in range(BLOCK_SIZE))

    reduced = lax.fori_loop(0, -(-size // BLOCK_SIZE), eliminate_block, matrix * scale * scale[:, None])
    pivots = jnp.diagonal(reduced)
    unit_inverse = jnp.where(index[:, None] > index, reduced, index[:, None] == index)
    return unit_inverse * scale * lax.rsqrt(pivots)[:, None], jnp.sum(jnp.log(pivots / scale**2))
