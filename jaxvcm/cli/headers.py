"""Locating a table's header row and columns by the column names that the model uses."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jaxvcm.errors import DataError, format_list, format_suggestion, normalize_name

MAX_HEADER_SEARCH_ROWS = 50


class HeaderScore(NamedTuple):
    """How well a row serves as the header. Scores compare lexicographically."""

    matched_column_count: int
    nonempty_cell_count: int


class HeaderMatch(NamedTuple):
    score: HeaderScore
    row_index: int


def normalize_header(cell: object) -> str:
    return normalize_name(str(cell)).replace(" ", "_")


def find_header_row(rows: Sequence[Sequence[object]], columns: Sequence[str]) -> HeaderMatch:
    """Return the first of `rows` with the highest score for the names in `columns`."""
    required_names = set(map(normalize_header, columns))
    matches = []
    for row_index, row in enumerate(rows):
        names = [normalize_header(cell) for cell in row if not pd.isna(cell) and str(cell).strip()]
        matches.append(HeaderMatch(HeaderScore(len(required_names.intersection(names)), len(names)), row_index))
    return max(matches, key=lambda match: match.score, default=HeaderMatch(HeaderScore(0, 0), 0))


def find_column_index(name: str, header: Sequence[str], path: Path) -> int:
    """Match `name` exactly or, failing that, ignoring letter case and spacing."""
    indices = [index for index, cell in enumerate(header) if cell == name]
    if not indices:
        indices = [index for index, cell in enumerate(header) if normalize_header(cell) == normalize_header(name)]
    if not indices:
        raise DataError(f"{path} has no column {name!r}. {format_suggestion(name, filter(None, header))}")
    if len(indices) > 1:
        candidates = format_list(repr(header[index]) for index in indices)
        raise DataError(f"{path} has {len(indices)} columns that could be {name!r}: {candidates}. Rename all but one.")
    return indices[0]
