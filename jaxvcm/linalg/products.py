"""X b and X'v on the host, in float64, over cache-sized chunks of rows."""

from collections.abc import Callable
from functools import reduce

import jax
import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import get_block_slices
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.predictors import PredictorMatrix
from jaxvcm.runtime.threads import CHUNK_ROWS, map_row_chunks, parallel_map

PARTIAL_SUM_COUNT = 8
DENSE_CHUNK_ROWS = 2**11  # a chunk of a dense matrix stays in cache


def sum_row_chunks[Tree](function: Callable[[slice], Tree], row_count: int, chunk_size: int = CHUNK_ROWS) -> Tree:
    """Sum a pytree over chunks of rows in a fixed order, so that the result does not depend on the thread count."""
    chunks = [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]

    def add_trees(left: Tree, right: Tree) -> Tree:
        return jax.tree.map(np.add, left, right)

    partitions = [chunks[start::PARTIAL_SUM_COUNT] for start in range(min(PARTIAL_SUM_COUNT, len(chunks)))]
    return reduce(add_trees, parallel_map(lambda partition: reduce(add_trees, map(function, partition)), partitions))


def compute_predictor(rows: DesignMatrix, coefficients: np.ndarray) -> np.ndarray:
    """Return X b + offset, of shape `(rows,)` or `(predictors, rows)`."""
    return np.hstack(map_row_chunks(lambda chunk: rows.take(chunk).compute_predictor(coefficients), len(rows)))


def compute_transposed_product(rows: DesignMatrix, values: np.ndarray, coefficient_count: int) -> np.ndarray:
    """Return X'v, of shape `(coefficient_count,)`, for `values` in the shape of the predictor."""
    if isinstance(rows, PredictorMatrix):
        total = np.zeros(coefficient_count)
        for index, copy_values in zip(rows.index, values):
            np.add.at(total, index, compute_transposed_product(rows.single_copy, copy_values, len(index)))
        total[rows.constant_slice] = values[rows.layout.copy_count :].sum(axis=1)
        return total

    def compute_chunk(chunk: slice) -> np.ndarray:
        chunk_rows = rows.take(chunk)
        if rows.is_dense:
            return np.concatenate([values[chunk] @ block for block in chunk_rows.get_dense_blocks()])
        product = np.zeros(coefficient_count)
        product[: len(chunk_rows.columns)] = chunk_rows.columns @ values[chunk]
        for index, weight in chunk_rows.get_gathers():
            product += np.bincount(index, weight * values[chunk], coefficient_count)
        return product

    return sum_row_chunks(compute_chunk, len(rows))


def to_sparse(rows: DesignMatrix, coefficient_count: int) -> sparse.csr_array:
    """Return X as a sparse matrix of shape `(rows, coefficient_count)`. Several predictors' rows follow in turn."""
    if isinstance(rows, PredictorMatrix):
        return sparse.csr_array(sparse.vstack(split_predictors(rows, coefficient_count), format="csr"))
    column_index = np.tile(np.arange(len(rows.columns)), (len(rows), 1))
    index = np.hstack([column_index, *(np.broadcast_to(basis.index, basis.weight.shape) for basis in rows.bases)])
    weight = np.hstack([rows.columns.T, *(basis.weight for basis in rows.bases)])
    row_starts = np.arange(len(rows) + 1) * index.shape[1]
    return sparse.csr_array((weight.ravel(), index.ravel(), row_starts), shape=(len(rows), coefficient_count))


def split_predictors(rows: PredictorMatrix, coefficient_count: int) -> list[sparse.csr_array]:
    """Return the matrix of each predictor, of shape `(rows, coefficient_count)`."""
    single = to_sparse(rows.single_copy, rows.index.shape[1])
    parts = [(single.data.copy(), index[single.indices], single.indptr.copy()) for index in rows.index]
    for index in np.r_[rows.constant_slice]:
        parts.append((np.ones(len(rows)), np.full(len(rows), index), np.arange(len(rows) + 1)))
    return [sparse.csr_array(part, shape=(len(rows), coefficient_count)) for part in parts]


def combine_predictors(matrices: list[sparse.csr_array], weights: np.ndarray) -> sparse.csr_array:
    """Return the matrix of each row's sum of the predictors times `weights`, of shape `(predictors, rows)`."""
    return sparse.csr_array(sum(sparse.diags_array(each) @ matrix for matrix, each in zip(matrices, weights)))


def to_dense(rows: DesignMatrix, coefficient_count: int) -> np.ndarray:
    """Return X, of shape `(rows, coefficient_count)`."""
    if isinstance(rows, PredictorMatrix):
        return to_sparse(rows, coefficient_count).toarray()
    if rows.is_dense:
        return np.hstack(rows.get_dense_blocks())
    matrix = np.zeros((len(rows), coefficient_count))
    matrix[:, : len(rows.columns)] = rows.columns.T
    row_starts = np.arange(0, matrix.size, coefficient_count)
    for index, weight in rows.get_gathers():
        matrix.ravel()[row_starts + index] += weight
    return matrix


def to_matrix(rows: DesignMatrix, coefficient_count: int) -> np.ndarray | sparse.csr_array:
    """Return X in the format that is smaller."""
    return to_dense(rows, coefficient_count) if rows.is_dense else to_sparse(rows, coefficient_count)


def expand_bases(rows: DesignMatrix, block_sizes: list[int]) -> DesignMatrix:
    """Return a copy of `rows` with dense bases."""
    spans = get_block_slices(block_sizes)[1:]
    blocks = [np.zeros((len(rows), size)) for size in block_sizes[1:]]

    def expand_chunk(chunk: slice) -> None:
        for block, basis, span in zip(blocks, rows.bases, spans):
            flat_block = block[chunk].ravel()
            row_starts = np.arange(0, len(flat_block), block.shape[1]) - span.start
            for index, weight in zip(basis.index[chunk].T, basis.weight[chunk].T):
                flat_block[row_starts + index] += weight

    map_row_chunks(expand_chunk, len(rows), 4 * DENSE_CHUNK_ROWS)
    bases = tuple(Basis(np.arange(span.start, span.stop, dtype=np.int32), block) for span, block in zip(spans, blocks))
    return DesignMatrix(rows.columns.copy(), bases, rows.offset)


def to_array(matrix: np.ndarray | sparse.sparray) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def sum_by_level(values: np.ndarray, level_index: np.ndarray) -> np.ndarray:
    """Sum `values`, of shape `(rows,)` or `(outcomes, rows)`, over the rows of each level."""
    if values.ndim == 1:
        return np.bincount(level_index, values)
    level_index = level_index.astype(np.intp)
    return np.array([np.bincount(level_index, each) for each in values])
