"""Errors and warnings as single lines that name command-line flags.

The patterns depend on the wording of the library's and Matplotlib's messages. tests/test_cli.py triggers each one.
"""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxvcm.cli.cache import discard_unreadable_entries
from jaxvcm.errors import ConvergenceWarning, ModelWarning

if TYPE_CHECKING:
    from jaxvcm.statistics.findings import CheckReport

REMEDY_REPLACEMENTS = (
    (r"Convert it with pandas\.to_datetime", "Give --date-format (such as %d/%m/%Y, '%b %Y' or %H:%M)"),
    (r"Convert it with pandas\.to_numeric", "Write them as plain numbers"),
    (r"Use tz_localize to match it", "Write an offset such as +09:00 after the times in both files, or in neither"),
    (r"\b(dispersion|correlation)='([^']*)'( to Model)?", r'--\1 "\2"'),
    (r"\bweight_type='(\w+)'", r"--weight-type \1"),
    (r"\b(cluster|dispersion|weights|tau)=(?![\w'\[])", r"--\1"),
    (r"fit\(method='(\w+)'\)", r"--method \1"),
    (r"\b(missing|family|method|extrapolate|cov)='(\w+)'", r"--\1 \2"),
    (r"\btarget_accept\b", "--target-accept"),
    (r"\bmax_tree_depth\b", "--max-tree-depth"),
)
MISSING_GLYPH_PREFIX = "Glyph"
MISSING_GLYPH_MESSAGE = "No installed font has all the characters of the labels. Install one such as Noto Sans CJK."


def translate_remedies(message: str) -> str:
    """Replace the keyword arguments in a library message with the equivalent flags."""
    for pattern, replacement in REMEDY_REPLACEMENTS:
        message = re.sub(pattern, replacement, message)
    return message


def translate_findings(report: CheckReport) -> CheckReport:
    """Return `report` with the flags in each finding's remedy."""
    return replace(report, findings=tuple(each._replace(remedy=translate_remedies(each.remedy)) for each in report))


def format_error(error: Exception) -> str:
    message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else str(error)
    return " ".join(translate_remedies(message).split()) or "Out of memory."  # a MemoryError may have no message


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each distinct warning to standard error, without its source location."""
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        for category in ModelWarning, ConvergenceWarning:
            warnings.simplefilter("default", category)
        yield


def _print_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    text = str(message)
    if discard_unreadable_entries(text):
        return
    if issubclass(category, ModelWarning | ConvergenceWarning):
        text = translate_remedies(text)
    elif text.startswith(MISSING_GLYPH_PREFIX):
        warnings.filterwarnings("ignore", MISSING_GLYPH_PREFIX)  # Matplotlib warns once for each character
        text = MISSING_GLYPH_MESSAGE
    print(f"warning: {text}", file=sys.stderr)
