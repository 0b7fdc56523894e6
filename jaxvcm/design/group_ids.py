"""Detection of a numeric modifier that holds group identifiers, along which a curve has no meaning."""

import re

import numpy as np
from scipy.special import fdtrc

from jaxvcm.design.data.observations import Observations
from jaxvcm.design.formula.expressions import parse_expression
from jaxvcm.design.formula.terms import Formula, VaryingCall
from jaxvcm.design.spec import Factor
from jaxvcm.errors import FormulaError, warn

# Matched against the words of a column's name: any word for a quantity, and the last word for an identifier.
QUANTITY_WORD = re.compile(
    r"(t|age|year|yr|quarter|month|week|day|doy|date|hour|minute|time|period|wave|visit|dose|size|count|score)s?"
)
IDENTIFIER_WORD = re.compile(
    r"(subject|subj|patient|participant|person|household|group|cluster|school|firm|site|store|user|customer)(id)?|id"
)
MIN_GROUP_COUNT = 3
MIN_TESTED_GROUP_COUNT = 10
MIN_VARIANCE_RATIO = 3.0  # Of differences between adjacent groups' mean outcomes, to that from noise alone.
MAX_SIZE_VARIATION = 1.0  # Groups' sizes vary less than the frequencies of a rounded quantity.
MAX_P_VALUE = 1e-6
MAX_AUTOCORRELATION = 0.5  # Of adjacent groups' mean outcomes.


def check_numeric_modifiers(formula: Formula, factors: dict[str, Factor], data: Observations) -> None:
    """Raise a `FormulaError` for a modifier that is written or named like groups, and warn of one that acts so."""
    checked_modifiers = {call.modifier for call in formula.calls if call.declares_curve}
    for call in sorted(formula.calls, key=lambda call: bool(call.covariate)):
        name = parse_expression(call.modifier).column
        if call.modifier in checked_modifiers or name is None or factors[call.modifier].kind != "number":
            continue
        checked_modifiers.add(call.modifier)
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)] or [name]
        group_index = None if any(map(QUANTITY_WORD.fullmatch, words)) else _encode_groups(data.values[call.modifier])
        if group_index is None:
            continue
        if not call.covariate or IDENTIFIER_WORD.fullmatch(words[-1]):
            raise FormulaError(f"{name!r} holds repeated integers, which may identify groups. {_format_remedy(call)}")
        if _has_unordered_means(group_index, _compute_residuals(formula.outcome, call, data)):
            warn(
                f"{name!r} holds repeated integers, and adjacent values have unrelated mean outcomes, as group "
                f"identifiers do. {_format_remedy(call)}"
            )


def _format_remedy(call: VaryingCall) -> str:
    modifier = call.modifier
    if not call.covariate:
        return f"For a random intercept write (1 | {modifier}); for a curve along the numbers write s({modifier})."
    return (
        f"For a random slope write vc({':'.join(call.covariate)}, along=C({modifier})), and for a random intercept "
        f"alone (1 | {modifier}); for curves along the numbers add s({modifier})."
    )


def _encode_groups(values: np.ndarray) -> np.ndarray | None:
    """Return the rank of each value among the distinct ones, or None unless they are repeated integers."""
    if not np.array_equal(values, np.round(values)):
        return None
    distinct_values = np.unique(values)
    is_repeated = MIN_GROUP_COUNT <= len(distinct_values) <= len(values) / 2
    return np.searchsorted(distinct_values, values) if is_repeated else None


def _compute_residuals(outcome: str, call: VaryingCall, data: Observations) -> np.ndarray:
    """Return the residuals of the regression of the outcome on the call's covariate."""
    y = data.values[outcome]
    x = data.compute_product(tuple((source, None) for source in call.covariate))
    x = x - x.mean()
    return y - x * (x @ y) / (x @ x or 1.0)


def _has_unordered_means(group_index: np.ndarray, y: np.ndarray) -> bool:
    """Return whether the means of adjacent groups differ by more than noise, and are not autocorrelated."""
    counts = np.bincount(group_index)
    means = np.bincount(group_index, y) / counts
    residual_df = len(y) - len(counts)
    noise_variance = np.sum((y - means[group_index]) ** 2) / residual_df
    if len(counts) < MIN_TESTED_GROUP_COUNT or noise_variance == 0 or counts.std() > MAX_SIZE_VARIATION * counts.mean():
        return False
    squared_differences = np.diff(means) ** 2
    pair_weights = 1 / (1 / counts[1:] + 1 / counts[:-1])
    variance_ratio = np.mean(pair_weights * squared_differences) / noise_variance
    if variance_ratio < MIN_VARIANCE_RATIO or fdtrc(len(counts) - 1, residual_df, variance_ratio) > MAX_P_VALUE:
        return False
    # Without weights, the noisy means of rare values in the tails would hide the autocorrelation of a smooth trend.
    semivariance = np.average(squared_differences, weights=pair_weights) / 2
    return bool(1 - semivariance / np.cov(means, aweights=counts) < MAX_AUTOCORRELATION)
