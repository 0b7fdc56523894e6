"""The design matrix X, stored as dense columns and one gather for each term."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxvcm.core.arrays import Array, get_namespace, pytree
from jaxvcm.core.bases import Basis


class RowWindow(NamedTuple):
    """`size` consecutive rows from a `start` that may be traced."""

    start: Array
    size: int


type RowIndex = slice | np.ndarray | RowWindow


def take_rows(values: Array, row_index: RowIndex, axis: int = 0) -> Array:
    """Select rows along `axis`. A scalar stands for every row, and is returned unchanged."""
    if not np.ndim(values):
        return values
    if isinstance(row_index, RowWindow):
        return jax.lax.dynamic_slice_in_dim(values, row_index.start, row_index.size, axis)
    return values[(slice(None),) * axis + (row_index,)]


def is_dense_basis(basis: Basis) -> bool:
    return np.ndim(basis.index) < np.ndim(basis.weight)


def _take_basis_rows(basis: Basis, row_index: RowIndex) -> Basis:
    index = basis.index if is_dense_basis(basis) else take_rows(basis.index, row_index)
    return Basis(index, take_rows(basis.weight, row_index))


@pytree
class DesignMatrix:
    """`columns` has shape `(columns, rows)`, each basis `(rows, width)`, and `offset` `(rows,)` or `()`.

    The coefficients form one vector that starts with those of `columns`. Each basis indexes that vector, and its
    weights include the term's covariate. If the matrix `is_dense`, as it is with absorbed effects, each basis has a
    weight for every coefficient of its term, and an `index` of shape `(width,)`.
    """

    columns: Array
    bases: tuple[Basis, ...]
    offset: Array

    def __len__(self) -> int:
        return self.columns.shape[1]

    @property
    def is_dense(self) -> bool:
        return any(map(is_dense_basis, self.bases))

    def take(self, row_index: RowIndex) -> DesignMatrix:
        return DesignMatrix(
            columns=take_rows(self.columns, row_index, axis=1),
            bases=tuple(_take_basis_rows(basis, row_index) for basis in self.bases),
            offset=take_rows(self.offset, row_index),
        )

    def pad_blocks(self, sizes: Sequence[int], padded_sizes: Sequence[int]) -> DesignMatrix:
        """Return the matrix for coefficients whose blocks are padded from `sizes` to `padded_sizes`."""
        shifts = np.cumsum(np.subtract(padded_sizes, sizes)).tolist()
        bases = tuple(Basis(basis.index + shift, basis.weight) for basis, shift in zip(self.bases, shifts))
        return DesignMatrix(self.columns, bases, self.offset)

    def get_gathers(self) -> list[tuple[Array, Array]]:
        """Return every (index, weight) column of every term, of shape `(rows,)`. A dense one's index is a scalar."""
        return [pair for basis in self.bases for pair in zip(basis.index.T, basis.weight.T)]

    def get_dense_blocks(self) -> list[Array]:
        """Return the blocks of a matrix that `is_dense` or has no bases, each of shape `(rows, width)`."""
        return [self.columns.T, *(basis.weight for basis in self.bases)]

    def matvec(self, coefficients: Array) -> Array:
        """Return X b, for `coefficients` of shape `(coefficients,)` or `(coefficients, draws)`."""
        product = (coefficients[: len(self.columns)].T @ self.columns).T  # XLA would copy transposed columns
        for basis in self.bases:
            if is_dense_basis(basis):
                product += basis.weight @ coefficients[basis.index]
                continue
            for index, weight in zip(basis.index.T, basis.weight.T):
                product += (weight if coefficients.ndim == 1 else weight[:, None]) * coefficients[index]
        return product

    def compute_predictor(self, coefficients: Array) -> Array:
        """Return X b + offset, of shape `(rows,)` or `(rows, draws)`."""
        needs_draw_axis = coefficients.ndim == 2 and np.ndim(self.offset)
        return self.matvec(coefficients) + (self.offset[..., None] if needs_draw_axis else self.offset)

    def compute_row_variance(self, covariance: Array) -> Array:
        """Return the diagonal of X V X', where V is the `covariance` of the coefficients."""
        if hasattr(covariance, "compute_row_variance"):  # it is not a dense array
            return covariance.compute_row_variance(self)
        xp = get_namespace(self, covariance)
        column_count = len(self.columns)
        if self.is_dense:
            matrix = xp.concatenate(self.get_dense_blocks(), axis=1)
            size = matrix.shape[1]
            return xp.maximum(xp.sum((matrix @ covariance[:size, :size]) * matrix, axis=1), 0)
        gathers = self.get_gathers()
        flat_covariance = covariance.ravel()

        def gather_entries(row: Array, column: Array) -> Array:  # a flat gather with no bounds check is the fastest
            return flat_covariance.take(row * len(covariance) + column, mode="clip")

        variance = xp.sum((covariance[:column_count, :column_count] @ self.columns) * self.columns, axis=0)
        for gather_index, (index, weight) in enumerate(gathers):
            cross_terms = sum(gather_entries(column, index) * self.columns[column] for column in range(column_count))
            for other_index, other_weight in gathers[:gather_index]:
                cross_terms += gather_entries(other_index, index) * other_weight
            variance += weight * (2 * cross_terms + weight * gather_entries(index, index))
        return xp.maximum(variance, 0)
