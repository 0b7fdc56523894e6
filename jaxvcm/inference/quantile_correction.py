"""From a fit of the smoothed pinball loss to the quantile itself, and the derivatives of its sandwich covariance.

The solvers and samplers use a wide bandwidth, under which the loss is almost quadratic but its minimum is biased.
The correction moves the coefficients to the minimum under a narrow bandwidth, at the same prior.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from jaxvcm.core.pinball import FITTING_BANDWIDTH, PinballLoss
from jaxvcm.core.priors import PriorMoments
from jaxvcm.core.problem import Problem
from jaxvcm.inference.laplace.derivatives import (
    Derivatives,
    build_predictor_derivatives,
    compute_weighted_gram,
    compute_weighted_sum,
)
from jaxvcm.inference.laplace.quadratic import ConditionalGaussian, Quadratic, condition
from jaxvcm.inference.laplace.quantile_weights import estimate_predictor_variance, get_loss, mix_curvatures
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.runtime.threads import raise_if_cancelled

BANDWIDTH_FACTOR = 0.35  # the bias is then at most 0.2 standard errors of an intercept
EXACT_BANDWIDTH = 4e-4
ATOM_BANDWIDTH = 0.03  # in standard errors of an intercept
BANDWIDTH_STEP = 5.0
MIN_ATOM_DENSITY_RATIO = 2.0
MIN_KERNEL_ROWS = 3.0  # per coefficient; with fewer, the bandwidth is lowered in steps
GRADIENT_TOLERANCE = 0.02  # in standard errors
EXACT_GRADIENT_TOLERANCE = 0.002  # the exact loss can be almost flat between two rows
MAX_ITERATIONS = 100
KERNEL_BANDWIDTH_FACTOR = 0.4


def compute_quantile_derivatives(problem: Problem, eta: np.ndarray, row_count: float) -> Derivatives:
    """Return the rows' scores under a narrow bandwidth, and their expected curvature."""
    loss = get_loss(problem)
    residuals = problem.trials * (problem.y - eta)
    variance = estimate_predictor_variance(problem, row_count)
    kernel = loss.compute_curvature(residuals, min(FITTING_BANDWIDTH, KERNEL_BANDWIDTH_FACTOR * variance**0.2))
    information = mix_curvatures(problem, problem.trials**2 * kernel, row_count)
    log_likelihood = -np.sum(problem.weights * loss.compute_exact(residuals))
    score = problem.trials * loss.compute_score(residuals, select_bandwidth(loss, row_count))
    return build_predictor_derivatives(log_likelihood, score, information)


def select_bandwidth(loss: PinballLoss, row_count: float) -> float:
    return min(FITTING_BANDWIDTH, BANDWIDTH_FACTOR * (row_count * loss.information) ** -0.25)


def compute_quantile_shift(
    problem: Problem, coefficients: np.ndarray, moments: PriorMoments, row_count: float, is_exact: bool
) -> np.ndarray:
    """Return the change of the innovations that removes the smoothing bias of the fitted `coefficients`.

    With `is_exact`, or if ties put a mass of rows on the quantile, the bandwidth falls until it has no visible effect.
    """
    loss = get_loss(problem)
    eta = compute_predictor(problem.rows, coefficients)
    residuals = problem.trials * (problem.y - eta)
    conditional = _condition_on_zero(problem, compute_quantile_derivatives(problem, eta, row_count), moments)
    # At the fit, the prior's gradient balances that of the smoothed loss.
    prior_gradient = _pull_back_scores(problem, loss.compute_score(residuals))

    def move_residuals(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift = conditional.mask(conditional.factor.solve_upper(position))
        change = compute_predictor(replace(problem.rows, offset=0.0), problem.prior.coefficients(shift))
        return shift, residuals - problem.trials * change

    def compute_objective(position: np.ndarray, bandwidth: float) -> tuple[float, np.ndarray]:
        raise_if_cancelled()
        shift, moved = move_residuals(position)
        penalty_gradient = conditional.prior_precision.multiply(shift)
        value = np.sum(problem.weights * (loss.compute_smoothed(moved, bandwidth) - baseline))
        gradient = prior_gradient + penalty_gradient - _pull_back_scores(problem, loss.compute_score(moved, bandwidth))
        return value + shift @ (prior_gradient + penalty_gradient / 2), conditional.whiten(gradient)

    baseline = loss.compute_exact(residuals)
    final_bandwidth = EXACT_BANDWIDTH if is_exact else select_bandwidth(loss, row_count)
    atom_bandwidth = ATOM_BANDWIDTH * (row_count * loss.information) ** -0.5
    bandwidth = min(
        MIN_KERNEL_ROWS * estimate_predictor_variance(problem, row_count), FITTING_BANDWIDTH / BANDWIDTH_STEP
    )
    bandwidth = max(bandwidth, final_bandwidth)
    position = np.zeros(len(prior_gradient))
    options = {
        "gtol": EXACT_GRADIENT_TOLERANCE if is_exact else GRADIENT_TOLERANCE,
        "ftol": 0.0,
        "maxiter": MAX_ITERATIONS,
    }
    while True:
        position = minimize(compute_objective, position, (bandwidth,), "L-BFGS-B", jac=True, options=options).x
        shift, moved = move_residuals(position)
        if bandwidth <= final_bandwidth and (bandwidth <= atom_bandwidth or not _has_atom(loss, moved, bandwidth)):
            return shift
        bandwidth /= BANDWIDTH_STEP


def _pull_back_scores(problem: Problem, scores: np.ndarray) -> np.ndarray:
    return problem.prior.pull_back(compute_weighted_sum(problem, problem.trials * scores))


def _has_atom(loss: PinballLoss, residuals: np.ndarray, bandwidth: float) -> bool:
    """Return whether the density of the residuals at zero grows as the bandwidth falls."""
    narrow, wide = (loss.compute_curvature(residuals, bandwidth * factor).sum() for factor in (1, BANDWIDTH_STEP))
    return bool(narrow > MIN_ATOM_DENSITY_RATIO * wide)


def _condition_on_zero(problem: Problem, derivatives: Derivatives, moments: PriorMoments) -> ConditionalGaussian:
    """Return the Gaussian posterior of a shift. An innovation with a non-Gaussian prior is held fixed."""
    zeros = np.zeros(len(moments.sd))
    gram = compute_weighted_gram(problem, derivatives.working_weights).pull_back(problem.prior)
    is_fixed = moments.effective_sd == 0
    return condition(
        Quadratic(gram, zeros, zeros, 0.0), PriorMoments(zeros, moments.sd, is_fixed, moments.correlations)
    )
