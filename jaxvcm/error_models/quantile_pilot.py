"""A quantile of the pilot model and its scale, by penalized Newton steps in NumPy.

The scale tau (1 - tau) / f is the slope of the residuals' quantile function in the log odds of its probability.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from jaxvcm.core.arrays import Array
from jaxvcm.core.families.quantile import Quantile
from jaxvcm.core.pinball import PinballLoss
from jaxvcm.core.problem import Problem
from jaxvcm.error_models.estimation import MAX_LEVERAGE_VALUES
from jaxvcm.error_models.penalized import PenalizedFit, fit_penalized, get_initial_prior_sd
from jaxvcm.inference.laplace.derivatives import compute_weighted_gram, compute_weighted_sum
from jaxvcm.inference.laplace.quadratic import Quadratic
from jaxvcm.inference.laplace.quantile_weights import mix_curvatures
from jaxvcm.inference.laplace.steps import MAX_STEP_HALVINGS
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.runtime.threads import raise_if_cancelled

MAX_ITERATIONS = 40
STEP_TOLERANCE = 0.3  # in standard errors
LOG_SCALE_TOLERANCE = 0.03
MAX_HELD_OUT_SHIFT = 0.5  # in scales; the other rows stop a larger one, and the scale would feed back on itself
MIN_RELATIVE_SCALE = 1e-9  # to the outcome's spread
MAX_SPREAD = 30.0  # in median absolute deviations
HALF_WEIGHT_LEVERAGE = 0.7  # coefficients per row of the tail
WINDOW_POINTS = 41
DITHER_STREAM_ID = 2005


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantileFit:
    """A row's scale is `scale` times its relative one. `residuals`, of shape `(rows,)`, leave each row out."""

    scale: float
    residuals: np.ndarray
    mean_fit: PenalizedFit


def fit_quantile(
    problem: Problem, tau: float, relative_scales: np.ndarray, power: float = 1.0, median_fit: QuantileFit | None = None
) -> QuantileFit:
    """Alternate between the coefficients and the scale. `power` multiplies the loss.

    With few rows in the tail for each coefficient, the fit passes through them, and its residuals there understate
    the scale. It is then shrunk toward that of the residuals of `median_fit`.
    """
    family = Quantile(tau)
    loss = family.loss
    prior = problem.prior
    innovations = _get_initial_innovations(problem) if median_fit is None else median_fit.mean_fit.innovations
    spread_ratio = _compute_spread_ratio(problem)
    prior_sd = get_initial_prior_sd(prior, spread_ratio) if median_fit is None else median_fit.mean_fit.prior_sd
    eta = compute_predictor(problem.rows, prior.coefficients(innovations))
    min_scale = MIN_RELATIVE_SCALE * spread_ratio * prior.outcome_scale
    held_out = problem.y - eta if median_fit is None else median_fit.residuals
    scale = initial_scale = max(estimate_scale(loss, held_out / relative_scales, problem.weights), min_scale)
    weighted = replace(problem, weights=problem.weights * power, family=family)
    for _ in range(MAX_ITERATIONS):
        raise_if_cancelled()
        trials = 1 / (scale * relative_scales)
        residuals = trials * (problem.y - eta)
        kernel = family.compute_row_information(problem.y, eta, trials, {})
        information = mix_curvatures(replace(weighted, trials=trials), kernel, weighted.total_weight)
        quadratic = Quadratic(
            gram=compute_weighted_gram(weighted, information).pull_back(prior),
            score=prior.pull_back(compute_weighted_sum(weighted, trials * loss.compute_score(residuals))),
            expansion_point=innovations,
            total_weight=problem.total_weight,
        )
        fit = fit_penalized(quadratic, prior, prior_sd, None)
        prior_sd, step = fit.prior_sd, fit.innovations - innovations
        change = compute_predictor(problem.rows, prior.coefficients(fit.innovations)) - eta
        baseline = loss.compute_smoothed(residuals)
        for fraction in 0.5 ** np.arange(MAX_STEP_HALVINGS):
            increase = np.sum(
                weighted.weights * (loss.compute_smoothed(residuals - fraction * trials * change) - baseline)
            )
            if increase + fit.conditional.compute_penalty(fraction * step) <= fit.conditional.compute_penalty(0 * step):
                break
        innovations, eta = innovations + fraction * step, eta + fraction * change
        variance = power * _compute_predictor_variance(problem, fit, trials, loss, power)
        scores = trials * loss.compute_score(trials * (problem.y - eta))
        held_out = problem.y - eta + scores * np.minimum(variance, MAX_HELD_OUT_SHIFT / trials**2)
        previous_scale = scale
        scale = max(estimate_scale(loss, held_out / relative_scales, problem.weights), min_scale)
        if median_fit is not None:
            tail_leverage = fit.edf / (problem.total_weight * loss.information)
            scale = initial_scale + (scale - initial_scale) / (1 + (tail_leverage / HALF_WEIGHT_LEVERAGE) ** 2)
        is_still = step @ quadratic.gram.matvec(step) < STEP_TOLERANCE**2 * fit.edf
        if is_still and abs(np.log(scale / previous_scale)) < LOG_SCALE_TOLERANCE:
            break
    return QuantileFit(scale=scale, residuals=held_out, mean_fit=replace(fit, innovations=innovations))


def _compute_spread_ratio(problem: Problem) -> float:
    """Return the outcome's spread over its sd, at most 1. Gross outliers inflate the sd, which scales the prior."""
    deviations = np.abs(problem.y - np.median(problem.y))
    spread = MAX_SPREAD * float(np.median(deviations))
    return min(1.0, spread / problem.prior.outcome_scale) or 1.0


def _get_initial_innovations(problem: Problem) -> np.ndarray:
    """The prior mean is at the mean outcome. If gross outliers move that far from the rows, scale it to the median."""
    prior = problem.prior
    if _compute_spread_ratio(problem) == 1:
        return prior.loc
    mean = np.mean(problem.rows.matvec(prior.coefficients(prior.loc)))
    return prior.loc * np.median(problem.y - problem.rows.offset) / mean if mean else prior.loc


def _compute_predictor_variance(
    problem: Problem, fit: PenalizedFit, trials: np.ndarray, loss: PinballLoss, power: float
) -> np.ndarray:
    """In a large problem, every row gets the average leverage."""
    factor = fit.conditional.factor
    if len(trials) * len(factor.inverse_dense) > MAX_LEVERAGE_VALUES / 10:
        return fit.edf / (power * problem.total_weight * loss.information * trials**2)
    root = problem.rows.matvec(np.ascontiguousarray(problem.prior.coefficients(factor.compute_compressed_root()).T))
    return np.vecdot(root, root)


def estimate_scale(loss: PinballLoss, residuals: np.ndarray, weights: Array) -> float:
    """Return the least-squares slope of the residuals' quantiles on their log odds, in a window about tau."""
    if np.ndim(weights):
        order = np.argsort(residuals)
        ordered, weights = residuals[order], weights[order]
    else:
        ordered, weights = np.sort(residuals), np.full(len(residuals), weights)
    total_weight = weights.sum()
    probabilities = (np.cumsum(weights) + (1 - weights) / 2) / (total_weight + 1)
    half_width = loss.compute_window(total_weight)
    lowest, highest = logit(probabilities[[0, -1]])
    center = np.clip(logit(loss.tau), lowest, highest)
    log_odds = np.linspace(max(center - half_width, lowest), min(center + half_width, highest), WINDOW_POINTS)
    quantiles = np.interp(expit(log_odds), probabilities, ordered)
    log_odds -= log_odds.mean()
    return float(log_odds @ (quantiles - quantiles.mean()) / (log_odds @ log_odds))


def dither_ties(y: np.ndarray) -> np.ndarray:
    """Spread each tied value over the gap to its neighbors, so that its density is finite (Machado and Silva 2005).

    A value that holds a large share of the rows is spread over at least that share of the outcome's typical deviation.
    """
    values, index, counts = np.unique(y, return_inverse=True, return_counts=True)
    if len(values) == len(y):
        return y
    deviations = np.abs(y - np.median(y))
    gaps = np.diff(values)
    widths = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    widths = np.maximum(widths, counts / len(y) * np.median(deviations[deviations > 0])) * (counts > 1)
    return y + widths[index] * np.random.default_rng(DITHER_STREAM_ID).uniform(-0.5, 0.5, len(y))
