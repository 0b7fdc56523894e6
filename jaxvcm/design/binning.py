"""Selection of the bin edges and the basis of a term with a numeric modifier."""

import numpy as np

from jaxvcm.core.arrays import Array
from jaxvcm.core.bases import DEGREES, EDGE_TOLERANCE, compute_bin_limits
from jaxvcm.design.data.factors import encode_argument_values
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.formula.expressions import split_modifier
from jaxvcm.design.spec import Factor, TermOptions
from jaxvcm.design.surfaces import compute_margin_edges, select_long_gaps, select_max_side
from jaxvcm.design.term_bases import TermBasis, build_term_basis, combine_margins
from jaxvcm.design.term_options import requests_penalty, requests_periodic_basis, select_basis_kind, select_smoothing
from jaxvcm.design.warping import compute_warped_edges, find_gaps, find_tie_starts, select_warp
from jaxvcm.errors import DataError, FormulaError

# The default number of bins of a penalized term. The budget is shared, since sampling is cubic in the total.
MIN_PENALIZED_BINS = 20
MAX_PENALIZED_BINS = 48
PENALIZED_BIN_BUDGET = 120
# The default number of bins of an unpenalized term.
MAX_UNPENALIZED_BINS = 10
MIN_ROWS_PER_BIN = 20
MIN_DISTINCT_VALUES_PER_BIN = 4

FLOAT32_TOLERANCE = 2.5e-7  # Relative; about two units in the last place.
SAMPLE_ROW_COUNT = 20_000
MAX_EDGE_SHIFT_FRACTION = 0.05  # Of the narrowest bin.


def select_basis(
    term_name: str, options: TermOptions, factor: Factor, modifier: str, data: Observations, numeric_term_count: int
) -> tuple[TermBasis, int]:
    """Return the basis along the source `modifier`, and the number of tied quantile edges that were merged."""
    if not factor.components:
        max_bin_count = _get_max_bin_count(data.total_weight, options, numeric_term_count)
        return _select_margin(term_name, options, factor, modifier, data, max_bin_count, is_surface=False)
    max_bin_count = select_max_side(data.total_weight, options, numeric_term_count)
    margins, merged_edge_counts = zip(
        *(
            _select_margin(term_name, margin_options, component, source, data, max_bin_count, is_surface=True)
            for margin_options, component, source in zip(
                options.margins if options.second else [options, options], factor.components, split_modifier(modifier)
            )
        )
    )
    return combine_margins(margins, [component.name for component in factor.components]), sum(merged_edge_counts)


def _select_margin(
    term_name: str,
    options: TermOptions,
    factor: Factor,
    modifier: str,
    data: Observations,
    max_bin_count: int,
    is_surface: bool,
) -> tuple[TermBasis, int]:
    z = data.values[modifier]
    summary = data.summarize_factor(modifier)
    if summary.minimum == summary.maximum:
        raise DataError(
            f"The modifier {factor.name!r} is constant ({factor.format_value(summary.minimum)}), so nothing can vary "
            "along it. Use another column."
        )
    data_range = np.array([summary.minimum, summary.maximum])
    written_edges = options.edges if isinstance(options.edges, tuple) else options.range
    fixed_edges = data_range if written_edges is None else encode_argument_values(factor, list(written_edges))
    if np.any(np.diff(fixed_edges) <= 0):
        raise FormulaError(f"The edges or range of {term_name} must increase; got {written_edges}.")

    bin_count = options.bins or _select_bin_count(z, options, max_bin_count)
    merged_edge_count = 0
    if isinstance(options.edges, tuple):
        edges = fixed_edges
    elif options.edges == "quantile":
        inner_edges = _compute_quantiles(z, data.weights, bin_count)
        edges = _merge_tied_edges(np.concatenate([fixed_edges[:1], inner_edges, fixed_edges[1:]]))
        merged_edge_count = bin_count + 1 - len(edges)
    else:
        edges = np.linspace(fixed_edges[0], fixed_edges[1], bin_count + 1)
    if not np.all(np.diff(edges) > 0):
        raise DataError(f"{factor.name!r} varies too little for {bin_count} bins. Subtract its mean, or use fewer.")

    kind = select_basis_kind(options)
    smooth = select_smoothing(options)
    is_default = not options.is_binned and requests_penalty(options)
    if not is_default or written_edges is not None:
        edges = _absorb_float32_rounding(edges, z, data_range)
    basis = build_term_basis(kind, smooth, edges.tolist())
    basis.validate_range(data_range, factor, "Widen range= or edges=, or drop the rows.")
    if is_default and not basis.is_periodic:
        basis = _warp_basis(basis, z, data.weights, max_bin_count, is_surface)
    return basis, merged_edge_count


def _get_max_bin_count(total_weight: float, options: TermOptions, numeric_term_count: int) -> int:
    if requests_penalty(options):
        return min(MAX_PENALIZED_BINS, max(MIN_PENALIZED_BINS, PENALIZED_BIN_BUDGET // numeric_term_count))
    return min(MAX_UNPENALIZED_BINS, int(total_weight) // MIN_ROWS_PER_BIN)


def _select_bin_count(z: np.ndarray, options: TermOptions, limit: int) -> int:
    distinct_count = len(np.unique(z[:SAMPLE_ROW_COUNT]))
    if distinct_count <= MIN_DISTINCT_VALUES_PER_BIN * limit:  # Only then can the other rows change the result.
        distinct_count = len(np.unique(z))
    if not requests_penalty(options):
        supported_count = distinct_count // MIN_DISTINCT_VALUES_PER_BIN
    elif requests_periodic_basis(options):
        supported_count = distinct_count
    else:
        supported_count = distinct_count - 1
    return max(1, min(limit, supported_count))


def _compute_quantiles(z: np.ndarray, weights: Array, bin_count: int) -> np.ndarray:
    """Return the `bin_count - 1` inner quantiles: NumPy's default (type 7), extended to frequency weights."""
    if np.ndim(weights):
        order = np.argsort(z)
        sorted_z = z[order]
        cumulative_counts = np.cumsum(weights[order] / min(1.0, weights[weights > 0].mean()))
    else:
        sorted_z = np.sort(z)
        cumulative_counts = np.arange(1.0, len(z) + 1)

    def get_order_statistics(ranks: np.ndarray) -> np.ndarray:
        return sorted_z[np.minimum(np.searchsorted(cumulative_counts, ranks, side="right"), len(z) - 1)]

    ranks = np.arange(1, bin_count) * (cumulative_counts[-1] - 1) / bin_count
    lower = get_order_statistics(np.floor(ranks))
    upper = get_order_statistics(np.floor(ranks) + 1)
    edges = lower + (ranks % 1) * (upper - lower)
    # Values that differ only by float32 rounding are ties, and must be on the same side of an edge.
    tolerance = np.minimum(FLOAT32_TOLERANCE * np.abs(edges), EDGE_TOLERANCE * (sorted_z[-1] - sorted_z[0]))
    return np.maximum(edges, sorted_z[np.searchsorted(sorted_z, edges + tolerance, side="right") - 1])


def _merge_tied_edges(edges: np.ndarray) -> np.ndarray:
    inner_edges = edges[1:-1]
    tolerance = EDGE_TOLERANCE * np.minimum(edges[-1] - edges[0], np.abs(inner_edges))
    is_distinct = (inner_edges - edges[:-2] > tolerance) & (edges[-1] - inner_edges > tolerance)
    return np.concatenate([edges[:1], inner_edges[is_distinct], edges[-1:]])


def _sample_distinct_values(z: np.ndarray, weights: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values in at most `SAMPLE_ROW_COUNT` rows, and the total weight of each."""
    if len(z) > SAMPLE_ROW_COUNT:
        row_index = np.random.default_rng(0).integers(len(z), size=SAMPLE_ROW_COUNT)
        z = z[row_index]
        weights = weights[row_index] if np.ndim(weights) else weights
    values, value_index = np.unique(z, return_inverse=True)
    return values, np.bincount(value_index, np.broadcast_to(weights, z.shape))


def _absorb_float32_rounding(edges: np.ndarray, z: np.ndarray, data_range: np.ndarray) -> np.ndarray:
    """Return `edges`, moved by the rounding error of float32 if that error puts a value of `z` in the wrong bin."""
    with np.errstate(over="ignore"):
        if np.any(data_range.astype(np.float32) != data_range):
            return edges
        values = np.union1d(_sample_distinct_values(z, 1.0)[0], data_range)
        if np.any(values.astype(np.float32) != values) or np.all(values % 1 == 0):
            return edges
    tolerance = min(FLOAT32_TOLERANCE * np.abs(edges).max(), MAX_EDGE_SHIFT_FRACTION * np.diff(edges).min())
    moved_edges = np.append(edges[0] - tolerance, edges[1:] + tolerance)
    is_affected = np.searchsorted(compute_bin_limits(edges), values) != np.searchsorted(moved_edges, values)
    return moved_edges if is_affected.any() else edges


def _warp_basis(basis: TermBasis, z: np.ndarray, weights: Array, max_bin_count: int, is_surface: bool) -> TermBasis:
    """Return the uniform `basis` or, if `z` has a long tail or a gap, one that is uniform in the warped coordinate."""
    limits = np.array([basis.edges[0], basis.edges[-1]])
    values, counts = _sample_distinct_values(z, weights)
    warp = select_warp(values, counts)

    def warp_values(values: np.ndarray) -> np.ndarray:
        values = np.unique(np.append(np.clip(values, *limits), limits))
        return np.unique(warp.apply(values[find_tie_starts(values)]))

    u = warp_values(values)
    if len(z) > SAMPLE_ROW_COUNT and find_gaps(u).any():  # Rows outside the sample may be in those gaps.
        u = warp_values(np.unique(z))
    is_gap = select_long_gaps(u, find_gaps(u)) if is_surface else find_gaps(u)
    if warp.is_identity and not is_gap.any():
        return basis
    if is_surface:
        warped_edges, positions, gap_bins = compute_margin_edges(u, is_gap, max_bin_count, basis.kind)
    else:
        warped_edges, positions, gap_bins = compute_warped_edges(u, is_gap, max_bin_count, DEGREES[basis.kind])
    edges = np.concatenate([limits[:1], warp.invert(warped_edges[1:-1]), limits[1:]])
    if not np.all(np.diff(edges) > 0):  # The values differ only in their last digits.
        return basis
    return build_term_basis(basis.kind, basis.smooth, edges.tolist(), positions=positions.tolist(), gap_bins=gap_bins)
