"""Conversion of the input table to a pandas frame, missing values, and the types of its columns."""

import datetime
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Protocol, cast

import numpy as np
import pandas as pd
from pandas.api import types

from jaxvcm.design.data.text_patterns import DATE_LIKE, NUMBER_LIKE, PERIOD_LIKE, QUANTITY_LIKE, is_numeric_text
from jaxvcm.errors import DataError, FormulaError, check_choice, format_list, format_suggestion, warn
from jaxvcm.options import MissingPolicy


class PolarsFrame(Protocol):
    """A Polars `DataFrame` or `LazyFrame`. Polars is not a dependency, so its types cannot be named."""

    def lazy(self) -> Any: ...


type Table = pd.DataFrame | PolarsFrame | Mapping[str, Any]
type Label = str | int | float | bool
type ColumnKind = Literal["number", "boolean", "category", "date", "duration"]

DAY = np.timedelta64(1, "D")
EPOCH = np.datetime64(0, "s")
MICROSECONDS_PER_DAY = 86_400e6
MICROSECOND_TOLERANCE = 2  # The rounding error of a date stored as float64 days.
TEXT_SAMPLE_SIZE = 2000
MIN_DATE_FRACTION = 0.5
MIN_PERIOD_FRACTION = 0.8  # Of distinct values.
MIN_PERIOD_COUNT = 3  # Two periods are the same as two groups.


def to_frame(data: Table) -> pd.DataFrame:
    """Return a shallow pandas copy of `data` whose column names are strings."""
    if isinstance(data, Mapping):
        data = _convert_mapping(data)
    elif type(data).__module__.startswith("polars") and hasattr(data, "lazy"):
        data = _convert_polars_frame(cast(PolarsFrame, data))
    if not isinstance(data, pd.DataFrame):
        raise DataError(f"data must be a pandas or Polars frame or a mapping of arrays; got {type(data).__name__}.")
    frame = data.copy(deep=False)
    frame.columns = pd.Index([str(name) for name in data.columns], dtype=object)
    return frame


def _convert_polars_frame(data: PolarsFrame) -> pd.DataFrame:
    collected = data.lazy().collect()
    frame = collected.to_pandas()
    for name, dtype in collected.schema.items():
        if str(dtype).startswith("Categorical"):  # Unlike an Enum's, its category order depends on the row order.
            frame[name] = frame[name].cat.reorder_categories(sorted(frame[name].cat.categories))
    return frame


def _convert_mapping(data: Mapping[str, Any]) -> pd.DataFrame:
    indexes = [column.index for column in data.values() if isinstance(column, pd.Series)]
    if any(not index.equals(indexes[0]) for index in indexes[1:]):
        raise DataError("The Series in data have different indexes. Align them, or pass their .to_numpy().")
    columns = {}
    for name, column in data.items():
        if np.ndim(column) != 1:
            raise DataError(f"Column {name!r} has shape {np.shape(column)}. Give one value for each row.")
        is_supported = isinstance(column, list | pd.Series | pd.Index | pd.api.extensions.ExtensionArray)
        columns[name] = column if is_supported else np.asanyarray(column)
    if len({len(column) for column in columns.values()}) > 1:
        lengths = format_list(f"{name} has {len(column)}" for name, column in columns.items())
        raise DataError(f"The columns differ in length: {lengths}. Give one value for each row.")
    return pd.DataFrame(columns, copy=True)  # refits read it later, and copy-on-write does not cover arrays


def require_columns(frame: pd.DataFrame, names: Iterable[str], error_type: type[ValueError] = FormulaError) -> None:
    """Raise `error_type` if a column is absent, and a `DataError` if its name is duplicated."""
    for name in names:
        match_count = list(frame.columns).count(name)
        if match_count == 0:
            raise error_type(f"The data have no column {name!r}. {format_suggestion(name, frame.columns)}")
        if match_count > 1:
            raise DataError(f"The data have {match_count} columns named {name!r}. Rename all but one.")


def find_complete_rows(frame: pd.DataFrame, names: list[str], missing: MissingPolicy | None) -> np.ndarray | None:
    """Return the mask of rows that have a value in every named column, or None if all rows do.

    Missing values are an error unless `missing` is `"drop"`. It is None where the caller has no such option.
    """
    if missing is not None:
        check_choice("missing", missing, MissingPolicy)
    missing_masks = {name: mask for name in names if (mask := _find_missing_values(frame[name])).any()}
    if not missing_masks:
        return None
    counts = format_list((f"{name!r} has {mask.sum():,}" for name, mask in missing_masks.items()), max_count=20)
    complete_mask = ~np.logical_or.reduce(list(missing_masks.values()))
    if missing != "drop":
        alternative = ", or pass missing='drop'" if missing else ""
        first_row = frame.index[complete_mask.argmin()]
        raise DataError(f"Missing values: {counts}, first at row {first_row}. Fill or remove those rows{alternative}.")
    if not complete_mask.any():
        raise DataError(f"Every row has a missing value ({counts}). Leave the empty columns out of the formula.")
    warn(f"Dropped {(~complete_mask).sum():,} of {len(complete_mask):,} rows with missing values ({counts}).")
    return complete_mask


def _find_missing_values(column: pd.Series) -> np.ndarray:
    if types.is_float_dtype(column.dtype):  # A nullable column can hold NaN as well as NA.
        return np.isnan(column.to_numpy(dtype=float, na_value=np.nan))
    missing_mask = column.isna().to_numpy()
    if types.is_string_dtype(column):
        return missing_mask | column.isin(["", " "]).to_numpy()
    return missing_mask


def infer_column_kind(column: pd.Series) -> tuple[ColumnKind, pd.Series]:
    """Return the column's kind, and the column in a matching dtype."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category", column
    inferred = types.infer_dtype(column, skipna=True)
    if inferred in ("floating", "integer", "mixed-integer-float", "decimal", "empty"):
        return "number", column
    if inferred == "boolean":
        return "boolean", column
    if inferred in ("datetime64", "datetime", "date"):
        zones = {str(getattr(value, "tzinfo", None)) for value in column} if column.dtype == object else set()
        if len(zones) > 1 and "None" in zones:
            raise DataError(f"Column {column.name!r} mixes times with and without a zone. Give them all one.")
        return "date", pd.to_datetime(column, utc=len(zones) > 1)
    if inferred == "period":
        return "date", column.map(pd.Period.to_timestamp)
    if inferred in ("timedelta64", "timedelta", "time"):
        return "duration", pd.to_timedelta(column.astype(str) if inferred == "time" else column)
    if inferred == "complex":
        raise DataError(f"Column {column.name!r} holds complex numbers. Use its real part or its modulus.")
    if inferred == "mixed" and not column.map(types.is_hashable).all():
        raise DataError(f"Column {column.name!r} holds lists or arrays. Give one value for each row.")
    return "category", column


def convert_to_floats(kind: ColumnKind, column: pd.Series) -> np.ndarray:
    """Return a float64 copy. Dates are days since 1970 (in UTC if they have a time zone), and durations are days."""
    if kind == "date":
        naive = column if column.dt.tz is None else column.dt.tz_convert(None)
        return (naive.to_numpy() - EPOCH) / DAY
    if kind == "duration":
        return column.to_numpy() / DAY
    return np.array(column.to_numpy(dtype=float))


def convert_from_days(kind: ColumnKind, days: np.ndarray, timezone: str | None) -> pd.Index:
    """Invert `convert_to_floats` for dates or durations, to the microsecond."""
    microseconds = np.asarray(days) * MICROSECONDS_PER_DAY
    nearest_millisecond = np.round(microseconds, -3)
    is_whole_millisecond = np.abs(microseconds - nearest_millisecond) < MICROSECOND_TOLERANCE
    durations = np.round(np.where(is_whole_millisecond, nearest_millisecond, microseconds)).astype("timedelta64[us]")
    if kind == "duration":
        return pd.TimedeltaIndex(durations)
    dates = pd.DatetimeIndex(EPOCH + durations)
    return dates.tz_localize("UTC").tz_convert(timezone) if timezone else dates


def get_zone_name(zone: datetime.tzinfo | None) -> str | None:
    """Return a name that pandas can parse: the zone's IANA name, or else its fixed offset, or else UTC."""
    if zone is None:
        return None
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    offset = zone.utcoffset(None)
    return "UTC" if offset is None else str(datetime.timezone(offset))


def to_label(value: Any) -> Label:
    """Convert a level to a JSON scalar."""
    scalar = value.item() if isinstance(value, np.number | np.bool_) else value
    return scalar if type(scalar) in (str, int, float, bool) else str(scalar)


def validate_text_column(column: pd.Series, quoted_name: str) -> None:
    """Reject text that is mostly numbers or dates, which would otherwise become a factor with many levels."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return
    alternative = f"write C({quoted_name}) if they are labels"
    sample = column.iloc[:: max(1, len(column) // TEXT_SAMPLE_SIZE)].astype(str)
    values = sample.drop_duplicates()
    is_date = sample.str.match(DATE_LIKE)
    is_period = values.str.match(PERIOD_LIKE)
    holds_periods = is_period.sum() >= MIN_PERIOD_COUNT and is_period.mean() >= MIN_PERIOD_FRACTION
    if holds_periods or is_date.mean() > MIN_DATE_FRACTION:
        example = (values[is_period] if holds_periods else sample[is_date]).iloc[0]
        raise DataError(
            f"Column {column.name!r} holds times or dates as text, such as {example!r}. Convert it with "
            f"pandas.to_datetime, write dates as 2024-01-31, or {alternative}."
        )
    has_many_values = len(values) > max(10, len(sample) / 10)
    holds_quantities = has_many_values and is_numeric_text(sample, sample.str.match(QUANTITY_LIKE))
    # A sample can miss the few distinct numbers among many markers, so Python numbers are counted in every row.
    is_mixed = types.infer_dtype(column) in ("mixed", "mixed-integer")
    holds_real_numbers = is_mixed and is_numeric_text(column, column.map(types.is_number))
    if not (holds_real_numbers or holds_quantities or is_numeric_text(sample, sample.str.match(NUMBER_LIKE))):
        return
    text = column.astype(str)
    invalid_rows = np.flatnonzero(~text.str.match(NUMBER_LIKE).to_numpy()).tolist()
    if len(invalid_rows):
        raise DataError(
            f"Column {column.name!r} holds numbers, but {len(invalid_rows):,} of its cells are not: the first is "
            f"{text.iloc[invalid_rows[0]]!r} at row {column.index[invalid_rows[0]]}. Correct or empty them, or "
            f"{alternative}."
        )
    holds_repeated_codes = sample.str.fullmatch(r"\d+").all() and text.nunique() <= len(text) / 2
    if not holds_repeated_codes or isinstance(column.iloc[0], numbers.Real):
        raise DataError(
            f"Column {column.name!r} holds numbers as text, such as {text.iloc[0]!r}. Convert it with "
            f"pandas.to_numeric, or {alternative}."
        )
