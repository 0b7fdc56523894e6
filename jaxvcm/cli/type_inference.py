"""Inferring whether a column that is not one of dates holds numbers, durations, booleans or labels."""

import pandas as pd

from jaxvcm.cli.cells import (
    NOT_AVAILABLE_MARKERS,
    compute_match_fraction,
    is_text,
    normalize_cells,
    strip_cells,
)
from jaxvcm.cli.numbers import ANY_NUMBER_PATTERN
from jaxvcm.design.data.text_patterns import DURATION, is_numeric_text
from jaxvcm.errors import DataError

CODE_PATTERN = "[A-Z]{2,5}"
SPREADSHEET_ERROR_PATTERN = r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)"
MIN_CODE_FRACTION = 0.5
MAX_EXACT_INTEGER = 2**53  # in float64
BINARY_MISSING_MARKERS = ["none", "na", "-", "?"]  # missing among true and false, or yes and no


def convert_column(column: pd.Series, numbers: pd.Series, *, expects_numbers: bool) -> pd.Series:
    """Return `column` in its inferred type. `numbers` is the result of `parse_numbers` for it.

    Text among numbers is kept in a column of objects, which `Model` rejects unless the formula has it in `C()`.
    """
    if not is_text(column):
        return _downcast_numbers(column) if column.dtype == float else column
    if numbers.count() == column.count() and numbers.abs().max() < MAX_EXACT_INTEGER:
        return _downcast_numbers(numbers)
    cells = normalize_cells(column)
    is_number = numbers[cells.index].notna()
    misread_cells = cells[~is_number & cells.str.fullmatch(ANY_NUMBER_PATTERN)]
    if not (expects_numbers or is_numeric_text(cells, is_number | cells.index.isin(misread_cells.index))):
        if compute_match_fraction(cells, DURATION) == 1:
            return pd.to_timedelta(cells.astype(object)).reindex(column.index)
        return _parse_labels(strip_cells(column))
    if len(misread_cells):
        raise DataError(
            f"Column {column.name!r} has {misread_cells.iloc[0]!r} at row {misread_cells.index[0]}, which does not "
            "use the file's decimal mark. Correct it, or check --decimal."
        )
    values = _downcast_numbers(numbers.dropna())
    if values.abs().max() >= MAX_EXACT_INTEGER and cells[is_number].str.fullmatch(r"-?\d+").all():
        values = cells[is_number].astype(object).map(int)  # float64 would merge long identifiers
    if is_number.all():
        return values.reindex(column.index)
    if expects_numbers and cells.str.lower().isin(["true", "false"]).all():
        return _parse_labels(strip_cells(column))
    return pd.concat([values.astype(object), cells[~is_number].astype(object)]).reindex(column.index)


def _downcast_numbers(numbers: pd.Series) -> pd.Series:
    is_integer = (numbers.abs() < MAX_EXACT_INTEGER).all() and (numbers % 1 == 0).all()
    return numbers.astype(int) if is_integer else numbers


def _parse_labels(cells: pd.Series) -> pd.Series:
    cells = cells.mask(cells.isin(NOT_AVAILABLE_MARKERS) | cells.str.fullmatch(SPREADSHEET_ERROR_PATTERN))
    lowercase_cells = cells.str.lower()
    lowercase_cells = lowercase_cells.mask(lowercase_cells.isin(BINARY_MISSING_MARKERS))
    labels = set(lowercase_cells.dropna().unique())
    if labels and labels <= {"true", "false"}:
        return lowercase_cells == "true"
    if labels == {"yes", "no"}:
        return cells.mask(lowercase_cells.isna())
    # R writes a missing label as NA, but among short uppercase codes NA is a code, such as Namibia's.
    is_na = cells.isin(["NA"])
    holds_codes = compute_match_fraction(cells[~is_na], CODE_PATTERN) > MIN_CODE_FRACTION
    return cells if holds_codes else cells.mask(is_na)
