"""Checks that a term's covariate varies everywhere along its modifier, as estimating its effect there requires."""

from collections.abc import Iterator

import numpy as np

from jaxvcm.design.data.observations import Observations
from jaxvcm.design.spec import Spec, Term
from jaxvcm.errors import format_list
from jaxvcm.statistics.findings import REPORT_ALPHA, Finding
from jaxvcm.statistics.level_comparison import LevelComparison, find_level_comparison

MAX_INTERVALS = 10
MIN_INTERVAL_ROWS = 30
MIN_RELATIVE_COVARIATE_SD = 0.1
MAX_LISTED_INTERVALS = 4
MAX_SORTED_ROWS = 16_000
# A run of rows without a level is reported if it has this share of the rows,
MIN_RUN_SHARE = 0.05
# or the smaller share and this fraction of the modifier's range.
MIN_WIDE_RUN_SHARE = 0.01
MIN_WIDE_RUN_FRACTION = 0.1
CONSEQUENCE = "so the curve there is determined by neighboring values and the prior."
REMEDY = "Do not interpret that interval, or collect rows that vary there."


def check_overlap(spec: Spec, data: Observations) -> Iterator[Finding]:
    checked_levels = set()
    for term in spec.marginal_terms:
        if not term.basis.is_numeric or not term.covariate:
            continue
        comparison = find_level_comparison(spec, term, data)
        if comparison is None:
            yield from _check_variation(spec, term, data)
            continue
        for value in comparison.get_values():
            if (key := (term.modifier, comparison.source, value)) not in checked_levels:
                checked_levels.add(key)
                yield from _check_level(spec, term, data, comparison, value)


def _check_level(
    spec: Spec, term: Term, data: Observations, comparison: LevelComparison, value: float
) -> Iterator[Finding]:
    """Find the runs of the modifier's values without a row of the level that are too long for a random assignment."""
    values, inverse, counts = np.unique(data.values[term.modifier], return_inverse=True, return_counts=True)
    is_level = data.values[comparison.source] == value
    bounds = np.concatenate([[-1], np.unique(inverse[is_level]), [len(values)]])
    starts, ends = bounds[:-1] + 1, bounds[1:]
    cumulative_counts = np.append(0, np.cumsum(counts))
    run_lengths = cumulative_counts[ends] - cumulative_counts[starts]
    is_significant = len(starts) * (1 - is_level.mean()) ** run_lengths < REPORT_ALPHA
    factor = spec.factors[term.modifier]
    intervals = []
    for start, end, run_length in zip(starts[is_significant], ends[is_significant], run_lengths[is_significant]):
        is_wide = values[end - 1] - values[start] >= MIN_WIDE_RUN_FRACTION * np.ptp(values)
        if run_length >= (MIN_WIDE_RUN_SHARE if is_wide else MIN_RUN_SHARE) * len(data):
            ends_text = " to ".join(dict.fromkeys(map(factor.format_value, values[[start, end - 1]])))
            intervals.append(f"{ends_text} ({run_length:,} rows)")
    if intervals:
        yield Finding(
            kind="no overlap",
            message=f"no row has {comparison.format_condition(spec, value)} where {factor.name} is "
            f"{format_list(intervals, MAX_LISTED_INTERVALS)}, {CONSEQUENCE}",
            remedy=REMEDY,
            serious=False,
        )


def _check_variation(spec: Spec, term: Term, data: Observations) -> Iterator[Finding]:
    """Find the quantile intervals of the modifier in which the covariate is almost constant."""
    if len(data) > MAX_SORTED_ROWS:
        data = data.take(np.random.default_rng(0).integers(len(data), size=MAX_SORTED_ROWS))
    z = data.values[term.modifier]
    x = data.compute_product(term.covariate)
    factor = spec.factors[term.modifier]
    min_sd = MIN_RELATIVE_COVARIATE_SD * x.std()
    intervals = [
        f"{factor.format_value(z[rows[0]])} to {factor.format_value(z[rows[-1]])}"
        for rows in np.array_split(np.argsort(z), min(MAX_INTERVALS, max(len(data) // MIN_INTERVAL_ROWS, 1)))
        if x[rows].std() < min_sd
    ]
    if intervals:
        yield Finding(
            kind="little variation",
            message=f"the covariate of {term.name} hardly varies where {factor.name} is "
            f"{format_list(intervals, MAX_LISTED_INTERVALS)}, {CONSEQUENCE}",
            remedy=REMEDY,
            serious=False,
        )
