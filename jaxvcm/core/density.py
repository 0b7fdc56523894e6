"""The model, written once as a NumPyro function. Every faster form is tested against it.

log p = sum_i weights_i log p(y_i | eta_i, parameters) + log priors, with eta = X b + offset.
"""

import math

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import util

from jaxvcm.core.arrays import Array, Values, get_block_slices
from jaxvcm.core.problem import CoefficientMap, Problem
from jaxvcm.errors import DataError, format_suggestion


class WeightedOutcome(dist.Distribution):
    """A family's distribution with row weights, which may be zero, unlike those of NumPyro's `scale`."""

    support = dist.constraints.real
    pytree_data_fields = ("eta", "trials", "weights", "parameters", "noise")
    pytree_aux_fields = ("family",)

    def __init__(self, problem: Problem, eta: Array, parameters: Values):
        self.family = problem.family
        self.eta = eta
        self.trials = problem.trials
        self.weights = problem.weights
        self.parameters = parameters
        self.noise = problem.noise
        super().__init__(jnp.shape(eta)[-1:], validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        if self.noise is None:
            distribution = self.family.build_distribution(self.eta, self.trials, self.parameters)
            return jnp.asarray(distribution.sample(key, sample_shape))
        distribution = self.family.build_distribution(jnp.zeros_like(self.eta), self.trials, self.parameters)
        return self.eta + self.noise.unwhiten(distribution.sample(key, sample_shape))

    def compute_row_log_prob(self, value: Array) -> Array:
        if self.noise is None:
            return self.family.log_prob(value, self.eta, self.trials, self.parameters)
        innovations = self.noise.whiten(value - self.eta)
        return self.family.log_prob(innovations, 0.0, self.trials, self.parameters) + self.noise.log_jacobian

    def log_prob(self, value: Array, intermediates: object = None) -> jax.Array:
        return self.weights * self.compute_row_log_prob(value)


def numpyro_model(problem: Problem) -> None:
    """The NumPyro model, as in `MCMC(NUTS(numpyro_model), ...).run(key, problem)`.

    The observed site is `"y"`; with `replace(problem, y=None)` it is sampled. Each printed coefficient is
    a deterministic site named `"coefficient:<name>"`.
    """
    problem = jax.tree.map(jnp.asarray, problem)
    sites = {name: numpyro.sample(name, site) for name, site in problem.prior.get_sites().items()}
    vector = problem.prior.compute_coefficients(sites)
    parameters = {name: numpyro.sample(name, prior) for name, prior in problem.prior.parameters.items()}
    if problem.coefficient_map is not None:
        for name, value in _apply_coefficient_map(problem.coefficient_map, vector).items():
            numpyro.deterministic(f"coefficient:{name}", value)
    eta = problem.rows.compute_predictor(vector)
    numpyro.sample("y", WeightedOutcome(problem, eta, parameters), obs=problem.y)
    if problem.absorbed_count:
        numpyro.factor("absorbed", compute_absorbed_term(problem, parameters))


def compute_absorbed_term(problem: Problem, parameters: Values) -> Array:
    """Return what integrating out the absorbed effects adds to the log density, up to a constant."""
    return problem.absorbed_count * jnp.log(parameters["sigma"]) if problem.family.is_quadratic else 0.0


def log_density(problem: Problem, params: Values) -> Array:
    """The log joint density at `params`, a value for each sampled site, with no Jacobian terms."""
    return util.log_density(numpyro_model, (problem,), {}, params)[0]


def predictor(problem: Problem, params: Values) -> Array:
    """The linear predictor, offset included, of shape `(rows,)`; for K classes, of shape `(K - 1, rows)`."""
    return jax.tree.map(jnp.asarray, problem.rows).compute_predictor(problem.prior.compute_coefficients(params))


def log_likelihood(problem: Problem, params: Values) -> Array:
    """Each row's log-likelihood, before its weight and given any earlier row of its series, of shape `(rows,)`."""
    parameters = {name: params[name] for name in problem.prior.parameters}
    return WeightedOutcome(problem, predictor(problem, params), parameters).compute_row_log_prob(problem.y)


def coefficients(problem: Problem, params: Values) -> Values:
    """The coefficients at `params`, by printed name and in the data's own units."""
    if problem.coefficient_map is None:
        raise ValueError("This Problem has no names for its coefficients. Get it from Model.problem().")
    return _apply_coefficient_map(problem.coefficient_map, problem.prior.compute_coefficients(params))


def check_site_names(params: Values, known_names: list[str]) -> None:
    for name in params:
        if name not in known_names:
            raise DataError(f"params has the unknown key {name!r}. {format_suggestion(name, known_names)}")


def _apply_coefficient_map(matrix: CoefficientMap, vector: Array) -> Values:
    sizes = [math.prod(shape) for _, shape in matrix.shapes]
    flat = jax.ops.segment_sum(matrix.value * vector[matrix.column], matrix.row, sum(sizes))
    return {name: flat[span].reshape(shape) for (name, shape), span in zip(matrix.shapes, get_block_slices(sizes))}
