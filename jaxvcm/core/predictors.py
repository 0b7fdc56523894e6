"""Several linear predictors for each row: copies of the formula's predictor, and then constants.

Arrays have the predictors on leading axes: `eta` and a score have shape `(predictors, rows)`, and an information or a
covariance `(predictors, predictors, rows)`. With a single predictor those axes are absent.

Each block of the coefficient vector holds its copies in turn, and the constants end the first block. All copies of a
term therefore have one `Prior`, with one set of learned scales.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, get_block_slices, get_namespace, pad_array, pytree, static
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix, RowIndex, take_rows

INDEX_PADDING = 64  # `PredictorMatrix.index` is padded to a multiple of this, so that a sweep's fits share programs
MIN_PIVOT = 1e-30
MIN_RELATIVE_PIVOT = 1e-6  # to its diagonal entry; a smaller one is rounding error, even in float32


class PredictorLayout(NamedTuple):
    """The number of copies of the formula's predictor, and of further predictors that are equal in all rows."""

    copy_count: int = 1
    constant_count: int = 0

    def expand_sizes(self, sizes: Sequence[int]) -> list[int]:
        """Return the sizes of the blocks, from their `sizes` in one copy."""
        return [self.copy_count * sizes[0] + self.constant_count, *(self.copy_count * size for size in sizes[1:])]

    def reduce_sizes(self, sizes: Sequence[int]) -> list[int]:
        """Invert `expand_sizes`."""
        return [(sizes[0] - self.constant_count) // self.copy_count, *(size // self.copy_count for size in sizes[1:])]

    def build_index(self, sizes: Sequence[int]) -> np.ndarray:
        """Return the position of each copy's coefficients, in shape `(copy_count, sum(sizes))`."""
        spans = get_block_slices(self.expand_sizes(sizes))
        blocks = [span.start + np.arange(self.copy_count * size) for span, size in zip(spans, sizes)]
        return np.hstack([block.reshape(self.copy_count, -1) for block in blocks]).astype(np.int32)

    def get_constant_slice(self, column_count: int) -> slice:
        return slice(self.copy_count * column_count, self.copy_count * column_count + self.constant_count)

    def expand_values(self, values: np.ndarray, sizes: Sequence[int], constant_value: Array) -> np.ndarray:
        """Repeat `values`, which has an entry for each coefficient of one copy, for the whole coefficient vector."""
        expanded = np.empty(sum(self.expand_sizes(sizes)), values.dtype)
        expanded[self.build_index(sizes)] = values
        expanded[self.get_constant_slice(sizes[0])] = constant_value
        return expanded


@pytree
class PredictorMatrix(DesignMatrix):
    """The design matrix of all predictors. `columns` and `bases` are those of one copy.

    `index` is that of `PredictorLayout.build_index`, padded with zeros that no row reads. `offset` has shape
    `(predictors, rows)` or `()`.
    """

    index: Array
    layout: PredictorLayout = static()

    @classmethod
    def expand(cls, rows: DesignMatrix, layout: PredictorLayout, sizes: Sequence[int]) -> PredictorMatrix:
        """`sizes` are those of the blocks of `rows`. Its offset is added to the first predictor."""
        offset = rows.offset
        if np.ndim(offset):
            offset = pad_array(offset[None], (sum(layout), len(rows)))
        return cls(rows.columns, rows.bases, offset, _pad_index(layout.build_index(sizes), sum(sizes)), layout)

    @property
    def single_copy(self) -> DesignMatrix:
        return DesignMatrix(self.columns, self.bases, 0.0)

    @property
    def constant_slice(self) -> slice:
        return self.layout.get_constant_slice(len(self.columns))

    def take(self, row_index: RowIndex) -> PredictorMatrix:
        rows = self.single_copy.take(row_index)
        return replace(self, columns=rows.columns, bases=rows.bases, offset=take_rows(self.offset, row_index, axis=1))

    def pad_blocks(self, sizes: Sequence[int], padded_sizes: Sequence[int]) -> PredictorMatrix:
        spans = get_block_slices(padded_sizes)
        positions = np.concatenate([span.start + np.arange(size) for span, size in zip(spans, sizes)])
        index = positions[self.layout.build_index(self.layout.reduce_sizes(sizes))].astype(np.int32)
        return replace(self, index=pad_array(index, (len(index), sum(self.layout.reduce_sizes(padded_sizes)))))

    def matvec(self, coefficients: Array) -> Array:
        """Return shape `(predictors, rows)`, or `(predictors, rows, draws)`."""
        xp = get_namespace(self, coefficients)
        coefficients = xp.asarray(coefficients)
        products = [self._multiply_copy(copy_index, coefficients) for copy_index in range(self.layout.copy_count)]
        constants = [xp.broadcast_to(value, products[0].shape) for value in coefficients[self.constant_slice]]
        return xp.stack([*products, *constants])

    def _multiply_copy(self, copy_index: int, coefficients: Array) -> Array:
        """Gather the copy's coefficients, or for few rows their indices, which is cheaper."""
        index = self.index[copy_index]
        if len(self) >= len(index):
            return self.single_copy.matvec(coefficients[index])
        index = get_namespace(self).asarray(index)
        column_count = len(self.columns)
        column_coefficients = coefficients[copy_index * column_count : (copy_index + 1) * column_count]
        terms = DesignMatrix(self.columns[:0], tuple(Basis(index[each.index], each.weight) for each in self.bases), 0.0)
        return DesignMatrix(self.columns, (), 0.0).matvec(column_coefficients) + terms.matvec(coefficients)

    def compute_row_variance(self, covariance: Array) -> Array:
        """Return the covariance of each row's predictors, of shape `(predictors, predictors, rows)`."""
        if hasattr(covariance, "compute_row_variance"):  # it is not a dense array
            return covariance.compute_row_variance(self)
        xp = get_namespace(self, covariance)

        def compute_sum_variance(pair: Array) -> Array:
            left, right = xp.asarray(self.index)[pair]
            summed = covariance[left] + covariance[right]
            return self.single_copy.compute_row_variance(summed[:, left] + summed[:, right])

        copy_count = self.layout.copy_count
        copies = assemble_covariance(compute_sum_variance, copy_count, xp)
        if not self.layout.constant_count:
            return copies
        constants = xp.moveaxis(self.matvec(covariance[:, self.constant_slice]), 2, 1)
        return xp.concatenate([xp.concatenate([copies, constants[:copy_count].swapaxes(0, 1)]), constants], axis=1)


def _pad_index(index: np.ndarray, size: int) -> np.ndarray:
    return pad_array(index, (len(index), -(-size // INDEX_PADDING) * INDEX_PADDING))


def assemble_covariance(compute_sum_variance: Callable[[Array], Array], count: int, xp: ModuleType = np) -> Array:
    """Return the covariances of `count` variables, from the variance of the sum of each pair of their indices."""
    pairs = np.column_stack(np.triu_indices(count))
    sums = np.array(list(map(compute_sum_variance, pairs))) if xp is np else jax.lax.map(compute_sum_variance, pairs)
    pair_index = np.zeros((count, count), int)
    pair_index[*pairs.T] = pair_index[*pairs.T[::-1]] = np.arange(len(pairs))
    variances = sums[np.diagonal(pair_index)] / 4
    return (sums[pair_index] - variances - variances[:, None]) / 2


def differentiate_rows(compute_kernel: Callable[[Array], Array], eta: Array) -> tuple[Array, Array, Array]:
    """Return each row's log kernel, score and observed information. A row's kernel depends on its own `eta` alone."""
    if eta.ndim == 1:
        ones = jnp.ones_like(eta)
        (kernel, score), (_, slope) = jax.jvp(lambda point: jax.jvp(compute_kernel, (point,), (ones,)), (eta,), (ones,))
        return kernel, score, -slope
    score, multiply_hessian = jax.linearize(jax.grad(lambda point: jnp.sum(compute_kernel(point))), eta)
    directions = jnp.broadcast_to(jnp.eye(len(eta), dtype=eta.dtype)[:, :, None], (len(eta), *eta.shape))
    return compute_kernel(eta), score, -jax.vmap(multiply_hessian)(directions)


def multiply_rows(matrices: Array, vectors: Array) -> Array:
    """Multiply each row's vector by its matrix. `vectors` may have further leading axes."""
    if np.ndim(matrices) < 3:
        return matrices * vectors
    return get_namespace(matrices, vectors).einsum("ijr,...jr->...ir", matrices, vectors)


def square_rows(vectors: Array) -> Array:
    """Return the outer product of each row's vector with itself."""
    return vectors**2 if np.ndim(vectors) < 2 else vectors * vectors[:, None]


def factorize_rows(matrices: Array) -> Array:
    """Return the columns of each row's Cholesky factor, along the first axis. The matrices may be singular."""
    xp = get_namespace(matrices)
    if np.ndim(matrices) < 3:
        return xp.sqrt(matrices)[None]
    columns = []
    remainder = matrices
    for index in range(len(matrices)):
        pivot = remainder[index, index]
        is_positive = pivot > MIN_RELATIVE_PIVOT * matrices[index, index] + MIN_PIVOT
        columns.append(is_positive * remainder[index] / xp.sqrt(xp.where(is_positive, pivot, 1)))
        remainder = remainder - square_rows(columns[-1])
    return xp.stack(columns)
