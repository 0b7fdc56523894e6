"""The ways to improve the coefficients within the solver's loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxvcm.core.problem import Problem
from jaxvcm.inference.hyperparameters import build_transform
from jaxvcm.inference.laplace.derivatives import Derivatives
from jaxvcm.inference.laplace.state import LaplaceState, ParameterState, differentiate_at

MAX_STEP_HALVINGS = 30
OBJECTIVE_RELATIVE_TOLERANCE = 1e-12


class Step:
    """`losses` is the penalized negative log-likelihood after each inner step, up to a constant, if it is recorded."""

    is_partial = False  # one call does not reach the mode at the current scales

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.is_stalled = False

    def __call__(self, problem: Problem, state: LaplaceState) -> ParameterState:
        raise NotImplementedError

    def record_losses(self, losses: list[float]) -> None:
        """Append one call's losses, whose first repeats the previous call's last."""
        self.losses.extend(losses[1:] if self.losses else losses)


class StepFactory(NamedTuple):
    """It replaces an optax optimizer. `build_step` takes the problem and the tolerance on the Newton decrement."""

    build_step: Callable[[Problem, float], Step]


class ExactStep(Step):
    """The full Newton step, which solves a quadratic log-likelihood."""

    def __call__(self, problem: Problem, state: LaplaceState) -> ParameterState:
        start = state.parameters.innovations
        self.record_losses(
            [
                state.compute_penalty(start + shift) + state.quadratic.compute_scaled_rss(shift) / 2
                for shift in (state.conditional.fixed_shift, state.conditional.shift)
            ]
        )
        return replace(state.parameters, innovations=state.newton_iterate)


class DampedNewtonStep(Step):
    """The Newton step in the coefficients and the family's parameters, halved until the log posterior rises."""

    is_partial = True

    def __call__(self, problem: Problem, state: LaplaceState) -> ParameterState:
        conditional = state.conditional
        start = replace(state.parameters, innovations=state.parameters.innovations + conditional.fixed_shift)
        transform = build_transform(problem.prior.parameters, state.hyperparameters)
        parameter_step = state.parameter_step / max(1.0, np.abs(state.parameter_step).max(initial=0))

        def compute_log_posterior(point: ParameterState, derivatives: Derivatives | None = None) -> float:
            derivatives = derivatives or differentiate_at(problem, point.innovations, point.hyperparameters)
            return derivatives.log_likelihood + derivatives.log_prior - state.compute_penalty(point.innovations)

        initial_value = compute_log_posterior(start, None if np.any(conditional.fixed_shift) else state.derivatives)
        for fraction in 0.5 ** np.arange(MAX_STEP_HALVINGS):
            trial = replace(
                start,
                innovations=start.innovations + fraction * conditional.free_shift,
                hyperparameters=state.hyperparameters | transform.constrain_on_host(fraction * parameter_step),
            )
            if compute_log_posterior(trial) >= initial_value - OBJECTIVE_RELATIVE_TOLERANCE * abs(initial_value):
                return trial
        return start
