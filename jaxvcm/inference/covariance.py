"""The model's covariance of an estimate: the inverse of the observed information plus the prior's precision."""

from typing import NamedTuple

import jax
import numpy as np

from jaxvcm.core.arrays import Values
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.inference.flat_priors import SoftLogUniform
from jaxvcm.inference.hyperparameters import build_transform
from jaxvcm.inference.laplace.derivatives import Derivatives, compute_weighted_gram, compute_weighted_sum
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.inference.sandwich import Bread
from jaxvcm.linalg.cholesky import Cholesky
from jaxvcm.linalg.gram import Gram
from jaxvcm.linalg.grouped_covariance import GroupedCovariance, build_covariance
from jaxvcm.linalg.precision import PriorPrecision

MIN_PARAMETER_INFORMATION = 1e-8
MIN_RELATIVE_PRIOR_PRECISION = 1e-4  # of a non-Gaussian prior, to that of the default prior
CONSTRAINED_PRECISION = 1e20


class ModelCovariance(NamedTuple):
    """`parameter_variances` are on the unconstrained scale. `edf` counts the coefficients."""

    covariance: np.ndarray | GroupedCovariance
    parameter_variances: np.ndarray
    edf: float


def compute_bread(problem: Problem, derivatives: Derivatives, gram: Gram, precision: PriorPrecision) -> Bread:
    """`gram` has the working weights, and is in the innovations."""
    factor = _factorize_information(problem, derivatives, gram, precision)
    size = len(precision.diagonal)
    parameter_rows, schur_root = _compute_parameter_rows(problem, derivatives, factor)
    transposed_root = np.vstack([factor.solve_upper(np.eye(size)), parameter_rows])
    return Bread(
        root=problem.prior.coefficients(transposed_root).T,
        parameter_root=np.hstack([np.zeros((len(schur_root), size)), schur_root]),
        penalty=precision.multiply(transposed_root) @ transposed_root.T,
    )


def compute_model_covariance(
    problem: Problem, derivatives: Derivatives, gram: Gram, precision: PriorPrecision
) -> ModelCovariance:
    """Return the covariance that `compute_bread` is a root of, at a cost that is linear in the number of groups."""
    factor = _factorize_information(problem, derivatives, gram, precision)
    parameter_rows, schur_root = _compute_parameter_rows(problem, derivatives, factor)
    transposed_root = np.vstack([parameter_rows, factor.compute_compressed_root()])
    edf = len(precision.diagonal) - np.vdot(transposed_root, precision.multiply(transposed_root))
    term_count, group_count, _ = gram.cross.shape
    root, group_root = np.hsplit(problem.prior.coefficients(transposed_root).T, [len(transposed_root) - term_count])
    blocks = group_root[len(root) - term_count * group_count :].reshape(term_count, group_count, term_count)
    return ModelCovariance(build_covariance(root, blocks.swapaxes(1, 2)), np.sum(schur_root**2, axis=1), float(edf))


def _factorize_information(
    problem: Problem, derivatives: Derivatives, gram: Gram, precision: PriorPrecision
) -> Cholesky:
    observed_gram = gram
    if not np.array_equal(derivatives.observed_information, derivatives.working_weights):
        observed_gram = compute_weighted_gram(problem, derivatives.observed_information).pull_back(problem.prior)
    try:
        return precision.factorize_sum(observed_gram)
    except np.linalg.LinAlgError:  # away from an optimum, only the expected information is positive definite
        return precision.factorize_sum(gram)


def _compute_parameter_rows(
    problem: Problem, derivatives: Derivatives, factor: Cholesky
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that the family's parameters add to the innovations' transposed root, and their own root."""
    if not derivatives.cross_information.shape[1]:
        return np.zeros((0, sum(problem.prior.innovation_sizes))), np.zeros((0, 0))
    cross = np.array([compute_weighted_sum(problem, column) for column in derivatives.cross_information.T])
    cross = problem.prior.pull_back(cross)
    sensitivity = factor.solve(cross)
    eigenvalues, eigenvectors = np.linalg.eigh(derivatives.parameter_information - sensitivity @ cross.T)
    schur_root = eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), MIN_PARAMETER_INFORMATION))
    return -schur_root.T @ sensitivity, schur_root


def compute_prior_precision(prior: ModelPrior, state: LaplaceState) -> PriorPrecision:
    """A non-Gaussian prior contributes its curvature at the estimate."""
    precision = state.conditional.sd**-2.0
    for block, span in prior.get_innovation_blocks():
        if block.constrained is not None:
            precision[span][block.constrained] = CONSTRAINED_PRECISION
        for name, site in (block.non_gaussian or {}).items():
            curvature = -jax.vmap(jax.hessian(site.distribution.log_prob))(np.ravel(state.hyperparameters[name]))
            min_precision = MIN_RELATIVE_PRIOR_PRECISION * block.scale[site.index] ** -2.0
            site_precision = np.reshape(curvature, np.shape(site.index)) * site.unit**2
            precision[span][site.index] = np.maximum(site_precision, min_precision)
    return PriorPrecision(precision, state.conditional.inverse_correlations)


def compute_parameter_errors(problem: Problem, values: Values, variances: np.ndarray, edf: float) -> Values:
    """Return delta-method standard errors, from the `variances` of the unconstrained parameters.

    A parameter at the boundary, where the likelihood is flat, gets NaN.
    """
    if problem.family.is_quadratic:
        return {"sigma": values["sigma"] / np.sqrt(2 * max(problem.unabsorbed_weight - edf, 1))}
    priors = problem.prior.parameters
    transform = build_transform(priors, values, dict(zip(sorted(priors), np.sqrt(variances))))
    errors = {name: abs(derivative) for name, derivative in transform.compute_derivatives().items()}
    for name, prior in priors.items():
        if isinstance(prior, SoftLogUniform) and prior.is_at_boundary(values[name]):
            errors[name] = np.nan
    return errors
