"""Dates written as text, or as digits under `--date-format`."""

import re
from datetime import datetime

import pandas as pd

from jaxvcm.cli.cells import compute_match_fraction, is_text, normalize_cells
from jaxvcm.cli.numbers import ANY_NUMBER_PATTERN
from jaxvcm.design.data.text_patterns import COMPACT_DATE, ISO_DATE, TIMEZONE_SUFFIX
from jaxvcm.errors import DataError, warn

SAMPLE_SIZE = 1000
MIN_DATE_FRACTION = 0.5
MIN_DIGIT_DATE_FRACTION = 0.9  # higher, because ordinary numbers can match a format such as %H%M
DIGIT_DATE_YEARS = (1800, 2200)
WIDTH_EXAMPLE_DATE = datetime(2000, 10, 10)


def parse_dates(column: pd.Series, date_format: str | None) -> pd.Series | None:
    """Return `column` as dates, with NaT for each invalid cell, or None if it does not hold dates."""
    if len(column) > SAMPLE_SIZE and date_format is None:  # a shortcut for long columns of numbers or labels
        sample = _get_date_cells(column.dropna().iloc[:: len(column) // SAMPLE_SIZE])
        if len(sample) and compute_match_fraction(sample, f"(?:{ISO_DATE}|{COMPACT_DATE})") == 0:
            return None
    cells = _get_date_cells(column)
    if cells.empty:
        return None
    dates = _parse_formatted_dates(cells, date_format) if date_format else None
    if dates is None and compute_match_fraction(cells, ISO_DATE) > MIN_DATE_FRACTION:
        dates = _convert_to_dates(cells, "ISO8601", _check_time_zones(cells))
    if dates is None and compute_match_fraction(cells, COMPACT_DATE) == 1:
        warn(
            f"Column {column.name!r} is read as numbers, such as {cells.iloc[0]}. If they are dates, give "
            f"--date-format {'%Y%m%d' if len(cells.iloc[0]) == len('20240131') else '%Y%m'}."
        )
    return None if dates is None else dates.reindex(column.index)


def check_dates(column: pd.Series, dates: pd.Series) -> pd.Series:
    """Return `dates`, the result of `parse_dates`, or raise a `DataError` for its first invalid cell."""
    invalid_cells = normalize_cells(column[dates.isna()])
    if len(invalid_cells):
        raise DataError(
            f"Column {column.name!r} holds dates, but row {invalid_cells.index[0]} has {invalid_cells.iloc[0]!r}. "
            "Correct or empty it, or check --date-format."
        )
    return dates


def _get_date_cells(column: pd.Series) -> pd.Series:
    """Return the cells that could be dates, as text: 20240131 rather than 20240131.0."""
    if column.dtype.kind in "iuf":
        return normalize_cells(column.convert_dtypes())
    return normalize_cells(column if is_text(column) else column.iloc[:0])


def _parse_formatted_dates(cells: pd.Series, date_format: str) -> pd.Series | None:
    has_timezone = "%z" in date_format.lower()
    dates = _convert_to_dates(cells, date_format, has_timezone)
    if compute_match_fraction(cells, ANY_NUMBER_PATTERN) <= MIN_DATE_FRACTION:
        return dates if dates.notna().mean() >= MIN_DATE_FRACTION else None
    # Without separators only a fixed width is unambiguous. A spreadsheet drops the leading zero of 01022024.
    width = len(WIDTH_EXAMPLE_DATE.strftime(date_format))
    has_width = cells.str.len().between(width if date_format.lower().startswith("%y") else width - 1, width)
    dates = _convert_to_dates(cells[has_width].str.zfill(width), date_format, has_timezone)
    dates = dates[dates.dt.year.between(*DIGIT_DATE_YEARS)]
    return dates if len(dates) >= MIN_DIGIT_DATE_FRACTION * len(cells) else None


def _convert_to_dates(cells: pd.Series, date_format: str, has_timezone: bool) -> pd.Series:
    try:
        return pd.to_datetime(cells, format=date_format, errors="coerce", utc=has_timezone)
    except (ValueError, re.PatternError) as error:
        raise DataError(f"Cannot read the dates of {cells.name!r}: {error}. Check --date-format.") from None


def _check_time_zones(cells: pd.Series) -> bool:
    """Return whether the ISO dates have time zones, or raise a `DataError` if only some do."""
    cells = cells[cells.str.fullmatch(ISO_DATE)]
    has_timezone = cells.str.contains(TIMEZONE_SUFFIX)
    if has_timezone.any() and not has_timezone.all():
        raise DataError(
            f"Column {cells.name!r} mixes times with a zone (row {has_timezone.idxmax()}) and without one (row "
            f"{has_timezone.idxmin()}). Give them all one."
        )
    return bool(has_timezone.any())
