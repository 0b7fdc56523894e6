"""Passes over the rows of several models at once, on the device.

The rows are transferred once, in chunks of one shape. A pass then transfers the models' points together, and returns
sums over all rows, so the number of transfers does not depend on the number of models.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.predictors import PredictorMatrix, differentiate_rows, factorize_rows, multiply_rows
from jaxvcm.core.problem import RowData
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.inference.likelihood import Likelihood, count_outcomes, pad_outcomes
from jaxvcm.runtime.backend import Backend
from jaxvcm.runtime.batching import map_leading_axis, stack_trees
from jaxvcm.runtime.threads import map_row_chunks, parallel_map, raise_if_cancelled
from jaxvcm.runtime.xla import jit_with_options

REMAINDER_DISTANCE = 3.0  # in posterior sds of the linear predictor
# An outlier in a bin with few rows has a small remainder near the mode, but can give the posterior a second mode.
MIN_SIZE_PER_SQUARED_LEVERAGE = 10.0


class ExpansionPoint(NamedTuple):
    """`position` is that of the family's parameters in `transform`."""

    coefficients: Array
    transform: HyperparameterTransform
    position: Array


class Expansion(NamedTuple):
    """The log-likelihood plus the log prior of the family's parameters, and its derivatives.

    They are in the coefficients, followed by the position of the family's `parameters`.
    """

    value: Array
    gradient: Array
    information: Array
    parameters: Values


def take_chunk[Data: RowData](data: Data, chunk: slice, chunk_size: int) -> Data:
    """Return the rows at `chunk`, followed by rows of weight zero up to `chunk_size`."""
    data = data.take(chunk)
    if (row_count := len(data.y)) < chunk_size:
        data = data.take(np.arange(chunk_size) % row_count)
    return replace(data, weights=data.weights * (np.arange(chunk_size) < row_count))


class RowBatch:
    """The models must have the same number of rows, and bases that index coefficients of one padded size."""

    def __init__(self, models: Sequence[RowData], chunk_size: int, backend: Backend):
        self._backend = backend
        self._row_count = len(models[0].y)

        def load_chunk(chunk: slice) -> list[Likelihood]:
            chunks = (take_chunk(data, chunk, chunk_size) for data in models)
            return [Likelihood(data, *count_outcomes(data)) for data in chunks]

        chunks = map_row_chunks(load_chunk, self._row_count, chunk_size)
        padded = pad_outcomes([likelihood for chunk in chunks for likelihood in chunk])
        starts = range(0, len(padded), len(models))
        self._chunks = [backend.put(stack_trees(padded[start : start + len(models)])) for start in starts]

    def expand(self, points: Sequence[ExpansionPoint], uses_working_weights: bool = False) -> list[Expansion]:
        """The information is the observed one, or with `uses_working_weights` positive in the coefficients."""
        device_points = self._backend.put(stack_trees(points))

        def expand_chunk(index: int) -> Expansion:
            raise_if_cancelled()
            with self._backend.activate():
                return jax.device_get(
                    _expand_chunk(self._chunks[index], device_points, index == 0, uses_working_weights)
                )

        parts = parallel_map(expand_chunk, range(len(self._chunks)))
        total = jax.tree.map(lambda *leaves: reduce(np.add, leaves), *parts)._replace(parameters=parts[0].parameters)
        return [jax.tree.map(lambda leaf, index=index: leaf[index], total) for index in range(len(points))]

    def compute_remainder_sizes(
        self, points: Sequence[ExpansionPoint], covariances: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return each row's weighted error of the expansion at `REMAINDER_DISTANCE`, in shape `(models, rows)`."""
        arguments = self._backend.put((stack_trees(points), stack_trees(covariances)))

        def compute_chunk(chunk: Likelihood) -> np.ndarray:
            with self._backend.activate():
                return np.asarray(_compute_remainder_sizes(chunk.data, *arguments))

        return np.concatenate(parallel_map(compute_chunk, self._chunks), axis=1)[:, : self._row_count]


@jit_with_options
def _expand_chunk(
    likelihoods: Likelihood, points: ExpansionPoint, includes_prior: Array, uses_working_weights: Array
) -> Expansion:
    def expand(likelihood: Likelihood, point: ExpansionPoint) -> Expansion:
        data = likelihood.data
        eta = data.rows.compute_predictor(point.coefficients)

        def compute_terms(position: Array) -> tuple[Array, Array, Array]:
            parameters, log_prior = point.transform.constrain(position)
            kernel, score, information = _differentiate_kernel(data, eta, parameters)
            value = jnp.sum(data.weights * kernel) + likelihood.sum_normalizer(parameters) + includes_prior * log_prior
            return value, score, information

        value, score, information = compute_terms(point.position)
        parameters = point.transform.constrain(point.position)[0]
        working_weights = _compute_working_weights(data, eta, score, information, parameters)
        information = jnp.where(uses_working_weights, working_weights, information)
        gram = _compute_gram(data.rows, data.weights * information, len(point.coefficients))
        pull_back = jax.linear_transpose(data.rows.matvec, point.coefficients)
        gradient = pull_back(data.weights * score)[0]
        if not len(point.position):
            return Expansion(value, gradient, gram, parameters)
        parameter_gradient, score_slopes, _ = jax.jacfwd(compute_terms)(point.position)
        cross = -jnp.stack([pull_back(data.weights * slopes)[0] for slopes in score_slopes.T])
        hessian = jax.jacfwd(jax.jacfwd(lambda position: compute_terms(position)[0]))(point.position)
        information = jnp.block([[gram, cross.T], [cross, -hessian]])
        return Expansion(value, jnp.append(gradient, parameter_gradient), information, parameters)

    return map_leading_axis(expand, likelihoods, points)


@jit_with_options
def _compute_remainder_sizes(data: RowData, points: ExpansionPoint, covariances: Array) -> Array:
    def compute_sizes(data: RowData, point: ExpansionPoint, covariance: Array) -> Array:
        parameters = point.transform.constrain(point.position)[0]
        eta = data.rows.compute_predictor(point.coefficients)
        kernel, score, information = _differentiate_kernel(data, eta, parameters)

        def compute_remainder(shift: Array) -> Array:
            change = jnp.atleast_2d(shift * (score - multiply_rows(information, shift) / 2)).sum(axis=0)
            return jnp.abs(data.family.log_kernel(data.y, eta + shift, data.trials, parameters) - (kernel + change))

        # Several predictors are moved along each axis of their covariance in turn.
        variance = data.rows.compute_row_variance(covariance)
        shifts = REMAINDER_DISTANCE * factorize_rows(variance)
        remainders = jnp.maximum(*(jax.vmap(compute_remainder)(sign * shifts) for sign in (1, -1)))
        leverage = data.weights * variance * _compute_working_weights(data, eta, score, information, parameters)
        leverage = leverage.reshape(-1, len(data.y)).sum(axis=0)
        return jnp.maximum(data.weights * remainders.sum(axis=0), MIN_SIZE_PER_SQUARED_LEVERAGE * leverage**2)

    return map_leading_axis(compute_sizes, data, points, covariances)


def _differentiate_kernel(data: RowData, eta: Array, parameters: Values) -> tuple[Array, Array, Array]:
    return differentiate_rows(lambda point: data.family.log_kernel(data.y, point, data.trials, parameters), eta)


def _compute_working_weights(data: RowData, eta: Array, score: Array, information: Array, parameters: Values) -> Array:
    weights = data.family.compute_row_information(data.y, eta, data.trials, parameters)
    return data.family.compute_working_weights(score, information, parameters) if weights is None else weights


def _compute_predictor_gram(rows: PredictorMatrix, weights: Array, size: int) -> Array:
    """`weights` has shape `(predictors, predictors, rows)`."""
    copy_count = rows.layout.copy_count
    left, right = np.triu_indices(copy_count)
    pair_weights = weights[left, right] * np.where(left == right, 0.5, 1)[:, None]
    parts = jax.lax.map(lambda each: _compute_gram(rows.single_copy, each, rows.index.shape[1]), pair_weights)
    half = jnp.zeros((size, size)).at[rows.index[left, :, None], rows.index[right, None, :]].add(parts)
    gram = half + half.T
    if not rows.layout.constant_count:
        return gram
    (cross,) = jax.lax.map(jax.linear_transpose(rows.matvec, gram[0]), weights[copy_count:])
    return gram.at[rows.constant_slice].set(cross).at[:, rows.constant_slice].set(cross.T)


def _compute_gram(rows: DesignMatrix, weights: Array, size: int) -> Array:
    """Return X' diag(weights) X. It is the device's form of `linalg.gram.compute_gram`."""
    if isinstance(rows, PredictorMatrix):
        return _compute_predictor_gram(rows, weights, size)
    if rows.is_dense:
        matrix = jnp.concatenate(rows.get_dense_blocks(), axis=1)
        return jnp.pad((matrix.T * weights) @ matrix, (0, size - matrix.shape[1]))
    column_count = len(rows.columns)
    weighted_columns = rows.columns * weights
    gram = jnp.zeros((size, size)).at[:column_count, :column_count].set(weighted_columns @ rows.columns.T)
    if not rows.bases:
        return gram
    indices, values = (jnp.stack(arrays) for arrays in zip(*rows.get_gathers()))

    def add_gather(gather: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        def add_pair(other: Array, lower: Array) -> Array:
            products = weights * values[gather] * values[other] * jnp.where(other == gather, 0.5, 1)
            return lower.at[indices[gather] * size + indices[other]].add(products, mode="promise_in_bounds")

        cross = sums[1].at[indices[gather]].add((weighted_columns * values[gather]).T, mode="promise_in_bounds")
        return jax.lax.fori_loop(0, gather + 1, add_pair, sums[0]), cross

    lower, cross = jax.lax.fori_loop(0, len(indices), add_gather, (jnp.zeros(size**2), jnp.zeros((size, column_count))))
    half = lower.reshape(size, size).at[:, :column_count].add(cross)
    return gram + half + half.T
