"""One pass over the rows: l(eta, theta) = log p(y | eta, theta) and its first two derivatives.

theta is the vector of the family's parameters on the unconstrained scale.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.design_matrix import take_rows
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.predictors import differentiate_rows
from jaxvcm.core.problem import Problem, RowData
from jaxvcm.inference.hyperparameters import HyperparameterTransform, build_transform
from jaxvcm.inference.laplace.quantile_weights import mix_curvatures
from jaxvcm.linalg.gram import Gram, compute_gram
from jaxvcm.linalg.products import compute_predictor, compute_transposed_product, to_matrix
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.runtime.threads import map_row_chunks, select_chunk_size
from jaxvcm.runtime.xla import jit_with_options

SUMMED_FIELDS = ("log_likelihood", "log_prior", "parameter_gradient", "parameter_information", "scaled_rss")
PREDICTOR_FIELDS = ("score", "observed_information", "working_weights")  # several predictors add leading axes


class Derivatives(NamedTuple):
    """The fields with a `rows` axis are unweighted. For the Gaussian family theta is empty, and weights are scalars."""

    log_likelihood: Array  # the weighted sum
    log_prior: Array  # of theta
    score: Array  # dl / d eta, (rows,)
    observed_information: Array  # -d2l / d eta2, (rows,)
    working_weights: Array  # a nonnegative substitute for it, (rows,)
    parameter_scores: Array  # dl / d theta, (rows, parameters)
    cross_information: Array  # -d2l / d eta d theta, (rows, parameters)
    parameter_gradient: Array  # of log_likelihood + log_prior, (parameters,)
    parameter_information: Array  # (parameters, parameters)
    scaled_rss: Array = 0.0  # for the Gaussian family


def compute_derivatives(problem: Problem, eta: np.ndarray, parameters: Values) -> Derivatives:
    if problem.family.is_quadratic:
        return compute_gaussian_derivatives(problem, problem.y - eta, float(parameters["sigma"]))
    transform = build_transform(problem.prior.parameters, parameters)
    row_count = len(problem.y)
    chunk_size = select_chunk_size(row_count)

    def differentiate_chunk(chunk: slice) -> Derivatives:
        length = chunk.stop - chunk.start
        rows = chunk if length == chunk_size else chunk.start + np.arange(chunk_size) % length
        weights = take_rows(problem.weights, rows) * (np.arange(chunk_size) < length)
        arrays = (problem.y[rows], eta[..., rows], take_rows(problem.trials, rows), weights)
        with use_host_precision():
            return Derivatives(*map(np.asarray, _differentiate(problem.family, transform, *arrays, chunk.start == 0)))

    fields = zip(Derivatives._fields, zip(*map_row_chunks(differentiate_chunk, row_count, chunk_size)))

    def join_chunks(name: str, parts: tuple[np.ndarray, ...]) -> Array:
        if name in SUMMED_FIELDS:
            return sum(parts)
        axis = parts[0].ndim - 1 if name in PREDICTOR_FIELDS else 0
        return take_rows(np.concatenate(parts, axis), slice(row_count), axis)

    derivatives = Derivatives(*(join_chunks(name, parts) for name, parts in fields))
    if problem.family.loss is None:
        return derivatives
    return derivatives._replace(
        working_weights=mix_curvatures(problem, derivatives.working_weights, problem.total_weight)
    )


def compute_gaussian_derivatives(problem: Problem, residuals: np.ndarray, sigma: float) -> Derivatives:
    """Use NumPy, so that a Gaussian fit compiles no program that depends on its rows."""
    precision = sigma**-2
    score = precision * (residuals if problem.latent is None else problem.latent.solve(residuals))
    scaled_rss = (
        (problem.weights * score) @ residuals if np.ndim(problem.weights) else score @ residuals * problem.weights
    )
    log_likelihood = (problem.total_weight * np.log(precision / (2 * np.pi)) - scaled_rss) / 2
    return build_predictor_derivatives(log_likelihood, score, precision)._replace(scaled_rss=scaled_rss)


def rescale_gaussian_derivatives(derivatives: Derivatives, total_weight: float, variance_ratio: float) -> Derivatives:
    """Return the derivatives at `variance_ratio` times the variance."""
    scaled_rss = derivatives.scaled_rss / variance_ratio
    precision = derivatives.working_weights / variance_ratio
    return derivatives._replace(
        log_likelihood=(total_weight * np.log(precision / (2 * np.pi)) - scaled_rss) / 2,
        score=derivatives.score / variance_ratio,
        observed_information=precision,
        working_weights=precision,
        scaled_rss=scaled_rss,
    )


def build_predictor_derivatives(log_likelihood: float, score: np.ndarray, information: Array) -> Derivatives:
    """Return the derivatives of a likelihood whose family parameters are held fixed. `score` has shape `(rows,)`."""
    no_parameters = np.zeros((len(score), 0))
    return Derivatives(
        log_likelihood=log_likelihood,
        log_prior=0.0,
        score=score,
        observed_information=information,
        working_weights=information,
        parameter_scores=no_parameters,
        cross_information=no_parameters,
        parameter_gradient=np.zeros(0),
        parameter_information=np.zeros((0, 0)),
    )


def differentiate_likelihood(
    family: ResponseFamily,
    transform: HyperparameterTransform,
    y: Array,
    eta: Array,
    trials: Array,
    weights: Array,
    includes_prior: Array,
) -> Derivatives:
    origin = jnp.zeros(len(transform))
    ones = jnp.ones_like(eta)

    def compute_log_prob(eta: Array, position: Array) -> Array:
        return family.log_prob(y, eta, trials, transform.constrain(position)[0])

    def compute_score(eta: Array, position: Array) -> Array:
        return jax.jvp(lambda point: compute_log_prob(point, position), (eta,), (ones,))[1]

    def compute_objective(position: Array) -> Array:
        return jnp.sum(weights * compute_log_prob(eta, position)) + includes_prior * transform.constrain(position)[1]

    _, score, information = differentiate_rows(lambda point: compute_log_prob(point, origin), eta)
    parameters, log_prior = transform.constrain(origin)
    if (working_weights := family.compute_row_information(y, eta, trials, parameters)) is None:
        working_weights = family.compute_working_weights(score, information, parameters)
    no_parameters = jnp.zeros((len(y), 0))
    derivatives = Derivatives(
        log_likelihood=jnp.sum(weights * compute_log_prob(eta, origin)),
        log_prior=includes_prior * log_prior,
        score=score,
        observed_information=information if family.is_smooth else working_weights,
        working_weights=working_weights,
        parameter_scores=no_parameters,
        cross_information=no_parameters,
        parameter_gradient=origin,
        parameter_information=no_parameters[:0],
    )
    if not len(transform):
        return derivatives
    parameter_scores = jax.jacfwd(compute_log_prob, 1)(eta, origin)
    if family.is_smooth:
        cross_information = -jax.jacfwd(compute_score, 1)(eta, origin)
    else:  # second derivatives miss a kink, so use the outer product of the scores
        cross_information = score[:, None] * parameter_scores
    return derivatives._replace(
        parameter_scores=parameter_scores,
        cross_information=cross_information,
        parameter_gradient=jax.jacfwd(compute_objective)(origin),
        parameter_information=-jax.jacfwd(jax.jacfwd(compute_objective))(origin),
    )


_differentiate = jit_with_options(differentiate_likelihood, static_argnums=0)


def compute_weighted_gram(problem: Problem, values: Array) -> Gram:
    """Return X' diag(weights * values) X. With latent effects, `values` is a scalar and they are integrated out."""
    prior = problem.prior
    gram = compute_gram(problem.rows, problem.weights * values, prior.sizes, prior.block_diagonal_term_count)
    if problem.latent is None:
        return gram
    correction = problem.latent.compute_gram_correction(to_matrix(problem.rows, sum(prior.sizes)))
    return replace(gram, dense=gram.dense - values * correction)


def compute_weighted_sum(problem: Problem, values: np.ndarray) -> np.ndarray:
    """Return X' (weights * values)."""
    return compute_transposed_product(problem.rows, problem.weights * values, sum(problem.prior.sizes))


def recenter_rows(data: RowData, coefficients: np.ndarray) -> RowData:
    """Return the data for deviations from `coefficients`. The large common part is subtracted in float64."""
    eta = compute_predictor(data.rows, coefficients)
    if data.family.is_location_family or data.family.loss is not None:
        return replace(data, y=data.y - eta, rows=replace(data.rows, offset=0.0))
    return replace(data, rows=replace(data.rows, offset=eta))
