"""Pointwise terms of WAIC (Watanabe 2010) and of PSIS leave-one-out cross-validation (Vehtari et al. 2017).

With l_i the log-likelihood of row i, and expectations over the posterior,

    lppd_i = log E[exp(l_i)],    WAIC: elpd_i = lppd_i - Var[l_i],    LOO: elpd_i = -log E[exp(-l_i)].

Rows are streamed to the device in chunks of one shape, so each program compiles once. A chunk has the rows of a
batch of models.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.design_matrix import RowWindow
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.predictors import factorize_rows
from jaxvcm.core.problem import RowData
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.inference.laplace.derivatives import recenter_rows
from jaxvcm.options import CriterionName
from jaxvcm.posterior.containers import MAX_MOMENT_COEFFICIENTS, MIN_MOMENT_CRITERION_ROWS, PosteriorDraws
from jaxvcm.posterior.marginals import get_quadrature_rule
from jaxvcm.posterior.psis import compute_loo
from jaxvcm.runtime.backend import Backend, select_backend
from jaxvcm.runtime.batching import map_batches, map_leading_axis, stack_trees
from jaxvcm.runtime.precision import cast_floats
from jaxvcm.runtime.threads import CHUNK_ROWS, map_row_chunks
from jaxvcm.runtime.xla import jit_with_options

MAX_VARIANCE_FROM_MOMENTS = 0.02  # of a row's log-likelihood
COEFFICIENT_PADDING = 256  # coefficients are padded to a multiple of this, so that a sweep's fits share programs
CPU_CHUNK_ROWS = 128
MAX_ACCELERATOR_CHUNK_ROWS = 2**14
ACCELERATOR_BYTES_PER_ENTRY = 400  # of a (rows, draws) chunk, with its temporaries and concurrent chunks
QUADRATURE_NODE_COUNT = 3


class Pointwise(NamedTuple):
    """Arrays of shape `(rows,)`. `variance` is Var[l_i], and `pareto_k` is 0 where PSIS was not used."""

    lppd: np.ndarray
    elpd: np.ndarray
    variance: np.ndarray
    pareto_k: np.ndarray


class ScoredModel(NamedTuple):
    """`relative_ess`, the effective sample size divided by the number of draws, sets the tail length of PSIS."""

    working: WorkingDesign
    posterior: PosteriorDraws
    relative_ess: float = 1.0


def stream_pointwise(
    models: Sequence[ScoredModel], criterion: CriterionName, consume: Callable[[int, Pointwise], None]
) -> None:
    """Pass each model's index and terms to `consume`, so that only one batch's terms are in memory on each thread.

    The models must have the same rows. Those whose arrays also have the same shapes share a batch.
    """
    groups = defaultdict(list)
    for index, model in enumerate(models):
        first_row = model.working.build_problem(slice(1)).data
        shapes = tuple(map(np.shape, jax.tree.leaves(first_row)))
        groups[shapes, _get_padded_size(model.posterior), model.posterior.draw_count].append(index)
    backend = select_backend().select_for_job(sum(model.working.row_count for model in models))

    def process_batch(indices: list[int]) -> list[None]:
        return list(
            map(consume, indices, _compute_batch(criterion, backend, [models[index] for index in indices]), strict=True)
        )

    for (_, size, draw_count), indices in groups.items():
        model_bytes = ACCELERATOR_BYTES_PER_ENTRY * (draw_count * (size + CPU_CHUNK_ROWS) + CHUNK_ROWS)
        map_batches(process_batch, indices, backend, model_bytes)


def _compute_batch(criterion: CriterionName, backend: Backend, models: list[ScoredModel]) -> list[Pointwise]:
    """Use the draws for few rows. For many, use the moments, except in rows where those are not accurate."""
    design = models[0].working.design
    if len(design.data) < MIN_MOMENT_CRITERION_ROWS or design.structure.coefficient_count > MAX_MOMENT_COEFFICIENTS:
        return compute_pointwise_from_draws(models, criterion, backend)
    results = compute_pointwise_from_moments(models, criterion, backend)
    needs_draws = np.array([~(pointwise.variance < MAX_VARIANCE_FROM_MOMENTS) for pointwise in results])  # includes NaN
    row_index = np.flatnonzero(needs_draws.any(axis=0))
    if len(row_index):
        for pointwise, exact, mask in zip(
            results, compute_pointwise_from_draws(models, criterion, backend, row_index), needs_draws
        ):
            for values, exact_values in zip(pointwise, exact):
                values[mask] = exact_values[mask[row_index]]
    return results


def compute_pointwise_from_draws(
    models: Sequence[ScoredModel], criterion: CriterionName, backend: Backend, row_index: np.ndarray | None = None
) -> list[Pointwise]:
    """Average over the draws, for all rows or those at `row_index`. The cost is O(rows x draws)."""
    rows = np.arange(len(models[0].working.design.data)) if row_index is None else row_index
    chunk_size = _select_chunk_size(backend, len(models) * models[0].posterior.draw_count)
    is_gathered = not models[0].working.build_problem(slice(1)).rows.is_dense
    window_size = 1 if backend.is_cpu and is_gathered else chunk_size
    draws = [
        (_compute_deviations(posterior, backend), get_family_parameter_draws(working.family, posterior))
        for working, posterior, _ in models
    ]
    device_draws = backend.put(stack_trees(draws))
    results = [Pointwise(*np.zeros((len(Pointwise._fields), len(rows)))) for _ in models]

    def process_chunk(chunk: slice) -> None:
        row_count = chunk.stop - chunk.start
        with backend.activate():
            data = _build_chunks(models, rows[chunk], chunk_size, backend)
            summaries, matrices = jax.device_get(_summarize_draws(criterion == "loo", window_size, data, *device_draws))
        for index, (model, pointwise) in enumerate(zip(models, results)):
            lppd, variance = summaries[index, :, :row_count]
            pointwise.lppd[chunk] = lppd
            pointwise.variance[chunk] = variance
            if criterion == "loo":
                log_likelihood = np.asarray(matrices[index, :row_count], float)
                pointwise.elpd[chunk], pointwise.pareto_k[chunk] = compute_loo(log_likelihood, model.relative_ess)
            else:
                pointwise.elpd[chunk] = lppd - variance

    map_row_chunks(process_chunk, len(rows), chunk_size)
    return results


def compute_pointwise_from_moments(
    models: Sequence[ScoredModel], criterion: CriterionName, backend: Backend
) -> list[Pointwise]:
    """Integrate over a normal distribution with the posterior's mean and covariance. The cost is O(rows)."""
    row_count = len(models[0].working.design.data)
    moments = [
        (_compute_padded_covariance(posterior, backend), _compute_sigma_points(working.family, posterior))
        for working, posterior, _ in models
    ]
    device_moments = backend.put(stack_trees(moments))
    results = [Pointwise(*np.zeros((len(Pointwise._fields), row_count))) for _ in models]

    def process_chunk(chunk: slice) -> None:
        with backend.activate():
            terms = np.asarray(_integrate_batch(_build_chunks(models, chunk, CHUNK_ROWS, backend), *device_moments))
        for pointwise, (lppd, variance, loo_elpd) in zip(results, terms[:, :, : chunk.stop - chunk.start]):
            pointwise.lppd[chunk] = lppd
            pointwise.variance[chunk] = variance
            pointwise.elpd[chunk] = loo_elpd if criterion == "loo" else lppd - variance

    map_row_chunks(process_chunk, row_count, CHUNK_ROWS)
    return results


def get_family_parameter_draws(family: ResponseFamily, posterior: PosteriorDraws) -> Values:
    """Return the draws of each parameter of the family, of shape `(draws,)`."""
    return {name: posterior.flat_hyperparameters[name] for name in family.parameter_specs}


@jit_with_options
def compute_log_likelihood_matrix(data: RowData, coefficients: Array, parameters: Values) -> Array:
    """Return unweighted log-likelihoods of shape `(rows, draws)`, for `coefficients` of shape `(size, draws)`."""
    return _evaluate_log_likelihood(data, coefficients, parameters)


def _evaluate_log_likelihood(data: RowData, coefficients: Array, parameters: Values) -> Array:
    trials = data.trials[:, None] if jnp.ndim(data.trials) else data.trials
    parameters = {name: values[None] for name, values in parameters.items()}
    return data.family.log_prob(data.y[:, None], data.rows.compute_predictor(coefficients), trials, parameters)


def _summarize_matrix(log_likelihood: Array) -> Array:
    """Return lppd and the variance, as an array of shape `(2, rows)`."""
    maximum = jnp.max(log_likelihood, axis=1)
    lppd = maximum + jnp.log(jnp.mean(jnp.exp(log_likelihood - maximum[:, None]), axis=1))
    return jnp.stack([lppd, jnp.var(log_likelihood, axis=1, ddof=1)])


@partial(jit_with_options, static_argnums=(0, 1))
def _summarize_draws(
    returns_matrix: bool, window_size: int, data: RowData, coefficients: Array, parameters: Values
) -> tuple[Array, Array]:
    """Return shapes `(models, 2, rows)` and `(models, rows, draws)`. A window of one row stays in a CPU's cache."""

    def summarize(data: RowData, coefficients: Array, parameters: Values) -> tuple[Array, Array]:
        def summarize_window(start: Array) -> tuple[Array, Array]:
            window = data.take(RowWindow(start, window_size))
            log_likelihood = _evaluate_log_likelihood(window, coefficients, parameters)
            return _summarize_matrix(log_likelihood).T, log_likelihood if returns_matrix else None

        windows = jax.lax.map(summarize_window, jnp.arange(0, len(data.y), window_size))
        summaries, matrix = jax.tree.map(lambda leaf: leaf.reshape(len(data.y), -1), windows)
        return summaries.T, matrix

    return map_leading_axis(summarize, data, coefficients, parameters)


@jit_with_options
def _integrate_batch(data: RowData, covariances: Array, sigma_points: list[Values]) -> Array:
    return map_leading_axis(_integrate_log_likelihood, data, covariances, sigma_points)


def _integrate_log_likelihood(data: RowData, covariance: Array, sigma_points: list[Values]) -> Array:
    """Return lppd, the variance and the LOO elpd, as an array of shape `(3, rows)`.

    The rule is Gauss-Hermite along each axis of the predictors, times `sigma_points` in the family's parameters.
    """
    nodes, node_weights = get_quadrature_rule(QUADRATURE_NODE_COUNT)
    axes = factorize_rows(data.rows.compute_row_variance(covariance))
    shifts = [node * axis for axis in axes for node in nodes[nodes != 0].tolist()]
    eta = jnp.stack([data.rows.offset + shift for shift in (*shifts, 0 * axes[0])], axis=-2)
    node_weights = np.tile(node_weights[nodes != 0], len(axes))
    node_weights = np.append(node_weights, 1 - node_weights.sum())  # the axes share the central node

    def evaluate_point(index: Array) -> Array:
        return data.family.log_prob(data.y, eta, data.trials, jax.tree.map(lambda leaf: leaf[index], points))

    # A loop, so that XLA stores the values instead of computing them again for each moment.
    points = jax.tree.map(lambda *leaves: jnp.stack(leaves), *sigma_points)
    values = jax.lax.map(evaluate_point, jnp.arange(len(sigma_points))).reshape(-1, len(data.y))
    terms = list(zip((node_weights / len(sigma_points)).tolist() * len(sigma_points), values))
    mean = sum(weight * value for weight, value in terms)
    variance = sum(weight * (value - mean) ** 2 for weight, value in terms)
    third_cumulant = sum(weight * (value - mean) ** 3 for weight, value in terms)
    # The cumulant expansions of log E[exp(l)] and -log E[exp(-l)].
    return jnp.stack([mean + variance / 2 + third_cumulant / 6, variance, mean - variance / 2 + third_cumulant / 6])


def _select_chunk_size(backend: Backend, draw_count: int) -> int:
    if backend.is_cpu:
        return CPU_CHUNK_ROWS
    max_rows = min(backend.memory_bytes / ACCELERATOR_BYTES_PER_ENTRY / draw_count, MAX_ACCELERATOR_CHUNK_ROWS)
    return 2 ** int(math.log2(max_rows))


def _build_chunks(
    models: Sequence[ScoredModel], row_index: slice | np.ndarray, chunk_size: int, backend: Backend
) -> RowData:
    """Return each model's rows, recentered in float64 at its posterior mean, and repeated to fill `chunk_size`."""

    def build_chunk(model: ScoredModel) -> RowData:
        data = replace(recenter_rows(model.working.build_problem(row_index).data, model.posterior.mean), weights=1.0)
        return data.take(np.arange(chunk_size) % len(data.y)) if len(data.y) < chunk_size else data

    return cast_floats(stack_trees(list(map(build_chunk, models))), backend.dtype)


def _get_padded_size(posterior: PosteriorDraws) -> int:
    return math.ceil(len(posterior.mean) / COEFFICIENT_PADDING) * COEFFICIENT_PADDING


def _compute_deviations(posterior: PosteriorDraws, backend: Backend) -> np.ndarray:
    """Return the draws minus their mean, of shape `(padded coefficients, draws)`."""
    mean = posterior.mean
    deviations = np.zeros((_get_padded_size(posterior), posterior.draw_count), backend.dtype)
    np.subtract(posterior.flat_coefficients.T, mean[:, None], out=deviations[: len(mean)], casting="same_kind")
    return deviations


def _compute_padded_covariance(posterior: PosteriorDraws, backend: Backend) -> np.ndarray:
    size = len(posterior.mean)
    deviations = _compute_deviations(posterior, backend)
    covariance = deviations[:size] @ deviations[:size].T / (posterior.draw_count - 1)
    return np.pad(covariance, (0, len(deviations) - size))


def _compute_sigma_points(family: ResponseFamily, posterior: PosteriorDraws) -> list[Values]:
    """Return 2 k equally weighted points with the mean and covariance of the family's k parameters.

    This is the unscented transform, on the log scale for positive parameters.
    """
    parameters = get_family_parameter_draws(family, posterior)
    if not parameters:
        return [{}]
    is_positive = np.array([family.parameter_specs[name].is_positive for name in parameters])
    draws = np.stack(list(parameters.values()))
    draws[is_positive] = np.log(draws[is_positive])
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(draws)))
    steps = (eigenvectors * np.sqrt(len(parameters) * np.maximum(eigenvalues, 0))).T
    points = draws.mean(axis=1) + np.vstack([steps, -steps])
    points[:, is_positive] = np.exp(points[:, is_positive])
    return [dict(zip(parameters, point)) for point in points]
