"""The pair of modifiers of a surface, and the default number and spacing of its cells."""

import math

import numpy as np

from jaxvcm.core.bases import DEGREES
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.formula.expressions import split_modifier
from jaxvcm.design.formula.terms import Formula
from jaxvcm.design.spec import Factor, TermOptions
from jaxvcm.design.term_bases.surfaces import count_bins_per_gap
from jaxvcm.design.term_options import requests_penalty
from jaxvcm.design.warping import compute_warped_edges
from jaxvcm.errors import DataError, FormulaError

# The default number of cubic B-splines in each direction. The budget is shared, since fitting is cubic in the total.
MIN_SPLINES_PER_SIDE = 7
MAX_SPLINES_PER_SIDE = 14
COEFFICIENT_BUDGET = 600
MAX_UNPENALIZED_SIDE = 4
MIN_ROWS_PER_CELL = 60
MAX_GAP_COUNT = 2  # in one direction; each adds rows and columns of cells
# Relative to the length outside the gaps. The second is in the prior's coordinate.
MIN_GAP_LENGTH = 0.5
MAX_GAP_LENGTH = 0.3
MIN_UNSHARED_VARIANCE = 1e-10
SAMPLE_ROW_COUNT = 20_000


def build_pair_factors(formula: Formula, factors: dict[str, Factor], data: Observations) -> dict[str, Factor]:
    """Return the factor of each modifier `(u, v)`, or raise an error if it cannot span a surface."""
    pairs: dict[str, Factor] = {}
    for modifier in dict.fromkeys(call.modifier for call in formula.calls if call.options.second):
        first, second = sources = split_modifier(modifier)
        if f"({second}, {first})" in pairs:
            raise FormulaError(f"The formula has both ({second}, {first}) and {modifier}. Write them in one order.")
        for source, other in (first, second), (second, first):
            if factors[source].levels:
                raise FormulaError(
                    f"A surface needs two numeric modifiers, but {factors[source].name!r} is categorical. For a curve "
                    f"by level write vc(x:{source}, along={other}), or vc(x, along={other}, groups={source})."
                )
        components = (factors[first], factors[second])
        pairs[modifier] = Factor(f"({components[0].name}, {components[1].name})", "pair", components=components)
        if _are_collinear(*(data.values[source] for source in sources)):
            raise DataError(
                f"The modifiers {pairs[modifier].name} lie on one line, so they span no surface. Use along={first}."
            )
    return pairs


def _are_collinear(first: np.ndarray, second: np.ndarray) -> bool:
    for rows in slice(SAMPLE_ROW_COUNT), slice(None):
        with np.errstate(all="ignore"):  # a constant modifier gives NaN, and is reported with its basis
            if len(first) > 1 and 1 - np.corrcoef(first[rows], second[rows])[0, 1] ** 2 < MIN_UNSHARED_VARIANCE:
                continue
        return False
    return True


def select_max_side(total_weight: float, options: TermOptions, numeric_term_count: int) -> int:
    """Return the default number of bins in each direction."""
    if not requests_penalty(options):
        return min(MAX_UNPENALIZED_SIDE, math.isqrt(int(total_weight) // MIN_ROWS_PER_CELL))
    spline_count = math.isqrt(int(min(COEFFICIENT_BUDGET, total_weight) / numeric_term_count))
    return min(max(spline_count, MIN_SPLINES_PER_SIDE), MAX_SPLINES_PER_SIDE) - DEGREES["cubic"]


def select_long_gaps(u: np.ndarray, is_gap: np.ndarray) -> np.ndarray:
    """Return the mask of the gaps in the increasing values `u` that would waste more cells than their borders add."""
    lengths = is_gap * np.diff(u)
    is_longest = np.isin(np.arange(len(lengths)), np.argsort(lengths)[-MAX_GAP_COUNT:])
    return is_longest & (lengths > MIN_GAP_LENGTH * (np.ptp(u) - lengths.sum()))


def compute_margin_edges(
    u: np.ndarray, is_gap: np.ndarray, bin_count: int, kind: str
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return the values of `compute_warped_edges`, with gaps that take few of the prior's modes."""
    bin_count += count_bins_per_gap(kind) * int(is_gap.sum())
    edges, _, gap_bins = compute_warped_edges(u, is_gap, bin_count, DEGREES[kind])
    widths = np.diff(edges)
    widths[gap_bins] = np.minimum(widths[gap_bins], MAX_GAP_LENGTH * np.delete(widths, gap_bins).sum())
    positions = np.cumulative_sum(widths, include_initial=True)
    return edges, positions / positions[-1], gap_bins
