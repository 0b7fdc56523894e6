"""The decision boundary of a logistic model that is linear in a column x.

With eta(x) = a + b x, the probability is 1/2 at x = -a / b. Its standard error is from the delta method.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxvcm.design.build import Design
from jaxvcm.design.data.factors import encode_argument_values
from jaxvcm.design.data.observations import Observations
from jaxvcm.design.encoding import encode_rows
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.structure import ModelStructure
from jaxvcm.errors import DataError, check_probability, format_suggestion
from jaxvcm.linalg.products import compute_transposed_product
from jaxvcm.posterior.marginals import compute_critical_value
from jaxvcm.records import EstimateRecord

GRID_SIZE = 200
GRID_MARGIN = 0.05  # a fraction of the column's range


class ProbabilityCurve(NamedTuple):
    """The fitted probability along the factor `source`: `x` has shape `(points,)` and `table` `(4, points)`."""

    source: str
    x: np.ndarray
    table: np.ndarray


def _has_one_probability(structure: ModelStructure) -> bool:
    return structure.family.link.is_probability and not structure.family.has_classes


def is_simple_logistic(structure: ModelStructure) -> bool:
    """Return whether the model is a logistic regression on one numeric column."""
    spec = structure.spec
    sources = [source for column in spec.columns for source, _ in column.product]
    has_one_number = len(sources) == 1 and spec.factors[sources[0]].kind == "number"
    return _has_one_probability(structure) and not spec.terms and has_one_number


def compute_decision_boundary(
    record: EstimateRecord, column: str | None, prob: float, at: Mapping[str, object] | None
) -> pd.Series:
    check_probability(prob)
    source = _find_boundary_source(record.structure, column)
    design = record.require_design("decision_boundary()")
    fixed_values = _encode_fixed_values(record.structure, at or {})
    summary = design.data.summarize_factor(source)
    # The standardized column, (x - mean) / sd, avoids cancellation.
    intercept_row, offset = _compute_mean_row(design, fixed_values | {source: summary.mean})
    shifted_row, _ = _compute_mean_row(design, fixed_values | {source: summary.mean + summary.sd})
    slope_row = shifted_row - intercept_row
    slope = slope_row @ record.posterior.mean
    standardized_boundary = -(intercept_row @ record.posterior.mean + offset) / slope
    gradient = -(intercept_row + standardized_boundary * slope_row) / slope
    standard_error = summary.sd * np.sqrt(max(gradient @ record.posterior.covariance @ gradient, 0))
    boundary = summary.mean + summary.sd * standardized_boundary
    degrees_of_freedom = np.min(record.posterior.get_degrees_of_freedom(sparse.csr_array(gradient[None])))
    half_width = compute_critical_value(prob, degrees_of_freedom) * standard_error
    return pd.Series(
        {"estimate": boundary, "se": standard_error, "lower": boundary - half_width, "upper": boundary + half_width}
    )


def compute_probability_curve(record: EstimateRecord, column: str | None, prob: float) -> ProbabilityCurve:
    check_probability(prob)
    source = _find_boundary_source(record.structure, column)
    design = record.require_design("plot_boundary()")
    summary = design.data.summarize_factor(source)
    first_row, offset = _compute_mean_row(design, {source: summary.minimum})
    last_row, _ = _compute_mean_row(design, {source: summary.maximum})
    fractions = np.linspace(-GRID_MARGIN, 1 + GRID_MARGIN, GRID_SIZE)
    eta = record.posterior.project(sparse.csr_array(first_row + np.outer(fractions, last_row - first_row)))
    table = eta.shift(offset).summarize(prob, design.family.link)
    return ProbabilityCurve(source, summary.minimum + fractions * (summary.maximum - summary.minimum), table)


def _find_boundary_source(structure: ModelStructure, column: str | None) -> str:
    spec = structure.spec
    if not _has_one_probability(structure):
        raise DataError(
            f"A decision boundary needs a Bernoulli or binomial model; this one is {structure.family.name}."
        )
    column_sources = dict.fromkeys(source for spec_column in spec.columns for source, _ in spec_column.product)
    numeric_sources = {
        spec.factors[source].name: source for source in column_sources if spec.factors[source].kind == "number"
    }
    if column is None and len(numeric_sources) == 1:
        (column,) = numeric_sources
    if column is None or column not in numeric_sources:
        suggestion = format_suggestion(column, numeric_sources)
        raise DataError(f"Name a numeric term for the boundary; got {column!r}. {suggestion}")
    source = numeric_sources[column]
    modifiers = {term.modifier for term in spec.marginal_terms}
    input_columns = set(get_source_columns(source))
    dependent_sources = {
        other for other in {*column_sources, *modifiers} if input_columns & {*get_source_columns(other)}
    }
    if dependent_sources != {source} or source in modifiers:
        raise DataError(f"The predictor is not linear in {column!r}, so it may cross one half often. Use predict().")
    return source


def _encode_fixed_values(structure: ModelStructure, at: Mapping[str, object]) -> dict[str, float]:
    """Validate and encode the values of `at`, and key them by source."""
    spec = structure.spec
    sources = {factor.name: source for source, factor in spec.factors.items()}
    fixed_values = {}
    for name, value in at.items():
        if name not in sources:
            raise DataError(f"at= names {name!r}, which the model does not use. {format_suggestion(name, sources)}")
        source = sources[name]
        encoded = encode_argument_values(spec.factors[source], [value])  # type: ignore[arg-type]
        for term in spec.marginal_terms:
            if term.modifier == source:
                term.basis.validate_range(encoded, spec.factors[source], "The curve is estimated only inside it.")
        fixed_values[source] = encoded[0]
    return fixed_values


def _compute_mean_row(design: Design, fixed_values: Mapping[str, float]) -> tuple[np.ndarray, float]:
    """Return the weighted means of the design matrix's rows and of the offset, with some factors held constant."""
    data = design.data
    constant_columns = {source: np.full(len(data), value) for source, value in fixed_values.items()}
    rows = encode_rows(design.spec, Observations(data.values | constant_columns, data.index))
    fractions = np.broadcast_to(data.weights / data.total_weight, len(data))
    mean_row = compute_transposed_product(rows, fractions, design.spec.coefficient_count)
    return mean_row, float(np.sum(fractions * rows.offset))
