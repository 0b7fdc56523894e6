"""Cleaning the text of a file's cells, and the markers of a missing value."""

import pandas as pd

NULL_MARKERS = ["", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "Null", "(null)", "<NA>", "\\N"]
# These can be labels of a saved model, or levels that a formula lists.
NOT_AVAILABLE_MARKERS = ["N/A", "n/a", "N/a", "n.a.", "N.A.", "."]
AMBIGUOUS_MARKERS = ["NA", "None"]  # missing except among some labels


def is_text(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column, skipna=True) in ("string", "mixed", "mixed-integer")


def strip_cells(column: pd.Series) -> pd.Series:
    """Return the cells as text without NUL padding and surrounding white space, and mask `NULL_MARKERS`.

    Canonically equivalent spellings, such as é as one code point or two, all become the first of them.
    """
    cells = column.astype("string").str.strip().str.strip("\0 ")
    if not cells.str.isascii().all():
        cells = cells.groupby(cells.str.normalize("NFC")).transform("first")
    return cells.mask(cells.isin(NULL_MARKERS))


def normalize_cells(column: pd.Series) -> pd.Series:
    """Return the cells that are not missing under any marker, with ASCII digits, spaces and minus signs."""
    cells = strip_cells(column).dropna()
    cells = cells[~cells.isin(NOT_AVAILABLE_MARKERS + AMBIGUOUS_MARKERS)]
    if cells.str.isascii().all():
        return cells
    # NFKC would turn the footnote mark of 12² into the digit of 122.
    normalized = cells.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
    return normalized.mask(cells.str.contains("[²³¹⁰-₉①-⓿]"), cells)


def compute_match_fraction(cells: pd.Series, pattern: str) -> float:
    """Return the fraction of nonmissing cells that match `pattern`, or 0 if all are missing."""
    present_cells = cells.dropna()
    return float(present_cells.str.fullmatch(pattern).mean()) if len(present_cells) else 0.0
