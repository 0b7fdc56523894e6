"""An optax optimizer as the solver's step: one compiled loop, in coordinates where the Hessian is the identity."""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxvcm.core.arrays import Array, pytree
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.inference.hyperparameters import HyperparameterTransform, build_transform
from jaxvcm.inference.laplace.quadratic import ConditionalGaussian, Quadratic
from jaxvcm.inference.laplace.state import LaplaceState, ParameterState
from jaxvcm.inference.laplace.steps import Step
from jaxvcm.inference.likelihood import Likelihood, build_likelihood
from jaxvcm.runtime.backend import Backend
from jaxvcm.runtime.xla import jit_with_options

MAX_STEPS = 5_000  # in one call
MAX_LBFGS_STEPS = 40  # after so many, a new Hessian helps the default optimizer more than further steps
MAX_LINE_SEARCH_STEPS = 30
DIVERGENCE_TOLERANCE = 1e-3  # the rise in the loss of an average row


@pytree
class Objective:
    """The penalized negative log-likelihood of an average row. `likelihood` is None if `quadratic` is exact."""

    quadratic: Quadratic
    conditional: ConditionalGaussian
    prior: ModelPrior
    transform: HyperparameterTransform
    likelihood: Likelihood | None

    def compute_free_shift(self, position: Array) -> Array:
        return self.conditional.factor.solve_upper(position[len(self.transform) :]) * self.quadratic.total_weight**0.5

    def __call__(self, position: Array) -> Array:
        free_shift = self.compute_free_shift(position)
        shift = self.conditional.fixed_shift + self.conditional.mask(free_shift)
        if self.likelihood is None:
            log_likelihood = -self.quadratic.compute_scaled_rss(shift) / 2
        else:
            parameters, log_prior = self.transform.constrain(position[: len(self.transform)])
            coefficients = self.prior.coefficients(self.quadratic.expansion_point + shift)
            log_likelihood = self.likelihood.log_prob(coefficients, parameters) + log_prior
        return (self.conditional.compute_penalty(free_shift) - log_likelihood) / self.quadratic.total_weight


@cache
def get_default_optimizer() -> optax.GradientTransformation:
    """Return L-BFGS whose first step, of length one, is the Newton step."""
    line_search = optax.scale_by_zoom_linesearch(MAX_LINE_SEARCH_STEPS, initial_guess_strategy="one")
    return optax.lbfgs(scale_init_precond=False, linesearch=line_search)


class _LoopState(NamedTuple):
    step_count: Array
    position: Array
    optimizer_state: optax.OptState
    loss: Array
    gradient: Array
    losses: Array


@partial(jit_with_options, static_argnames="optimizer")
def _minimize(
    objective: Objective, tolerance: Array, max_steps: Array, optimizer: optax.GradientTransformation
) -> tuple[Array, Array, Array]:
    optimizer = optax.with_extra_args_support(optimizer)
    origin = jnp.zeros(len(objective.transform) + len(objective.conditional.sd))
    initial_state = optimizer.init(origin)
    # A line search has already evaluated the point that it moves to.
    has_line_search = all(optax.tree.get(initial_state, name) is not None for name in ("value", "grad"))

    def take_step(state: _LoopState) -> _LoopState:
        line_search_arguments = {"value": state.loss, "grad": state.gradient, "value_fn": objective}
        update, optimizer_state = optimizer.update(
            state.gradient, state.optimizer_state, state.position, **line_search_arguments
        )
        position = optax.apply_updates(state.position, update)
        if has_line_search:
            loss = optax.tree.get(optimizer_state, "value")
            gradient = optax.tree.get(optimizer_state, "grad")
        else:
            loss, gradient = jax.value_and_grad(objective)(position)
        step_count = state.step_count + 1
        return _LoopState(step_count, position, optimizer_state, loss, gradient, state.losses.at[step_count].set(loss))

    def should_continue(state: _LoopState) -> Array:
        return (state.step_count < max_steps) & (jnp.linalg.norm(state.gradient) > tolerance)

    loss, gradient = jax.value_and_grad(objective)(origin)
    state = _LoopState(0, origin, initial_state, loss, gradient, jnp.full(MAX_STEPS + 1, loss))
    state = jax.lax.while_loop(should_continue, take_step, state)
    return state.step_count, state.position, state.losses


class OptaxStep(Step):
    """Runs `optimizer`, or L-BFGS if it is None, until the gradient norm is below `tolerance`."""

    def __init__(self, optimizer: optax.GradientTransformation | None, tolerance: float, backend: Backend):
        super().__init__()
        self._optimizer = optimizer or get_default_optimizer()
        self._max_steps = MAX_LBFGS_STEPS if optimizer is None else MAX_STEPS
        self._tolerance = tolerance
        self._backend = backend
        self._device_rows: DesignMatrix | None = None

    def __call__(self, problem: Problem, state: LaplaceState) -> ParameterState:
        total_weight = state.quadratic.total_weight
        objective = self._build_objective(problem, state)
        with self._backend.activate():
            outputs = _minimize(objective, self._tolerance, self._max_steps, self._optimizer)
        step_count, position, losses = jax.device_get(outputs)
        self.record_losses((total_weight * losses[: step_count + 1]).tolist())
        has_diverged = not (np.isfinite(position).all() and losses[step_count] <= losses[0] + DIVERGENCE_TOLERANCE)
        self.is_stalled = has_diverged or step_count == MAX_STEPS
        if has_diverged:
            return state.parameters
        shift = state.conditional.fixed_shift + state.conditional.mask(objective.compute_free_shift(position))
        family_parameters = objective.transform.constrain_on_host(position[: len(objective.transform)])
        return replace(
            state.parameters,
            innovations=state.parameters.innovations + shift,
            hyperparameters=state.hyperparameters | family_parameters,
        )

    def _build_objective(self, problem: Problem, state: LaplaceState) -> Objective:
        if problem.family.is_quadratic:
            return Objective(state.quadratic, state.conditional, problem.prior, build_transform({}, {}), None)
        if self._device_rows is None:
            self._device_rows = self._backend.put(problem.rows)
        likelihood = build_likelihood(replace(problem.data, rows=self._device_rows), self._backend)
        transform = build_transform(problem.prior.parameters, state.hyperparameters)
        transform = replace(transform, scale_matrix=state.parameter_root * state.quadratic.total_weight**0.5)
        return Objective(state.quadratic, state.conditional, problem.prior, transform, likelihood)
