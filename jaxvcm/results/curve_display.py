"""The tables that lead a printed result: each curve at a few points, and its tests."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxvcm.design.spec import Factor, Term
from jaxvcm.records import AverageRecord, CurveRecord, FitRecord
from jaxvcm.statistics.class_curves import split_record
from jaxvcm.statistics.curves import compute_curve_table
from jaxvcm.statistics.hypotheses import summarize_terms
from jaxvcm.statistics.main_effects import center_main_effect, get_covariate_means
from jaxvcm.statistics.points import select_typical_points

POINT_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
SURFACE_QUANTILES = (0.2, 0.8)
GRID_SIZE = 201
MIN_END_GAP_FRACTION = 1e-3  # Of the distance to the next point.
MAX_PRINTED_GROUPS = 5
MAX_LABEL_CHARACTERS = 20
SD_DIGITS = 2
MAX_FIXED_DECIMALS = 6
# Beyond these sizes, printing would wait for the tests.
MAX_TESTED_COEFFICIENTS = 1500
MAX_TESTED_ROWS = 500_000  # summed over the candidates of a chosen fit


class Section(NamedTuple):
    title: str
    table: pd.DataFrame


def build_curve_sections(record: CurveRecord) -> list[Section]:
    """Return a table for each modifier, with a row for each of its terms."""
    spec = record.structure.spec
    sections = []
    for modifier in dict.fromkeys(term.modifier for term in spec.terms):
        terms = sorted((term for term in spec.terms if term.modifier == modifier), key=lambda term: not term.covariate)
        factor = spec.factors[modifier]
        title = f"Curves along {factor.name}" if terms[0].basis.is_numeric else f"Effects by {factor.name}"
        title += record.structure.family.link.unit_label
        if terms[0].is_surface:
            title = title.replace("Curves", "Surfaces", 1)
            points = _select_surface_points(record, terms)
            labels = list(map(factor.format_value, points))
        elif terms[0].basis.is_numeric:
            points = _select_points(record, terms, factor)
            local_points = points + _get_utc_offsets(factor, points)
            labels = list(map(replace(factor, timezone=None).format_value, local_points))
        else:
            points = _select_groups(record, terms[0])
            labels = [_shorten_label(str(level)) for level in factor.decode_values(points)]
            if len(points) < len(factor.levels):
                title += f", for {len(points)} of {len(factor.levels):,} groups from the lowest to the highest"
        title += ", as estimate (sd)"
        if not terms[-1].covariate and get_covariate_means(record, modifier):
            title += f"; {terms[-1].name} is at the covariates' means"
        rows = {
            prefix + term.name: [_format_estimate(*pair) for pair in _compute_moments(view, term, points).T]
            for term in terms
            for prefix, view in split_record(record).items()
        }
        sections.append(Section(title, pd.DataFrame.from_dict(rows, orient="index", columns=labels)))
    return sections


def build_test_sections(record: CurveRecord) -> list[Section]:
    """Return the table of `terms()`, if the record has its rows."""
    if isinstance(record, AverageRecord) or record.design is None or not record.structure.spec.terms:
        return []
    choice = record.choice if isinstance(record, FitRecord) else None
    row_count = record.structure.row_count * (1 if choice is None else choice.candidate_count)
    if record.structure.coefficient_count > MAX_TESTED_COEFFICIENTS or row_count > MAX_TESTED_ROWS:
        return [Section("The model is large, so its tests are not printed. Call terms() for them.", pd.DataFrame())]
    return [format_tests(summarize_terms(record))]


def format_tests(terms: pd.DataFrame) -> Section:
    """Abbreviate the table of `terms()`."""
    table = terms.drop(columns=["basis", "bins"]).rename_axis(None)
    table["edf"] = table["edf"].map("{:.1f}".format)
    for name in table.filter(like="p_"):
        table[name] = table[name].map(_format_p_value)
    return Section("Tests that a curve is zero, constant or linear", table)


def _compute_moments(record: CurveRecord, term: Term, points: np.ndarray) -> np.ndarray:
    """Return the estimates and sds, of shape `(2, points)`."""
    return compute_curve_table(center_main_effect(record, term), term, points, 0.95, "pointwise", "link")[:2]


def _select_points(record: CurveRecord, terms: list[Term], factor: Factor) -> np.ndarray:
    """Return round values near quantiles of the rows or, without them, of a grid that skips the basis's gaps."""
    basis = terms[0].basis
    if record.design is None:
        values = basis.build_grid(GRID_SIZE)
        values = values[~np.isin(basis.find_bin_index(values), basis.get_gap_bins())]
    else:
        values = record.design.data.values[terms[0].modifier]
    lower, upper = max(term.basis.edges[0] for term in terms), min(term.basis.edges[-1] for term in terms)
    points = np.unique(np.quantile(values, POINT_QUANTILES, method="nearest").clip(lower, upper))
    if len(points) == 1:
        return points
    gaps = np.diff(points)
    # An outer point also stays near its quantile if the rows end close to it, as at the dense end of a skewed modifier.
    end_gaps = np.array([points[0] - lower, upper - points[-1]])
    end_gaps = np.where(end_gaps > MIN_END_GAP_FRACTION * gaps[[0, -1]], end_gaps, np.inf)
    tolerances = np.minimum(np.append(gaps, end_gaps[1]), np.append(end_gaps[0], gaps)) / 2
    decimal_counts = -np.floor(np.log10(tolerances)).astype(int)
    if factor.kind == "number":
        rounded = np.array([round(point, decimal_count) for point, decimal_count in zip(points, decimal_counts)])
    else:
        steps_per_day = next((count for count in (1, 24, 1440) if gaps.min() * count > 2), 86400)
        offsets = _get_utc_offsets(factor, points)
        rounded = np.round((points + offsets) * steps_per_day) / steps_per_day - offsets
    return np.unique(rounded.clip(lower, upper)) + 0.0  # adding zero turns -0.0 into 0.0


def _select_surface_points(record: CurveRecord, terms: list[Term]) -> np.ndarray:
    """Return the positions of five rows or, without them, five points of the grid."""
    if record.design is not None:
        return select_typical_points(terms[0], record.design.data, SURFACE_QUANTILES)
    return terms[0].basis.build_grid(5).reshape(5, 5, 2)[[1, 1, 2, 3, 3], [1, 3, 2, 1, 3]]


def _get_utc_offsets(factor: Factor, points: np.ndarray) -> np.ndarray:
    """Return the days by which local time is ahead of each encoded value."""
    if factor.timezone is None:
        return np.zeros(len(points))
    return np.array(
        [time.utcoffset() / pd.Timedelta(days=1) for time in pd.DatetimeIndex(factor.decode_values(points))]
    )


def _select_groups(record: CurveRecord, term: Term) -> np.ndarray:
    level_indices = term.basis.build_grid()
    if len(level_indices) <= MAX_PRINTED_GROUPS:
        return level_indices
    order = np.argsort(_compute_moments(record, term, level_indices)[0])
    return order[np.linspace(0, len(order) - 1, MAX_PRINTED_GROUPS).round().astype(int)]


def _shorten_label(label: str) -> str:
    return label if len(label) <= MAX_LABEL_CHARACTERS else f"{label[: MAX_LABEL_CHARACTERS - 3]}..."


def _format_estimate(estimate: float, sd: float) -> str:
    """Round both to the second significant digit of `sd`."""
    if np.isnan(estimate):
        return "unidentified"
    decimal_count = SD_DIGITS - 1 - int(np.floor(np.log10(sd))) if 0 < sd < np.inf else np.inf
    if abs(decimal_count) > MAX_FIXED_DECIMALS:
        return f"{estimate:.4g} ({sd:.2g})"
    return f"{estimate:z.{max(decimal_count, 0)}f} ({sd:.{max(decimal_count, 0)}f})"


def _format_p_value(p_value: float) -> str:
    return "-" if np.isnan(p_value) else "<1e-16" if p_value < 1e-16 else f"{p_value:.2g}"
