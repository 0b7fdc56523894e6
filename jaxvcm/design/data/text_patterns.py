"""Regular expressions for numbers, dates and durations written as text.

The strict patterns are for `fullmatch`, and select text that is converted. The `*_LIKE` patterns are for `match`,
and select text that is rejected because it was probably meant as numbers or dates.
"""

import pandas as pd

ISO_DATE = r"\d{4}[-/]\d{1,2}[-/]\d{1,2}([T ].*)?"
COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?"
TIMEZONE_SUFFIX = r"[T ]\d[\d:.]* ?(?:Z|[-+]\d\d?(?::?\d\d)?)$"
PLACEHOLDER = r"[-–—?*.]+"
DURATION = r"-?\d+ days?( \+?\d\d:\d\d:\d\d(\.\d+)?)?"
INFINITY = r"[-+]?(?i:inf|infinity)"
THOUSANDS_OR_DECIMAL = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
THOUSANDS_SEPARATORS = {".": "[,'’ ]", ",": "[.'’ ]"}  # By decimal mark.

_EXPONENT = r"([eE][-+]?\d+)?"
_MONTH = (
    "(?i:jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?"
    r"|dec(ember)?)\.?"
)
_YEAR = r"(1[6-9]|2[01])\d\d"
_MONTH_NUMBER = "(0?[1-9]|1[0-2])"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
DATE_LIKE = (
    r"\s*([A-Za-z]{3,9},? )?(\d{4}[-/.年]\d{1,2}[-/.月]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}|\d{8}T\d{4,6}"
    rf"|{_DAY}[-/ ]?{_MONTH}[-/ ]?\d\d(\d\d)?|{_MONTH}[-/ ]{_DAY},?[-/ ]\d{{4}}|{_YEAR}[-/ ]{_MONTH}[-/ ]\d\d?)(\D.*)?$"
)
PERIOD_LIKE = (  # A month, quarter or week of a year, a day of a month, or a time of day.
    rf"\s*({_YEAR}[-/年M]{_MONTH_NUMBER}月?|{_MONTH_NUMBER}[-/]{_YEAR}|{_YEAR}[-/ ]?{_MONTH}"
    rf"|{_MONTH}[-/, ']*(\d\d?|{_YEAR})|{_DAY}[-/ ]{_MONTH}|{_YEAR}[-/ ]?([Qq][1-4]|W\d\d?)|Q[1-4][-/ ]?{_YEAR}"
    r"|\d\d?:[0-5]\d(:[0-5]\d(\.\d+)?)?( ?(?i:[ap]\.?m\.?))?|\d\d? ?(?i:[ap]\.?m\.?))\s*$"
)
NUMBER_LIKE = rf"\s*[-+]?(\d[\d,]*\.?\d*|\.\d+){_EXPONENT}\s*%?\s*$"
QUANTITY_LIKE = r"\s*[-+(<>≤≥~]?=?[$€£¥]?\s*-?\d[\d,.]*\s*\D{0,10}$"  # Such as 3.2 kg, $12, <0.5 or (4.5).

MIN_NUMERIC_FRACTION = 0.7
MAX_NUMBERS_PER_LABEL = 3  # Distinct values in a column of labels, such as 0, 1, 2 and 3+.


def build_number_pattern(decimal_mark: str) -> str:
    """Return the pattern of a finite number with `decimal_mark` ("." or ",") and optional thousands separators."""
    integer = rf"([1-9]\d{{0,2}}({THOUSANDS_SEPARATORS[decimal_mark]}\d{{3}})+|\d+)"
    return rf"[-+]?({integer}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+){_EXPONENT}"


def is_numeric_text(cells: pd.Series, is_number: pd.Series) -> bool:
    """Test whether `cells`, none of them missing, are numbers with some invalid cells rather than labels.

    They are if most cells are numbers, or most distinct values: a marker such as "ND" can fill most of a column.
    """
    if is_number.all() or is_number.mean() >= MIN_NUMERIC_FRACTION:
        return True
    number_count = cells[is_number].nunique()
    other_values = cells[~is_number].drop_duplicates().astype(str)
    if other_values.str.fullmatch(PLACEHOLDER).all():
        return number_count > 1
    return number_count > MAX_NUMBERS_PER_LABEL * len(other_values)
