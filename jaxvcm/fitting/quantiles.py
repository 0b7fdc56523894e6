"""The correction of a quantile's optimum or draws for the smoothing of its loss."""

from dataclasses import replace

import numpy as np

from jaxvcm.core.priors import PriorMoments
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.fitting.estimates import Optimum
from jaxvcm.inference.laplace.derivatives import compute_weighted_gram
from jaxvcm.inference.quantile_correction import compute_quantile_derivatives, compute_quantile_shift
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.posterior.containers import PosteriorDraws
from jaxvcm.runtime.precision import use_host_precision

MAX_EXACT_SAMPLED_ROWS = 20_000  # with more, the default bandwidth is as good as exact, and needs fewer passes


def correct_optimum(optimum: Optimum) -> Optimum:
    """Without learned scales, the result minimizes the exact pinball loss."""
    point = optimum.point
    problem, state = point.problem, point.solution.state
    prior = problem.prior
    row_count = optimum.working.design.data.total_weight
    innovations = point.solution.innovations
    is_exact = not prior.get_hyperpriors()
    innovations = innovations + compute_quantile_shift(
        problem, prior.coefficients(innovations), state.moments, row_count, is_exact
    )
    eta = compute_predictor(problem.rows, prior.coefficients(innovations))
    derivatives = compute_quantile_derivatives(problem, eta, row_count)
    solution = replace(point.solution, innovations=innovations, state=replace(state, derivatives=derivatives))
    gram = compute_weighted_gram(problem, derivatives.working_weights).pull_back(prior)
    return Optimum(optimum.working, replace(point, solution=solution), gram)


@use_host_precision()
def correct_draws(working: WorkingDesign, posterior: PosteriorDraws) -> PosteriorDraws:
    problem = working.build_problem()
    prior = problem.prior
    draws = posterior.flat_hyperparameters
    correlations = prior.locate_matrices(lambda blocks: blocks.build_matrix(draws).mean(0))
    moments = PriorMoments(np.zeros(len(prior.loc)), posterior.prior_sd, None, correlations)
    is_exact = not prior.get_hyperpriors() and working.row_count <= MAX_EXACT_SAMPLED_ROWS
    shift = compute_quantile_shift(problem, posterior.mean, moments, working.design.data.total_weight, is_exact)
    return replace(posterior, coefficients=posterior.coefficients + prior.coefficients(shift))
