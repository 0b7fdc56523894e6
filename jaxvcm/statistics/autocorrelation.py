"""The autocorrelation function of residuals, in the order of time or of a modifier and never in that of the frame.

Rows with the same time and group are pooled as sum / sqrt(count), which has the variance of one independent row. A lag
counts such steps within a group, whatever their length.
"""

from typing import NamedTuple

import numpy as np

from jaxvcm.design.formula.terms import parse_categorical_call
from jaxvcm.design.spec import Factor
from jaxvcm.error_models.correlation_tests import find_correlation_patterns
from jaxvcm.records import ModelRecord

MAX_LAG = 20
MIN_PAIRS = 5
MIN_PAIR_SHARE = 0.25  # of the steps; only a few long series have pairs at a larger lag
MIN_GROUPED_Z_SCORE = 3.0


class RowOrder(NamedTuple):
    """`times` and `groups` have shape `(rows,)`. `name` describes the order, such as "year, within state"."""

    name: str
    times: np.ndarray
    groups: np.ndarray


class Autocorrelation(NamedTuple):
    """Both arrays have a value for each lag from 1. The sd under independence is 1 / sqrt(`pair_counts`)."""

    values: np.ndarray
    pair_counts: np.ndarray


def find_row_order(record: ModelRecord, residuals: np.ndarray) -> RowOrder | None:
    """Return the order of the error model's series, or else the one in which `residuals` correlate most."""
    design = record.require_design("plot_residuals()")
    spec = design.spec
    for component in record.errors.rows.components:
        if (series := component.series) is not None:
            name = _format_order(series.time_factor, series.group_factor)
            return RowOrder(name, series.times[component.level_index], series.groups[component.level_index])
    sources = {call.argument.source: source for source in spec.factors if (call := parse_categorical_call(source))}
    sources |= {source: source for source in spec.factors}
    modifiers = [term.modifier for term in spec.marginal_terms if term.basis.is_numeric]
    patterns = find_correlation_patterns(design, residuals, 0.0)
    candidates = [(each.term.source, each.term.groups) for each in patterns if each.z_score > MIN_GROUPED_Z_SCORE]
    candidates += [(source, None) for source in [*modifiers, *(each.term.source for each in patterns)]]
    if not candidates:
        return None
    time_source, group_source = candidates[0]
    times = design.data.values[sources[time_source]]
    factor = spec.factors[sources[time_source]]
    if factor.is_categorical:
        times = np.array(factor.levels, float)[times]
    groups = np.zeros(len(times)) if group_source is None else design.data.values[sources[group_source]]
    return RowOrder(_format_order(factor, spec.factors[sources[group_source]] if group_source else None), times, groups)


def compute_autocorrelation(residuals: np.ndarray, order: RowOrder) -> Autocorrelation:
    row_index = np.lexsort([order.times, order.groups])
    groups = order.groups[row_index]
    is_new_step = np.append(True, (np.diff(order.times[row_index]) != 0) | (np.diff(groups) != 0))
    step_index = np.cumsum(is_new_step) - 1
    values = np.bincount(step_index, (residuals - residuals.mean())[row_index]) / np.sqrt(np.bincount(step_index))
    values = values / (np.sqrt(np.mean(values**2)) or 1)
    groups = groups[is_new_step]
    correlations = []
    pair_counts = []
    for lag in range(1, MAX_LAG + 1):
        products = (values[lag:] * values[:-lag])[groups[lag:] == groups[:-lag]]
        if len(products) < max(MIN_PAIRS, MIN_PAIR_SHARE * len(values)):
            break
        correlations.append(products.mean())
        pair_counts.append(len(products))
    return Autocorrelation(np.array(correlations), np.array(pair_counts))


def _format_order(time_factor: Factor, group_factor: Factor | None) -> str:
    return f"{time_factor.name}, within {group_factor.name}" if group_factor else time_factor.name
