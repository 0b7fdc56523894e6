"""Products with a prior's transform. That of a centered, unpenalized term is a diagonal matrix plus one of rank 1."""

import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import Array

MIN_SPLIT_SIZE = 400  # of both matrices; below it, a dense product is faster than finding the split
MAX_SPARSE_FILL = 0.02


def multiply_by_transform(values: Array, transform: Array, is_transposed: bool = False) -> Array:
    """Return `values @ transform`, or `values @ transform.T`, in quadratic time if that structure allows it."""
    is_large = isinstance(values, np.ndarray) and values.ndim == 2 and min(values.shape) >= MIN_SPLIT_SIZE
    if not (is_large and isinstance(transform, np.ndarray) and (parts := _split_rank_one(transform))):
        return values @ (transform.T if is_transposed else transform)
    remainder, left, right = parts
    if is_transposed:
        remainder, left, right = remainder.T, right, left
    product = values @ remainder
    product += np.outer(values @ left, right)
    return product


def _split_rank_one(matrix: np.ndarray) -> tuple[sparse.csr_array, np.ndarray, np.ndarray] | None:
    """Return S, u and v with `matrix` = S + u v', where v is its first row, or None unless S is sparse."""
    right = matrix[0]
    if len(right) < MIN_SPLIT_SIZE or not right[1:].any():
        return None
    pivot = 1 + np.argmax(np.abs(right[1:]))
    left = np.where(np.arange(len(matrix)) == pivot, 0, matrix[:, pivot] / right[pivot])
    remainder = matrix - np.outer(left, right)
    index = np.flatnonzero(remainder != 0)
    if len(index) > MAX_SPARSE_FILL * matrix.size:
        return None
    return sparse.csr_array((remainder.flat[index], np.divmod(index, len(right))), matrix.shape), left, right
