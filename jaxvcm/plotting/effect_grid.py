"""The points at which a marginal effect is plotted: where the rows are."""

from dataclasses import dataclass

import numpy as np

from jaxvcm.design.data.factors import evaluate_factor
from jaxvcm.design.data.frames import Table, to_frame
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Factor, Spec, Term
from jaxvcm.errors import DataError, check_choice, format_list
from jaxvcm.options import GroupPolicy
from jaxvcm.plotting.modifier_axis import ModifierAxis, build_modifier_axis
from jaxvcm.plotting.support import find_supported_intervals
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.differences import find_terms_along
from jaxvcm.statistics.prediction_rows import get_input_spec
from jaxvcm.statistics.scenarios import Variable, build_training_rows, find_variable

POINT_COUNT = 60


@dataclass(frozen=True, eq=False)
class EffectGrid:
    """Encoded `points` of `factor`. A gap in the `observed` values precedes each of `gap_indices`.

    `warped_axis` is set if the curves along `factor` are drawn on a nonlinear axis.
    """

    factor: Factor
    points: np.ndarray
    gap_indices: np.ndarray
    observed: np.ndarray | None
    warped_axis: ModifierAxis | None = None


def build_effect_grid(
    record: CurveRecord, name: str, along: str | None, data: Table | None, groups: GroupPolicy
) -> EffectGrid:
    """The grid follows the training rows, or `data` if they were not saved."""
    check_choice("groups", groups, GroupPolicy)
    spec = record.structure.spec
    if along is None:
        along = _find_modifier(get_input_spec(spec, groups), find_variable(spec, name, groups))
    variable = find_variable(spec, along, groups)
    no_gaps = np.zeros(0, int)
    if variable.factor.is_categorical:
        return EffectGrid(variable.factor, np.arange(len(variable.factor.levels)), no_gaps, None)
    observed = _read_values(record, variable, data)
    terms = find_terms_along(spec, variable.plain_source or "")
    axis = _find_warped_axis(record, terms)
    if observed is None:
        if not terms:
            raise DataError(f"The range of {along!r} was not saved. Pass data= with that column.")
        return EffectGrid(variable.factor, terms[0].basis.build_grid(POINT_COUNT), no_gaps, None, axis)
    distinct = np.unique(observed)
    intervals = find_supported_intervals(observed, np.ones(len(observed)))
    if axis is not None and record.design is not None:
        intervals = axis.supported_intervals
    if len(distinct) == 2:  # nothing lies between the values of a binary column
        intervals = np.column_stack([distinct, distinct])
    pieces = [distinct[(distinct >= lower) & (distinct <= upper)] for lower, upper in intervals]
    pieces = [piece for piece in pieces if len(piece)] or [distinct]
    coordinates = pieces if axis is None else [np.interp(piece, *axis.get_coordinates()) for piece in pieces]
    total_length = sum(map(np.ptp, coordinates)) or 1
    grids = [
        _build_piece_grid(piece, each, int(np.ceil(POINT_COUNT * np.ptp(each) / total_length)))
        for piece, each in zip(pieces, coordinates)
    ]
    gap_indices = np.cumsum([len(grid) for grid in grids])[:-1]
    return EffectGrid(variable.factor, np.concatenate(grids), gap_indices, observed, axis)


def _find_warped_axis(record: CurveRecord, terms: list[Term]) -> ModifierAxis | None:
    """Return the axis of the main effect among `terms`, or else of the first term, if that axis is nonlinear."""
    if not terms:
        return None
    term = min(terms, key=lambda term: bool(term.covariate))
    axis = build_modifier_axis(record, term, None if record.design is None else record.design.data)
    return axis if axis.is_warped else None


def _build_piece_grid(distinct: np.ndarray, coordinates: np.ndarray, interval_count: int) -> np.ndarray:
    """Space the points between equal steps of `coordinates` and equal ranks, so that dense intervals are resolved."""
    if not interval_count:
        return distinct
    position = (coordinates - coordinates[0]) / np.ptp(coordinates) + np.linspace(0, 1, len(distinct))
    return np.interp(np.linspace(0, 2, interval_count + 1), position, distinct)


def _find_modifier(spec: Spec, variable: Variable) -> str:
    """Return the column along which the variable's coefficient varies, or along which it has a curve of its own."""
    terms = [term for term in spec.terms if any(source in variable.sources for source, _ in term.covariate)]
    terms = [term for term in terms if term.basis.is_numeric] or terms
    terms = terms or [term for term in spec.marginal_terms if term.modifier in variable.sources]
    names = list(dict.fromkeys(name for term in terms for name in get_source_columns(term.modifier)))
    if len(names) != 1:
        reason = f"varies along {format_list(map(repr, names))}" if names else "has no varying coefficient"
        raise DataError(f"{variable.name!r} {reason}. Name the column of the x axis with along=.")
    return names[0]


def _read_values(record: CurveRecord, variable: Variable, data: Table | None) -> np.ndarray | None:
    spec = record.structure.spec
    source = variable.plain_source
    frame = None if data is None else to_frame(data)
    names = [variable.name] if source is None else get_source_columns(source)
    has_columns = frame is not None and len(frame) > 1 and set(names) <= set(frame.columns)
    if frame is not None and has_columns and (record.design is None or source is None):
        frame = frame.dropna(subset=names)
        return (
            frame[variable.name].to_numpy(float) if source is None else evaluate_factor(source, variable.factor, frame)
        )
    if record.design is None and frame is not None:
        return None
    rows = build_training_rows(record, spec, "plot_effect() without data")
    return rows.read_column(variable.name) if source is None else rows.data.values[source]
