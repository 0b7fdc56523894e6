"""The precision I + R' X'WX R of the standard normal innovations z, where b = b0 + R z, in a form that JAX can trace.

It is the counterpart of `linalg.gram`, whose sums run on the host. With K effects for each of G groups, the matrix is
a block arrow, whose cost is linear in G.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix, is_dense_basis
from jaxvcm.core.noise import Noise
from jaxvcm.core.predictors import PredictorMatrix
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem

# Relative to the diagonal, in units in the last place. Each is tried in turn, since rounding error in float32 can
# exceed the prior's precision in directions that the rows do not determine.
JITTER_ULPS = (0, 4, 32, 256, 2048)


class PrecisionFactor(NamedTuple):
    """`schur_root` `(D, D)` is the Cholesky factor of the Schur complement of the groups' blocks.

    `block_inverse` has shape `(K, K, G)`, and `regression` `(K G, D)` is its product with the cross block.
    """

    schur_root: Array
    block_inverse: Array
    regression: Array
    log_determinant: Array

    def solve(self, vector: Array) -> Array:
        head, tail = jnp.split(vector, [len(self.schur_root)])
        head = cho_solve((self.schur_root, True), head - tail @ self.regression)
        tail = jnp.sum(self.block_inverse * tail.reshape(self.block_inverse.shape[1:]), axis=1)
        return jnp.concatenate([head, tail.ravel() - self.regression @ head])


def factorize_precision(problem: Problem, hyperparameters: Values, information: Array) -> PrecisionFactor:
    """`information` is W, of shape `(rows,)` or `(predictors, predictors, rows)`. An indefinite matrix gives NaN."""
    prior = problem.prior
    gram, blocks = _compute_gram(problem, information)
    dense_size = gram.shape[1]

    def pull_back(gradient: Array) -> Array:
        return _pull_back(prior, hyperparameters, gradient)

    precision = pull_back(pull_back(gram.T).T)
    dense, cross = jnp.split(precision, [precision.shape[1]])
    dense = dense + jnp.eye(len(dense))
    rounding_error = jnp.finfo(dense.dtype).eps * jnp.abs(jnp.diagonal(dense))
    log_determinant: Array = 0.0
    if effect_count := len(blocks):
        for _ in range(2):
            padded = jnp.pad(blocks.reshape(effect_count, -1), ((0, 0), (dense_size, 0)))
            blocks = pull_back(padded)[:, len(dense) :].reshape(blocks.shape).swapaxes(0, 1)
        roots = jnp.linalg.cholesky(blocks.T + jnp.eye(effect_count))
        log_determinant = 2 * jnp.sum(jnp.log(jnp.linalg.diagonal(roots)))
        blocks = cho_solve((roots, True), jnp.broadcast_to(jnp.eye(effect_count), roots.shape)).T
        regression = jnp.einsum("ijg,jgd->igd", blocks, cross.reshape(*blocks.shape[1:], -1)).reshape(cross.shape)
        dense = dense - cross.T @ regression
        cross = regression
    root = _factorize_with_jitter(dense, rounding_error)
    return PrecisionFactor(root, blocks, cross, log_determinant + 2 * jnp.sum(jnp.log(jnp.diagonal(root))))


def _factorize_with_jitter(matrix: Array, rounding_error: Array) -> Array:
    constant_matrix, rounding_error = lax.stop_gradient((matrix, rounding_error))

    def build_jitter(attempt: Array) -> Array:
        return jnp.diag(jnp.array(JITTER_ULPS, matrix.dtype)[attempt] * rounding_error)

    def needs_more_jitter(attempt: Array) -> Array:
        pivots = jnp.diagonal(jnp.linalg.cholesky(constant_matrix + build_jitter(attempt)))
        return ~jnp.all(pivots**2 > rounding_error) & (attempt < len(JITTER_ULPS) - 1)

    return jnp.linalg.cholesky(matrix + build_jitter(lax.while_loop(needs_more_jitter, lambda index: index + 1, 0)))


def _pull_back(prior: ModelPrior, hyperparameters: Values, gradient: Array) -> Array:
    """Multiply by R' along the last axis, which may end before the groups' blocks."""
    gradient = prior.pull_back(gradient)
    size = gradient.shape[-1]
    gradient = gradient * prior.compute_moments(hyperparameters).effective_sd[:size]
    for root in prior.locate_matrices(lambda blocks: blocks.compute_root(hyperparameters).T):
        gradient = root.multiply(gradient) if root.span.stop <= size else gradient
    return gradient


def _compute_gram(problem: Problem, information: Array) -> tuple[Array, Array]:
    """Return the first D columns of X'WX, and the groups' diagonal blocks in shape `(K, K, G)`."""
    rows, sizes = problem.rows, problem.prior.sizes
    group_term_count = problem.prior.block_diagonal_term_count
    size, dense_size = sum(sizes), sum(sizes[: len(sizes) - group_term_count])
    copy_count = rows.layout.copy_count if isinstance(rows, PredictorMatrix) else 1
    group_count = sizes[-1] // (copy_count * rows.bases[-1].index.shape[1]) if group_term_count else 1
    effect_count = (size - dense_size) // group_count
    predictors = _split_predictors(rows, _split_columns(rows, group_term_count, problem.noise))
    information = information.reshape(len(predictors), len(predictors), -1)

    gram = jnp.zeros((size, dense_size))
    cross = jnp.zeros((size, dense_size))
    blocks = jnp.zeros((size - dense_size, effect_count))
    for left, weights in zip(predictors, information):
        right = _Columns(*(_concatenate_weighted(parts, weights) for parts in zip(*predictors)))
        gram = gram.at[left.dense.index[:, None], right.dense.index].add(left.dense.weight.T @ right.dense.weight)
        gathered = _concatenate_weighted([left.sparse, left.grouped], jnp.ones((2, 1)))
        gram = _add_products(gram, gathered, right.sparse)
        products = _add_products(jnp.zeros((size, len(right.dense.index))), gathered, Basis(None, right.dense.weight))
        cross = cross.at[:, right.dense.index].add(products)
        blocks = _add_products(
            blocks,
            left.grouped._replace(index=left.grouped.index - dense_size),
            right.grouped._replace(index=(right.grouped.index - dense_size) // group_count),
        )
    gram = (gram + cross).at[:dense_size].add(cross[:dense_size].T)
    return gram, blocks.reshape(effect_count, group_count, effect_count).swapaxes(1, 2)


class _Columns(NamedTuple):
    """The columns of one predictor. `dense` has one index for all rows, and `grouped` holds the groups' blocks."""

    dense: Basis
    sparse: Basis
    grouped: Basis


def _split_columns(rows: DesignMatrix, group_term_count: int, noise: Noise | None) -> _Columns:
    """Return the columns of one copy of the formula's predictor, whitened by any `noise`."""
    empty = Basis(jnp.zeros((len(rows), 0), int), jnp.zeros((len(rows), 0)))
    ungrouped = rows.bases[: len(rows.bases) - group_term_count]
    dense, sparse, grouped = (
        _concatenate([Basis(jnp.arange(len(rows.columns)), rows.columns.T), *filter(is_dense_basis, ungrouped)]),
        _concatenate([empty, *(basis for basis in ungrouped if not is_dense_basis(basis))]),
        _concatenate([empty, *rows.bases[len(ungrouped) :]]),
    )
    if noise is None:
        return _Columns(dense, sparse, grouped)
    own_weight, previous_weight = noise.get_filter()

    def whiten(basis: Basis) -> Basis:
        if previous_weight is None:
            return _concatenate_weighted([basis], [own_weight])
        previous = Basis(*(array[noise.previous_index] for array in basis))
        return _concatenate_weighted([basis, previous], [own_weight, previous_weight])

    return _Columns(Basis(dense.index, noise.whiten(dense.weight.T).T), whiten(sparse), whiten(grouped))


def _split_predictors(rows: DesignMatrix, columns: _Columns) -> list[_Columns]:
    """Return the `columns` of each predictor, with indices into the whole coefficient vector."""
    if not isinstance(rows, PredictorMatrix):
        return [columns]
    copies = [_Columns(*(Basis(index[basis.index], basis.weight) for basis in columns)) for index in rows.index]
    empty = Basis(*(array[:, :0] for array in columns.sparse))
    constants = range(rows.constant_slice.start, rows.constant_slice.stop)
    return copies + [_Columns(Basis(jnp.array([each]), jnp.ones((len(rows), 1))), empty, empty) for each in constants]


def _concatenate(bases: list[Basis]) -> Basis:
    return Basis(*(jnp.concatenate(arrays, axis=-1) for arrays in zip(*bases)))


def _concatenate_weighted(bases: Array, row_weights: Array) -> Basis:
    return _concatenate([Basis(index, weight * each[:, None]) for (index, weight), each in zip(bases, row_weights)])


def _add_products(matrix: Array, left: Basis, right: Basis) -> Array:
    """Add each row's outer product. Without an index, `right` has every column of `matrix`.

    One column of `left` is added at a time, which keeps the memory linear in the width.
    """

    def add_column(matrix: Array, column: Basis) -> tuple[Array, None]:
        index = column.index if right.index is None else (column.index[:, None], right.index)
        return matrix.at[index].add(column.weight[:, None] * right.weight), None

    if not (left.weight.size and right.weight.size):
        return matrix
    return lax.scan(jax.checkpoint(add_column, prevent_cse=False), matrix, Basis(left.index.T, left.weight.T))[0]
