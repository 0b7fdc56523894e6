"""Cross-products of wide gathers, such as those of a surface, by one BLAS product for the rows of each cell."""

from itertools import pairwise

import numpy as np

from jaxvcm.core.arrays import Array


def sum_cell_products(
    cell_index: np.ndarray, values: list[np.ndarray], left_count: int, weights: Array
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells that have rows and, for each, the weighted products of the first `left_count` values with all.

    `cell_index` and each of `values` have shape `(rows,)`. The products have shape `(cells, left_count, len(values))`.
    """
    counts = np.bincount(cell_index)
    order = np.argsort(cell_index.astype(np.min_scalar_type(len(counts))), kind="stable")  # a radix sort
    right = np.empty((len(values), len(order)))
    for row, column in zip(right, values):
        np.take(np.asarray(column, float), order, out=row, mode="clip")
    left = right[:left_count] * weights[order] if np.ndim(weights) else right[:left_count]
    cells = np.flatnonzero(counts)
    bounds = np.cumulative_sum(counts[cells], include_initial=True)
    products = np.array([left[:, start:stop] @ right[:, start:stop].T for start, stop in pairwise(bounds)])
    return cells, products if np.ndim(weights) else weights * products


def scatter_products(
    products: np.ndarray, left_index: np.ndarray, right_index: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Sum `products`, of shape `(cells, m, n)`, into a matrix, at indices of shapes `(cells, m)` and `(cells, n)`."""
    flat_index = left_index[:, :, None] * shape[1] + right_index[:, None, :]
    return np.bincount(flat_index.ravel(), products.ravel(), shape[0] * shape[1]).reshape(shape)
