"""Validation of the outcome, weights and trials."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from jaxvcm.core.families import ResponseFamily
from jaxvcm.design.spec import Factor
from jaxvcm.errors import DataError, format_list
from jaxvcm.options import WeightType

MAX_MEAN_IMPLIED_FREQUENCY = 20


def validate_outcome(
    family: ResponseFamily,
    factors: Mapping[str, Factor],
    values: Mapping[str, np.ndarray],
    index: pd.Index,
    *,
    outcome: str,
    trials: str | None,
) -> None:
    """Require that the source `outcome` is in the support of `family`, and is not constant."""
    factor = factors[outcome]
    y = values[outcome]
    if family.uses_trials != (trials is not None):
        raise DataError("family='binomial' needs trials=, the column of attempts, and no other family takes it.")
    if trials is not None:
        validate_trials(factors[trials], values[trials], index)
        if not values[trials].any():
            raise DataError(f"{factors[trials].name!r} is zero in every row. Name the column of attempts.")
    if family.is_binary and factor.is_categorical:
        if len(factor.levels) != 2:
            raise DataError(
                f"A Bernoulli outcome has two labels, but {factor.name!r} has {len(factor.levels)}: "
                f"{format_list(map(repr, factor.levels))}. Recode it."
            )
    else:
        trial_counts = 1.0 if trials is None else values[trials]
        trials_name = None if trials is None else factors[trials].name
        for rule in family.get_support_rules(trial_counts, outcome, trials_name):
            _validate_values(factor, y, index, rule.description, rule.contains)
    if trials is None and y.min() == y.max():
        raise DataError(f"The outcome {factor.name!r} is constant, so there is nothing to explain. Check the rows.")


def validate_trials(factor: Factor, values: np.ndarray, index: pd.Index) -> None:
    _validate_values(factor, values, index, "a whole number of trials", _is_count)


def validate_weights(factor: Factor, values: np.ndarray, index: pd.Index) -> None:
    _validate_values(factor, values, index, "a weight of zero or more", lambda weights: weights >= 0)
    if not values.any():
        raise DataError(f"Every weight in {factor.name!r} is zero. Give some rows a positive weight.")


def normalize_weights(source: str, weights: np.ndarray, weight_type: WeightType | None) -> np.ndarray:
    """Return frequency weights unchanged, and others at a mean of 1. Refuse weights whose meaning is in doubt."""
    if weight_type is None and not (_is_count(weights).all() and weights.mean() < MAX_MEAN_IMPLIED_FREQUENCY):
        raise DataError(
            f"The weights in {source} have a mean of {weights.mean():.4g}, and are not small whole numbers, so their "
            "meaning is ambiguous. Pass weight_type='sampling' for survey weights or inverse probabilities, "
            "weight_type='precision' if a row's variance is inversely proportional to its weight, or "
            "weight_type='frequency' if a weight of 2 means two identical rows."
        )
    return weights if weight_type in (None, "frequency") else weights / weights.mean()


def _is_count(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values == np.round(values))


def _validate_values(
    factor: Factor,
    values: np.ndarray,
    index: pd.Index,
    requirement: str,
    is_valid: Callable[[np.ndarray], np.ndarray],
) -> None:
    if factor.kind != "number":
        example = factor.format_value(values[0])
        raise DataError(f"{factor.name!r} holds values like {example!r}, but must be {requirement}.")
    valid_mask = np.asarray(is_valid(values))
    if not valid_mask.all():
        row_index = int(np.argmin(valid_mask))
        raise DataError(
            f"{factor.name!r} is {values[row_index]:g} at row {index[row_index]} ({(~valid_mask).sum():,} such rows), "
            f"but must be {requirement}."
        )
