"""Summaries of a varying coefficient, f(z) = C(z) b, where C is the curve map and b the coefficient vector.

The simultaneous band is mean(f) +- m sd(f), where m is the `prob` quantile of max_z |f - mean(f)| / sd(f) over the
draws (the sup-t band). A table has shape `(4, points)`, with the rows `SUMMARY_COLUMNS`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from jaxvcm.core.families import FAMILIES
from jaxvcm.design.data.frames import Table
from jaxvcm.design.spec import Term
from jaxvcm.design.structure import ModelStructure
from jaxvcm.errors import DataError, check_choice, check_probability
from jaxvcm.options import BandType, EffectScale
from jaxvcm.posterior.marginals import GAUSSIAN_DRAW_COUNT, SUMMARY_COLUMNS, Marginal, adopt_uncertainty, pool_marginals
from jaxvcm.records import CurveRecord, ModelRecord, get_stack
from jaxvcm.runtime.memory import FLOAT64_BYTES, check_memory
from jaxvcm.statistics.differences import compute_modifier_step, find_jumps, find_terms_along, require_slope
from jaxvcm.statistics.points import decode_points, encode_points
from jaxvcm.statistics.retransformation import get_ratio_log_base

type Derivative = int | tuple[int, int]
type Points = ArrayLike | Table

SLOPE_REMEDY = "Use contrast() for the difference between two points."
DISPERSION_PREFIXES = ("sigma", "phi", "dispersion")
LOG_LINK_FAMILY = FAMILIES["poisson"]  # curves read only the link
CHUNK_POINTS = 2048
DRAW_MATRIX_COPIES = 3  # the draws, their masked copy and one temporary
MIN_SD = 1e-300  # avoids division by zero


def find_curve(record: CurveRecord, name: str | None) -> tuple[CurveRecord, Term]:
    """Return the term of this name and the model that has it: for `"sigma:s(z)"`, that of the dispersion."""
    prefix, _, inner_name = name.partition(":") if isinstance(name, str) else ("", "", "")
    is_mean_term = any(term.name == name for term in record.structure.spec.terms)
    if prefix not in DISPERSION_PREFIXES or not inner_name or is_mean_term:
        return record, record.structure.find_term(name)
    dispersion = record.errors.dispersion
    if dispersion is None or not dispersion.structure.spec.terms:
        raise DataError(
            f"{name!r} names a curve of the dispersion, but this result has "
            f"dispersion={record.errors.options.dispersion!r}. Pass dispersion={inner_name!r} to Model."
        )
    spec = dispersion.structure.spec
    outcome = replace(spec.factors[spec.outcome], name=record.structure.family.dispersion_name or prefix)
    spec = replace(spec, factors=spec.factors | {spec.outcome: outcome})
    structure = replace(dispersion.structure, spec=spec, family=LOG_LINK_FAMILY)
    return ModelRecord(structure=structure, design=None, posterior=dispersion.posterior), structure.find_term(
        inner_name
    )


def summarize_curve(
    record: CurveRecord,
    term: Term,
    at: Points | None,
    prob: float,
    band: BandType,
    scale: EffectScale,
    derivative: Derivative = 0,
) -> pd.DataFrame:
    z = resolve_points(record.structure, term, at)
    factor = record.structure.spec.factors[term.modifier]
    table = pd.DataFrame(compute_curve_table(record, term, z, prob, band, scale, derivative).T, columns=SUMMARY_COLUMNS)
    for index, (name, values) in enumerate(decode_points(factor, z).items()):
        table.insert(index, f"`{name}`" if name in SUMMARY_COLUMNS else name, values)
    return table


def compute_curve_table(
    record: CurveRecord,
    term: Term,
    z: np.ndarray,
    prob: float,
    band: BandType,
    scale: EffectScale,
    derivative: Derivative = 0,
) -> np.ndarray:
    """Return the table at the encoded modifier values `z`, with NaN where the curve is not estimable."""
    check_probability(prob)
    check_choice("band", band, BandType)
    _check_derivative(term, derivative)
    if (stack := get_stack(record)) is not None:
        own_table, stacked_table = (
            _compute_link_table(each, term, z, prob, band, derivative) for each in (record, stack)
        )
        return convert_scale(record.structure, adopt_uncertainty(own_table, stacked_table), scale)
    return convert_scale(record.structure, _compute_link_table(record, term, z, prob, band, derivative), scale)


def _compute_link_table(
    record: CurveRecord, term: Term, z: np.ndarray, prob: float, band: BandType, derivative: Derivative
) -> np.ndarray:
    chunks = []
    for start in range(0, len(z), CHUNK_POINTS):
        marginal, estimable_mask = _project_curve(record, term, z[start : start + CHUNK_POINTS], derivative)
        chunks.append(np.where(estimable_mask, marginal.summarize(prob), np.nan))
    estimate, sd, lower, upper = np.hstack(chunks)
    if band == "simultaneous":
        half_width = _compute_band_multiplier(record, term, prob, derivative) * sd
        lower = np.minimum(lower, estimate - half_width)
        upper = np.maximum(upper, estimate + half_width)
    return np.array([estimate, sd, lower, upper])


def compute_curve_draws(record: CurveRecord, term: Term, at: Points | None, derivative: Derivative = 0) -> np.ndarray:
    """Return draws of the curve, of shape `(draws, points)`."""
    _check_derivative(term, derivative)
    z = resolve_points(record.structure, term, at)
    # A Gaussian posterior also needs the (points, points) covariance.
    byte_count = DRAW_MATRIX_COPIES * FLOAT64_BYTES * len(z) * max(len(z), GAUSSIAN_DRAW_COUNT)
    check_memory(byte_count, f"Draws at {len(z):,} points", "Ask for fewer.")
    marginal, estimable_mask = _project_curve(get_stack(record) or record, term, z, derivative)
    return np.where(estimable_mask, marginal.draws.T, np.nan)


def compute_contrast(
    record: CurveRecord, term: Term, endpoints: Sequence[Any], prob: float, scale: EffectScale
) -> pd.Series:
    """Summarize f(b) - f(a) for `endpoints` = (a, b)."""
    check_probability(prob)
    z = np.concatenate([resolve_points(record.structure, term, _wrap_point(each)) for each in endpoints])
    if len(z) != 2:
        raise DataError(f"a and b must be single points of {term.modifier}; got {len(z)} points in all.")
    difference = sparse.csr_array([[-1.0, 1.0]])

    def summarize(each: CurveRecord) -> np.ndarray:
        marginal, estimable_mask = _project(each, lambda structure: difference @ _build_curve_map(term, z, structure))
        return np.where(estimable_mask, marginal.summarize(prob), np.nan)

    table = summarize(record)
    if (stack := get_stack(record)) is not None:
        table = adopt_uncertainty(table, summarize(stack))
    return pd.Series(convert_scale(record.structure, table, scale)[:, 0], SUMMARY_COLUMNS)


def _wrap_point(point: Any) -> Any:
    return point if isinstance(point, Mapping | pd.Series | pd.DataFrame) else [point]


def resolve_points(structure: ModelStructure, term: Term, at: Points | None) -> np.ndarray:
    """Validate and encode the modifier values `at`. For None, return the default grid."""
    if at is None:
        return term.basis.build_grid()
    factor = structure.spec.factors[term.modifier]
    z = encode_points(structure.spec, term, at)
    if not len(z):
        raise DataError("at is empty. Give values of the modifier, or leave it out.")
    term.basis.validate_range(z, factor, "The curve is estimated only inside it.")
    return z


def _build_curve_map(term: Term, z: np.ndarray, structure: ModelStructure) -> sparse.csr_array:
    # Each component of a mixture has its own basis for the term of this name.
    return structure.build_curve_map(structure.find_term(term.name), z)


def _check_derivative(term: Term, derivative: Derivative) -> None:
    if term.is_surface and derivative:
        if derivative not in ((1, 0), (0, 1)):
            raise DataError(
                f"{term.name} is a surface along {term.modifier}, so derivative must be (1, 0) for its slope in the "
                f"first modifier or (0, 1) for that in the second; got {derivative!r}."
            )
        require_slope(term.margins[_get_slope_axis(derivative)], SLOPE_REMEDY)
        return
    if isinstance(derivative, bool) or not isinstance(derivative, Integral) or derivative not in (0, 1):
        raise DataError(f"derivative must be 0 for the curve or 1 for its slope; got {derivative!r}.")
    if derivative:
        require_slope(term, SLOPE_REMEDY)


def _get_slope_axis(derivative: Derivative) -> int:
    return int(np.argmax(derivative))


def _build_slope_map(term: Term, points: np.ndarray, axis: int, structure: ModelStructure) -> sparse.csr_array:
    """The slope is that within the bin of each of `z`. At an edge it is one-sided."""
    margin = term.margins[axis]
    terms = find_terms_along(structure.spec, margin.modifier)
    limits = margin.basis.edges[0], margin.basis.edges[-1]
    z = np.clip(points.reshape(len(points), -1)[:, axis], *limits)
    step = compute_modifier_step(terms, z)
    lower, upper = (
        np.where(find_jumps(terms, z, shifted), z, np.clip(shifted, *limits)) for shifted in (z - step, z + step)
    )

    def build_map(values: np.ndarray) -> sparse.csr_array:
        shifted_points = points.copy()
        shifted_points.reshape(len(points), -1)[:, axis] = values
        return _build_curve_map(term, shifted_points, structure)

    return sparse.csr_array((build_map(upper) - build_map(lower)) / (upper - lower)[:, None])


def _project_curve(
    record: CurveRecord, term: Term, z: np.ndarray, derivative: Derivative
) -> tuple[Marginal, np.ndarray]:
    if derivative:
        return _project(record, partial(_build_slope_map, term, z, _get_slope_axis(derivative)))
    return _project(record, partial(_build_curve_map, term, z))


def _project(
    record: CurveRecord, build_map: Callable[[ModelStructure], sparse.csr_array]
) -> tuple[Marginal, np.ndarray]:
    """Return the marginal of a linear map of the coefficients, and a mask of its estimable rows."""
    marginals = []
    estimable_masks = []
    for component in record.components:
        matrix = build_map(component.structure)
        marginals.append(component.posterior.project(matrix))
        estimable_masks.append(component.structure.null_space.is_estimable(matrix))
    return pool_marginals(marginals), np.logical_and.reduce(estimable_masks)


def _compute_band_multiplier(record: CurveRecord, term: Term, prob: float, derivative: Derivative) -> float:
    """Return m. It is computed on a fixed grid, so that it does not depend on the requested points."""
    marginal, estimable_mask = _project_curve(record, term, term.basis.build_band_grid(), derivative)
    draws = marginal.draws[estimable_mask]
    estimate, sd, _, _ = marginal.summarize(prob)[:, estimable_mask, None]
    deviations = np.abs(draws - estimate) / (sd + MIN_SD)
    return float(np.quantile(deviations.max(axis=0, initial=0), prob))


def convert_scale(structure: ModelStructure, table: np.ndarray, scale: EffectScale) -> np.ndarray:
    check_choice("scale", scale, EffectScale)
    if scale == "link":
        return table
    return exponentiate_table(get_ratio_log_base(structure) * table)


def exponentiate_table(table: np.ndarray) -> np.ndarray:
    """The sd follows from the delta method."""
    estimate, sd, lower, upper = table
    with np.errstate(over="ignore"):
        return np.array([np.exp(estimate), np.exp(estimate) * sd, np.exp(lower), np.exp(upper)])
