"""Numbers written as text: one decimal mark is chosen for the file before any cell is converted."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxvcm.cli.cells import is_text, normalize_cells
from jaxvcm.design.data.text_patterns import (
    INFINITY,
    THOUSANDS_OR_DECIMAL,
    THOUSANDS_SEPARATORS,
    build_number_pattern,
    is_numeric_text,
)
from jaxvcm.errors import DataError

DECIMAL_MARKS = (".", ",")
NUMBER_PATTERNS = {mark: f"(?:{build_number_pattern(mark)}|{INFINITY})" for mark in DECIMAL_MARKS}
ANY_NUMBER_PATTERN = f"(?:{'|'.join(NUMBER_PATTERNS.values())})"


def infer_decimal_mark(columns: Iterable[pd.Series], unused_columns: Iterable[pd.Series], separator: str | None) -> str:
    """Return the decimal mark from the cells that parse under only one mark: 1,234 and 1.234 parse under both.

    `unused_columns` decide only if `columns` do not. `separator` is None for a binary file.
    """
    cells = _collect_number_cells(columns)
    examples = _find_unambiguous_cells(cells)
    if len(examples) > 1:
        raise DataError(f"The file has both {' and '.join(examples.values())}. Use one decimal mark throughout.")
    ambiguous_cells = cells[cells.str.fullmatch(THOUSANDS_OR_DECIMAL)]
    if examples or ambiguous_cells.empty:
        return next(iter(examples), ".")
    examples = _find_unambiguous_cells(_collect_number_cells(unused_columns))
    if separator == "," and "," not in examples and not ambiguous_cells.str.contains(",").any():
        return "."
    if len(examples) != 1:
        raise DataError(
            f"{_describe_first_cell(ambiguous_cells)} could hold a decimal mark or a thousands separator. Give the "
            "decimal mark with --decimal . or --decimal ,"
        )
    return next(iter(examples))


def parse_numbers(column: pd.Series, decimal_mark: str) -> pd.Series:
    """Return `column` as floats, with NaN for each cell that is not a number."""
    if not is_text(column):
        is_numeric = column.dtype.kind in "iuf"
        return column.astype(float) if is_numeric else pd.Series(np.nan, column.index, name=column.name)
    stored_numbers, cells = _split_stored_numbers(column)
    literals = cells[cells.str.fullmatch(NUMBER_PATTERNS[decimal_mark])]
    literals = literals.str.replace(THOUSANDS_SEPARATORS[decimal_mark], "", regex=True).str.replace(",", ".")
    numbers = literals.astype("float64[pyarrow]").astype(float)  # correctly rounded, unlike pandas.to_numeric
    return pd.concat([stored_numbers, numbers]).reindex(column.index)


def _split_stored_numbers(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return the cells that a workbook stores as numbers, to which no decimal mark applies, and the other cells."""
    is_stored_number = np.zeros(len(column), dtype=bool)
    if column.dtype == object:
        is_stored_number = column.map(type).isin([int, float]).to_numpy()
    return column[is_stored_number].astype(float), normalize_cells(column[~is_stored_number])


def _collect_number_cells(columns: Iterable[pd.Series]) -> pd.Series:
    """Return the text cells that are numbers, from the columns that are not labels."""
    number_cells = [pd.Series([], dtype="string")]
    for column in filter(is_text, columns):
        stored_numbers, cells = _split_stored_numbers(column)
        is_number = cells.str.fullmatch(ANY_NUMBER_PATTERN)
        if stored_numbers.notna().any() or is_numeric_text(cells, is_number):
            number_cells.append(cells[is_number])
    return pd.concat(number_cells)


def _find_unambiguous_cells(cells: pd.Series) -> dict[str, str]:
    """Return, for each decimal mark, a description of the first cell that parses under it alone."""
    is_valid = {mark: cells.str.fullmatch(pattern) for mark, pattern in NUMBER_PATTERNS.items()}
    is_unambiguous = is_valid["."] != is_valid[","]
    matches = {mark: cells[is_valid[mark] & is_unambiguous] for mark in DECIMAL_MARKS}
    return {mark: _describe_first_cell(matched) for mark, matched in matches.items() if len(matched)}


def _describe_first_cell(cells: pd.Series) -> str:
    return f"{cells.iloc[0]!r} (row {cells.index[0]})"
