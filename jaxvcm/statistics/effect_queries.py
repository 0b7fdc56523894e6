"""The arguments of `estimate_effect`, resolved into pairs of counterfactual rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxvcm.core.arrays import Array
from jaxvcm.design.data.factors import encode_argument_values, evaluate_factor
from jaxvcm.design.data.frames import Table, to_frame
from jaxvcm.design.data.observations import Observations, get_input_sources
from jaxvcm.design.formula.expressions import parse_expression
from jaxvcm.design.formula.terms import get_source_columns
from jaxvcm.design.spec import Spec
from jaxvcm.design.term_bases import NEW_GROUP
from jaxvcm.errors import DataError, warn
from jaxvcm.options import GroupPolicy
from jaxvcm.records import CurveRecord
from jaxvcm.statistics.differences import (
    RELATIVE_STEP,
    compute_modifier_step,
    find_jumps,
    find_terms_along,
    has_jumps,
    require_slope,
)
from jaxvcm.statistics.prediction_rows import get_input_spec, read_precision, read_weights, validate_ranges
from jaxvcm.statistics.scenarios import (
    BaseRows,
    Settings,
    Variable,
    build_new_rows,
    build_training_rows,
    find_variable,
    require_separate_source,
)

OPERATION = "estimate_effect() without data"
DIFFERENCE_REMEDY = "Pass values=(a, b) for the difference between two values."
RANGE_REMEDY = "An effect is estimated only inside it."

type Points = Table | None
type ValuePair = tuple[object, object]


class Scenario(NamedTuple):
    """Rows under the spec of the mean, and under that of the dispersion if the outcome is retransformed."""

    data: Observations
    dispersion_data: Observations | None

    def take(self, row_index: slice | np.ndarray) -> Scenario:
        return Scenario(*(None if each is None else each.take(row_index) for each in self))  # type: ignore[arg-type]


class Comparison(NamedTuple):
    """An effect is the mean of (upper - lower) / step over the rows. `step` is None for a difference."""

    lower: Scenario
    upper: Scenario
    step: np.ndarray | None


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectQuery:
    """`points` has a row for each setting of `at`. `value_pairs` is `[None]` for a slope. `shares` sum to 1."""

    variable: Variable
    points: pd.DataFrame
    value_pairs: Sequence[ValuePair | None]
    rows: BaseRows
    dispersion_rows: BaseRows | None
    shares: np.ndarray
    precision: Array
    groups: GroupPolicy

    def build_comparison(self, spec: Spec, point_index: int, value_pair: ValuePair | None) -> Comparison:
        """`spec` is that of one component of a mixture, which has its own bins."""
        settings = {name: column.iloc[point_index] for name, column in self.points.items()}
        name = self.variable.name
        spec = get_input_spec(spec, self.groups)
        if value_pair is not None:
            lower, upper = (self._build_scenario(settings | {name: value}) for value in value_pair)
            for scenario in lower, upper:
                validate_ranges(spec, scenario.data, RANGE_REMEDY)
            return Comparison(lower, upper, None)
        center = self.rows.apply_settings(settings)
        validate_ranges(spec, center, RANGE_REMEDY)
        x = self._get_encoded_values(center, settings)
        step = self._compute_step(spec, x)
        lower_x, upper_x = (self._shift_values(spec, center, settings, x, shifted) for shifted in (x - step, x + step))
        lower, upper = (self._build_scenario(settings | {name: values}) for values in (lower_x, upper_x))
        return Comparison(lower, upper, upper_x - lower_x)

    def _build_scenario(self, settings: Settings) -> Scenario:
        dispersion_data = None if self.dispersion_rows is None else self.dispersion_rows.apply_settings(settings)
        return Scenario(self.rows.apply_settings(settings), dispersion_data)

    def _get_encoded_values(self, center: Observations, settings: Settings) -> np.ndarray:
        name = self.variable.name
        if self.variable.plain_source is not None:
            return center.values[self.variable.plain_source]
        return np.full(len(center), settings[name], float) if name in settings else self.rows.read_column(name)

    def _compute_step(self, spec: Spec, x: np.ndarray) -> np.ndarray:
        """Return a step for each row that is small for the variable's columns, bins and transformations."""
        source = self.variable.plain_source
        steps = [RELATIVE_STEP * column.scale for column in spec.columns if column.product == ((source, None),)]
        if source is not None and (terms := find_terms_along(spec, source)):
            steps.append(compute_modifier_step(terms, x))
        step = np.min(np.broadcast_arrays(np.inf, x + np.inf, *steps), axis=0)
        if not steps or len(self.variable.sources) > 1:  # As in log(x), where the step must be relative to x.
            typical_size = np.mean(np.abs(x)) or 1.0
            is_positive = x.min() > 0
            step = np.minimum(step, RELATIVE_STEP * (x if is_positive else typical_size))
        return step

    def _shift_values(
        self, spec: Spec, center: Observations, settings: Settings, x: np.ndarray, shifted_x: np.ndarray
    ) -> np.ndarray:
        """Return `shifted_x`, or `x` where that is in another bin, so that the difference is one-sided there."""
        try:
            shifted = self.rows.apply_settings({**settings, self.variable.name: shifted_x})
        except DataError as error:
            if "infinite or undefined" not in str(error):
                raise
            raise DataError(
                f"The slope in {self.variable.name!r} is undefined in some rows, as that of sqrt(x) is at 0. "
                f"{DIFFERENCE_REMEDY}"
            ) from error
        for source in self.variable.sources:
            has_jump = find_jumps(find_terms_along(spec, source), center.values[source], shifted.values[source])
            shifted_x = np.where(has_jump, x, shifted_x)
        return shifted_x


def build_query(
    record: CurveRecord,
    name: str,
    at: Points,
    values: Sequence[object] | None,
    data: Table | None,
    groups: GroupPolicy,
    needs_dispersion: bool,
) -> EffectQuery:
    spec = record.structure.spec
    variable = find_variable(spec, name, groups)
    _require_unabsorbed(get_input_spec(spec, groups), variable)
    _warn_of_absorbed_main_effect(record, variable)
    points = _read_points(at)
    point_variables = [find_variable(spec, column, groups) for column in points.columns]
    for each in point_variables:
        points[each.name] = _normalize_values(each, points[each.name])
    dispersion = record.errors.dispersion if needs_dispersion else None
    dispersion_spec = None if dispersion is None else dispersion.structure.spec
    for each in variable, *point_variables:
        if dispersion_spec is not None and each.name not in get_source_columns(each.sources[0]):
            require_separate_source(each.sources[0], get_input_sources(dispersion_spec))

    frame = None if data is None else to_frame(data)
    value_pairs = _resolve_values(record, variable, values, frame)
    settings = {each.name: points[each.name].iloc[0] for each in point_variables}
    if value_pairs[0] is None:
        _require_differentiable(get_input_spec(spec, groups), variable)
    elif any(each.sources == variable.sources and _share_column(each, variable) for each in point_variables):
        raise DataError(f"{name!r} cannot be in at= while two of its values are compared. Remove it from at.")
    else:
        settings[variable.name] = value_pairs[0][0]

    is_precision = record.errors.options.weight_type == "precision"
    if frame is None:
        rows = build_training_rows(record, spec, OPERATION)
        dispersion_rows = None if dispersion_spec is None else build_training_rows(record, dispersion_spec, OPERATION)
        weights = 1.0 if is_precision else record.require_design(OPERATION).data.weights
        precision = record.errors.rows.precision
    else:
        if not len(frame):
            raise DataError("data has no rows to average the effect over. Check the filter that it came from.")
        frame = frame.assign(**settings)  # so the columns that are set may be absent or incomplete
        _require_fitted_groups(get_input_spec(spec, groups), frame)
        rows = build_new_rows(spec, frame, groups)
        dispersion_rows = None if dispersion_spec is None else build_new_rows(dispersion_spec, frame, groups)
        weights = None if is_precision else read_weights(spec, frame)
        precision = read_precision(record, frame) if needs_dispersion else 1.0
    shares = np.ones(len(rows.data)) * (1.0 if weights is None else weights)
    if shares.min() < 0 or shares.sum() == 0:
        raise DataError(f"The weights in {spec.weights} must not be negative or all zero. Correct or drop the column.")
    return EffectQuery(
        variable=variable,
        points=points,
        value_pairs=value_pairs,
        rows=rows,
        dispersion_rows=dispersion_rows,
        shares=shares / shares.sum(),
        precision=precision,
        groups=groups,
    )


def _share_column(first: Variable, second: Variable) -> bool:
    """Return whether two variables of the same sources are one, as `x` and `log(x)` are."""
    columns = get_source_columns(first.sources[0])
    return first.name == second.name or not {first.name, second.name} <= set(columns)


def _read_points(at: Points) -> pd.DataFrame:
    """A single value in a mapping holds at every point. With no `at` there is one point, which sets nothing."""
    if isinstance(at, Mapping):
        if nested := [name for name, each in at.items() if np.ndim(each) > 1]:
            raise DataError(f"at[{nested[0]!r}] has more than one dimension. Give it a flat list of values.")
        columns = {name: list(each) if np.ndim(each) else [each] for name, each in at.items()}
        point_count = max(map(len, columns.values()), default=1)
        if any(len(each) not in (0, 1, point_count) for each in columns.values()):
            raise DataError(
                "The lists in at differ in length. They are paired, so give each one value, or one for each point; "
                "for a grid, pass a frame with a row for each combination."
            )
        points = pd.DataFrame(
            {name: pd.Series(each * point_count if len(each) == 1 else each) for name, each in columns.items()}
        )
        points = points if columns else pd.DataFrame(index=[0])
    elif at is None:
        points = pd.DataFrame(index=[0])
    elif hasattr(at, "columns") or hasattr(at, "lazy"):
        points = to_frame(at).reset_index(drop=True)
    else:
        raise DataError(f"at must map columns to values, as in at={{'z': [1, 2]}}; got a {type(at).__name__}.")
    if not len(points):
        raise DataError("at is empty. Give values of the modifier, or leave it out.")
    return points


def _normalize_values(variable: Variable, values: Sequence[object] | pd.Series) -> Sequence[object]:
    """Validate `values`, and return them as the data have them: a date given as text becomes a date."""
    return variable.factor.decode_values(encode_argument_values(variable.factor, list(values)))  # type: ignore[arg-type, return-value]


def _resolve_values(
    record: CurveRecord, variable: Variable, values: Sequence[object] | None, frame: pd.DataFrame | None
) -> list[ValuePair | None]:
    """By default, compare each level with the first, or the two values of a binary column; otherwise take a slope."""
    if values is not None:
        if isinstance(values, Mapping | set) or np.ndim(np.array(values, dtype=object)) != 1 or len(values) != 2:
            raise DataError(f"values must be two values of {variable.name!r}, as in values=(0, 1); got {values!r}.")
        first, second = _normalize_values(variable, values)
        return [(first, second)]
    levels: Sequence[object] = variable.factor.levels
    if not levels and variable.plain_source is not None and variable.factor.kind == "number":
        if record.design is not None:
            column = record.design.data.values[variable.plain_source]
            levels = [column.min(), column.max()]
            levels = levels if np.isin(column, levels).all() else []
        elif frame is not None and variable.name in frame and frame[variable.name].isin([0, 1]).all():
            levels = [0.0, 1.0]
    return [(levels[0], level) for level in levels[1:]] or [None]


def _require_unabsorbed(spec: Spec, variable: Variable) -> None:
    """The coefficients' covariance omits that of the absorbed effects, so their differences have no valid interval."""
    for source in variable.sources:
        if source in spec.absorbed_sources:
            raise DataError(
                f"The effects of {spec.factors[source].name!r} are absorbed, so the effect of {variable.name!r} has no "
                "standard error. Move that factor before the | of the formula."
            )


def _warn_of_absorbed_main_effect(record: CurveRecord, variable: Variable) -> None:
    """A variable that is constant within the levels of an absorbed factor acts only through its interactions."""
    if record.design is None:
        return
    spec, values = record.structure.spec, record.design.data.values
    for absorbed in spec.absorbed_sources:
        representative_rows = np.empty(len(spec.factors[absorbed].levels), int)
        representative_rows[values[absorbed]] = np.arange(len(values[absorbed]))
        row_index = representative_rows[values[absorbed]]
        if all(np.array_equal(values[source], values[source][row_index]) for source in variable.sources):
            warn(
                f"{variable.name!r} is constant within the levels of {spec.factors[absorbed].name!r}, which absorb its "
                "main effect. The estimate omits it, so only differences between points of at= are identified."
            )
            return


def _require_differentiable(spec: Spec, variable: Variable) -> None:
    for source in variable.sources:
        is_expression = source != variable.plain_source
        if spec.factors[source].is_categorical or (is_expression and has_jumps(parse_expression(source))):
            raise DataError(f"{source} jumps as {variable.name!r} changes, so there is no slope. {DIFFERENCE_REMEDY}")
        for term in find_terms_along(spec, source):
            require_slope(term, DIFFERENCE_REMEDY)


def _require_fitted_groups(spec: Spec, frame: pd.DataFrame) -> None:
    for source in get_input_sources(spec):
        factor = spec.factors[source]
        is_group = factor.is_categorical and all(source not in dict(column.product) for column in spec.columns)
        names = get_source_columns(source)
        if not is_group or not set(names) <= set(frame.columns):
            continue
        if NEW_GROUP in evaluate_factor(source, factor, frame.dropna(subset=names), allow_new_groups=True):
            raise DataError(
                f"data has groups of {factor.name!r} that were not fitted. Remove their rows, or pass "
                "groups='exclude' for the effect in a typical group."
            )
