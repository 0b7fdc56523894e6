"""The marginal likelihood of the hyperparameters t, by Laplace's method over the standard normal innovations z:

    log p(y | t) = log p(y | z, t) - z'z / 2 - log det(I + R' X'WX R) / 2,

at the mode of z, with W the observed information. The mode is found by Newton's method and
differentiated by the implicit function theorem, so derivatives of every order include its movement.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.curvature import PrecisionFactor, factorize_precision
from jaxvcm.core.density import check_site_names, compute_absorbed_term, log_likelihood, predictor
from jaxvcm.core.implicit_mode import ROUNDING_ULPS
from jaxvcm.core.predictors import differentiate_rows
from jaxvcm.core.problem import Problem
from jaxvcm.errors import DataError

MAX_NEWTON_STEPS = 100
MAX_HALVINGS = 50
LOCAL_DECREMENT = 1.0  # above this squared Newton decrement, negative curvature is replaced by its magnitude
TOLERANCE_EXPONENT = 0.75  # the squared decrement has converged at this power of the machine epsilon


def log_marginal_likelihood(problem: Problem, params: Values | None = None) -> Array:
    """log p(y | hyperparameters), with the coefficients integrated out: exactly if Gaussian, else by Laplace's method.

    `params` holds learned scales, the family's parameters, and any coefficients whose prior is not normal. Those it
    omits are taken from `problem.start`, and `<block>.z` are ignored. Their own priors are not included. The result is
    differentiable in `params` and in `problem`. It is NaN if the coefficients have no mode.
    """
    if not problem.family.is_smooth:
        raise DataError(
            f"log_marginal_likelihood needs second derivatives, but the family {problem.family.name!r} has a kink. "
            "Use a smooth one, such as 'student_t' or 'quantile', or sample core.numpyro_model."
        )
    return _compute_evidence(problem, _select_hyperparameters(problem, params or {}))


def unconstrain_hyperparameters(problem: Problem, params: Values | None = None) -> Values:
    """The hyperparameters of `params`, by default of `problem.start`, mapped to the real line for an optimizer."""
    values = _select_hyperparameters(problem, params or {})
    priors = _get_hyperpriors(problem)
    return {name: dist.biject_to(priors[name].support).inv(jnp.array(values[name], float)) for name in priors}


def constrain_hyperparameters(problem: Problem, unconstrained: Values) -> tuple[Values, Array]:
    """Invert `unconstrain_hyperparameters`. Return `params`, and the log prior density of `unconstrained`."""
    priors = _get_hyperpriors(problem)
    check_site_names(unconstrained, list(priors))
    params = {}
    log_prior = 0.0
    for name, value in unconstrained.items():
        bijector = dist.biject_to(priors[name].support)
        params[name] = bijector(value)
        log_prior += priors[name].log_prob(params[name]) + jnp.sum(bijector.log_abs_det_jacobian(value, params[name]))
    return params, log_prior


def _get_hyperpriors(problem: Problem) -> dict[str, dist.Distribution]:
    return problem.prior.get_hyperpriors() | problem.prior.parameters


def _select_hyperparameters(problem: Problem, params: Values) -> Values:
    priors = _get_hyperpriors(problem)
    start = problem.start or {}
    check_site_names(params, [*(priors | start | {block.innovation_site: None for block in problem.prior.blocks})])
    values = start | dict(params)
    for name, prior in priors.items():
        shape = jnp.shape(values[name]) if name in values else None
        if shape != prior.shape():
            raise DataError(f"params needs {name!r} with shape {prior.shape()}; got {shape}. Use vmap for a batch.")
    return {name: values[name] for name in priors}


class _Conditional(NamedTuple):
    """The posterior of the innovations, as one vector `z`, given the hyperparameters."""

    problem: Problem
    hyperparameters: Values

    def build_params(self, z: Array) -> Values:
        blocks = self.problem.prior.get_innovation_blocks()
        return self.hyperparameters | {block.innovation_site: z[span] for block, span in blocks}

    def whiten(self, values: Array) -> Array:
        return values if self.problem.noise is None else self.problem.noise.whiten(values)

    def compute_predictor(self, z: Array) -> Array:
        return self.whiten(predictor(self.problem, self.build_params(z)))

    def compute_kernel(self, eta: Array) -> Array:
        problem = self.problem
        parameters = {name: self.hyperparameters[name] for name in problem.prior.parameters}
        return problem.weights * problem.family.log_kernel(self.whiten(problem.y), eta, problem.trials, parameters)

    def compute_loss(self, z: Array) -> Array:
        return z @ z / 2 - jnp.sum(self.compute_kernel(self.compute_predictor(z)))

    def factorize(self, z: Array, is_local: Array = True) -> PrecisionFactor:
        information = differentiate_rows(self.compute_kernel, self.compute_predictor(z))[2]
        if information.ndim == 1:
            information = jnp.where(is_local, information, jnp.abs(information))
        return factorize_precision(self.problem, self.hyperparameters, information)


@jax.jit
def _compute_evidence(problem: Problem, hyperparameters: Values) -> Array:
    with jax.default_matmul_precision("highest"):
        conditional = _Conditional(problem, hyperparameters)
        constant = lax.stop_gradient(conditional)
        z = jnp.zeros(sum(problem.prior.innovation_sizes))
        if problem.family.is_quadratic:
            factor = conditional.factorize(z)
            mode_factor = lax.stop_gradient(factor)
            for _ in range(2):  # the second step removes rounding error
                z -= mode_factor.solve(jax.grad(constant.compute_loss)(z))
        else:
            z, mode_factor = _find_mode(constant, z)
        z = lax.custom_root(
            jax.grad(conditional.compute_loss),
            z,
            solve=lambda _, mode: mode,
            tangent_solve=lambda matvec, rhs: lax.custom_linear_solve(
                matvec, rhs, lambda _, vector: mode_factor.solve(vector), symmetric=True
            ),
        )
        if not problem.family.is_quadratic:
            factor = conditional.factorize(z)
        fit = jnp.sum(problem.weights * log_likelihood(problem, conditional.build_params(z)))
        return fit + compute_absorbed_term(problem, hyperparameters) - (z @ z + factor.log_determinant) / 2


class _NewtonState(NamedTuple):
    z: Array
    factor: PrecisionFactor
    decrement: Array
    step_count: Array
    is_converged: Array


def _find_mode(conditional: _Conditional, z: Array) -> tuple[Array, PrecisionFactor]:
    """Return the mode and the precision's factor there. The search begins at `z` or `problem.start`."""
    problem = conditional.problem
    epsilon = jnp.finfo(z.dtype).eps
    if problem.start is not None:
        start = jnp.concatenate([problem.start[block.innovation_site] for block in problem.prior.blocks])
        z = jnp.where(conditional.compute_loss(start) < conditional.compute_loss(z), start, z)

    def take_step(state: _NewtonState) -> _NewtonState:
        is_local = state.decrement < LOCAL_DECREMENT
        factor = conditional.factorize(state.z, is_local)
        loss, gradient = jax.value_and_grad(conditional.compute_loss)(state.z)
        step = -factor.solve(gradient)
        decrement = -gradient @ step
        magnitude = jnp.sum(jnp.abs(conditional.compute_kernel(conditional.compute_predictor(state.z))))
        rounding_error = ROUNDING_ULPS * epsilon * (1 + magnitude)

        def is_rejected(length: Array) -> Array:
            is_decrease = conditional.compute_loss(state.z + length * step) <= loss + rounding_error
            return ~is_decrease & (length > 0.5**MAX_HALVINGS) & jnp.isfinite(decrement)

        length = lax.while_loop(is_rejected, lambda length: length / 2, jnp.ones((), z.dtype))
        is_stalled = (decrement < rounding_error) & (decrement >= state.decrement)
        return _NewtonState(
            z=jnp.where(jnp.isfinite(decrement), state.z + length * step, state.z),
            factor=factor,
            decrement=decrement,
            step_count=state.step_count + 1,
            is_converged=is_stalled | (is_local & (decrement < epsilon**TOLERANCE_EXPONENT)),
        )

    factor = jax.tree.map(jnp.zeros_like, jax.eval_shape(conditional.factorize, z))
    state = _NewtonState(z, factor, jnp.array(jnp.inf, z.dtype), jnp.array(0), jnp.array(False))
    state = lax.while_loop(lambda state: ~state.is_converged & (state.step_count < MAX_NEWTON_STEPS), take_step, state)
    return jnp.where(state.is_converged, state.z, jnp.nan), state.factor
