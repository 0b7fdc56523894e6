"""Point estimates: penalized maximum likelihood with REML scales, the posterior mode, and Firth's estimator."""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from jaxvcm.core.problem import Problem
from jaxvcm.inference.flat_priors import build_flat_prior, drop_constraints
from jaxvcm.inference.laplace.initialization import MAX_ROWS_WITHOUT_SUBSAMPLE, fit_subsample, get_initial_state
from jaxvcm.inference.laplace.solver import Solution, SolverOptions, find_mode
from jaxvcm.inference.laplace.state import LaplaceState, ParameterState
from jaxvcm.inference.laplace.steps import DampedNewtonStep, ExactStep, Step, StepFactory
from jaxvcm.inference.separation import add_firth_pseudodata, find_separation_direction
from jaxvcm.inference.status import Status
from jaxvcm.linalg.gram import Gram
from jaxvcm.options import OptimizationMethod
from jaxvcm.runtime.backend import select_float64_backend

if TYPE_CHECKING:
    import optax

MAX_ITERATIONS = 200
# On the Newton decrement. The final Newton step, which is free, squares the remaining error.
TOLERANCE = 1e-8
LARGE_PROBLEM_TOLERANCE = 3e-5
# In standard errors, with learned scales, which are found less exactly and move the coefficients.
REML_TOLERANCE_SD = 1e-2
MAP_TOLERANCE_SD = 1e-4
LARGE_PROBLEM_TOLERANCE_SD = 0.1
MIN_SCALED_RSS = 1e-14


@dataclass(frozen=True, eq=False)
class PointEstimate:
    """`problem` has the prior that was used. `losses` are those of `Step`."""

    problem: Problem
    solution: Solution
    losses: np.ndarray

    def compute_log_likelihood(self) -> float:
        """For the Gaussian family this is at the maximum-likelihood sigma, as is usual, not at the REML one."""
        state = self.solution.state
        quadratic = state.quadratic
        if quadratic.sigma is None:
            return float(state.derivatives.log_likelihood)
        shift = self.solution.innovations - quadratic.expansion_point
        rss = max(quadratic.compute_scaled_rss(shift), MIN_SCALED_RSS) * quadratic.sigma**2
        total_weight = self.problem.total_weight
        return float(-total_weight / 2 * (np.log(2 * np.pi * rss / total_weight) + 1))


def compute_point_estimate(
    problem: Problem,
    gram: Gram,
    unpenalized_mask: np.ndarray,
    method: OptimizationMethod,
    optimizer: optax.GradientTransformation | None = None,
    start: ParameterState | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> PointEstimate:
    """From a `start` near the optimum it takes Newton steps, which compile nothing for a new number of rows."""
    tolerance = _get_tolerance(problem, method)
    needs_damping = start is not None and not problem.family.is_quadratic
    step = DampedNewtonStep() if needs_damping else _build_step(problem, optimizer, tolerance)
    fitted_problem = problem if method == "map" else replace(problem, prior=drop_constraints(problem.prior))
    subsample_state = None if start else fit_subsample(fitted_problem)
    parameters = get_initial_state(fitted_problem, gram) if subsample_state is None else subsample_state.parameters
    if method != "map":
        initial_values = get_initial_state(fitted_problem, gram).hyperparameters
        flat_prior = build_flat_prior(fitted_problem, unpenalized_mask, initial_values)
        fitted_problem = replace(fitted_problem, prior=flat_prior)
    if subsample_state is not None and method != "firth":
        parameters = step(fitted_problem, _replace_prior_sd(subsample_state, fitted_problem))
    may_separate = method == "mle" and problem.family.is_discrete
    options = SolverOptions(
        tolerance=tolerance,
        max_iterations=max_iterations,
        use_sigma_prior=method == "map",
        adjust_problem=add_firth_pseudodata if method == "firth" else None,
        find_divergent_direction=partial(find_separation_direction, fitted_problem, gram) if may_separate else None,
    )
    solution = find_mode(fitted_problem, gram, start or parameters, step, options)
    if may_separate and optimizer is not None and solution.status in (Status.STALLED, Status.MAX_ITERATIONS):
        default_estimate = compute_point_estimate(problem, gram, unpenalized_mask, method)
        if default_estimate.solution.status is Status.SEPARATED:
            return default_estimate
    return PointEstimate(fitted_problem, solution, np.array(step.losses))


def _build_step(problem: Problem, optimizer: optax.GradientTransformation | None, tolerance: float) -> Step:
    if isinstance(optimizer, StepFactory):
        return optimizer.build_step(problem, tolerance / 2)
    if optimizer is None and problem.family.is_quadratic:
        return ExactStep()
    from jaxvcm.inference.laplace.optax_step import OptaxStep  # imports optax

    return OptaxStep(optimizer, tolerance / 2, select_float64_backend())


def _get_tolerance(problem: Problem, method: OptimizationMethod) -> float:
    is_large = len(problem.y) > MAX_ROWS_WITHOUT_SUBSAMPLE
    if not problem.prior.get_hyperpriors():
        return LARGE_PROBLEM_TOLERANCE if is_large else TOLERANCE
    tolerance_sd = MAP_TOLERANCE_SD if method == "map" else REML_TOLERANCE_SD
    return (LARGE_PROBLEM_TOLERANCE_SD if is_large else tolerance_sd) / problem.total_weight**0.5


def _replace_prior_sd(state: LaplaceState, problem: Problem) -> LaplaceState:
    """Return `state` with its own whitening, but the penalty of `problem`."""
    if state.moments.is_fixed is not None:
        return state
    sd = np.maximum(problem.prior.compute_moments(state.hyperparameters).sd, state.conditional.sd)
    return replace(state, conditional=replace(state.conditional, sd=sd))
