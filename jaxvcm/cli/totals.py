"""Finding a row of totals by its values.

Small integers often equal a sum by chance, as in 1, 2, 3. Each match therefore has an evidence in bits, roughly
-log2 of the probability of a coincidence, and a row is a total if the evidence of its columns exceeds a threshold.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

MIN_EVIDENCE_BITS = 12  # in addition to log2 of the number of cells searched
EXACT_BITS_PER_MULTIPLE = 4  # for each multiple by which a value exceeds the largest term of its sum
INEXACT_BITS_PER_MULTIPLE = 1
MISMATCH_BITS = 2  # subtracted for each other column; a total can also hold averages
MAX_CANCELING_PRECISION = 2**10  # for a sum smaller than its terms, as in a centered or differenced column
MAX_DECIMAL_COUNT = 9
EDGE_ROW_COUNT = 3
EDGE_TOLERANCE = 0.1  # relative; a total at either end of a table may include deleted or suppressed rows
MAX_PARTITIONED_ROWS = 2000  # from either end of the table
MAX_SKIPPED_ROWS = 6  # between two groups
GROUP_BITS = 1  # subtracted for each group of a pivot table, whose length is free
SKIPPED_ROW_BITS = 2
MIN_PATH_BITS = -7

type Reducer = Callable[[np.ufunc, np.ndarray], np.ndarray]


class Total(NamedTuple):
    row: Hashable
    scope: str
    column_names: list[Hashable]


class Match(NamedTuple):
    """The evidence that a row is a sum: `bits` in all, and `column_bits` of shape (columns,)."""

    row_index: int
    bits: float
    column_bits: np.ndarray


def find_total_row(columns: Sequence[pd.Series]) -> Total | None:
    """Return a row that sums the others, or a group above or below it as a subtotal does. `columns` hold floats."""
    columns = [column for column in columns if np.isfinite(column).any()]
    if not columns:
        return None
    table = np.array([np.where(np.isfinite(column), column, np.nan) for column in columns])
    resolutions = [_compute_resolution(values) for values in table]
    threshold = MIN_EVIDENCE_BITS + np.log2(table.size)

    def build_total(index: int, scope: str, column_bits: np.ndarray) -> Total:
        names = [column.name for column, bits in zip(columns, column_bits) if bits > 0]
        return Total(columns[0].index[index], scope, names)

    scopes = {
        "the other rows": _reduce_others,
        "the rows above it": _reduce_above,
        "the rows below it": _reduce_below,
        "the subtotals": _reduce_subtotals,
    }
    for scope, reduce_terms in scopes.items():
        for match in _find_matches(table, resolutions, reduce_terms, min_bits=threshold, edge_tolerance=EDGE_TOLERANCE):
            return build_total(match.row_index, scope, match.column_bits)
    if subtotal := _find_subtotal(table, resolutions, threshold):
        return build_total(subtotal.row_index, "a group of rows above it", subtotal.column_bits)
    if subtotal := _find_subtotal(table[:, ::-1], resolutions, threshold):
        return build_total(-1 - subtotal.row_index, "a group of rows below it", subtotal.column_bits)
    return None


def _find_subtotal(table: np.ndarray, resolutions: list[float], threshold: float) -> Match | None:
    """Partition the rows into groups that each end in their sum, add up their evidence, and return the strongest sum.

    It is a longest path over the groups' start indices. A skipped row, such as a total of a higher level, costs bits.
    """
    end = min(table.shape[1], MAX_PARTITIONED_ROWS)
    paths: dict[int, tuple[float, Match | None]] = {}

    def extend_paths(next_start: int, bits: float, strongest: Match | None) -> None:
        for skipped_count in range(MAX_SKIPPED_ROWS + 1):
            index = min(next_start + skipped_count, end)
            if (path_bits := bits - SKIPPED_ROW_BITS * skipped_count) > paths.get(index, (MIN_PATH_BITS,))[0]:
                paths[index] = path_bits, strongest

    extend_paths(0, 0.0, None)
    for start in filter(paths.__contains__, range(end)):
        bits, strongest = paths[start]
        group_table = table[:, start : start + MAX_PARTITIONED_ROWS]
        for match in _find_matches(group_table, resolutions, _reduce_above, min_bits=0, edge_tolerance=0):
            match = match._replace(row_index=start + match.row_index)
            best_match = match if strongest is None or match.bits > strongest.bits else strongest
            extend_paths(match.row_index + 1, bits + match.bits - GROUP_BITS, best_match)
    bits, strongest = paths.get(end, (0.0, None))
    if strongest is not None and end < table.shape[1]:
        bits -= strongest.bits  # one coincidence can span the searched rows
    return strongest if bits > threshold else None


def _find_matches(
    table: np.ndarray, resolutions: list[float], reduce_terms: Reducer, *, min_bits: float, edge_tolerance: float
) -> Iterator[Match]:
    """Yield each row whose evidence over all columns exceeds `min_bits`. `table` has shape (columns, rows)."""
    pairs = zip(table, resolutions)
    bits = np.array([_compute_evidence(*pair, reduce_terms, edge_tolerance) for pair in pairs], np.float32)
    for index in np.flatnonzero(bits.clip(min=0).sum(axis=0) > min_bits):
        column_bits = bits[:, index]
        # Equal evidence comes from columns that repeat each other, which are not independent.
        evidence = float(np.unique(column_bits[column_bits > 0]).sum())
        penalty = min(-float(column_bits[column_bits < 0].sum()), MIN_EVIDENCE_BITS)
        if evidence - penalty > min_bits:
            yield Match(int(index), evidence - penalty, column_bits)


def _compute_evidence(
    values: np.ndarray, resolution: float, reduce_terms: Reducer, edge_tolerance: float
) -> np.ndarray:
    """Return the evidence in bits that each of `values` is the sum of the terms that `reduce_terms` selects."""
    terms = np.nan_to_num(values)
    sizes = np.abs(terms)
    term_counts = reduce_terms(np.add, (terms != 0).astype(float))
    errors = np.abs(terms - reduce_terms(np.add, terms))
    tolerances = resolution * np.sqrt(term_counts) * (term_counts > 2) + 1e-9 * sizes  # each term may be rounded
    present_indices = np.flatnonzero(~np.isnan(values))
    edges = np.concatenate([present_indices[:EDGE_ROW_COUNT], present_indices[-EDGE_ROW_COUNT:]])
    tolerances[edges] = np.maximum(tolerances[edges], edge_tolerance * sizes[edges])
    is_match = (errors <= tolerances) & (term_counts >= 2) & (sizes > 0)
    bits = np.where(sizes > 0, -MISMATCH_BITS, 0.0)
    sizes, errors, largest_terms = sizes[is_match], errors[is_match], reduce_terms(np.maximum, sizes)[is_match]
    multiples = sizes / largest_terms
    # A repeat of the largest term is no evidence, and nor is twice that term, as in a dilution series.
    distances = np.where(np.isclose(multiples, 2), 0, np.abs(sizes - largest_terms))
    precisions = distances / (resolution + 2 * errors)
    precisions = precisions.clip(1, np.where(multiples > 1, np.inf, MAX_CANCELING_PRECISION))
    bits_per_multiple = np.where(errors < resolution / 2, EXACT_BITS_PER_MULTIPLE, INEXACT_BITS_PER_MULTIPLE)
    bits[is_match] = np.log2(precisions) + bits_per_multiple * (multiples - 1).clip(min=0)
    return bits


def _compute_resolution(values: np.ndarray) -> float:
    """Return the step of the grid that `values` lie on, such as 0.01 or 500."""
    sizes = np.abs(values[~np.isnan(values)])
    for decimal_count in range(MAX_DECIMAL_COUNT + 1):
        scaled = sizes * 10**decimal_count
        if scaled.max() < 2**53 and np.allclose(scaled, scaled.round(), rtol=1e-12, atol=0):
            return max(np.gcd.reduce(scaled.round().astype(np.int64)), 1) / 10**decimal_count
    return 1e-9 * sizes.max()


def _reduce_above(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], operation.accumulate(values[:-1])])


def _reduce_below(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
    return _reduce_above(operation, values[::-1])[::-1]


def _reduce_others(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
    return operation(_reduce_above(operation, values), _reduce_below(operation, values))


def _reduce_subtotals(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
    """In a table with subtotals, the other rows sum to twice the grand total."""
    return _reduce_others(operation, values) / (2 if operation is np.add else 1)
