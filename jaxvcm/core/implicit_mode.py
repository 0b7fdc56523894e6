"""The posterior mode as a differentiable function of the problem.

It solves grad log p(x; problem) = 0 by the Levenberg-Marquardt method, and is differentiated by the implicit function
theorem. Unlike the library's own solver, which runs on the host, it can be traced.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve
from numpyro.distributions import biject_to

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.density import check_site_names, log_density
from jaxvcm.core.problem import Problem
from jaxvcm.errors import DataError

MAX_STEPS = 200
DAMPING_FACTOR = 10
INITIAL_DAMPING = 1e-4  # after the first rejected step
MIN_DAMPING = 1e-8  # below it, the step is Newton's
ROUNDING_ULPS = 100  # changes of the loss below this many units in the last place are rounding error


@jax.jit
def mode(problem: Problem, params: Values | None = None) -> Values:
    """The `params` that maximize `log_density`, differentiated implicitly; NaN if no maximum is found.

    A joint mode over learned scales is degenerate, so those stay at their values in `problem.start`,
    which `Model.problem()` sets by marginal likelihood. So do the family's parameters if the error model has latent
    effects. Any hyperparameters in `params` are held at those values; `<block>.z` are only initial values.
    """
    if problem.start is None:
        raise ValueError("This Problem has no starting point. Get it from Model.problem().")
    params = dict(params or {})
    check_site_names(params, list(problem.start))
    for name, value in params.items():
        if jnp.shape(value) != (shape := jnp.shape(problem.start[name])):
            raise DataError(f"params needs {name!r} with shape {shape}; got {jnp.shape(value)}. Use vmap for a batch.")
    start = problem.start | params
    sites = {} if problem.has_latent_effects else dict(problem.prior.parameters)
    for block in problem.prior.blocks:
        scale_sites = block.scale_model.get_hyperpriors(block.name)
        sites |= {name: site for name, site in block.get_sites().items() if name not in scale_sites}
    held_names = params.keys() - {block.innovation_site for block in problem.prior.blocks}
    bijectors = {name: biject_to(site.support) for name, site in sites.items() if name not in held_names}
    initial_position, unravel = ravel_pytree({name: bijectors[name].inv(start[name]) for name in bijectors})

    def constrain(position: Array) -> Values:
        return start | {name: bijectors[name](value) for name, value in unravel(position).items()}

    def compute_loss(position: Array) -> Array:
        return -log_density(problem, constrain(position))

    solution = lax.custom_root(
        jax.grad(compute_loss),
        initial_position,
        solve=lambda _, position: _minimize(compute_loss, position),
        tangent_solve=lambda matvec, rhs: jnp.linalg.solve(jax.jacfwd(matvec)(rhs), rhs),
    )
    return constrain(solution)


class _SolverState(NamedTuple):
    position: Array
    damping: Array
    step_count: Array
    is_converged: Array


def _minimize(compute_loss: Callable[[Array], Array], initial_position: Array) -> Array:
    dtype = initial_position.dtype
    epsilon = jnp.finfo(dtype).eps

    def take_step(state: _SolverState) -> _SolverState:
        (loss, gradient), jvp = jax.linearize(jax.value_and_grad(compute_loss), state.position)
        hessian = jax.vmap(lambda direction: jvp(direction)[1])(jnp.eye(len(gradient), dtype=dtype))
        damped_hessian = hessian + jnp.diag(state.damping * (jnp.abs(jnp.diagonal(hessian)) + epsilon))
        step = -cho_solve((jnp.linalg.cholesky(damped_hessian), True), gradient)
        rounding_error = ROUNDING_ULPS * epsilon * (1 + jnp.abs(loss))
        is_accepted = compute_loss(state.position + step) <= loss + rounding_error
        is_converged = (state.damping == 0) & (jnp.abs(gradient @ step) <= rounding_error)
        decreased_damping = jnp.where(state.damping > MIN_DAMPING, state.damping / DAMPING_FACTOR, 0)
        increased_damping = jnp.maximum(DAMPING_FACTOR * state.damping, INITIAL_DAMPING)
        return _SolverState(
            position=jnp.where(is_accepted | is_converged, state.position + step, state.position),
            damping=jnp.where(is_accepted, decreased_damping, increased_damping),
            step_count=state.step_count + 1,
            is_converged=is_converged,
        )

    state = _SolverState(initial_position, jnp.zeros((), dtype), jnp.array(0), jnp.array(False))
    state = lax.while_loop(lambda state: ~state.is_converged & (state.step_count < MAX_STEPS), take_step, state)
    return jnp.where(state.is_converged, state.position, jnp.nan)
