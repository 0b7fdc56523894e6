"""A Hausman-type test of whether latent cluster effects change what the coefficients estimate.

If the effects are correlated with the predictors, generalized least squares estimates the within-cluster relation. Its
residuals r then violate the estimating equations of independent rows, X'W r = 0. Under the working model, r has the
covariance Cov(y) - X V X', where V is the posterior covariance of the coefficients.
"""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from jaxvcm.core.arrays import Array
from jaxvcm.error_models.components import compute_total_variance
from jaxvcm.error_models.estimation import ErrorFit, fit_errors
from jaxvcm.error_models.pilot import Pilot
from jaxvcm.linalg.gram import compute_gram
from jaxvcm.linalg.products import compute_transposed_product, to_array, to_matrix

HAUSMAN_ALPHA = 0.01


def has_confounded_effects(pilot: Pilot, fit: ErrorFit, row_counts: Array) -> bool:
    """Return whether `fit` differs from the fit without its components significantly, and by over one standard error.

    The components must be latent effects with independent levels. `row_counts` are frequency weights, or 1.
    """
    assert fit.linearization is not None
    assert fit.mean_fit is not None
    problem = pilot.problem
    size = sum(problem.prior.sizes)
    response, variance = fit.linearization
    weights = problem.weights / variance
    root = _compute_posterior_root(pilot, fit_errors(pilot, replace(fit, components=()), relinearizes=False))
    score = root @ compute_transposed_product(problem.rows, weights * (response - fit.eta), size) / fit.mean_fit.sigma

    def compute_information(row_weights: np.ndarray) -> np.ndarray:
        return compute_gram(problem.rows, row_weights, problem.prior.sizes, 0).dense

    meat = compute_information(weights * problem.weights / row_counts)
    design_matrix = to_matrix(problem.rows, size)
    for component in fit.components:
        loadings = component.build_loadings() * (component.scale * weights * np.sqrt(variance))[:, None]
        sums = loadings.T @ design_matrix
        meat = meat + to_array(sums.T @ sums)
    outcome_covariance = root @ meat @ root.T / compute_total_variance(fit.components)
    fitted_root = root @ compute_information(weights) @ _compute_posterior_root(pilot, fit).T
    statistic = score @ score
    if not statistic > np.trace(outcome_covariance):
        return False
    eigenvalues = np.maximum(np.linalg.eigvalsh(outcome_covariance - fitted_root @ fitted_root.T), np.finfo(float).eps)
    scale = eigenvalues @ eigenvalues / eigenvalues.sum()  # Satterthwaite's approximation by a scaled chi-square
    return bool(chdtrc(eigenvalues.sum() / scale, statistic / scale) < HAUSMAN_ALPHA)


def _compute_posterior_root(pilot: Pilot, fit: ErrorFit) -> np.ndarray:
    """Return R, of shape `(rank, coefficients)`, with sigma^2 R'R the coefficients' posterior covariance."""
    assert fit.mean_fit is not None
    return pilot.problem.prior.coefficients(fit.mean_fit.conditional.factor.compute_compressed_root())
