"""Separation in a discrete outcome: its detection, and Firth's (1993) bias reduction, which stays finite under it."""

from dataclasses import replace

import numpy as np

from jaxvcm.core.problem import Problem
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.linalg.cholesky import factorize
from jaxvcm.linalg.gram import Gram

MIN_SEPARATED_VARIANCE_RATIO = 1e6  # to the variance that the same rows would give with unit working weights
MIN_SAFE_WORKING_WEIGHT = 10 / MIN_SEPARATED_VARIANCE_RATIO
POWER_ITERATIONS = 3
MAX_SEPARATED_NEWTON_DECREMENT = 1.0


def find_separation_direction(problem: Problem, gram: Gram, state: LaplaceState) -> np.ndarray | None:
    """Return a direction of the coefficients that the design identifies but in which the information vanishes."""
    if not problem.family.has_classes and state.derivatives.working_weights.min() > MIN_SAFE_WORKING_WEIGHT:
        return None
    # The information also vanishes far from a finite optimum, but only under separation does the score vanish with it.
    if state.newton_decrement > MAX_SEPARATED_NEWTON_DECREMENT:
        return None
    design_gram = gram.pull_back(problem.prior)
    prior_precision = state.conditional.sd**-2.0
    design_factor = factorize(design_gram, prior_precision)

    def multiply_by_design_precision(vector: np.ndarray) -> np.ndarray:
        return design_gram.matvec(vector) + prior_precision * vector

    vector = np.random.default_rng(0).standard_normal(len(prior_precision))
    for _ in range(POWER_ITERATIONS):  # for the largest generalized eigenvalue of the two covariances
        unwhitened = design_factor.solve_upper(vector / np.linalg.norm(vector))
        direction = state.conditional.solve(multiply_by_design_precision(unwhitened))
        vector = design_factor.whiten(multiply_by_design_precision(direction))
    mean_outcome = abs(np.average(problem.y, weights=np.broadcast_to(problem.weights, problem.y.shape)))
    variance_ratio = np.linalg.norm(vector) * min(1.0, mean_outcome or 1.0)  # rare events have small weights anyway
    return problem.prior.coefficients(direction) if variance_ratio > MIN_SEPARATED_VARIANCE_RATIO else None


def add_firth_pseudodata(problem: Problem, state: LaplaceState) -> Problem:
    """Add h / 2 events and h trials to a row of leverage h, which has the gradient of the Jeffreys penalty."""
    covariance = problem.prior.transform_covariance(state.conditional.solve(np.eye(len(state.moments.loc))))
    leverage = state.derivatives.working_weights * problem.rows.compute_row_variance(covariance)
    return replace(problem, y=problem.y + leverage / 2, trials=problem.trials + leverage)
