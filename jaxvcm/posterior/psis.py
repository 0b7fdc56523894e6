"""Pareto-smoothed importance sampling (Vehtari et al. 2024), for many rows at once.

The largest importance ratios are replaced by the quantiles of a generalized Pareto distribution fitted to them.
"""

from typing import NamedTuple

import numpy as np

MAX_PARETO_K = 0.7
MAX_EXPONENT = 700  # exp overflows float64 above 709
MIN_TAIL_LENGTH = 5
FLAT_TAIL_RATIO = 0.5  # of the cutoff to the largest ratio; above it there is no tail to fit
MIN_GRID_POINTS = 30
SHAPE_PRIOR_MEAN = 0.5
SHAPE_PRIOR_WEIGHT = 10


class SmoothedRatios(NamedTuple):
    log_ratios: np.ndarray  # (rows, draws), with the tail last and sorted
    smoothed_tail: np.ndarray  # (rows, tail length)
    pareto_k: np.ndarray  # (rows,)


def get_pareto_k_limit(draw_count: int) -> float:
    """Return the k above which an importance-sampling estimate from `draw_count` draws is unreliable."""
    return float(min(MAX_PARETO_K, 1 - 1 / np.log10(max(draw_count, 100))))


def smooth_ratios(log_ratios: np.ndarray, relative_ess: float = 1.0) -> SmoothedRatios:
    """`log_ratios` has shape `(rows, draws)`."""
    draw_count = log_ratios.shape[1]
    tail_length = max(int(np.ceil(min(draw_count / 5, 3 * np.sqrt(draw_count / relative_ess)))), 1)
    log_ratios = np.partition(log_ratios, -tail_length - 1, axis=1)
    tail = log_ratios[:, -tail_length:]
    tail.sort(axis=1)
    maximum = log_ratios[:, -1:]
    cutoff = np.exp(np.maximum(log_ratios[:, -tail_length - 1, None] - maximum, -MAX_EXPONENT))
    exceedances = np.maximum(np.exp(tail - maximum) - cutoff, 0)
    with np.errstate(all="ignore"):
        shape, scale = _fit_generalized_pareto(exceedances)
        probabilities = (np.arange(tail_length) + 0.5) / tail_length
        quantiles = scale * np.expm1(-shape * np.log1p(-probabilities)) / shape
        smoothed_tail = np.minimum(np.log(quantiles + cutoff), 0) + maximum
    is_fitted = np.isfinite(smoothed_tail).all(axis=1) & (tail_length >= MIN_TAIL_LENGTH)
    return SmoothedRatios(
        log_ratios=log_ratios,
        smoothed_tail=np.where(is_fitted[:, None], smoothed_tail, tail),
        pareto_k=np.where(is_fitted, shape[:, 0], np.where(cutoff[:, 0] > FLAT_TAIL_RATIO, 0, np.inf)),
    )


def _fit_generalized_pareto(exceedances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shape and scale of each sorted row by Zhang and Stephens (2009), with a weak prior on the shape."""
    length = exceedances.shape[1]
    point_count = MIN_GRID_POINTS + int(np.sqrt(length))
    quartile = exceedances[:, max(int(length / 4 + 0.5) - 1, 0), None]
    grid = (1 - np.sqrt(point_count / (np.arange(point_count) + 0.5))) / (3 * quartile) + 1 / exceedances[:, -1:]
    shapes = np.stack([np.log1p(-rate[:, None] * exceedances).mean(axis=1) for rate in grid.T], axis=1)
    profile_likelihood = length * (np.log(-grid / shapes) - shapes - 1)
    weights = np.exp(profile_likelihood - profile_likelihood.max(axis=1, keepdims=True))
    rate = np.sum(grid * weights, axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
    shape = np.log1p(-rate * exceedances).mean(axis=1, keepdims=True)
    return (length * shape + SHAPE_PRIOR_WEIGHT * SHAPE_PRIOR_MEAN) / (length + SHAPE_PRIOR_WEIGHT), -shape / rate


def compute_loo(log_likelihood: np.ndarray, relative_ess: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's leave-one-out log density and Pareto k, from `log_likelihood` of shape `(rows, draws)`."""
    log_ratios, tail, pareto_k = smooth_ratios(-log_likelihood, relative_ess)
    body_length = log_ratios.shape[1] - tail.shape[1]
    maximum = log_ratios[:, -1:]
    # Outside the tail, a ratio times its likelihood is exactly 1.
    numerator = body_length + np.exp(np.minimum(tail - log_ratios[:, body_length:], MAX_EXPONENT)).sum(axis=1)
    denominator = np.exp(log_ratios[:, :body_length] - maximum).sum(axis=1) + np.exp(tail - maximum).sum(axis=1)
    return np.log(numerator / denominator) - maximum[:, 0], pareto_k
