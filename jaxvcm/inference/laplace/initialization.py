"""Initial values for the solver, and the posterior mode that the samplers are centered on."""

from dataclasses import replace

import jax
import numpy as np

from jaxvcm.core.arrays import Values
from jaxvcm.core.design_matrix import is_dense_basis
from jaxvcm.core.problem import Problem
from jaxvcm.inference.hyperparameters import clip_to_support, get_bounds
from jaxvcm.inference.laplace.derivatives import compute_weighted_gram, compute_weighted_sum
from jaxvcm.inference.laplace.quadratic import Quadratic, condition
from jaxvcm.inference.laplace.solver import SolverOptions, find_mode
from jaxvcm.inference.laplace.state import LaplaceState, ParameterState, differentiate_at
from jaxvcm.inference.laplace.steps import DampedNewtonStep, ExactStep
from jaxvcm.linalg.gram import Gram
from jaxvcm.linalg.products import compute_predictor

MAX_NEWTON_ITERATIONS = 40
SUBSAMPLE_ROWS = 2**15
MAX_ROWS_WITHOUT_SUBSAMPLE = 3 * SUBSAMPLE_ROWS
SUBSAMPLE_TOLERANCE_SD = 3.0
DEFAULT_TOLERANCE_SD = 0.05
INITIALIZATION_TOLERANCE_SD = 0.3
INITIAL_INNOVATION_SD = 0.3  # of the innovations whose scale is learned
MIN_VARIANCE = 1e-30
INITIALIZATION_ROWS = 2**12
MAX_INITIAL_HALVINGS = 60
MIN_FAR_DISTANCE = 2.0  # in scales of a quantile's loss
MAX_DISTANCE_RATIO = 0.9


def find_posterior_mode(
    problem: Problem, gram: Gram | None, *, use_sigma_prior: bool = False, tolerance_sd: float = DEFAULT_TOLERANCE_SD
) -> LaplaceState:
    """Return the state at the mode, to within `tolerance_sd` posterior sds. A sampler needs no exact mode."""
    subsample_state = fit_subsample(problem)
    parameters = get_initial_state(problem, gram) if subsample_state is None else subsample_state.parameters
    options = SolverOptions(
        tolerance=tolerance_sd / problem.total_weight**0.5,
        max_iterations=MAX_NEWTON_ITERATIONS,
        use_sigma_prior=use_sigma_prior,
        may_recenter=True,
    )
    step = ExactStep() if problem.family.is_quadratic else DampedNewtonStep()
    return find_mode(problem, gram, parameters, step, options).state


def fit_subsample(problem: Problem) -> LaplaceState | None:
    """Return the mode on a subsample of a large problem, which saves most passes over all rows."""
    if problem.family.is_quadratic or len(problem.y) <= MAX_ROWS_WITHOUT_SUBSAMPLE:
        return None
    return find_posterior_mode(draw_subsample(problem), None, tolerance_sd=SUBSAMPLE_TOLERANCE_SD)


def draw_subsample(problem: Problem) -> Problem:
    """Return `SUBSAMPLE_ROWS` rows, weighted to stand for all. Half are spread evenly over the bins and any classes.

    A uniform sample would miss a sparse bin, whose coefficients would then need many steps on all rows.
    """
    row_count = len(problem.y)
    strata = [basis.index[:, 0] for basis in problem.rows.bases if not is_dense_basis(basis)]
    strata += [problem.y.astype(int)] if problem.family.has_classes else []
    probabilities = np.full(row_count, 1 / row_count)
    for stratum_index in strata:
        counts = np.bincount(stratum_index)
        probabilities += (1 / (np.maximum(counts, 1) * np.count_nonzero(counts) * len(strata)))[stratum_index]
    cumulative = np.cumsum(probabilities)
    levels = (np.arange(SUBSAMPLE_ROWS) + np.random.default_rng(0).random(SUBSAMPLE_ROWS)) / SUBSAMPLE_ROWS
    row_index = np.searchsorted(cumulative[:-1], levels * cumulative[-1])
    subsample = problem.take(row_index)
    return replace(subsample, weights=subsample.weights * cumulative[-1] / (SUBSAMPLE_ROWS * probabilities[row_index]))


def get_initial_state(problem: Problem, gram: Gram | None) -> ParameterState:
    prior = problem.prior
    if prior.has_non_gaussian_priors:
        return _fit_default_prior(problem, gram)
    values: Values = {}
    for name, spec in problem.family.parameter_specs.items():
        value = spec.get_initial_value(prior.outcome_scale)
        values[name] = clip_to_support(prior.parameters[name], value, abs(value) or 1.0)
    for block in prior.blocks:
        scale = INITIAL_INNOVATION_SD / block.scale[block.learned][0] if block.learned.any() else prior.outcome_scale
        hyperpriors = block.get_hyperpriors()
        for name, value in block.scale_model.get_initial_values(block.name, scale).items():
            values[name] = clip_to_support(hyperpriors[name], value, value)
    for name, site in prior.get_correlation_priors().items():
        values[name] = clip_to_support(site, 0.0, 1.0)
    return ParameterState(_get_initial_innovations(problem, values), values)


def _get_initial_innovations(problem: Problem, hyperparameters: Values) -> np.ndarray:
    """Return the prior mean, halved for as long as that raises a custom family's likelihood.

    Under the identity link the prior mean of eta is the mean outcome. That is far too large for a distribution that
    applies its own inverse link, such as exp(eta).
    """
    innovations = problem.prior.loc
    if problem.family.loss is not None:
        return _approach_median(problem, hyperparameters)
    if problem.family.is_builtin or not problem.family.link.is_identity:
        return innovations
    subsample = problem.take(slice(None, None, max(1, len(problem.y) // INITIALIZATION_ROWS)))
    best_log_likelihood = -np.inf
    for fraction in 0.5 ** np.arange(MAX_INITIAL_HALVINGS):
        candidate = fraction * problem.prior.loc
        log_likelihood = differentiate_at(subsample, candidate, hyperparameters).log_likelihood
        if log_likelihood > best_log_likelihood:
            innovations, best_log_likelihood = candidate, log_likelihood
        elif np.isfinite(best_log_likelihood):
            break
    return innovations


def _approach_median(problem: Problem, hyperparameters: Values) -> np.ndarray:
    """Take reweighted least-squares steps on the absolute residuals. Far from the rows, a loss has no curvature."""
    innovations = problem.prior.loc
    stride = max(1, len(problem.y) // INITIALIZATION_ROWS)
    problem = problem.take(slice(None, None, stride))
    problem = replace(problem, weights=problem.weights * stride)
    prior = problem.prior
    moments = jax.device_get(prior.compute_moments(hyperparameters))
    previous_distance = np.inf
    for _ in range(MAX_NEWTON_ITERATIONS):
        residuals = problem.y - compute_predictor(problem.rows, prior.coefficients(innovations))
        distances = np.maximum(np.abs(problem.trials * residuals), 1)
        if not MIN_FAR_DISTANCE < (distance := np.median(distances)) < MAX_DISTANCE_RATIO * previous_distance:
            break
        previous_distance = distance
        weights = problem.trials**2 / distances
        gram = compute_weighted_gram(problem, weights).pull_back(prior)
        score = prior.pull_back(compute_weighted_sum(problem, weights * residuals))
        innovations = innovations + condition(Quadratic(gram, score, innovations, problem.total_weight), moments).shift
    return innovations


def _fit_default_prior(problem: Problem, gram: Gram | None) -> ParameterState:
    """Start each coefficient that has a non-Gaussian prior at its estimate under the default prior."""
    default_problem = replace(problem, prior=problem.prior.drop_non_gaussian_priors())
    state = find_posterior_mode(default_problem, gram, tolerance_sd=INITIALIZATION_TOLERANCE_SD)
    variances = np.maximum((1 - state.conditional.compute_edf()) * state.conditional.sd**2, MIN_VARIANCE)
    values = dict(state.hyperparameters)
    posterior_sd = {}
    for block, span in problem.prior.get_innovation_blocks():
        for name, prior in (block.non_gaussian or {}).items():
            estimate = state.newton_iterate[span].take(prior.index, mode="clip") * prior.unit
            sd = np.sqrt(variances[span].take(prior.index, mode="clip")) * prior.unit
            values[name] = clip_to_support(prior.distribution, estimate, sd)
            lower, upper = get_bounds(prior.distribution)
            bound_distance = np.minimum(values[name] - lower, upper - values[name])
            posterior_sd[name] = np.where(np.isfinite(bound_distance), np.minimum(sd / bound_distance, 1), sd)
    return ParameterState(state.newton_iterate, values, posterior_sd)
