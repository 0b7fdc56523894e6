"""The Gram matrix X'WX, in block-arrow form, accumulated in float64 by `bincount`."""

from dataclasses import replace
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np

from jaxvcm.core.arrays import Array, get_block_slices, get_namespace, pytree
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix, take_rows
from jaxvcm.core.group_correlations import GroupMatrix
from jaxvcm.core.predictors import PredictorMatrix
from jaxvcm.core.priors import ModelPrior
from jaxvcm.linalg.cell_products import scatter_products, sum_cell_products
from jaxvcm.linalg.products import DENSE_CHUNK_ROWS, compute_transposed_product, sum_row_chunks, to_dense

MIN_WIDE_STENCIL_SIZE = 8  # from here, sorting the rows by cell is faster than a bincount for each pair of columns
MAX_DENSE_OPERATIONS = 6e6  # up to here, one BLAS product is faster than many small bincounts

type BlockProducts = dict[tuple[int, int], np.ndarray]


@pytree
class Gram:
    """A symmetric matrix whose trailing part, K terms on the same G groups, couples no two groups.

    `dense` has shape `(D, D)`, `cross` `(K, G, D)` and `blocks` `(K, K, G)`. Without groups, K is zero.
    """

    dense: Array
    cross: Array
    blocks: Array

    def split(self, vector: Array) -> tuple[Array, Array]:
        """Split the last axis into shapes `(..., D)` and `(..., K, G)`."""
        dense_size = len(self.dense)
        return vector[..., :dense_size], vector[..., dense_size:].reshape(*vector.shape[:-1], *self.cross.shape[:2])

    def matvec(self, vector: Array) -> Array:
        """Multiply vectors that lie along the last axis."""
        if not len(self.cross):
            return vector @ self.dense
        xp = get_namespace(self, vector)
        head, tail = self.split(vector)
        cross = self.cross.reshape(-1, len(self.dense))
        within_groups = xp.einsum("ijg,...jg->...ig", self.blocks, tail).reshape(*head.shape[:-1], -1)
        head_product = head @ self.dense + tail.reshape(within_groups.shape) @ cross
        return xp.concatenate([head_product, head @ cross.T + within_groups], -1)

    def scale(self, factor: Array) -> Gram:
        return Gram(self.dense * factor, self.cross * factor, self.blocks * factor)

    def mask(self, is_kept: Array) -> Gram:
        """Return the matrix with zeros in the rows and columns outside the mask `is_kept`."""
        head, tail = self.split(is_kept)
        return Gram(
            dense=self.dense * head * head[:, None],
            cross=self.cross * head * tail[:, :, None],
            blocks=self.blocks * tail * tail[:, None],
        )

    def add_within_groups(self, addend: GroupMatrix) -> Gram:
        """Return the sum with the matrix that has a copy of `addend` for each group."""
        xp = get_namespace(self, addend)
        dense_size = len(self.dense)
        if addend.start < dense_size:
            matrix = xp.kron(addend.matrix, xp.eye(addend.group_count, dtype=self.dense.dtype))
            return replace(self, dense=self.dense + xp.pad(matrix, (addend.start, dense_size - addend.span.stop)))
        group_count = self.blocks.shape[2]  # with several predictors, a block of `addend` is a term for each
        matrix = xp.kron(addend.matrix, xp.eye(addend.group_count // group_count, dtype=self.dense.dtype))
        start = (addend.start - dense_size) // group_count
        matrix = xp.pad(matrix, (start, len(self.blocks) - start - len(matrix)))
        return replace(self, blocks=self.blocks + matrix[:, :, None])

    def pull_back(self, prior: ModelPrior) -> Gram:
        """Return T' X'WX T, the same quadratic form in the prior's innovations."""
        group_blocks = prior.blocks[len(prior.blocks) - prior.block_diagonal_term_count :]
        diagonals = np.concatenate([np.zeros(0), *(block.transform for block in group_blocks)])
        diagonals = diagonals.reshape(self.cross.shape[:2])
        return Gram(
            dense=prior.pull_back(prior.pull_back(self.dense).T),
            cross=prior.pull_back(self.cross) * diagonals[:, :, None],
            blocks=self.blocks * diagonals[:, None] * diagonals,
        )


def compute_gram(rows: DesignMatrix, weights: Array, block_sizes: list[int], block_diagonal_term_count: int) -> Gram:
    """Return X'WX, where the last `block_diagonal_term_count` blocks share one grouping factor."""
    if isinstance(rows, PredictorMatrix):
        return _compute_predictor_gram(rows, weights, block_sizes, block_diagonal_term_count)
    size = sum(block_sizes)
    is_small = rows.bases and not block_diagonal_term_count and len(rows) * size**2 <= MAX_DENSE_OPERATIONS
    if is_small or rows.is_dense:
        dense = sum_row_chunks(
            lambda chunk: _compute_dense_product(to_dense(rows.take(chunk), size), take_rows(weights, chunk)),
            len(rows),
            len(rows) if is_small else DENSE_CHUNK_ROWS,
        )
        return Gram(dense, np.zeros((0, 0, size)), np.zeros((0, 0, 0)))
    dense_block_count = len(block_sizes) - block_diagonal_term_count
    rows, block_sizes = _split_group_blocks(rows, block_sizes, dense_block_count)
    block_diagonal_term_count = len(block_sizes) - dense_block_count
    slices = get_block_slices(block_sizes)
    dense_size = slices[dense_block_count - 1].stop
    group_count = block_sizes[-1] if block_diagonal_term_count else 0
    gram = Gram(
        dense=np.zeros((dense_size, dense_size)),
        cross=np.zeros((block_diagonal_term_count, group_count, dense_size)),
        blocks=np.zeros((block_diagonal_term_count, block_diagonal_term_count, group_count)),
    )

    def compute_chunk(chunk: slice) -> BlockProducts:
        return _compute_block_products(rows.take(chunk), take_rows(weights, chunk), slices, dense_block_count)

    for (left, right), block in sum_row_chunks(compute_chunk, len(rows)).items():
        if right < dense_block_count:
            gram.dense[slices[left], slices[right]] = block
            gram.dense[slices[right], slices[left]] = block.T
        elif left < dense_block_count:
            gram.cross[right - dense_block_count, :, slices[left]] = block.T
        else:
            gram.blocks[left - dense_block_count, right - dense_block_count] = block
            gram.blocks[right - dense_block_count, left - dense_block_count] = block
    return gram


def _compute_predictor_gram(
    rows: PredictorMatrix, weights: np.ndarray, block_sizes: list[int], block_diagonal_term_count: int
) -> Gram:
    """`weights` has shape `(predictors, predictors, rows)`. Each pair of copies is the Gram matrix of one predictor."""
    copy_count = rows.layout.copy_count
    sizes = rows.layout.reduce_sizes(block_sizes)
    dense_size = sum(block_sizes[: len(block_sizes) - block_diagonal_term_count])
    group_count = sizes[-1] // rows.bases[-1].index.shape[1] if block_diagonal_term_count else 0
    term_count = (sum(block_sizes) - dense_size) // max(group_count, 1)
    gram = Gram(
        dense=np.zeros((dense_size, dense_size)),
        cross=np.zeros((term_count, group_count, dense_size)),
        blocks=np.zeros((term_count, term_count, group_count)),
    )
    dense_index, group_index = np.hsplit(
        rows.index[:, : sum(sizes)], [sum(sizes[: len(sizes) - block_diagonal_term_count])]
    )
    term_index = (group_index[:, :: max(group_count, 1)] - dense_size) // max(group_count, 1)
    for pair in combinations_with_replacement(range(copy_count), 2):
        part = compute_gram(rows.single_copy, weights[pair], sizes, block_diagonal_term_count)
        for left, right in pair, pair[::-1]:
            gram.dense[np.ix_(dense_index[left], dense_index[right])] = part.dense
            gram.cross[np.ix_(term_index[left], np.arange(group_count), dense_index[right])] = part.cross
            gram.blocks[np.ix_(term_index[left], term_index[right])] = part.blocks
    for index, constant_weights in zip(np.r_[rows.constant_slice], weights[copy_count:]):
        head, gram.cross[:, :, index] = gram.split(compute_transposed_product(rows, constant_weights, sum(block_sizes)))
        gram.dense[index] = gram.dense[:, index] = head
    return gram


def _split_group_blocks(
    rows: DesignMatrix, block_sizes: list[int], dense_block_count: int
) -> tuple[DesignMatrix, list[int]]:
    """Make each coefficient of a group's curve a term of its own."""
    bases = list(rows.bases[: dense_block_count - 1])
    sizes = block_sizes[:dense_block_count]
    for basis, size in zip(rows.bases[dense_block_count - 1 :], block_sizes[dense_block_count:]):
        for index, weight in zip(basis.index.T, basis.weight.T):
            bases.append(Basis(index[:, None], weight[:, None]))
            sizes.append(size // basis.index.shape[1])
    return replace(rows, bases=tuple(bases)), sizes


def _compute_dense_product(matrix: np.ndarray, weights: Array) -> np.ndarray:
    return (matrix.T * weights) @ matrix if np.ndim(weights) else weights * (matrix.T @ matrix)


class _Stencil(NamedTuple):
    """Basis columns whose indices are `first_index + shift`, modulo the block's size, for each of `shifts`.

    They share one `bincount` key. Segments and B-splines are one stencil; arbitrary indices are one for each column.
    """

    first_index: np.ndarray
    shifts: list[int]
    weights: list[np.ndarray]


def _find_stencils(basis: Basis, span: slice) -> list[_Stencil]:
    size = span.stop - span.start
    stencils: list[_Stencil] = []
    first_index = basis.index[:, 0]
    for index, weight in zip(basis.index.T, basis.weight.T):
        shift = int(index[0] - first_index[0]) % size
        if stencils and _is_shifted(index, first_index, shift, size):
            stencils[-1].shifts.append(shift)
            stencils[-1].weights.append(weight)
        else:
            first_index = index
            stencils.append(_Stencil(index.astype(np.intp) - span.start, [0], [weight]))
    return stencils


def _is_shifted(index: np.ndarray, first_index: np.ndarray, shift: int, size: int) -> bool:
    difference = index - first_index
    is_equal = difference == shift
    return bool(is_equal.all() or (is_equal | (difference == shift - size)).all())


def _compute_block_products(
    rows: DesignMatrix, weights: Array, slices: list[slice], dense_block_count: int
) -> BlockProducts:
    """Return the upper blocks of X'WX. A pair of block-diagonal terms gives only its diagonal."""
    is_unweighted = np.ndim(weights) == 0 and weights == 1
    weighted_columns = rows.columns if is_unweighted else rows.columns * weights
    sizes = [span.stop - span.start for span in slices]
    stencils = {block: _find_stencils(basis, slices[block]) for block, basis in enumerate(rows.bases, 1)}
    products = {(0, 0): weighted_columns @ rows.columns.T}
    for cell_stencils in _group_wide_stencils(stencils, dense_block_count):
        products |= _multiply_within_cells(cell_stencils, rows.columns, weights, sizes)
    for block, block_stencils in stencils.items():
        if (0, block) not in products:
            products[0, block] = sum(_multiply_columns(weighted_columns, each, sizes[block]) for each in block_stencils)
    for left, right in combinations_with_replacement(stencils, 2):
        if (left, right) in products:
            continue
        shape = (sizes[left], sizes[right])
        products[left, right] = np.zeros(shape if left < dense_block_count else shape[0])
        for left_stencil, right_stencil in product(stencils[left], stencils[right]):
            left_weights = left_stencil.weights if is_unweighted else [weights * each for each in left_stencil.weights]
            if left >= dense_block_count:
                values = left_weights[0] * right_stencil.weights[0]
                products[left, right] += np.bincount(left_stencil.first_index, values, shape[0])
            elif left_stencil is right_stencil:
                _add_banded_product(products[left, right], left_weights, right_stencil)
            else:
                _add_cross_product(products[left, right], left_stencil._replace(weights=left_weights), right_stencil)
    return products


def _group_wide_stencils(stencils: dict[int, list[_Stencil]], dense_block_count: int) -> list[dict[int, _Stencil]]:
    """Return the dense blocks that are one wide stencil, in sets whose rows fall into the same cells."""
    sets: list[dict[int, _Stencil]] = []
    for block, (stencil, *others) in stencils.items():
        if others or len(stencil.shifts) < MIN_WIDE_STENCIL_SIZE or block >= dense_block_count:
            continue
        matches = (each for each in sets if np.array_equal(each[min(each)].first_index, stencil.first_index))
        if (match := next(matches, None)) is None:
            sets.append({block: stencil})
        else:
            match[block] = stencil
    return sets


def _multiply_within_cells(
    stencils: dict[int, _Stencil], columns: np.ndarray, weights: Array, sizes: list[int]
) -> BlockProducts:
    """Return the products of blocks that share `first_index` with each other, and with the ordinary `columns`."""
    values = [weight for stencil in stencils.values() for weight in stencil.weights]
    cells, sums = sum_cell_products(stencils[min(stencils)].first_index, [*values, *columns], len(values), weights)
    indices = {block: (cells[:, None] + stencil.shifts) % sizes[block] for block, stencil in stencils.items()}
    indices[0] = np.tile(np.arange(len(columns)), (len(cells), 1))
    spans = dict(zip(indices, get_block_slices([index.shape[1] for index in indices.values()])))
    return {
        (left, right): scatter_products(
            sums[:, spans[right], spans[left]].mT, indices[left], indices[right], (sizes[left], sizes[right])
        )
        for left, right in combinations_with_replacement([0, *stencils], 2)
        if right
    }


def _multiply_columns(columns: np.ndarray, stencil: _Stencil, size: int) -> np.ndarray:
    block = np.zeros((len(columns), size))
    for block_row, column in zip(block, columns):
        for shift, weight in zip(stencil.shifts, stencil.weights):
            block_row += np.roll(np.bincount(stencil.first_index, column * weight, size), shift)
    return block


def _add_banded_product(block: np.ndarray, left_weights: list[np.ndarray], stencil: _Stencil) -> None:
    size = len(block)
    indices = [(np.arange(size) + shift) % size for shift in stencil.shifts]
    for left, right in combinations_with_replacement(range(len(indices)), 2):
        sums = np.bincount(stencil.first_index, left_weights[left] * stencil.weights[right], size)
        block[indices[left], indices[right]] += sums
        if left != right:
            block[indices[right], indices[left]] += sums


def _add_cross_product(block: np.ndarray, left: _Stencil, right: _Stencil) -> None:
    flat_index = left.first_index * block.shape[1] + right.first_index
    for left_shift, left_weight in zip(left.shifts, left.weights):
        for right_shift, right_weight in zip(right.shifts, right.weights):
            sums = np.bincount(flat_index, left_weight * right_weight, block.size).reshape(block.shape)
            block += np.roll(sums, (left_shift, right_shift), axis=(0, 1))
