"""Posterior prediction of eta = X b + offset, of the mean inverse_link(eta), or of a new y ~ p(y | eta).

Rows are processed in chunks with common random numbers, so a row's result does not depend on the other rows.
"""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.design_matrix import DesignMatrix, take_rows
from jaxvcm.design.absorption.levels import find_estimable_rows
from jaxvcm.design.data.observations import Observations
from jaxvcm.errors import check_probability, warn
from jaxvcm.linalg.products import to_sparse
from jaxvcm.options import Extrapolation, GroupPolicy
from jaxvcm.posterior.containers import PosteriorDraws
from jaxvcm.posterior.linear_marginal import LinearMarginal
from jaxvcm.posterior.marginals import (
    DRAW_CHUNK_ROWS,
    SUMMARY_COLUMNS,
    EmpiricalMarginal,
    Marginal,
    adopt_uncertainty,
    mix_moments,
    pool_marginals,
)
from jaxvcm.records import AverageRecord, CurveRecord, get_stack
from jaxvcm.runtime.limits import get_cpu_count
from jaxvcm.runtime.threads import CHUNK_ROWS, map_row_chunks
from jaxvcm.statistics.forecasts import Forecast, build_forecast, compute_series_states
from jaxvcm.statistics.level_effects import add_level_effects
from jaxvcm.statistics.prediction_request import PredictionRequest
from jaxvcm.statistics.prediction_rows import (
    encode_inputs,
    get_input_spec,
    mask_undefined_offsets,
)
from jaxvcm.statistics.retransformation import Smearing
from jaxvcm.statistics.simulation import simulate_outcomes

# A LinearMarginal gives the same result as the draws, and is faster within these limits.
MIN_LINEAR_MARGINAL_ROWS = 2048
MAX_LINEAR_MARGINAL_COEFFICIENTS = 1000
LINEAR_CHUNK_ROWS = 2**17  # among more rows, each has more similar ones
MAX_LINEAR_CHUNK_VALUES = 2**23
MAX_DISTINCT_FRACTION = 0.5  # of one column; beyond it, the search for repeated rows stops


def predict_rows(record: CurveRecord, request: PredictionRequest, prob: float) -> pd.DataFrame:
    """Return `SUMMARY_COLUMNS` for each row of the request."""
    check_probability(prob)
    distinct, inverse = _select_distinct_rows(request) if _needs_draws(record, request) else (request, slice(None))
    table = _predict_table(record, distinct, prob)
    if (stack := get_stack(record)) is not None:
        table = adopt_uncertainty(table, _predict_table(stack, distinct, prob))
    table = table[:, inverse]
    warn_of_unidentified_rows(record, request, np.isnan(table[0]))
    return pd.DataFrame(table.T, index=request.rows.index, columns=SUMMARY_COLUMNS, copy=False)


def _select_distinct_rows(request: PredictionRequest) -> tuple[PredictionRequest, np.ndarray | slice]:
    """Return the request for each distinct row once, and the index of each original row in it."""
    if request.horizon is not None or request.smearing is not None:
        return request, slice(None)
    columns = [*request.rows.values.values(), np.broadcast_to(request.variance_ratio, len(request.rows))]
    codes = np.zeros(len(request.rows), np.int64)
    for column in columns:
        column_codes, values = pd.factorize(column, use_na_sentinel=False)
        if len(values) > MAX_DISTINCT_FRACTION * len(codes):
            return request, slice(None)
        codes = pd.factorize(codes * len(values) + column_codes)[0]
    row_index = np.unique(codes, return_index=True)[1]
    ratio = take_rows(request.variance_ratio, row_index)
    return request._replace(rows=request.rows.take(row_index), variance_ratio=ratio), codes


def _is_gaussian(record: CurveRecord) -> bool:
    return record.components[0].posterior.is_gaussian or _has_gaussian_fits(record)


def _has_additive_noise(record: CurveRecord, request: PredictionRequest) -> bool:
    """Return whether the summaries follow from the predictor's marginal, with no simulation of outcomes."""
    family = record.structure.family
    return request.horizon is None and (request.kind != "observation" or family.is_quadratic or family.is_binary)


def _needs_draws(record: CurveRecord, request: PredictionRequest) -> bool:
    return not (_is_gaussian(record) and _has_additive_noise(record, request))


def warn_of_unidentified_rows(record: CurveRecord, request: PredictionRequest, nan_mask: np.ndarray) -> None:
    """Rows whose absorbed effects are not estimable had their own warning in `evaluate_new_data`."""
    spec = get_input_spec(record.structure.spec, request.groups)
    unidentified_mask = nan_mask & find_estimable_rows(spec, request.rows.values)
    if row_count := int(unidentified_mask.sum()):
        warn(
            f"{row_count:,} rows lie in bins that the data do not identify, so they are predicted as NaN. "
            "Use fewer bins."
        )


def _predict_table(record: CurveRecord, request: PredictionRequest, prob: float) -> np.ndarray:
    rows, horizon, kind, smearing = request.rows, request.horizon, request.kind, request.smearing
    family = record.structure.family
    states = [] if horizon is None else [compute_series_states(component, horizon) for component in record.components]
    table = np.empty((len(SUMMARY_COLUMNS), len(rows)))
    is_linear = (
        _has_additive_noise(record, request)
        and not _is_gaussian(record)
        and smearing is None
        and len(record.components) == 1
        and len(rows) >= MIN_LINEAR_MARGINAL_ROWS
        and record.structure.coefficient_count <= MAX_LINEAR_MARGINAL_COEFFICIENTS
    )

    def predict_chunk(chunk: slice) -> None:
        chunk_rows = rows.take(chunk)
        ratio = take_rows(request.variance_ratio, chunk)
        forecasts = (
            []
            if horizon is None
            else [build_forecast(record.errors, each, horizon.take(chunk), ratio) for each in states]
        )
        eta, estimable_mask = compute_predictor_marginal(
            record, chunk_rows, request.extrapolate, forecasts, request.groups, is_linear
        )
        ratio = ratio * forecasts[0].variance_factor if forecasts else ratio
        if kind == "observation":
            summary = _summarize_observations(record, eta, chunk_rows, ratio, prob)
        if smearing is not None:
            dispersion_rows = None if request.dispersion_rows is None else request.dispersion_rows.take(chunk)
            means = _summarize_original_means(smearing, eta, ratio, dispersion_rows, prob)
            summary = _retransform_observations(smearing, summary, means, ratio) if kind == "observation" else means
        elif kind == "mean":
            summary = eta.summarize(prob, family.link)
        elif kind == "link":
            summary = eta.summarize(prob)
        table[:, chunk] = np.where(estimable_mask, summary, np.nan)

    chunk_size = DRAW_CHUNK_ROWS if _needs_draws(record, request) else CHUNK_ROWS
    if is_linear:
        chunk_size = min(
            LINEAR_CHUNK_ROWS,
            MAX_LINEAR_CHUNK_VALUES // record.structure.coefficient_count,
            len(rows) // get_cpu_count() + 1,
        )
    map_row_chunks(predict_chunk, len(rows), chunk_size)
    return table


def compute_predictor_marginal(
    record: CurveRecord,
    data: Observations,
    extrapolate: Extrapolation = "error",
    forecasts: Sequence[Forecast] = (),
    groups: GroupPolicy = "include",
    is_linear: bool = False,
) -> tuple[Marginal, np.ndarray]:
    """Return the marginal of each row's linear predictor, and a `(rows,)` mask of the estimable ones.

    `forecasts` is empty, or has one for each component. With `is_linear`, draws give a `LinearMarginal`.
    """
    marginals = []
    estimable_mask = np.ones(len(data), bool)
    stack = record if isinstance(record, AverageRecord) and _has_gaussian_fits(record) and not forecasts else None
    components = record.components if stack is None else tuple(stack.weighted_fits.values())
    for component, forecast in zip_longest(components, forecasts):
        structure = component.structure
        posterior = component.posterior
        rows, is_defined = mask_undefined_offsets(encode_inputs(structure.spec, data, extrapolate, groups))
        estimable_mask &= is_defined
        if structure.null_space.dimension:
            estimable_mask &= structure.null_space.is_estimable(to_sparse(rows, structure.coefficient_count))
        eta: Marginal
        if forecast is not None:
            matrix, offset = build_predictor_map(rows, structure.coefficient_count, forecast)
            eta = posterior.project(matrix).shift(offset).drop_dependence()
        elif is_linear and isinstance(posterior, PosteriorDraws):
            coefficients = np.ascontiguousarray(posterior.flat_coefficients.T)
            eta = LinearMarginal(to_sparse(rows, structure.coefficient_count), coefficients, rows.offset)
        else:
            eta = posterior.predict_linear(rows)
        marginals.append(add_level_effects(eta, component, data) if groups == "include" else eta)
    if stack is None:
        return pool_marginals(marginals), estimable_mask
    return mix_moments(marginals, stack.weights[list(stack.weighted_fits)].to_numpy()), estimable_mask


def build_predictor_map(
    rows: DesignMatrix, coefficient_count: int, forecast: Forecast | None
) -> tuple[sparse.csr_array, Array]:
    """Return the matrix and the offset that map the coefficients to the rows' predictors."""
    matrix = to_sparse(rows, coefficient_count)
    return (matrix, rows.offset) if forecast is None else (matrix + forecast.matrix, rows.offset + forecast.offset)


def _has_gaussian_fits(record: CurveRecord) -> bool:
    return isinstance(record, AverageRecord) and all(fit.posterior.is_gaussian for fit in record.weighted_fits.values())


def _summarize_original_means(
    smearing: Smearing, eta: Marginal, variance_ratio: Array, dispersion_rows: DesignMatrix | None, prob: float
) -> np.ndarray:
    eta = eta.shift(smearing.compute_offset(variance_ratio))
    offset_error = smearing.compute_offset_error(variance_ratio, dispersion_rows)
    summary = eta.add_noise(offset_error, np.ones(1), "smearing").summarize(prob, smearing.link)
    summary[0] = eta.compute_estimate(smearing.link)
    return summary


def _retransform_observations(
    smearing: Smearing, log_summary: np.ndarray, means: np.ndarray, variance_ratio: Array
) -> np.ndarray:
    """Quantiles commute with the transformation. The sd follows from the law of total variance."""
    mean, mean_sd = means[:2]
    second_moment = (mean + smearing.link.shift) ** 2 + mean_sd**2
    sd = np.sqrt(mean_sd**2 + second_moment * smearing.compute_squared_variation(variance_ratio))
    return np.array([mean, sd, *smearing.link.inverse(log_summary[2:])])


def simulate_observations(
    record: CurveRecord, eta: np.ndarray, trials: Array, variance_ratio: Array, share_noise: bool
) -> np.ndarray:
    """Return an outcome for each entry of `eta`, which has shape `(rows, draws)`."""
    family = record.structure.family
    parameters = {name: np.resize(values, eta.shape[1]) for name, values in _pool_parameter_draws(record).items()}
    has_ratio = record.errors.dispersion is not None or family.has_row_dispersion
    ratio = variance_ratio if has_ratio and np.ndim(variance_ratio) else None
    return simulate_outcomes(family, eta, trials, parameters, share_noise=share_noise, variance_ratio=ratio)


def _pool_parameter_draws(record: CurveRecord) -> Values:
    draws = [component.get_family_parameter_draws() for component in record.components]
    return {name: np.concatenate([each[name] for each in draws]) for name in record.structure.family.parameter_specs}


def _summarize_observations(
    record: CurveRecord, eta: Marginal, data: Observations, variance_ratio: Array, prob: float
) -> np.ndarray:
    """Return the `(4, rows)` summary of the posterior predictive distribution."""
    family = record.structure.family
    trials = data.get_values(record.structure.spec.trials, 1.0)
    mean = trials * eta.compute_estimate(family.link)  # has less Monte Carlo error than the outcomes' mean
    if family.is_binary:
        return np.array([mean, np.sqrt(mean * (1 - mean)), mean >= (1 + prob) / 2, mean > (1 - prob) / 2])
    if family.is_quadratic:
        outcomes = eta.add_noise(np.sqrt(variance_ratio), _pool_parameter_draws(record)["sigma"], "observation")
    else:
        padded_index = np.arange(DRAW_CHUNK_ROWS) % len(data)  # a fixed shape compiles once
        padded_trials = np.broadcast_to(trials, len(data))[padded_index]
        padded_ratio = take_rows(variance_ratio, padded_index)
        simulated = simulate_observations(record, eta.draws[padded_index], padded_trials, padded_ratio, True)
        outcomes = EmpiricalMarginal(simulated[: len(data)])
    _, sd, lower, upper = outcomes.summarize(prob)
    if family.is_discrete:
        lower = np.floor(lower)
        upper = np.ceil(upper)
    return np.array([mean, sd, lower, upper])
