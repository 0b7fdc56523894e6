"""The sandwich covariance of any fitted model, and draws that have it."""

from dataclasses import replace

import numpy as np

from jaxvcm.core.problem import Problem
from jaxvcm.design.absorption.counts import compute_absorbed_leverage, count_unnested_effects
from jaxvcm.design.build import Design
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.inference.covariance import compute_bread
from jaxvcm.inference.laplace.derivatives import Derivatives
from jaxvcm.inference.sandwich import Bread, Meat, ScoreSample, apply_sandwich, compute_meat, match_model_covariance
from jaxvcm.linalg.precision import PriorPrecision, invert_correlations
from jaxvcm.options import CovarianceKind
from jaxvcm.posterior.containers import PosteriorDraws
from jaxvcm.posterior.marginals import draw_student_t_scales
from jaxvcm.records import FitRecord, ModelRecord
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.statistics.working_model import FLAT_PRIOR_SD, linearize_record

MIN_PRIOR_SD = 1e-10
MIN_FLAT_EDF = 0.5  # an innovation with less is determined by its prior, which is kept
MAX_SAMPLED_COEFFICIENTS = 100
MIN_DRAWS_PER_COEFFICIENT = 10


def build_score_sample(
    design: Design,
    errors: ErrorModel,
    problem: Problem,
    derivatives: Derivatives,
    kind: CovarianceKind,
    cluster_ids: np.ndarray | None,
) -> ScoreSample:
    """Return the scores of the fitted `problem`, with what a sandwich of this `kind` needs of absorbed effects."""
    row_counts = errors.get_row_counts(design.data)
    return ScoreSample(
        problem=problem,
        derivatives=derivatives,
        row_counts=row_counts,
        absorbed_count=count_unnested_effects(design, cluster_ids, is_exact=kind not in ("HC1", "CR1")),
        absorbed_leverage=compute_absorbed_leverage(design, row_counts) if kind == "HC3" else 0.0,
    )


@use_host_precision()
def compute_sandwich(record: ModelRecord, kind: CovarianceKind, cluster_ids: np.ndarray | None) -> tuple[Bread, Meat]:
    """Weak priors are made flat, and residuals are those of the mode, so that leverages of 1 are recognized."""
    design = record.require_design("A sandwich covariance")
    model = linearize_record(record, record.errors.fitted_rows)
    is_flat = design.unpenalized_mask & (model.prior_sd > 0) & (model.compute_edf() > MIN_FLAT_EDF)
    model = replace(model, prior_sd=np.where(is_flat, FLAT_PRIOR_SD, model.prior_sd))
    no_parameters = np.zeros((len(design.data), 0))
    derivatives = model.derivatives._replace(
        score=model.compute_row_scores(model.compute_mode()),
        parameter_scores=no_parameters,
        cross_information=no_parameters,
    )
    precision = PriorPrecision(
        np.maximum(model.prior_sd, MIN_PRIOR_SD) ** -2.0, invert_correlations(model.correlations)
    )
    bread = compute_bread(model.problem, derivatives, model.gram.pull_back(model.problem.prior), precision)
    sample = build_score_sample(design, record.errors, model.problem, derivatives, kind, cluster_ids)
    return bread, compute_meat(sample, bread, kind, cluster_ids)


def _has_noisy_covariance(record: FitRecord) -> bool:
    """Return whether the draws follow the curvature of a loss at a few rows, and nothing else that the bread lacks."""
    structure = record.structure
    has_fixed_prior = not (structure.priors or record.posterior.hyperparameters)
    has_many_draws = record.posterior.draw_count >= MIN_DRAWS_PER_COEFFICIENT * structure.coefficient_count
    return structure.family.loss is not None and has_fixed_prior and has_many_draws


def adjust_draws(record: FitRecord) -> PosteriorDraws:
    """Return draws with the same mean, the sandwich covariance, and the tails of its Student t."""
    posterior = record.posterior
    bread, meat = compute_sandwich(record, record.errors.sandwich_kind, record.errors.cluster_ids)
    deviations = posterior.flat_coefficients - posterior.mean
    if _has_noisy_covariance(record):
        deviations = match_model_covariance(deviations, bread)
    deviations = apply_sandwich(deviations, bread, meat)
    degrees_of_freedom = meat.degrees_of_freedom
    if meat.leverages is not None:
        matrix = record.structure.estimable_matrix
        matrix = matrix[:: -(-matrix.shape[0] // MAX_SAMPLED_COEFFICIENTS)]
        degrees_of_freedom = float(np.median(meat.leverages.compute_degrees_of_freedom(matrix)))
    deviations *= np.reshape(draw_student_t_scales(degrees_of_freedom, len(deviations)), (-1, 1))
    coefficients = posterior.mean + deviations - deviations.mean(axis=0)
    return replace(posterior, coefficients=coefficients.reshape(posterior.coefficients.shape))
