"""Screening standardized residuals e for correlation, in the order of time and never in that of the frame.

Serial: the lag-1 correlation r over n pairs, within groups if there are any, with r sqrt(n) about standard normal.
Shared: the same for pairs of rows with equal values of a modifier. A fitted mean biases both toward negative values,
by at most its average leverage, which is added back.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array
from jaxvcm.design.build import Design
from jaxvcm.design.data.observations import get_input_sources
from jaxvcm.design.formula.terms import get_group_name, get_source_columns, is_combination
from jaxvcm.design.formula.tokens import quote_name
from jaxvcm.error_models.options import CorrelationTerm
from jaxvcm.linalg.factors import is_nested
from jaxvcm.linalg.products import sum_by_level

MIN_PAIRS = 20
MIN_SHARED_LEVELS = 10
MAX_LEVEL_PAIR_FRACTION = 0.9
MAX_DUPLICATE_VARIANCE = 1e-10
MAX_ABSOLUTE_RESIDUAL = 3.0  # in sds, so that a local misfit or an outlier cannot dominate
MAX_REGULAR_GAP_VARIATION = 0.5  # sd over mean
MIN_FILLED_FRACTION = 0.25  # of the whole numbers in a column's range, for it to be a time that is not a modifier
MAX_LONGITUDINAL_LENGTH = 100
MIN_ROWS_PER_SITE = 2
SAMPLE_ROWS = 2000
MAX_SORTED_ROWS = 30_000  # of a continuous modifier, which is screened in a window of its values
# Smaller effects are negligible, however significant.
MIN_TIME_CORRELATION = 0.05
MIN_IRREGULAR_CORRELATION = 0.15
MIN_DESIGN_EFFECT = 1.2


class CorrelationPattern(NamedTuple):
    """`z_score` is 0 if the effect is negligible. `is_regular` means dates or almost evenly spaced values."""

    term: CorrelationTerm
    correlation: float
    z_score: float
    is_regular: bool


class _TimeAxis(NamedTuple):
    source: str
    values: np.ndarray
    is_modifier: bool
    is_date: bool
    is_whole: bool
    max_distinct_count: float


def find_correlation_patterns(design: Design, residuals: np.ndarray, leverage: float) -> list[CorrelationPattern]:
    """Test each time-like column, alone and within each factor. Return the patterns by decreasing z-score.

    `leverage` excludes absorbed effects, which bias only the pairs within one of their levels.
    """
    return sorted(run_correlation_tests(design, residuals, leverage), key=lambda pattern: -pattern.z_score)


def run_correlation_tests(design: Design, residuals: np.ndarray, leverage: Array) -> list[CorrelationPattern]:
    """`residuals` and `leverage` may have a leading axis of outcomes, which the patterns' statistics then have."""
    patterns = []
    for axis in _find_time_axes(design):
        rows = _select_window(axis)
        times = axis.values[rows]
        values = _standardize(residuals[..., rows])
        for source, groups in _find_groupings(design, axis):
            term = CorrelationTerm("ar1", axis.source, source)
            bias = leverage + (0.0 if groups is None else _compute_absorbed_bias(design, groups))
            patterns += _test_order(term, axis, times, None if groups is None else groups[rows], values, bias)
    return patterns


def find_site_patterns(design: Design, residuals: np.ndarray, leverage: float) -> list[tuple[CorrelationPattern, int]]:
    """Test for an effect shared by the rows at one site, which is a repeated position `(u, v)` on a surface.

    Return each pattern with its number of sites.
    """
    results = []
    for modifier in dict.fromkeys(term.modifier for term in design.spec.terms if term.is_surface):
        first_rows = design.data.get_modifier_values(modifier, slice(MAX_SORTED_ROWS))
        if len(pd.unique(first_rows @ [1, 1j])) == len(first_rows):
            continue
        site_index, sites = pd.factorize(design.data.get_modifier_values(modifier) @ [1, 1j], sort=True)
        if MIN_ROWS_PER_SITE * len(sites) > len(site_index):
            continue
        source = f"C({':'.join(map(quote_name, get_source_columns(modifier)))})"
        axis = _TimeAxis(source, site_index, True, False, True, len(sites))
        patterns = _test_shared(axis, site_index, _standardize(residuals), leverage)
        results += [(pattern, len(sites)) for pattern in patterns]
    return results


def _standardize(residuals: np.ndarray) -> np.ndarray:
    def compute_z_scores(values: np.ndarray) -> np.ndarray:
        values = values - values.mean(axis=-1, keepdims=True)
        sd = np.sqrt(np.vecdot(values, values, keepdims=True) / values.shape[-1])
        return values / np.where(sd, sd, 1)

    return compute_z_scores(np.clip(compute_z_scores(residuals), -MAX_ABSOLUTE_RESIDUAL, MAX_ABSOLUTE_RESIDUAL))


def _compute_absorbed_bias(design: Design, groups: np.ndarray) -> float:
    """Residuals about the mean of T rows have the correlation -1 / (T - 1)."""
    spec = design.spec
    sources = [source for source in spec.absorbed_sources if is_nested(groups, design.data.values[source])]
    level_count = max((len(spec.factors[source].levels) for source in sources), default=0)
    return level_count / max(len(groups) - level_count, 1)


def has_time_axis(design: Design) -> bool:
    return any(True for _ in _find_time_axes(design))


def _find_time_axes(design: Design) -> Iterator[_TimeAxis]:
    """Yield the numeric modifiers, and the other predictors that hold dates or whole numbers with few gaps."""
    spec = design.spec
    modifiers = {term.modifier for term in spec.marginal_terms if term.basis.is_numeric}
    seen_sources = set()
    for source in sorted(get_input_sources(spec), key=lambda source: source not in modifiers):
        factor = spec.factors[source]
        values = design.data.values[source]
        inner_source = get_group_name(source)
        if source == spec.offset or inner_source in seen_sources:
            continue
        if factor.is_categorical:
            if inner_source == source or not all(type(level) in (int, float) for level in factor.levels):
                continue
            values = np.array(factor.levels, float)[values]
        sample = values[:: max(1, len(values) // SAMPLE_ROWS)]
        is_whole = bool(np.all(sample == np.round(sample)))
        is_date = factor.kind in ("date", "duration")
        if not (is_whole or is_date or source in modifiers):
            continue
        is_continuous = not (is_whole or is_date) and len(np.unique(sample)) == len(sample)
        if is_continuous and design.family.is_binary and not _is_regular(np.diff(np.sort(values[:SAMPLE_ROWS]))):
            continue  # a binary outcome cannot show it
        if not (is_whole or is_date) and _is_map_coordinate(design, source, sample):
            continue
        seen_sources.add(inner_source)
        max_distinct_count = np.ptp(values) + 1 if is_whole else np.inf if is_continuous or is_date else len(values)
        yield _TimeAxis(inner_source, values, source in modifiers, is_date, is_whole, max_distinct_count)


def _is_map_coordinate(design: Design, source: str, sample: np.ndarray) -> bool:
    """Rows that are adjacent in one irregular coordinate of a surface are not neighbors, so it orders no series."""
    if any(term.modifier == source for term in design.spec.terms):
        return False
    distinct_values = np.unique(sample)
    return len(distinct_values) > len(sample) / 2 and not _is_regular(np.diff(distinct_values))


def _select_window(axis: _TimeAxis) -> np.ndarray | slice:
    if np.isfinite(axis.max_distinct_count) or axis.is_date or len(axis.values) <= MAX_SORTED_ROWS:
        return slice(None)
    half_width = MAX_SORTED_ROWS / len(axis.values) / 2
    lower, upper = np.quantile(axis.values[:: len(axis.values) // SAMPLE_ROWS], [0.5 - half_width, 0.5 + half_width])
    return np.flatnonzero((axis.values >= lower) & (axis.values <= upper))


def _find_groupings(design: Design, axis: _TimeAxis) -> Iterator[tuple[str | None, np.ndarray | None]]:
    """Yield no grouping and each factor, where each group could have at most one row at each time."""
    spec = design.spec
    row_count = len(axis.values)

    def is_plausible(group_count: int) -> bool:
        cell_count = axis.max_distinct_count * group_count
        return cell_count >= row_count and (
            axis.is_modifier or axis.is_date or row_count / cell_count > MIN_FILLED_FRACTION
        )

    if axis.is_modifier or is_plausible(1):
        yield None, None
    for source in get_input_sources(spec):
        factor = spec.factors[source]
        is_time = get_source_columns(source) == get_source_columns(axis.source)
        if factor.is_categorical and not is_time and is_plausible(len(factor.levels)):
            yield source if is_combination(source) else get_group_name(source), design.data.values[source]


def _is_regular(gaps: np.ndarray) -> bool:
    return bool(
        np.isclose(np.median(gaps), gaps.min(), rtol=0.01) or gaps.std() < MAX_REGULAR_GAP_VARIATION * gaps.mean()
    )


def _test_order(
    term: CorrelationTerm,
    axis: _TimeAxis,
    times: np.ndarray,
    groups: np.ndarray | None,
    values: np.ndarray,
    leverage: Array,
) -> list[CorrelationPattern]:
    if groups is None and axis.max_distinct_count < len(times):
        return _test_shared(axis, times, values, leverage)
    order = np.argsort(times) if groups is None else np.lexsort([times, groups])
    gaps = np.diff(times[order])
    is_pair = np.ones(len(gaps), bool) if groups is None else np.diff(groups[order]) == 0
    if np.any(gaps[is_pair] == 0):
        if groups is None and axis.is_modifier and np.count_nonzero(gaps == 0) >= MIN_PAIRS:
            return _test_shared(axis, times, values, leverage)
        if np.mean(gaps[is_pair] == 0) > MIN_TIME_CORRELATION and (groups is not None or not axis.is_modifier):
            return []
        is_pair &= gaps > 0  # the order of the few tied rows is arbitrary
    if is_pair.sum() < MIN_PAIRS:
        return []
    is_regular = axis.is_date or _is_regular(gaps[is_pair])
    is_longitudinal = groups is not None and len(times) < MAX_LONGITUDINAL_LENGTH * np.count_nonzero(~is_pair)
    products = values.take(order[1:][is_pair], axis=-1) * values.take(order[:-1][is_pair], axis=-1)
    correlation = (products.mean(axis=-1) + leverage) / (1 + leverage)
    z_score = correlation * np.sqrt(is_pair.sum() / np.maximum(np.vecdot(products, products) / is_pair.sum(), 1))
    is_material = correlation > (MIN_TIME_CORRELATION if is_regular or is_longitudinal else MIN_IRREGULAR_CORRELATION)
    return [CorrelationPattern(term, correlation, z_score * is_material, is_regular)]


def _test_shared(axis: _TimeAxis, times: np.ndarray, values: np.ndarray, leverage: Array) -> list[CorrelationPattern]:
    """Test the pairs of rows within a level, and those in adjacent levels."""
    level_index, levels = pd.factorize(times, sort=True)
    if len(levels) < MIN_SHARED_LEVELS:
        return []
    sizes = np.bincount(level_index)
    if sizes.max() * (sizes.max() - 1) > MAX_LEVEL_PAIR_FRACTION * sizes @ (sizes - 1):
        is_kept = level_index != sizes.argmax()  # one level's misfit, as at a mass of zeros, is no pattern
        has_pairs = np.count_nonzero(is_kept) - (len(levels) - 1) >= MIN_PAIRS
        return _test_shared(axis, times[is_kept], values[..., is_kept], leverage) if has_pairs else []
    sums = sum_by_level(values, level_index)
    sum_of_squares = np.vecdot(values, values)
    if np.all(sum_of_squares - np.vecdot(sums, sums / sizes) < MAX_DUPLICATE_VARIANCE * len(times)):
        return []  # the rows are copies, which stand for frequency weights
    bias = np.minimum(leverage, len(levels) / len(times) / 2)
    pair_count = sizes @ (sizes - 1) / 2
    correlation = (np.vecdot(sums, sums) - sum_of_squares) / 2 / pair_count + bias
    adjacent_pair_count = sizes[1:] @ sizes[:-1]
    adjacent_correlation = np.vecdot(sums[..., 1:], sums[..., :-1]) / adjacent_pair_count + bias / 2
    covariance_sum = correlation * pair_count + np.maximum(adjacent_correlation, 0) * adjacent_pair_count
    z_score = np.maximum(correlation * np.sqrt(pair_count), adjacent_correlation * np.sqrt(adjacent_pair_count))
    z_score = z_score * (1 + 2 * covariance_sum / len(times) > MIN_DESIGN_EFFECT)
    is_regular = axis.is_date or _is_regular(np.diff(levels))
    return [CorrelationPattern(CorrelationTerm("shared", axis.source), correlation, z_score, is_regular)]
