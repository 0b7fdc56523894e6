"""The options and inputs of a prediction: their validation, and the columns that they need."""

from typing import NamedTuple

import pandas as pd

from jaxvcm.core.arrays import Array
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.design.data.frames import Table, to_frame
from jaxvcm.design.data.observations import Observations, get_input_sources
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Factor, Spec
from jaxvcm.errors import DataError, check_choice
from jaxvcm.options import Extrapolation, GroupPolicy, PredictionKind, PredictionScale
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.forecasts import Horizon, find_horizon
from jaxvcm.statistics.prediction_rows import (
    compute_variance_ratio,
    encode_dispersion_inputs,
    evaluate_inputs,
    get_input_spec,
    read_precision,
    validate_ranges,
)
from jaxvcm.statistics.retransformation import Smearing, get_smearing
from jaxvcm.statistics.scenarios import build_training_rows


class PredictionRequest(NamedTuple):
    """`frame` is None for the training rows. `smearing` is set for `scale="original"`."""

    frame: pd.DataFrame | None
    rows: Observations
    variance_ratio: Array
    dispersion_rows: DesignMatrix | None
    horizon: Horizon | None
    kind: PredictionKind
    extrapolate: Extrapolation
    groups: GroupPolicy
    smearing: Smearing | None


def _check_options(kind: PredictionKind, groups: GroupPolicy, scale: PredictionScale) -> None:
    check_choice("kind", kind, PredictionKind)
    check_choice("groups", groups, GroupPolicy)
    check_choice("scale", scale, PredictionScale)
    if kind == "link" and scale == "original":
        raise DataError("kind='link' is on the scale of the predictor. With scale='original', use kind='mean'.")


def build_request(
    record: CurveRecord,
    data: Table | None,
    kind: PredictionKind,
    extrapolate: Extrapolation,
    groups: GroupPolicy,
    scale: PredictionScale,
) -> PredictionRequest:
    """Validate the options, and evaluate the rows of `data`, or the training rows if it is None."""
    _check_options(kind, groups, scale)
    check_choice("extrapolate", extrapolate, Extrapolation)
    if kind == "observation":
        record.structure.family.require_distribution("kind='observation'")
    spec = record.structure.spec
    dispersion = record.errors.dispersion
    smearing = get_smearing(record) if scale == "original" else None
    frame = horizon = dispersion_rows = None
    variance_ratio: Array = 1.0
    if data is None:
        rows = record.require_design("predict() without data").data
        variance_ratio = record.errors.rows.get_marginal_variance_ratio(record.structure.family)
        if smearing is not None and dispersion is not None:
            inputs = build_training_rows(record, dispersion.structure.spec, "scale='original'").data
            dispersion_rows = encode_dispersion_inputs(dispersion, inputs, "include")
    else:
        frame = to_frame(data)
        rows = evaluate_inputs(spec, frame, groups, with_trials=kind == "observation")
        horizon = find_horizon(record.errors, frame, groups)
        if kind == "observation" or horizon is not None or smearing is not None:
            variance_ratio = 1 / read_precision(record, frame)
            if dispersion is not None:
                inputs = evaluate_inputs(dispersion.structure.spec, frame, groups)
                dispersion_rows = encode_dispersion_inputs(dispersion, inputs, groups)
                variance_ratio = variance_ratio * compute_variance_ratio(dispersion, dispersion_rows)
    if extrapolate == "error":
        validate_ranges(get_input_spec(spec, groups), rows, "Pass extrapolate='constant' or 'linear' to predict there.")
    return PredictionRequest(frame, rows, variance_ratio, dispersion_rows, horizon, kind, extrapolate, groups, smearing)


def get_input_types(
    record: CurveRecord, kind: PredictionKind, groups: GroupPolicy = "include", scale: PredictionScale = "response"
) -> dict[str, str]:
    """Return the type of each column that a prediction with these options needs."""
    _check_options(kind, groups, scale)
    factors = _get_input_factors(get_input_spec(record.structure.spec, groups), with_trials=kind == "observation")
    if (kind == "observation" or scale == "original") and record.errors.dispersion is not None:
        factors = _get_input_factors(get_input_spec(record.errors.dispersion.structure.spec, groups)) | factors
    return _get_column_types(factors)


def get_optional_input_types(record: CurveRecord) -> dict[str, str]:
    """Return the type of each column that a forecast or a precision weight comes from, if the rows have it."""
    errors = record.errors
    spec = record.structure.spec
    factors = {}
    for component in errors.rows.components:
        if (series := component.series) is not None:
            factors[series.time_source] = series.time_factor
            if series.group_source and series.group_factor:
                factors[series.group_source] = series.group_factor
    if factors and errors.dispersion is not None:
        factors |= _get_input_factors(errors.dispersion.structure.spec)
    if spec.weights and errors.options.weight_type == "precision":
        factors[spec.weights] = spec.factors[spec.weights]
    return _get_column_types(factors)


def _get_input_factors(spec: Spec, with_trials: bool = False) -> dict[str, Factor]:
    return {source: spec.factors[source] for source in get_input_sources(spec, with_trials)}


def _get_column_types(factors: dict[str, Factor]) -> dict[str, str]:
    return {name: _get_input_type(factor) for source, factor in factors.items() for name in get_source_columns(source)}


def _get_input_type(factor: Factor) -> str:
    if not factor.levels:
        return factor.kind
    return "text" if isinstance(factor.levels[0], str) else "number"
