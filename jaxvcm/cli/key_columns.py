"""Detecting the numeric columns of a wide table that identify or date its rows, and so are not outcomes."""

import re
from collections.abc import Sequence

import numpy as np

from jaxvcm.design.data.text_patterns import COMPACT_DATE

MIN_ROWS = 10  # fewer values can follow a pattern by chance
ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|barcode)|index|row(_?(names?|number))?|unnamed: \d+)|.*[a-z]I[Dd]")
CALENDAR_NAME = re.compile(r"(?i)date|datetime|timestamp|year|quarter|month|week|weekday|day|hour")
TWO_LETTER_CODE = re.compile("[A-Z]{2}")


def find_key_columns(names: Sequence[str], values: np.ndarray) -> np.ndarray:
    """Return a mask of the ids, counters and dates among the columns `values`, of shape `(columns, rows)`."""
    has_region_codes = 2 * sum(bool(TWO_LETTER_CODE.fullmatch(name)) for name in names) > len(names)
    mask = np.zeros(len(names), bool)
    for index, (name, column) in enumerate(zip(names, values)):
        column = column[np.isfinite(column)]
        if CALENDAR_NAME.fullmatch(name):
            mask[index] = True
        elif (column == np.round(column)).all():
            has_id_name = ID_NAME.fullmatch(name) and not (has_region_codes and name == "ID")  # Idaho, Indonesia
            mask[index] = has_id_name or (len(column) >= MIN_ROWS and (_is_counter(column) or _holds_dates(column)))
    return mask


def _is_counter(column: np.ndarray) -> bool:
    """Return whether the values are distinct and, once sorted, evenly spaced."""
    steps = np.diff(np.sort(column))
    return bool(steps[0] > 0 and (steps == steps[0]).all())


def _holds_dates(column: np.ndarray) -> bool:
    return all(re.fullmatch(COMPACT_DATE, f"{value:.0f}") for value in column)
