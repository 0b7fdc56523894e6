"""Tests for dispersion in standardized residuals e.

Overdispersion: Pearson's statistic, sum(e^2) / df. Unequal variance: Levene's test, an analysis of variance of |e|
(of e^2 for counts, whose |e| depends on the mean) over quantile groups of a variable, with a quadratic contrast.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc, ndtr

from jaxvcm.core.arrays import Array
from jaxvcm.design.build import Design
from jaxvcm.linalg.products import sum_by_level

TERM_ALPHA = 0.05  # for a further term, once unequal variance has been found
MAX_TERMS = 3
PRIOR_GROUP_ROWS = 2  # shrinks a small group's spread toward the average
MAX_GROUPS = 12
MIN_GROUP_ROWS = 15
MIN_LEVEL_ROWS = 5
MAX_COMPARED_LEVELS = 100
MAX_QUANTILE_ROWS = 5000
MAX_ABSOLUTE_RESIDUAL = 5  # times their mean, which limits the influence of outliers
MAX_SQUARED_RESIDUAL = 20
MIN_SD_RATIO = 1.15  # a smaller one is negligible, however significant
MIN_DISPERSION = 1.1
MIN_ROW_VARIANCE = 1e-3
MIN_DISPERSION_DF = 10
TINY = 1e-300


class VariancePattern(NamedTuple):
    """`source` is None for the fitted value. `sd_ratio` compares the noisiest group with the quietest."""

    source: str | None
    sd_ratio: float
    p_value: float


class Overdispersion(NamedTuple):
    dispersion: float
    p_value: float


def run_pearson_test(residuals: np.ndarray, variance: np.ndarray, edf: float) -> Overdispersion:
    """`variance` is that of each count under its family. The p-value is 1 if the excess is negligible."""
    is_used = variance > MIN_ROW_VARIANCE
    df = is_used.sum() - edf
    if df < MIN_DISPERSION_DF:
        return Overdispersion(1.0, 1.0)
    dispersion = float(np.sum(residuals[is_used] ** 2) / df)
    # Wilson-Hilferty: the cube root is almost normal. A squared Pearson residual has variance <= 2 + 1 / variance.
    standard_error = np.sqrt(np.mean(2 + 1 / variance[is_used]) / df) / 3
    p_value = ndtr((1 - np.cbrt(dispersion)) / standard_error)
    return Overdispersion(dispersion, float(p_value) if dispersion > MIN_DISPERSION else 1.0)


def find_variance_patterns(
    design: Design, residuals: np.ndarray, eta: np.ndarray, sources: Sequence[str | None], row_index: slice | np.ndarray
) -> list[VariancePattern]:
    """Test `sources` on the rows at `row_index`, and return them in the order of forward selection.

    Each significant predictor's pattern is divided out before the next is chosen, so that a proxy for it is not.
    """
    is_absolute = design.family.is_location_family or design.family.loss is not None
    spread = np.abs(residuals[row_index]) if is_absolute else residuals[row_index] ** 2
    groupings = {source: _group_rows(design, source, eta, row_index) for source in sources}
    patterns: list[VariancePattern] = []
    while groupings:
        clipped = _clip_spread(spread, is_absolute)
        candidates = []
        for source, grouping in groupings.items():
            ratio, p_value = map(float, _run_levene_test(clipped, *grouping))
            sd_ratio = ratio if is_absolute else ratio**0.5
            candidates.append(VariancePattern(source, sd_ratio, p_value if sd_ratio > MIN_SD_RATIO else 1.0))
        candidates.sort(key=lambda pattern: pattern.p_value)
        best = next((pattern for pattern in candidates if pattern.source and pattern.p_value < TERM_ALPHA), None)
        if best is None or len(patterns) == MAX_TERMS:
            return patterns + candidates
        if not patterns and candidates[0].source is None:  # the fitted value is evidence for its best predictor
            best = best._replace(p_value=candidates[0].p_value)
        patterns.append(best)
        group_index, _ = groupings.pop(best.source)
        sizes = np.bincount(group_index) + PRIOR_GROUP_ROWS
        spread = spread / ((np.bincount(group_index, clipped / clipped.mean()) + PRIOR_GROUP_ROWS) / sizes)[group_index]
    return patterns


def screen_variances(design: Design, residuals: np.ndarray, sources: Sequence[str], row_index: slice) -> np.ndarray:
    """Return a mask of the outcomes for which `find_variance_patterns` could select one of `sources`.

    `residuals` are those of a location family, of shape `(outcomes, rows)`.
    """
    spread = _clip_spread(np.abs(residuals[:, row_index]), is_absolute=True)
    p_values = [_run_levene_test(spread, *_group_rows(design, source, None, row_index))[1] for source in sources]
    return np.any(np.reshape(p_values, (-1, len(residuals))) < TERM_ALPHA, axis=0)


def _group_rows(
    design: Design, source: str | None, eta: np.ndarray | None, row_index: slice | np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return each row's group by `source`, or by `eta` if it is None, and whether the groups are ordered."""
    values = (eta if source is None else design.data.values[source])[row_index]  # type: ignore[index]
    is_ordered = source is None or not design.spec.factors[source].is_categorical
    return _group_by_quantile(values) if is_ordered else values, is_ordered


def _clip_spread(spread: np.ndarray, is_absolute: bool) -> np.ndarray:
    limit = MAX_ABSOLUTE_RESIDUAL if is_absolute else MAX_SQUARED_RESIDUAL
    clipped = np.minimum(spread, limit * spread.mean(axis=-1, keepdims=True))
    return np.minimum(spread, limit * clipped.mean(axis=-1, keepdims=True))


def _group_by_quantile(values: np.ndarray) -> np.ndarray:
    """A value that is itself a quantile, as a heavily tied one is, gets a group of its own."""
    group_count = int(np.clip(len(values) // MIN_GROUP_ROWS, 2, MAX_GROUPS))
    ordered = np.sort(values[:: max(1, len(values) // MAX_QUANTILE_ROWS)])
    edges = ordered[(np.arange(1, group_count) * len(ordered)) // group_count]
    is_tied = np.searchsorted(ordered, edges, "right") - np.searchsorted(ordered, edges) >= MIN_GROUP_ROWS
    group_index = np.zeros(len(values), np.int8)
    for edge in np.unique(np.concatenate([edges, np.nextafter(edges[is_tied], np.inf)])):
        group_index += values >= edge
    return group_index


def _run_levene_test(spread: np.ndarray, group_index: np.ndarray, is_ordered: bool) -> tuple[Array, Array]:
    """Return the ratio of the groups' mean spreads and the p-value. `spread` may have a leading axis of outcomes."""
    sizes = np.bincount(group_index)
    sums = sum_by_level(spread, group_index)
    is_used = sizes >= MIN_LEVEL_ROWS
    group_count = int(is_used.sum())
    if group_count < 2:
        return np.ones(spread.shape[:-1]), np.ones(spread.shape[:-1])
    within_df = len(group_index) - np.count_nonzero(sizes)
    within_variance = np.maximum((np.vecdot(spread, spread) - sums**2 @ (1 / np.maximum(sizes, 1))) / within_df, TINY)
    sizes = sizes[is_used]
    means = sums[..., is_used] / sizes
    overall_mean = means @ sizes / sizes.sum()

    def sum_squares(fitted: np.ndarray) -> Array:
        return (fitted - overall_mean[..., None]) ** 2 @ sizes

    p_value = fdtrc(group_count - 1, within_df, sum_squares(means) / (group_count - 1) / within_variance)
    if is_ordered and group_count > 3:
        ranks = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
        powers = np.vander(ranks, 3)
        trend = (powers @ np.linalg.solve(powers.T * sizes @ powers, powers.T @ (sizes * means).T)).T
        p_value = np.minimum(
            1.0, 2 * np.minimum(p_value, fdtrc(2, within_df, sum_squares(trend) / 2 / within_variance))
        )
    ratio = means.max(axis=-1) / np.maximum(means.min(axis=-1), TINY)
    if group_count > MAX_COMPARED_LEVELS:  # the extremes of so many are noise, so use the central 95% of the true means
        excess_variance = (sum_squares(means) - (group_count - 1) * within_variance) / sizes.sum()
        ratio = np.minimum(ratio, np.exp(4 * np.sqrt(np.maximum(excess_variance, 0)) / np.maximum(overall_mean, TINY)))
    return ratio, p_value
