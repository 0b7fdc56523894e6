"""Average marginal effects: g(b) = sum_i w_i (mean_i(upper) - mean_i(lower)) / step_i, for the coefficients b.

A point estimate gets the delta method. For posterior draws, g is expanded about their mean on all rows, and the
remainder of the expansion is evaluated for every draw on a weighted sample of the rows. With few rows that is exact.
A point estimate's pooled group effects are integrated out of each row's mean, since their modes are shrunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.core.arrays import Array
from jaxvcm.core.design_matrix import DesignMatrix, take_rows
from jaxvcm.core.links import IDENTITY_LINK, Link
from jaxvcm.design.data.frames import Table
from jaxvcm.errors import check_choice, check_probability, warn
from jaxvcm.linalg.products import compute_transposed_product, sum_row_chunks, to_sparse
from jaxvcm.options import GroupPolicy, MarginalEffectScale
from jaxvcm.posterior.containers import PosteriorDraws
from jaxvcm.posterior.marginals import SUMMARY_COLUMNS, EmpiricalMarginal, Marginal, adopt_uncertainty, pool_marginals
from jaxvcm.records import CurveRecord, ModelRecord, get_stack
from jaxvcm.runtime.threads import limit_blas_threads, map_row_chunks, parallel_map
from jaxvcm.statistics.class_curves import CLASS_COLUMN
from jaxvcm.statistics.class_predictions import get_class_family, get_class_labels
from jaxvcm.statistics.class_responses import ClassResponse
from jaxvcm.statistics.curves import exponentiate_table
from jaxvcm.statistics.effect_queries import Comparison, EffectQuery, Points, Scenario, ValuePair, build_query
from jaxvcm.statistics.group_uncertainty import GroupUncertainty, compute_mean_and_slope, find_group_uncertainty
from jaxvcm.statistics.prediction_rows import compute_variance_ratio, encode_dispersion_inputs, encode_inputs
from jaxvcm.statistics.retransformation import Smearing, get_ratio_log_base, get_smearing

CONTRAST_COLUMN = "contrast"
# The remainder shrinks with the posterior's spread, so a fit to more rows needs a smaller sample.
MAX_SAMPLE_ROWS = 256
MIN_SAMPLE_ROWS = 32
SAMPLE_SIZE_TIMES_FITTED_ROWS = 2**20
PILOT_DRAW_COUNT = 16
DRAW_CHUNK_SIZE = 256


class _EncodedScenario(NamedTuple):
    """The mean of a row is the inverse link of `rows`' predictor plus `offset`."""

    rows: DesignMatrix
    offset: Array = 0.0
    variance_ratio: Array = 1.0
    dispersion_rows: DesignMatrix | None = None


class _Expansion(NamedTuple):
    """An effect, and its gradients in the coefficients and in the parameters of the smearing estimate."""

    value: float
    gradient: np.ndarray
    smearing_gradient: np.ndarray


class _RowSample(NamedTuple):
    row_index: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True, eq=False)
class _EffectModel:
    """The effects of one fitted model. With `is_ratio`, they are the logarithms of ratios of means."""

    record: ModelRecord
    query: EffectQuery
    link: Link
    smearing: Smearing | None
    is_ratio: bool
    response: ClassResponse | None = None  # it replaces the inverse of `link` for an outcome with classes

    @cached_property
    def group_uncertainty(self) -> GroupUncertainty | None:
        is_integrated = self.query.groups == "include" and self.smearing is None and not self.link.is_identity
        return find_group_uncertainty(self.record) if is_integrated else None

    def compute_marginal(self) -> tuple[Marginal, np.ndarray]:
        """Return the marginal of the effects, by point and then pair of values, and a mask of the estimable ones."""
        query = self.query
        posterior = self.record.posterior
        spec = self.record.structure.spec
        cases = [(point_index, pair) for point_index in range(len(query.points)) for pair in query.value_pairs]
        has_remainder = isinstance(posterior, PosteriorDraws) and not self.link.is_identity

        def evaluate_case(case: tuple[int, ValuePair | None]) -> tuple[_Expansion, Array]:
            comparison = query.build_comparison(spec, *case)
            return self._expand(comparison), self._compute_remainder(comparison, sample) if has_remainder else 0.0

        if has_remainder:
            sample = self._sample_rows()
        expansions, remainders = zip(*parallel_map(evaluate_case, cases))
        values, gradients, smearing_gradients = map(np.array, zip(*expansions))
        matrix = sparse.csr_array(gradients)
        marginal = posterior.project(matrix).shift(values - gradients @ posterior.mean)
        if has_remainder:
            marginal = EmpiricalMarginal(marginal.draws + np.array(remainders))
        if self.smearing is not None:
            variance = np.vecdot(smearing_gradients @ self.smearing.covariance, smearing_gradients)
            marginal = marginal.add_noise(np.sqrt(np.maximum(variance, 0)), np.ones(1), "smearing")
        return marginal, self.record.structure.null_space.is_estimable(matrix)

    def _encode(self, scenario: Scenario, row_index: slice | np.ndarray) -> _EncodedScenario:
        groups = self.query.groups
        data, dispersion_data = scenario.take(row_index)
        rows = encode_inputs(self.record.structure.spec, data, "error", groups)
        if self.smearing is None:
            return _EncodedScenario(rows)
        ratio = 1 / take_rows(self.query.precision, row_index)
        dispersion_rows = None
        if (dispersion := self.smearing.dispersion) is not None and dispersion_data is not None:
            dispersion_rows = encode_dispersion_inputs(dispersion, dispersion_data, groups)
            ratio = ratio * compute_variance_ratio(dispersion, dispersion_rows)
        return _EncodedScenario(rows, self.smearing.compute_offset(ratio), ratio, dispersion_rows)

    def _combine(self, change: Array, level: Array, is_slope: bool) -> Array:
        """Return the effect, from the mean change and the mean of the lower scenario."""
        if not self.is_ratio:
            return change
        return change / level if is_slope else np.log1p(change / level)

    def _expand(self, comparison: Comparison, sample: _RowSample | None = None) -> _Expansion:
        """Expand the effect about the posterior mean, on all rows or on `sample`."""
        coefficients = self.record.posterior.mean
        all_shares = self.query.shares if sample is None else sample.shares

        def sum_chunk(chunk: slice) -> np.ndarray:
            """Return a row for the change and one for the level: its value, and then its gradients."""
            row_index = chunk if sample is None else sample.row_index[chunk]
            shares = all_shares[chunk]
            rates = shares if comparison.step is None else shares / comparison.step[row_index]
            lower, upper = (self._encode(scenario, row_index) for scenario in comparison[:2])
            (lower_mean, lower_slope), (upper_mean, upper_slope) = map(self._evaluate_mean, (lower, upper))
            gradient = self._differentiate(upper, upper_slope * rates) - self._differentiate(lower, lower_slope * rates)
            level_gradient = self._differentiate(lower, lower_slope * shares) if self.is_ratio else 0 * gradient
            return np.array(
                [np.append(rates @ (upper_mean - lower_mean), gradient), np.append(shares @ lower_mean, level_gradient)]
            )

        changes, levels = sum_row_chunks(sum_chunk, len(all_shares))
        change, level, gradient = changes[0], levels[0], changes[1:]
        is_slope = comparison.step is not None
        if self.is_ratio:
            gradient = (gradient - change / level * levels[1:]) / (level if is_slope else level + change)
        return _Expansion(self._combine(change, level, is_slope), *np.split(gradient, [len(coefficients)]))

    def _evaluate_mean(self, scenario: _EncodedScenario) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's mean at the posterior mean, and its derivative in the predictor."""
        eta = scenario.rows.compute_predictor(self.record.posterior.mean) + scenario.offset
        if self.response is not None:
            groups = self.group_uncertainty
            covariance = None if groups is None else scenario.rows.compute_row_variance(groups.covariance)
            return self.response.compute_mean_and_slope(eta, covariance)
        sd = None if self.group_uncertainty is None else self.group_uncertainty.compute_sd(scenario.rows)
        return compute_mean_and_slope(self.link, eta, sd)

    def _differentiate(self, scenario: _EncodedScenario, weights: np.ndarray) -> np.ndarray:
        """Return the gradient of `weights @ predictor` in the coefficients, and then in the smearing's parameters."""
        gradient = compute_transposed_product(scenario.rows, weights, self.record.structure.coefficient_count)
        if self.smearing is None:
            return gradient
        return np.append(
            gradient, self.smearing.compute_offset_gradient(scenario.variance_ratio, scenario.dispersion_rows, weights)
        )

    def _compute_remainder(self, comparison: Comparison, sample: _RowSample) -> np.ndarray:
        """Return, for each draw, the effect on `sample` minus its expansion."""
        posterior = self.record.posterior.to_draws()
        draws = posterior.flat_coefficients
        rates = sample.shares if comparison.step is None else sample.shares / comparison.step[sample.row_index]
        scenarios = [self._encode(scenario, sample.row_index) for scenario in comparison[:2]]
        matrices = [to_sparse(scenario.rows, draws.shape[1]) for scenario in scenarios]
        columns = np.union1d(*(matrix.indices for matrix in matrices))
        transposed_matrices = [matrix[:, columns].toarray().T for matrix in matrices]
        effects = []
        for start in range(0, len(draws), DRAW_CHUNK_SIZE):
            chunk = draws[start : start + DRAW_CHUNK_SIZE, columns]
            lower, upper = (
                self._compute_draw_means(chunk @ matrix + np.ravel(scenario.rows.offset + scenario.offset))
                for matrix, scenario in zip(transposed_matrices, scenarios)
            )
            effects.append(self._combine((upper - lower) @ rates, lower @ sample.shares, comparison.step is not None))
        value, gradient, _ = self._expand(comparison, sample)
        return np.concatenate(effects) - value - (draws @ gradient - posterior.mean @ gradient)

    def _compute_draw_means(self, eta: np.ndarray) -> np.ndarray:
        """Return shape `(draws, rows)`. In `eta`, the rows are repeated for each predictor."""
        if self.response is None:
            return self.link.inverse(eta)
        return self.response.evaluate(eta.reshape(len(eta), sum(self.response.family.layout), -1).swapaxes(0, 1))

    def _sample_rows(self) -> _RowSample:
        """Sample systematically in the order of the predictor, and favor the rows whose remainder is large."""
        shares = self.query.shares
        structure = self.record.structure
        size = int(np.clip(SAMPLE_SIZE_TIMES_FITTED_ROWS / structure.row_count, MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS))
        if len(shares) <= size:
            return _RowSample(np.arange(len(shares)), shares)
        posterior = self.record.posterior.to_draws()
        deviations = (posterior.thin_draws(PILOT_DRAW_COUNT).flat_coefficients - posterior.mean).T.copy()

        def measure_chunk(chunk: slice) -> np.ndarray:
            rows = encode_inputs(structure.spec, self.query.rows.data.take(chunk), "constant", self.query.groups)
            eta = rows.compute_predictor(posterior.mean)
            variance = np.mean((to_sparse(rows, len(deviations)) @ deviations) ** 2, axis=1)
            if self.response is not None:
                mean, slope = self.response.compute_mean_and_slope(eta, None)
                return np.array([mean, variance.reshape(eta.shape).sum(axis=0) * np.linalg.norm(slope, axis=0)])
            return np.array([eta, variance * self.link.compute_inverse_derivative(self.link.inverse(eta))])

        eta, remainder = np.hstack(map_row_chunks(measure_chunk, len(shares)))
        expected_counts = size * shares * (1 + remainder / (shares @ remainder or 1)) / 2
        order = np.argsort(eta, kind="stable")
        boundaries = np.cumsum(expected_counts[order])
        row_index = order[np.unique(np.searchsorted(boundaries, np.arange(0.5, boundaries[-1])))]
        weights = shares[row_index] / np.minimum(expected_counts[row_index], 1)
        return _RowSample(row_index, weights / weights.sum())


def summarize_effect(
    record: CurveRecord,
    name: str,
    at: Points,
    values: Sequence[object] | None,
    data: Table | None,
    scale: MarginalEffectScale,
    prob: float,
    groups: GroupPolicy,
) -> pd.DataFrame:
    query, table = compute_effect_table(record, name, at, values, data, scale, prob, groups)
    pair_count = len(query.value_pairs)
    class_labels = get_effect_classes(record, scale)
    class_count = max(len(class_labels), 1)
    result = query.points.loc[query.points.index.repeat(pair_count * class_count)].reset_index(drop=True)
    reserved_names = [*SUMMARY_COLUMNS, CONTRAST_COLUMN] if pair_count > 1 else SUMMARY_COLUMNS
    reserved_names = [*reserved_names, CLASS_COLUMN] if class_labels else reserved_names
    result = result.rename(columns={column: f"`{column}`" for column in reserved_names})
    if pair_count > 1:
        operator = "/" if scale == "ratio" else "-"
        labels = [f"{pair[1]} {operator} {pair[0]}" for pair in query.value_pairs if pair is not None]
        result[CONTRAST_COLUMN] = [label for label in labels for _ in range(class_count)] * len(query.points)
    if class_labels:
        result[CLASS_COLUMN] = pd.Series(class_labels * (len(result) // class_count))
    if nan_count := int(np.isnan(table[0]).sum()):
        warn(f"{nan_count:,} effects depend on bins that the data do not identify, so they are NaN. Use fewer bins.")
    return result.assign(**dict(zip(SUMMARY_COLUMNS, table)))


def get_effect_classes(record: CurveRecord, scale: MarginalEffectScale) -> list[object]:
    """Return the label of each probability or log odds that has an effect, or nothing if the outcome has no classes."""
    return get_class_labels(record, scale == "link") if record.structure.family.has_classes else []


def compute_effect_table(
    record: CurveRecord,
    name: str,
    at: Points,
    values: Sequence[object] | None,
    data: Table | None,
    scale: MarginalEffectScale,
    prob: float,
    groups: GroupPolicy,
) -> tuple[EffectQuery, np.ndarray]:
    """Return the query, and `SUMMARY_COLUMNS` in shape `(4, points * pairs of values * classes)`."""
    check_choice("scale", scale, MarginalEffectScale)
    check_choice("groups", groups, GroupPolicy)
    check_probability(prob)
    is_ratio = scale == "ratio"
    link = IDENTITY_LINK if scale == "link" else record.structure.family.link
    if is_ratio:
        get_ratio_log_base(record.structure)  # raises if the model has no ratios
    smearing = get_smearing(record) if scale == "original" or (is_ratio and link.is_identity) else None
    query = build_query(record, name, at, values, data, groups, needs_dispersion=smearing is not None)

    def summarize_response(each: CurveRecord, response: ClassResponse | None) -> np.ndarray:
        models = [
            _EffectModel(component, query, link if smearing is None else smearing.link, smearing, is_ratio, response)
            for component in each.components
        ]
        marginals, estimable_masks = zip(*(model.compute_marginal() for model in models))
        return np.where(np.logical_and.reduce(estimable_masks), pool_marginals(marginals).summarize(prob), np.nan)

    def summarize(each: CurveRecord) -> np.ndarray:
        indices = range(len(get_effect_classes(record, scale)))
        responses = [ClassResponse(get_class_family(record), index, scale == "link") for index in indices]
        tables = [summarize_response(each, response) for response in responses] or [summarize_response(each, None)]
        return np.stack(tables, axis=2).reshape(len(SUMMARY_COLUMNS), -1)

    with limit_blas_threads():
        table = summarize(record)
        if (stack := get_stack(record)) is not None:
            table = adopt_uncertainty(table, summarize(stack))
    return query, exponentiate_table(table) if is_ratio else table
