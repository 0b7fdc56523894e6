"""A learning rate for a gamma or beta likelihood whose shape does not describe the outcome.

The maximum-likelihood dispersion follows the logarithms of the outcomes, so under another distribution it misstates
the variance of the scores. The likelihood is then raised to the power information / variance of the scores, which
corrects the smoothness, and the covariance is a sandwich.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from jaxvcm.design.build import Design
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.selection import Baseline
from jaxvcm.inference.laplace.derivatives import compute_derivatives

TEST_ALPHA = 0.1
MIN_VARIANCE_RATIO = 1.1  # a smaller one is negligible, however significant
MAX_SANDWICH_COEFFICIENTS = 1000


def temper_likelihood(errors: ErrorModel, design: Design, baseline: Baseline) -> ErrorModel:
    """Return `errors`, with a `likelihood_power` if the information matrix test (White 1982) rejects."""
    rows = errors.rows
    family = design.family
    if family.is_location_family or not family.has_row_dispersion or rows.linearization is not None:
        return errors
    problem = rows.weight_problem(design.build_problem())
    derivatives = compute_derivatives(problem, baseline.eta, baseline.parameters)
    weights = problem.weights * np.ones(len(problem.y))
    squares = derivatives.score**2 / derivatives.working_weights
    ratio = float(np.average(squares, weights=weights))
    # The part of the squares that the estimate of the dispersion explains adds no sampling error to their mean.
    regressors = np.column_stack([np.ones(len(squares)), derivatives.parameter_scores])
    residuals = squares - regressors @ np.linalg.lstsq(regressors, squares)[0]
    log_error = np.sqrt(np.average(residuals**2, weights=weights) / weights.sum()) / ratio
    is_large = ratio > MIN_VARIANCE_RATIO**2  # one outlier can cause it, and then inflates `log_error` too
    if not is_large and abs(np.log(ratio)) < max(np.log(MIN_VARIANCE_RATIO), -ndtri(TEST_ALPHA / 2) * log_error):
        return errors
    needs_sandwich = errors.covariance_kind == "model" and design.spec.coefficient_count <= MAX_SANDWICH_COEFFICIENTS
    return replace(
        errors,
        covariance_kind="HC3" if needs_sandwich else errors.covariance_kind,
        rows=replace(rows, likelihood_power=rows.likelihood_power / ratio),
    )
