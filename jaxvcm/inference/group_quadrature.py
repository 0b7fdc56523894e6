"""Adaptive Gauss-Hermite quadrature over the effects of many small groups (Naylor and Smith 1982).

With few rows in a group, its effect's posterior is far from normal, and REML on the working model underestimates the
scale. This maximizes sum_g log integral p(y_g | u, b) p(b | scales) db, plus the log priors, over the other innovations
u and theta, which holds the log scales and the atanh of any correlation.
Newton's method uses Louis's identity: the Hessian is E[H] + Var[score] over each group's nodes.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import softmax

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.problem import Problem
from jaxvcm.core.scale_models import get_scale_site
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.linalg.grouped_covariance import Covariance, build_covariance
from jaxvcm.linalg.products import to_dense
from jaxvcm.posterior.marginals import get_quadrature_rule
from jaxvcm.runtime.threads import raise_if_cancelled
from jaxvcm.runtime.xla import jit_with_options

NODE_COUNTS = {1: 21, 2: 9}  # in each dimension, by the number of terms on the groups
MIN_GROUPS = 30  # with fewer, REML's correction for the other coefficients matters more
MAX_GROUP_INFORMATION = 20.0  # of the median group; with more, its posterior is close to normal
MAX_OTHER_EDF_PER_GROUP = 0.1  # the effects of other factors are maximized over, which shrinks this scale
MAX_VALUES = 3e7
MAX_ITERATIONS = 100
TOLERANCE = 1e-6  # on the squared Newton decrement
MAX_STEP = 1.0  # of a log scale, and of any row's predictor
MIN_INITIAL_SD = 0.3  # of a typical row's group effect
MAX_INITIAL_CORRELATION = 0.9
MIN_CURVATURE = 0.1
MAX_CONTRACTION = 1e-2  # of the nodes' covariance in one iteration
DIFFERENCE_STEP = 1e-2
PRECISION_DIFFERENCE_STEP = 1e-4


class QuadratureEstimate(NamedTuple):
    """Group effects are posterior means. `scales` and `log_scale_errors` include any correlation."""

    innovations: np.ndarray
    covariance: Covariance  # of the coefficients
    scales: Values
    log_scale_errors: dict[str, float]
    edf: float
    is_converged: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class _GroupedRows:
    """`columns` has shape `(rows, D)`, for the other innovations, and `loadings` `(rows, K)`, for a group's."""

    problem: Problem
    columns: np.ndarray
    loadings: np.ndarray
    group_index: np.ndarray
    membership: sparse.csr_array  # (groups, rows), with the rows' weights


def needs_group_quadrature(problem: Problem, state: LaplaceState) -> bool:
    gram = state.quadratic.gram
    term_count, group_count, dense_count = gram.cross.shape
    if not problem.family.has_fixed_dispersion or term_count not in NODE_COUNTS or state.moments.is_fixed is not None:
        return False
    has_other_correlations = any(each.start < dense_count for each in state.moments.correlations)
    if term_count != problem.prior.block_diagonal_term_count or has_other_correlations:
        return False
    node_count = NODE_COUNTS[term_count] ** term_count
    value_count = max(len(problem.y) * max(node_count, dense_count), group_count * node_count * dense_count)
    if group_count < MIN_GROUPS or value_count > MAX_VALUES:
        return False
    if _count_other_group_edf(problem, state) > MAX_OTHER_EDF_PER_GROUP * group_count:
        return False
    group_index = problem.rows.bases[-1].index[:, 0]
    information = np.bincount(group_index - group_index.min(), problem.weights * state.derivatives.working_weights)
    return bool(np.median(information) < MAX_GROUP_INFORMATION)


def _count_other_group_edf(problem: Problem, state: LaplaceState) -> float:
    blocks = problem.prior.get_innovation_blocks()[: -problem.prior.block_diagonal_term_count]
    spans = [span for block, span in blocks if np.ndim(block.transform) == 1 and block.learned.any()]
    edf = state.conditional.compute_edf()
    return float(sum(edf[span].sum() for span in spans))


def integrate_groups(problem: Problem, state: LaplaceState) -> QuadratureEstimate:
    """Start from the penalized quasi-likelihood estimate `state`, whose other scales are kept."""
    term_count, group_count, dense_count = state.quadratic.gram.cross.shape
    rows = _build_grouped_rows(problem, term_count, group_count)
    sites = [get_scale_site(block.name) for block in problem.prior.blocks[-term_count:]]
    scales = np.array([float(state.hyperparameters[site]) for site in sites])
    sd_per_scale = state.moments.sd[dense_count::group_count] / scales
    scales = np.maximum(scales, MIN_INITIAL_SD / np.sqrt(np.mean(rows.loadings**2, axis=0)) / sd_per_scale)
    correlation_sites = list(problem.prior.get_correlation_priors())
    correlations = [
        np.clip(state.hyperparameters[site], -MAX_INITIAL_CORRELATION, MAX_INITIAL_CORRELATION)
        for site in correlation_sites
    ]
    sites += correlation_sites
    theta = np.append(np.log(scales), np.arctanh(correlations))
    prior_mean = state.moments.loc[:dense_count]
    prior_precision = state.conditional.sd[:dense_count] ** -2.0
    innovations = state.newton_iterate[:dense_count]
    means = state.newton_iterate[dense_count:].reshape(term_count, group_count).T
    covariances = np.linalg.inv(state.quadratic.gram.blocks.T + _compute_precision(theta, sd_per_scale))
    for _ in range(MAX_ITERATIONS):
        raise_if_cancelled()
        moments = _integrate(rows, innovations, _differentiate_precision(theta, sd_per_scale), means, covariances)
        prior_slope, prior_curvature = _differentiate_scale_priors(problem, sites, theta, term_count)
        gradient = moments.gradient + np.append(prior_precision * (prior_mean - innovations), prior_slope)
        information = moments.information + np.diag(np.append(prior_precision, prior_curvature))
        covariance = _invert_information(information, len(theta))
        step = covariance @ gradient
        mean_change = np.max(np.abs(moments.means - means) / np.sqrt(np.diagonal(covariances, axis1=1, axis2=2)))
        is_converged = bool(step @ gradient < TOLERANCE and mean_change**2 < DIFFERENCE_STEP)
        if is_converged:
            break
        step /= max(1, np.abs(np.append(rows.columns @ step[:dense_count], step[dense_count:])).max() / MAX_STEP)
        innovations = innovations + step[:dense_count]
        theta = theta + step[dense_count:]
        means = moments.means + moments.sensitivity @ step
        covariances = moments.covariances + MAX_CONTRACTION * (covariances - moments.covariances)
    sensitivity = np.vstack([np.eye(dense_count, len(step)), *moments.sensitivity.swapaxes(0, 1)])
    sd = np.sqrt(np.abs(covariance.diagonal()))[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / sd / sd.T)
    root = sd * eigenvectors * np.sqrt(np.abs(eigenvalues))
    units = np.array([block.transform for block in problem.prior.blocks[-term_count:]])
    group_roots = np.linalg.cholesky(moments.covariances).transpose(1, 2, 0) * units[:, None]
    group_edf = group_count * term_count - np.sum(moments.covariances * _compute_precision(theta, sd_per_scale))
    return QuadratureEstimate(
        innovations=np.append(innovations, moments.means.T),
        covariance=build_covariance(problem.prior.coefficients((sensitivity @ root).T).T, group_roots),
        scales=dict(zip(sites, _constrain(theta, term_count))),
        log_scale_errors=dict(zip(sites, np.sqrt(np.diagonal(covariance)[dense_count:]).tolist())),
        edf=float(dense_count - np.diagonal(covariance)[:dense_count] @ prior_precision + group_edf),
        is_converged=is_converged,
    )


class _Moments(NamedTuple):
    """Derivatives in P parameters. The others have shapes `(G, K)`, `(G, K, K)` and `(G, K, P)`."""

    gradient: np.ndarray
    information: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    sensitivity: np.ndarray  # of the means to the parameters


class _Precision(NamedTuple):
    """The entries of a group's prior precision and then its log determinant, with their derivatives in theta."""

    values: np.ndarray
    jacobian: np.ndarray
    hessian: np.ndarray


def _build_grouped_rows(problem: Problem, term_count: int, group_count: int) -> _GroupedRows:
    prior = problem.prior
    bases = problem.rows.bases[-term_count:]
    group_index = bases[-1].index[:, 0] - (sum(prior.sizes) - group_count)
    dense_rows = replace(problem.rows, bases=problem.rows.bases[:-term_count])
    loadings = [
        basis.weight[:, 0] * block.transform[group_index] for basis, block in zip(bases, prior.blocks[-term_count:])
    ]
    weights = problem.weights * np.ones(len(group_index))
    return _GroupedRows(
        problem=problem,
        columns=prior.pull_back(to_dense(dense_rows, sum(prior.sizes[:-term_count]))),
        loadings=np.column_stack(loadings),
        group_index=group_index,
        membership=sparse.csr_array((weights, (group_index, np.arange(len(weights)))), (group_count, len(weights))),
    )


@partial(jit_with_options, static_argnums=0)
def _compute_log_kernel(family: ResponseFamily, y: Array, eta: Array, trials: Array) -> Array:
    return family.log_kernel(y, eta, trials, {})


def _integrate(
    rows: _GroupedRows, innovations: np.ndarray, precision: _Precision, means: np.ndarray, covariances: np.ndarray
) -> _Moments:
    """Center each group's nodes at its `means` and `covariances`. The link is canonical."""
    problem = rows.problem
    family = problem.family
    term_count = means.shape[1]
    rule = zip(*get_quadrature_rule(NODE_COUNTS[term_count]))
    nodes, weights = np.array(list(product(rule, repeat=term_count))).transpose(2, 0, 1)
    effects = means[:, None] + nodes @ np.linalg.cholesky(covariances).mT  # (G, nodes, K)
    eta = np.vecdot(effects[rows.group_index], rows.loadings[:, None])
    eta += (rows.columns @ innovations + problem.rows.offset)[:, None]
    y = problem.y[:, None]
    trials = np.reshape(problem.trials, (-1, 1))
    squares = (effects[..., None] * effects[..., None, :]).reshape(*effects.shape[:2], -1)
    squares = np.concatenate([squares, np.full((*effects.shape[:2], 1), -1.0)], axis=2)
    log_weights = np.sum(np.log(weights) + nodes**2 / 2, axis=1) - squares @ precision.values / 2
    probabilities = softmax(
        log_weights + rows.membership @ np.asarray(_compute_log_kernel(family, y, eta, trials)), axis=1
    )
    residuals = y - family.compute_mean(eta, trials)
    dense_scores = np.stack([(rows.membership * column) @ rows.columns for column in residuals.T], axis=1)
    scores = np.concatenate([dense_scores, -squares @ precision.jacobian.T / 2], axis=2)
    mean_scores = np.einsum("gq,gqp->gp", probabilities, scores)
    scores = np.sqrt(probabilities)[..., None] * (scores - mean_scores[:, None])
    new_means = np.einsum("gq,gqk->gk", probabilities, effects)
    deviations = np.sqrt(probabilities)[..., None] * (effects - new_means[:, None])
    variance = problem.weights * np.vecdot(probabilities[rows.group_index], family.compute_variance(eta, trials, {}))
    flat_scores = scores.reshape(-1, scores.shape[2])
    information = -flat_scores.T @ flat_scores
    dense_count = len(innovations)
    information[:dense_count, :dense_count] += rows.columns.T * variance @ rows.columns
    information[dense_count:, dense_count:] += precision.hessian @ np.einsum("gq,gqk->k", probabilities, squares) / 2
    return _Moments(mean_scores.sum(axis=0), information, new_means, deviations.mT @ deviations, deviations.mT @ scores)


def _constrain(theta: np.ndarray, term_count: int) -> np.ndarray:
    """Return the scales and any correlation, along the first axis."""
    return np.concatenate([np.exp(theta[:term_count]), np.tanh(theta[term_count:])])


def _compute_precision(theta: np.ndarray, sd_per_scale: np.ndarray) -> np.ndarray:
    """Return the prior precision of a group's effects."""
    term_count = len(sd_per_scale)
    sd = np.exp(theta[:term_count]) * sd_per_scale
    atanh = theta[term_count:].sum()
    inverse = np.cosh(atanh) * np.where(np.eye(term_count), np.cosh(atanh), -np.sinh(atanh))
    return inverse / sd / sd[:, None]


def _differentiate_precision(theta: np.ndarray, sd_per_scale: np.ndarray) -> _Precision:
    def evaluate(shift: np.ndarray) -> np.ndarray:
        matrix = _compute_precision(theta + shift, sd_per_scale)
        return np.append(matrix, np.linalg.slogdet(matrix)[1])

    def compute_slope(center: np.ndarray) -> np.ndarray:
        return np.array([evaluate(center + step) - evaluate(center - step) for step in steps])

    steps = PRECISION_DIFFERENCE_STEP * np.eye(len(theta))
    width = 2 * PRECISION_DIFFERENCE_STEP
    hessian = np.array([compute_slope(step) - compute_slope(-step) for step in steps]) / width**2
    return _Precision(evaluate(0 * theta), compute_slope(0 * theta) / width, hessian)


def _differentiate_scale_priors(problem: Problem, sites: list[str], theta: np.ndarray, term_count: int) -> np.ndarray:
    """Return the slope and the negative curvature of the log prior in each entry of `theta`, in shape `(2, sites)`."""
    priors = problem.prior.get_hyperpriors()
    points = _constrain(theta[:, None] + DIFFERENCE_STEP * np.array([-1, 0, 1]), term_count)
    log_jacobian = np.log(np.concatenate([points[:term_count], 1 - points[term_count:] ** 2]))
    values = np.array([priors[site].log_prob(row) for site, row in zip(sites, points)]) + log_jacobian
    return np.array([values @ [-0.5, 0, 0.5] / DIFFERENCE_STEP, values @ [-1, 2, -1] / DIFFERENCE_STEP**2])


def _invert_information(information: np.ndarray, scale_count: int) -> np.ndarray:
    """Invert by blocks, with a floor on the log scales' curvature, which vanishes as a scale approaches zero."""
    dense_covariance = np.linalg.inv(information[:-scale_count, :-scale_count])
    sensitivity = dense_covariance @ information[:-scale_count, -scale_count:]
    schur = information[-scale_count:, -scale_count:] - information[-scale_count:, :-scale_count] @ sensitivity
    eigenvalues, eigenvectors = np.linalg.eigh(schur)
    root = np.vstack([-sensitivity, np.eye(scale_count)]) @ eigenvectors
    return np.pad(dense_covariance, (0, scale_count)) + (root / np.maximum(np.abs(eigenvalues), MIN_CURVATURE)) @ root.T
