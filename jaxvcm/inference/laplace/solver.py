"""The one mode finder: PIRLS iterations until the Newton decrement is below a tolerance.

The innovations end at their conditional mode, and the scales at the mode of their approximate marginal posterior.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxvcm.core.problem import Problem
from jaxvcm.inference.laplace.quadratic import condition
from jaxvcm.inference.laplace.state import LaplaceState, ParameterState, update_laplace_state
from jaxvcm.inference.laplace.steps import Step
from jaxvcm.inference.status import Status
from jaxvcm.linalg.gram import Gram
from jaxvcm.linalg.products import compute_predictor

MIN_RECENTERED_RSS_FRACTION = 1e-5  # below it, recentering a quadratic cancels too many digits
RESIDUAL_ROUNDING_ERROR = 1e-14
NONSMOOTH_LOSS_TOLERANCE = 1e-4
STALLED_LOSS_TOLERANCE = 0.05
SMALL_CHANGE_COUNT = 3  # consecutive ones, since one step can make no progress at a kink
MAX_LOSS_REVERSALS = 4
MAX_QUANTILE_SCALE_UPDATES = 30  # kernel weights depend on the fit, so the learned scales can enter a limit cycle
# After a longer step the expansion can be far from any mode, and scales that are fitted to it can diverge.
MAX_SCALE_UPDATE_DECREMENT = 0.05
MAX_FINAL_PREDICTOR_STEP = 0.5  # under separation each step is about 1


@dataclass(frozen=True, kw_only=True)
class SolverOptions:
    """`tolerance` bounds the Newton decrement.

    `adjust_problem` replaces the problem that each step solves, as Firth's method does. `find_divergent_direction`
    returns a direction of the coefficients in which the likelihood has no maximum, or None. With `may_recenter`,
    an exact quadratic is moved to its mode with no second pass over the rows, which leaves `derivatives` behind.
    """

    tolerance: float
    max_iterations: int
    use_sigma_prior: bool
    may_recenter: bool = False
    adjust_problem: Callable[[Problem, LaplaceState], Problem] | None = None
    find_divergent_direction: Callable[[LaplaceState], np.ndarray | None] | None = None


@dataclass(frozen=True, eq=False)
class Solution:
    """`innovations` is the estimate: the last Newton iterate where that is an improvement, else the last point."""

    state: LaplaceState
    innovations: np.ndarray
    status: Status
    divergent_direction: np.ndarray | None = None


class _LossMonitor:
    """The convergence test for a likelihood with kinks, at which the gradient does not vanish.

    Rows at a kink change the sign of their score at each iteration, so the learned scales fluctuate about their
    optimum. They are fixed once the loss has changed direction `MAX_LOSS_REVERSALS` times.
    """

    def __init__(self) -> None:
        self._losses: list[float] = []

    @property
    def are_scales_fixed(self) -> bool:
        changes = np.diff(np.array(self._losses))
        return int(np.count_nonzero(changes[1:] * changes[:-1] < 0)) >= MAX_LOSS_REVERSALS

    def update(self, state: LaplaceState, is_stalled: bool) -> bool:
        """Record the loss at `state`, and return whether it has converged. A line search can stall at a kink."""
        derivatives = state.derivatives
        penalty = state.compute_penalty(state.parameters.innovations)
        self._losses.append(penalty - derivatives.log_likelihood - derivatives.log_prior)
        changes = np.abs(np.diff(self._losses))[-SMALL_CHANGE_COUNT:]
        tolerance = STALLED_LOSS_TOLERANCE if is_stalled else NONSMOOTH_LOSS_TOLERANCE
        return len(changes) == SMALL_CHANGE_COUNT and bool(changes.max() < tolerance)


class _ScaleSchedule:
    """Decides in which iterations the learned scales are fitted again. In the others they keep their values."""

    def __init__(self, problem: Problem, step: Step, monitor: _LossMonitor | None):
        self._monitor = monitor
        self._max_updates = np.inf if problem.family.loss is None else MAX_QUANTILE_SCALE_UPDATES
        is_likelihood = monitor is None and problem.family.loss is None
        self._may_defer = is_likelihood and step.is_partial and bool(problem.prior.get_hyperpriors())
        self.is_deferred = False  # until the coefficients are near their mode

    def is_due(self, iteration: int) -> bool:
        is_settled = iteration >= self._max_updates or (self._monitor is not None and self._monitor.are_scales_fixed)
        return not (is_settled or self.is_deferred)

    def record_step(self, decrement: float, tolerance: float) -> None:
        self.is_deferred = self._may_defer and decrement > max(tolerance, MAX_SCALE_UPDATE_DECREMENT)


def find_mode(
    problem: Problem, gram: Gram | None, parameters: ParameterState, step: Step, options: SolverOptions
) -> Solution:
    monitor = None if problem.family.is_smooth else _LossMonitor()
    schedule = _ScaleSchedule(problem, step, monitor)
    restart_values = {name: parameters.hyperparameters[name] for name in sorted(problem.prior.parameters)}
    for iteration in range(options.max_iterations):
        scale_tolerance = options.tolerance if schedule.is_due(iteration) else np.inf
        state = update_laplace_state(problem, gram, parameters, scale_tolerance, options.use_sigma_prior)
        innovations = state.parameters.innovations
        if options.may_recenter and (recentered := _recenter_exact_state(problem, state)):
            return Solution(recentered, recentered.newton_iterate, Status.CONVERGED)
        if options.find_divergent_direction and (direction := options.find_divergent_direction(state)) is not None:
            return Solution(state, innovations, Status.SEPARATED, direction)
        adjusted_problem = problem
        adjusted_state = state
        if options.adjust_problem:
            adjusted_problem = options.adjust_problem(problem, state)
            adjusted_state = update_laplace_state(adjusted_problem, None, state.parameters, options.tolerance, False)
        tolerance = max(options.tolerance, _compute_rounding_floor(problem, state))
        if adjusted_state.newton_decrement < tolerance and not schedule.is_deferred:
            if options.find_divergent_direction and _has_diverging_rows(problem, state):
                parameters = replace(state.parameters, innovations=state.newton_iterate)
                continue
            if restart_values and not monitor and is_stranded(state.derivatives.parameter_information):
                parameters = replace(state.parameters, hyperparameters=state.hyperparameters | restart_values)
                restart_values = {}
                continue
            return Solution(state, innovations if options.adjust_problem else state.newton_iterate, Status.CONVERGED)
        if monitor and monitor.update(state, step.is_stalled):
            return Solution(state, innovations, Status.CONVERGED)
        if step.is_stalled:
            return Solution(state, innovations, Status.STALLED)
        schedule.record_step(state.newton_decrement, tolerance)
        parameters = step(adjusted_problem, adjusted_state)
    return Solution(state, innovations, Status.MAX_ITERATIONS)


def is_stranded(parameter_information: np.ndarray) -> np.ndarray:
    """Return whether the likelihood is convex in a family's parameter, so that a vanishing gradient is no maximum.

    An early step can send a parameter such as alpha toward 0, where the gradient in its logarithm vanishes.
    """
    return np.any(np.diagonal(parameter_information, axis1=-2, axis2=-1) < 0, axis=-1)


def _has_diverging_rows(problem: Problem, state: LaplaceState) -> bool:
    """Return whether the Newton step is still large in some rows. A few separated rows barely affect the decrement."""
    change = compute_predictor(replace(problem.rows, offset=0.0), problem.prior.coefficients(state.conditional.shift))
    return bool(np.abs(change).max() > MAX_FINAL_PREDICTOR_STEP)


def _recenter_exact_state(problem: Problem, state: LaplaceState) -> LaplaceState | None:
    if not problem.family.is_quadratic or problem.prior.get_hyperpriors():
        return None
    quadratic = state.quadratic.recenter(state.conditional.shift)
    if not quadratic.scaled_rss > MIN_RECENTERED_RSS_FRACTION * state.quadratic.scaled_rss:
        return None
    parameters = replace(state.parameters, innovations=state.newton_iterate)
    return replace(state, parameters=parameters, quadratic=quadratic, conditional=condition(quadratic, state.moments))


def _compute_rounding_floor(problem: Problem, state: LaplaceState) -> float:
    """Return the Newton decrement that the rounding error of the scores alone gives."""
    if problem.family.is_discrete and problem.family.parameter_specs:  # a parameter's score cancels terms of size y
        return RESIDUAL_ROUNDING_ERROR * float(np.mean(np.abs(problem.y)))
    magnitude = problem.prior.outcome_scale * (1 + np.abs(state.parameters.innovations).max())
    if problem.family.loss is not None:
        return RESIDUAL_ROUNDING_ERROR * magnitude * float(np.mean(problem.trials))
    if not problem.family.is_location_family:
        return 0.0
    return RESIDUAL_ROUNDING_ERROR * magnitude / float(state.hyperparameters["sigma"])
