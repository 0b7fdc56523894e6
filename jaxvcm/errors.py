"""Public exceptions and warnings, and the helpers that validate options and format messages."""

import contextlib
import difflib
import numbers
import os
import unicodedata
import warnings
from collections.abc import Collection, Iterable
from typing import TypeAliasType

from jaxvcm.options import get_choices

MIN_SUGGESTION_SIMILARITY = 0.5


class FormulaError(ValueError):
    """The formula, or an option of one of its terms, cannot be used."""


class DataError(ValueError):
    """The data, a file or an argument cannot be used with this model."""


class ConvergenceWarning(UserWarning):
    """The sampler, optimizer or approximation failed its diagnostics."""


class ModelWarning(UserWarning):
    """An assumption of the model is violated, or part of the model is not identified."""


def warn(message: str, category: type[Warning] = ModelWarning) -> None:
    """Emit a warning that is attributed to the first stack frame outside this package."""
    package_directory = os.path.dirname(__file__) + os.sep
    warnings.warn(message, category, skip_file_prefixes=(package_directory, contextlib.__file__))


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` items with commas, and count the remainder."""
    texts = [str(item) for item in items]
    remainder = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + remainder


def normalize_name(name: str) -> str:
    """Normalize letter case, character width and white space."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def format_suggestion(name: object, known_names: Iterable[object]) -> str:
    """Return sentences that suggest the closest match to `name` and list `known_names`."""
    names = {normalize_name(str(item)): str(item) for item in known_names}
    matches = difflib.get_close_matches(normalize_name(str(name)), names, n=1, cutoff=MIN_SUGGESTION_SIMILARITY)
    question = f"Did you mean {names[matches[0]]!r}? " if matches else ""
    return f"{question}Available: {format_list(map(repr, names.values())) or 'none'}."


def check_choice(
    option: str, value: object, choices: Collection[str] | TypeAliasType, error_type: type[ValueError] = DataError
) -> None:
    """Raise `error_type` unless `value` is in `choices`, a collection or an alias from `jaxvcm.options`."""
    if isinstance(choices, TypeAliasType):
        choices = get_choices(choices)
    if not isinstance(value, str) or value not in choices:
        raise error_type(f"{option}={value!r} is not known. {format_suggestion(value, choices)}")


def check_count(option: str, value: object, minimum: int = 1, error_type: type[ValueError] = DataError) -> int:
    """Return `value` as an `int`, or raise `error_type` unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise error_type(f"{option} must be a whole number, at least {minimum}; got {value!r}.")
    return int(value)


def check_probability(value: float, option: str = "prob") -> None:
    if not isinstance(value, numbers.Real) or not 0 < value < 1:
        raise DataError(f"{option} must lie between 0 and 1, such as 0.95; got {value!r}.")
