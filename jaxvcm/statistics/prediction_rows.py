"""The rows that a fitted model is evaluated on, with or without its group effects."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.design.data.factors import evaluate_factor
from jaxvcm.design.data.frames import find_complete_rows
from jaxvcm.design.data.observations import Observations, evaluate_new_data, get_input_sources
from jaxvcm.design.encoding import encode_rows
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Spec, Term
from jaxvcm.design.term_bases import NEW_GROUP
from jaxvcm.error_models.model import DispersionModel
from jaxvcm.errors import DataError
from jaxvcm.options import Extrapolation, GroupPolicy
from jaxvcm.records import CurveRecord

NO_GROUP_SOURCE = "<no group>"  # cannot be the source of a factor


def is_group_term(term: Term) -> bool:
    """Return whether `groups="exclude"` sets the term to zero."""
    return not term.basis.is_numeric


def get_input_spec(spec: Spec, groups: GroupPolicy) -> Spec:
    """Return a spec that has only the terms whose inputs are read. Its coefficients are not those of the fit."""
    if groups == "include":
        return spec
    return replace(spec, terms=tuple(term for term in spec.terms if not is_group_term(term)), absorption=None)


def evaluate_inputs(spec: Spec, frame: pd.DataFrame, groups: GroupPolicy, with_trials: bool = False) -> Observations:
    """Evaluate new rows. A source that only excluded terms read gets the encoded value 0."""
    data = evaluate_new_data(get_input_spec(spec, groups), frame, with_trials)
    unread_sources = [source for source in get_input_sources(spec) if source not in data.values]
    return Observations(data.values | {source: np.zeros(len(data), np.int32) for source in unread_sources}, data.index)


def encode_inputs(spec: Spec, data: Observations, extrapolate: Extrapolation, groups: GroupPolicy) -> DesignMatrix:
    """An excluded term reads a factor in which every row is a new group, which has no fitted effect.

    Absorbed effects have a weighted mean of zero, so rows without them have the average ones.
    """
    if groups == "exclude":
        terms = tuple(replace(term, modifier=NO_GROUP_SOURCE) if is_group_term(term) else term for term in spec.terms)
        spec = replace(spec, terms=terms, absorption=None)
        data = Observations(data.values | {NO_GROUP_SOURCE: np.full(len(data), NEW_GROUP)}, data.index)
    return encode_rows(spec, data, extrapolate)


def mask_undefined_offsets(rows: DesignMatrix) -> tuple[DesignMatrix, Array]:
    """Return `rows` with 0 for the NaN offsets of inestimable absorbed effects, and the mask of the other rows."""
    is_defined = ~np.isnan(rows.offset)
    if np.all(is_defined):
        return rows, True
    return DesignMatrix(rows.columns, rows.bases, np.where(is_defined, rows.offset, 0.0)), is_defined


def validate_ranges(spec: Spec, data: Observations, remedy: str) -> None:
    for term in spec.marginal_terms:
        term.basis.validate_range(data.values[term.modifier], spec.factors[term.modifier], remedy)


def encode_dispersion_inputs(dispersion: DispersionModel, data: Observations, groups: GroupPolicy) -> DesignMatrix:
    return encode_inputs(dispersion.structure.spec, data, "constant", groups)


def compute_variance_ratio(dispersion: DispersionModel, rows: DesignMatrix) -> np.ndarray:
    """Return each row's variance, relative to the one that the family gives it."""
    return np.exp(dispersion.power * rows.compute_predictor(dispersion.posterior.mean) - dispersion.log_normalizer)


def read_weights(spec: Spec, frame: pd.DataFrame) -> np.ndarray | None:
    """Return the weights of new rows, or None if the model has none or `frame` lacks their column."""
    if not spec.weights or not set(names := get_source_columns(spec.weights)) <= set(frame.columns):
        return None
    find_complete_rows(frame, names, None)
    return evaluate_factor(spec.weights, spec.factors[spec.weights], frame)


def read_precision(record: CurveRecord, frame: pd.DataFrame) -> Array:
    """Return each row's precision weight, relative to the average one, which a row without a weight has."""
    errors = record.errors
    spec = record.structure.spec
    has_precision = errors.options.weight_type == "precision" and record.structure.family.has_row_dispersion
    if not has_precision or (weights := read_weights(spec, frame)) is None:
        return 1.0
    if not np.all(weights > 0):
        raise DataError(f"The precision weights in {spec.weights} must be positive. Correct them, or drop the column.")
    return weights / errors.weight_scale
