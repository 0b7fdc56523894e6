"""Evaluation of factors. Levels and constants are learned from the training rows, and then applied to any rows."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxvcm.core.arrays import Array
from jaxvcm.design.data.frames import (
    ColumnKind,
    Label,
    convert_to_floats,
    get_zone_name,
    infer_column_kind,
    to_label,
    validate_text_column,
)
from jaxvcm.design.formula.expressions import Expression, Statistic, parse_expression
from jaxvcm.design.formula.terms import parse_categorical_call
from jaxvcm.design.formula.tokens import quote_name
from jaxvcm.design.limits import MAX_LEVEL_COUNT
from jaxvcm.design.spec import Factor
from jaxvcm.design.term_bases import NEW_GROUP
from jaxvcm.errors import DataError, format_list, format_suggestion

BOOLEAN_LEVELS = (False, True)  # A Boolean is a number, whose values 0 and 1 are also its level indices.
KIND_DESCRIPTIONS = {"number": "numbers", "category": "text or labels", "date": "dates", "duration": "durations"}


def learn_factor(
    source: str, frame: pd.DataFrame, weights: Array = 1.0, max_level_count: int = MAX_LEVEL_COUNT
) -> tuple[Factor, np.ndarray]:
    """Return the factor and its encoded values on the training rows."""
    constants: list[float] = []

    def learn_constant(statistic: Statistic, values: np.ndarray) -> float:
        constants.append(_compute_statistic(statistic, values, np.broadcast_to(weights, values.shape)))
        return constants[-1]

    call = parse_categorical_call(source)
    expression = call.argument if call else parse_expression(source)
    kind, column = _evaluate_expression(expression, frame, learn_constant)
    name = source if expression.column is None or call else expression.column
    if call or kind == "category":
        if not call:
            validate_text_column(column, source)
        if call and not call.levels and isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
            level_index, values = pd.factorize(column, sort=True)  # avoids a Python loop over many identifiers
            _check_level_count(name, len(values), max_level_count)
            return Factor(name, "category", tuple(values.tolist()), tuple(constants)), level_index.astype(np.int32)
        levels = tuple(call.levels) if call and call.levels else _find_levels(name, column, max_level_count)
        factor = Factor(name, "category", levels=levels, constants=tuple(constants))
        return factor, _encode_levels(factor, column, allow_new_groups=False)
    timezone = get_zone_name(column.dt.tz) if kind == "date" else None
    is_boolean = expression.is_boolean(lambda column_name: infer_column_kind(frame[column_name])[0] == "boolean")
    factor = Factor(
        name,
        "number" if kind == "boolean" else kind,
        levels=BOOLEAN_LEVELS if is_boolean else (),
        constants=tuple(constants),
        timezone=timezone,
    )
    return factor, _convert_to_finite_floats(name, kind, column)


def evaluate_factor(source: str, factor: Factor, frame: pd.DataFrame, allow_new_groups: bool = False) -> np.ndarray:
    """Return the factor's encoded values on new rows. With `allow_new_groups`, an unknown level is `NEW_GROUP`."""
    call = parse_categorical_call(source)
    expression = call.argument if call else parse_expression(source)
    constants = iter(factor.constants)
    _, column = _evaluate_expression(expression, frame, lambda *_: next(constants))
    return _encode_column(factor, column, allow_new_groups)


def encode_argument_values(factor: Factor, values: ArrayLike) -> np.ndarray:
    """Encode values of the factor that were passed as an argument, where a date or duration may be a string."""
    flattened = values if np.ndim(values) == 1 else np.ravel(np.array(values, dtype=object))
    column: pd.Series = pd.Series(flattened).infer_objects()  # type: ignore[arg-type]
    if column.isna().any():
        raise DataError(f"A value given for {factor.name!r} is missing. Remove it.")
    if factor.kind in ("date", "duration") and infer_column_kind(column)[0] == "category":
        try:
            column = pd.to_datetime(column, format="ISO8601") if factor.kind == "date" else pd.to_timedelta(column)
        except ValueError:
            example = "'2024-01-31'" if factor.kind == "date" else "'36h'"
            raise DataError(f"Cannot read {values!r} for {factor.name!r}. Write values like {example}.") from None
        if factor.timezone and column.dt.tz is None:
            localized = column.dt.tz_localize(factor.timezone, ambiguous="NaT", nonexistent="NaT")
            if localized.isna().any():
                raise DataError(
                    f"{column[localized.isna()].iloc[0]} is skipped or repeated by daylight saving time in "
                    f"{factor.timezone}. Give the value of {factor.name!r} with its UTC offset."
                )
            column = localized
    return _encode_column(factor, column, allow_new_groups=False)


def _compute_statistic(statistic: Statistic, values: np.ndarray, weights: np.ndarray) -> float:
    mean = np.average(values, weights=weights)
    if statistic == "mean":
        return float(mean)
    total_weight = weights.sum()
    return float(np.sqrt(weights @ (values - mean) ** 2 / max(total_weight - 1, total_weight / 2)))


def _encode_column(factor: Factor, column: pd.Series, allow_new_groups: bool) -> np.ndarray:
    if factor.is_categorical:
        return _encode_levels(factor, column, allow_new_groups)
    kind, column = infer_column_kind(column)
    if kind == "boolean":
        kind = "number"
    if len(column) == 0:
        return np.zeros(0)
    if kind != factor.kind:
        raise DataError(
            f"{factor.name!r} held {KIND_DESCRIPTIONS[factor.kind]} when fitted, but now holds "
            f"{KIND_DESCRIPTIONS[kind]}, such as {_get_example_value(kind, column)!r}. Convert it back."
        )
    if kind == "date" and (column.dt.tz is None) != (factor.timezone is None):
        fitted_zone = f"time zone {factor.timezone}" if factor.timezone else "no time zone"
        raise DataError(
            f"{factor.name!r} had {fitted_zone} when fitted, unlike {column.iloc[0]}. Use tz_localize to match it."
        )
    return _convert_to_finite_floats(factor.name, kind, column)


def _get_example_value(kind: ColumnKind, column: pd.Series) -> Label:
    """Return the first value, or for text the first value that is not a number."""
    if kind == "category":
        non_numeric = column[pd.to_numeric(column.astype(object), errors="coerce").isna()]
        if len(non_numeric):
            return to_label(non_numeric.iloc[0])
    return to_label(column.iloc[0])


def _evaluate_expression(
    expression: Expression, frame: pd.DataFrame, get_constant: Callable[[Statistic, np.ndarray], float]
) -> tuple[ColumnKind, pd.Series]:
    if expression.column is not None:
        return infer_column_kind(frame[expression.column])
    if len(parts := expression.split_interaction()) > 1:
        return "category", _combine_labels([_evaluate_expression(part, frame, get_constant)[1] for part in parts])

    def read_column(name: str) -> np.ndarray:
        kind, column = infer_column_kind(frame[name])
        if kind == "category":
            validate_text_column(column, quote_name(name))
        if kind not in ("number", "boolean"):
            raise DataError(
                f"{expression.source} needs numbers, but {name!r} holds {KIND_DESCRIPTIONS[kind]}, such as "
                f"{to_label(column.iloc[0])!r}. Convert the column, or use it as it is; an interaction is written a:b."
            )
        return convert_to_floats(kind, column)

    with np.errstate(all="ignore"):
        values = pd.Series(expression.evaluate(read_column, get_constant), frame.index, copy=False)
    _convert_to_finite_floats(expression.source, "number", values)
    return "number", values


def _combine_labels(columns: list[pd.Series]) -> pd.Series:
    """Return labels such as `"a:1"` for the combinations that occur, in the order of the columns' own levels."""
    codes = np.zeros(len(columns[0]), np.int64)
    labels: list[tuple[str, ...]] = [()]
    for column in columns:
        column_codes, values = pd.factorize(column, sort=True)
        names = [_format_label_part(to_label(value)) for value in values]
        codes, pairs = pd.factorize(codes * len(names) + column_codes, sort=True)
        labels = [(*labels[pair // len(names)], names[pair % len(names)]) for pair in pairs.tolist()]
    label_codes, categories = pd.factorize(pd.Index([":".join(label) for label in labels], dtype=object))
    return pd.Series(pd.Categorical.from_codes(label_codes[codes], categories), columns[0].index)


def _format_label_part(label: Label) -> str:
    """A whole number is the same label in any dtype. Escaping keeps different combinations distinct."""
    text = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    return text.replace("\\", "\\\\").replace(":", "\\:")


def _convert_to_finite_floats(name: str, kind: ColumnKind, column: pd.Series) -> np.ndarray:
    values = convert_to_floats(kind, column)
    if not np.isfinite(values).all():
        invalid_rows = np.flatnonzero(~np.isfinite(values)).tolist()
        raise DataError(
            f"{name!r} is infinite or undefined in {len(invalid_rows):,} rows, first at row "
            f"{column.index[invalid_rows[0]]} ({values[invalid_rows[0]]}). Correct or remove those rows."
        )
    return values


def _check_level_count(name: str, level_count: int, max_level_count: int) -> None:
    if level_count > max_level_count:
        raise DataError(
            f"{name!r} has {level_count:,} levels; the limit is {max_level_count:,}. Merge levels, or use it as a "
            "number."
        )


def _find_levels(name: str, column: pd.Series, max_level_count: int) -> tuple[Label, ...]:
    """Return the levels in use: in the order of a categorical dtype, or else sorted, with numbers first."""
    has_order = isinstance(column.dtype, pd.CategoricalDtype)
    unique_values = column.cat.remove_unused_categories().cat.categories if has_order else column.unique()
    _check_level_count(name, len(unique_values), max_level_count)
    labels = list(dict.fromkeys(map(to_label, unique_values)))
    return tuple(labels if has_order else sorted(labels, key=lambda label: (isinstance(label, str), label)))


def _encode_levels(factor: Factor, column: pd.Series, allow_new_groups: bool) -> np.ndarray:
    codes, unique_values = pd.factorize(column)
    level_indices = {level: level_index for level_index, level in enumerate(factor.levels)}
    labels = [to_label(value) for value in unique_values]
    unknown_labels = [label for label in labels if label not in level_indices]
    fitted_text_flags = {isinstance(level, str) for level in factor.levels}
    for label in unknown_labels:
        if isinstance(label, str) not in fitted_text_flags:
            raise DataError(
                f"{factor.name!r} has levels like {factor.levels[0]!r}, but now holds {label!r}, of another type. "
                "Convert it back."
            )
    if unknown_labels and not allow_new_groups:
        raise DataError(
            f"{factor.name!r} has no level {format_list(map(repr, unknown_labels))} in this model. "
            + format_suggestion(unknown_labels[0], factor.levels)
        )
    return np.array([level_indices.get(label, NEW_GROUP) for label in labels], dtype=np.int32)[codes]
