"""The Frisch-Waugh-Lovell projection, which leaves an ordinary model of the other coefficients b.

Given b, the least-squares effects are a - B b, so the predictor is (X - D B) b + D a. The effects have a weighted mean
of zero, which keeps the intercept identified. For counts, the weights are those of the fitted means: the predictor then
follows the tangent of the profile likelihood, and has its maximum and its curvature.
"""

from typing import NamedTuple

import numpy as np

from jaxvcm.core.arrays import Array, get_block_slices
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.priors import ModelPrior
from jaxvcm.design.absorption.levels import find_estimable_rows
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.spec import EffectMap, Spec
from jaxvcm.errors import DataError
from jaxvcm.linalg.cholesky import factorize
from jaxvcm.linalg.factors import FactorSolver, build_indicators, is_nested
from jaxvcm.linalg.gram import compute_gram
from jaxvcm.linalg.products import DENSE_CHUNK_ROWS, compute_predictor, compute_transposed_product, expand_bases
from jaxvcm.runtime.threads import map_row_chunks, parallel_map, raise_if_cancelled

MAX_ITERATIONS = 100
MAX_PREDICTOR_STEP = 4.0
TOLERANCE = 1e-14  # on the weighted mean square change of the predictor
MIN_RELATIVE_MEAN = 1e-12  # of a count, to the average
FLAT_PRIOR_SD = 1e4
LEARNED_PRIOR_SD = 0.3


class WorkingResponse(NamedTuple):
    """What the effects are fitted to by weighted least squares. `values` exclude the offset."""

    values: np.ndarray
    weights: Array


class Projection(NamedTuple):
    """`rows` are X - D B. `absorbed_gram` is what the projection removes from X'WX."""

    rows: DesignMatrix
    effects: EffectMap
    absorbed_gram: np.ndarray


def get_linear_response(spec: Spec, data: Observations) -> WorkingResponse:
    return WorkingResponse(data.values[spec.outcome] - data.get_values(spec.offset, 0.0), data.weights)


def project_training_rows(spec: Spec, data: Observations, rows: DesignMatrix, response: WorkingResponse) -> Projection:
    """Estimate the effects, and project them out of the unprojected `rows`."""
    sources = _select_independent_sources(spec, data)
    level_counts = [len(spec.factors[source].levels) for source in sources]
    level_indices = [data.values[source] for source in sources]
    solver = FactorSolver(level_indices, level_counts, response.weights)
    indicators = build_indicators(level_indices, level_counts)
    rows = expand_bases(rows, spec.block_sizes)
    # The part of a random vector that least squares does not recover is in the null space of D.
    probe = np.random.default_rng(0).standard_normal(sum(level_counts))
    parts = [*rows.get_dense_blocks(), np.column_stack([response.values, indicators @ probe])]
    sums = np.hstack(parallel_map(lambda part: solver.indicators.T @ part, parts))
    solution = solver.solve(sums)
    first_levels = slice(level_counts[0])
    totals = sums[first_levels, :-1].sum(axis=0)
    solution[first_levels, :-1] -= totals / solver.level_weights[first_levels].sum()
    effects = EffectMap(
        sources=tuple(sources),
        intercepts=solution[:, -2].copy(),
        slopes=solution[:, :-2],
        level_weights=solver.level_weights,
        null_vector=probe - solution[:, -1],
        rank=solver.rank,
    )
    absorbed_gram = sums[:, :-2].T @ effects.slopes
    return Projection(_subtract_effects(spec, effects, level_indices, rows), effects, absorbed_gram)


def project_rows(spec: Spec, effects: EffectMap, data: Observations, rows: DesignMatrix) -> DesignMatrix:
    """Apply fitted `effects` to any unprojected `rows`. Where they are not estimable, the offset is NaN."""
    level_indices = [np.maximum(data.values[source], 0) for source in effects.sources]
    rows = _subtract_effects(spec, effects, level_indices, expand_bases(rows, spec.block_sizes))
    offset = np.where(find_estimable_rows(spec, data.values), rows.offset, np.nan)
    return DesignMatrix(rows.columns, rows.bases, offset)


def _select_independent_sources(spec: Spec, data: Observations) -> list[str]:
    """Return the absorbed factors, largest first, without those whose levels are unions of another's."""
    selected: list[str] = []
    for source in sorted(spec.absorbed_sources, key=lambda source: -len(spec.factors[source].levels)):
        if not any(is_nested(data.values[other], data.values[source]) for other in selected):
            selected.append(source)
    return selected


def _subtract_effects(
    spec: Spec, effects: EffectMap, level_indices: list[np.ndarray], rows: DesignMatrix
) -> DesignMatrix:
    """The dense `rows` are overwritten."""
    level_spans = get_block_slices([len(spec.factors[source].levels) for source in effects.sources])
    blocks = list(zip(rows.get_dense_blocks(), get_block_slices(spec.block_sizes)))

    def subtract_chunk(chunk: slice) -> None:
        fitted = effects.slopes[level_spans[0]][level_indices[0][chunk]]
        for span, level_index in zip(level_spans[1:], level_indices[1:]):
            fitted += effects.slopes[span][level_index[chunk]]
        for block, span in blocks:
            block[chunk] -= fitted[:, span]

    map_row_chunks(subtract_chunk, len(rows), DENSE_CHUNK_ROWS)
    offset = rows.offset + sum(effects.intercepts[span][index] for span, index in zip(level_spans, level_indices))
    return DesignMatrix(rows.columns, rows.bases, offset)


def fit_count_response(
    spec: Spec, data: Observations, rows: DesignMatrix, prior: ModelPrior, unpenalized_mask: np.ndarray
) -> WorkingResponse:
    """Return the working response at the Poisson estimate, by iteratively reweighted least squares.

    Learned scales are fixed at a typical value. The error of the tangent is of second order in the change of the fit.
    """
    y = data.values[spec.outcome]
    scales = np.concatenate([np.where(block.learned, LEARNED_PRIOR_SD, block.scale) for block in prior.blocks])
    precision = np.where(unpenalized_mask, FLAT_PRIOR_SD, scales) ** -2.0
    eta = np.log((y + y.mean()) / 2)
    for _ in range(MAX_ITERATIONS):
        raise_if_cancelled()
        response = linearize_counts(spec, data, eta)
        projected = project_training_rows(spec, data, rows, response).rows
        residuals = response.values + rows.offset - projected.offset
        score = compute_transposed_product(projected, response.weights * residuals, spec.coefficient_count)
        factor = factorize(compute_gram(projected, response.weights, spec.block_sizes, 0).pull_back(prior), precision)
        step = compute_predictor(projected, prior.coefficients(factor.solve(prior.pull_back(score)))) - eta
        eta = eta + np.clip(step, -MAX_PREDICTOR_STEP, MAX_PREDICTOR_STEP)
        if np.average(step**2, weights=response.weights) < TOLERANCE:
            return linearize_counts(spec, data, eta)
    raise DataError(
        f"The absorbed effects of the counts have not converged after {MAX_ITERATIONS} iterations. Absorb fewer "
        "factors, or use fewer bins."
    )


def linearize_counts(spec: Spec, data: Observations, eta: np.ndarray) -> WorkingResponse:
    y = data.values[spec.outcome]
    mean = np.exp(eta)
    variance = np.maximum(mean, MIN_RELATIVE_MEAN * y.mean())
    return WorkingResponse(eta - data.get_values(spec.offset, 0.0) + (y - mean) / variance, data.weights * variance)
