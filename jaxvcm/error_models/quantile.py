"""The error model of a quantile: each row's scale, and the units within which rows are dependent.

The dispersion terms are fitted to the absolute residuals of the median, and give the relative scales. Correlation is
not estimated: its terms define clusters, whose design effect lowers the learning rate, so that curves do not follow
the noise that the rows of a cluster share.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from jaxvcm.core.noise import Noise
from jaxvcm.core.pinball import PinballLoss
from jaxvcm.core.problem import Problem
from jaxvcm.design.build import Design
from jaxvcm.error_models.components import Component, build_component, find_independent_units
from jaxvcm.error_models.correlation_selection import SELECTION_ALPHA
from jaxvcm.error_models.correlation_tests import find_correlation_patterns
from jaxvcm.error_models.dispersion import DispersionFit, start_dispersion_fit
from jaxvcm.error_models.estimation import MAX_ROUNDS, PENALIZED_TOLERANCE
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.options import AUTO, MAX_CLUSTER_WAYS, NONE
from jaxvcm.error_models.pilot import build_pilot
from jaxvcm.error_models.quantile_pilot import QuantileFit, dither_ties, fit_quantile
from jaxvcm.error_models.request import ErrorRequest
from jaxvcm.error_models.selection import (
    MAX_SCREENED_ROWS,
    MIN_ROWS,
    Baseline,
    build_selected_dispersion,
    get_dispersion_sources,
    select_dispersion_sources,
)
from jaxvcm.error_models.tempering import MAX_SANDWICH_COEFFICIENTS
from jaxvcm.error_models.variance_tests import MAX_ABSOLUTE_RESIDUAL
from jaxvcm.errors import DataError
from jaxvcm.inference.laplace.initialization import get_initial_state
from jaxvcm.inference.quantile_correction import compute_quantile_derivatives
from jaxvcm.inference.sandwich import ScoreSample
from jaxvcm.linalg.products import compute_predictor

DISPERSION_ALPHA = 0.1  # a needless term costs little, and a missing one misstates the density
MIN_TAIL_ROWS = 1.0
TEMPERING_ROUNDS = 3
INITIAL_DESIGN_EFFECT = 8.0  # from above, since curves that follow the clusters' noise hide it
MIN_CLUSTERS = 5
MEDIAN = 0.5


def resolve_quantile_errors(
    request: ErrorRequest, design: Design, textbook: ErrorModel, is_shared_by_sweep: bool
) -> ErrorModel:
    """`variance_ratio` is the squared scale. Without smoothed terms or bins to compare, the rows have equal weights."""
    loss = design.family.loss
    assert loss is not None
    _check_tail_rows(loss, design)
    options = request.options
    automatic_options = tuple(name for name in textbook.automatic_options if name != "dispersion")
    if options.dispersion == AUTO and len(design.data) >= MIN_ROWS:
        automatic_options = ("dispersion", *automatic_options)
    precision = textbook.rows.precision
    initial_scales = get_initial_state(design.build_problem(slice(1)), None).hyperparameters
    pilot = build_pilot(design, precision, is_flexible=is_shared_by_sweep, scales=initial_scales)
    problem = replace(pilot.problem, y=dither_ties(pilot.problem.y))
    relative_scales = np.ones(len(problem.y)) / np.sqrt(precision)
    power = textbook.rows.likelihood_power
    terms, dispersion_design, components = options.dispersion, request.dispersion_design, request.components
    median_fit = fit_quantile(problem, MEDIAN, relative_scales, power)
    residuals = median_fit.residuals / relative_scales
    if "dispersion" in automatic_options:
        terms, dispersion_design = _select_dispersion(request, design, residuals, problem.y - median_fit.residuals)
    dispersion_fit = None
    if dispersion_design is not None:
        dispersion_fit = _fit_dispersion(dispersion_design, residuals, problem)
        relative_scales = relative_scales * np.sqrt(dispersion_fit.variance_ratio)
    if "correlation" in automatic_options:
        components = _select_components(request, design, median_fit.residuals / relative_scales, median_fit)
    errors = _add_clusters(textbook, components)
    is_penalized = bool(design.prior.drop_non_gaussian_priors().get_hyperpriors())
    is_small = design.spec.coefficient_count <= MAX_SANDWICH_COEFFICIENTS
    if errors.cluster_ids is not None and is_penalized and is_small:
        fit, power = _fit_clustered(problem, loss, relative_scales, errors, design, median_fit)
    else:
        fit = fit_quantile(problem, loss.tau, relative_scales, power, median_fit)
    squared_scales = (fit.scale * relative_scales) ** 2 * precision
    rows = replace(textbook.rows, variance_ratio=squared_scales, likelihood_power=power)
    is_weighted = is_penalized or is_shared_by_sweep or not is_small
    is_weighted = (is_weighted and options.weight_type != "sampling") or request.dispersion_design is not None
    if dispersion_fit is not None and not is_weighted:
        common_scale = 1 / np.mean(squared_scales**-0.5)
        rows = replace(rows, variance_ratio=np.full(len(problem.y), common_scale**2), predictive_ratio=squared_scales)
    if errors.cluster_ids is None and (is_small or errors.has_sandwich):
        errors = replace(errors, covariance_kind="kernel")
    return replace(
        errors,
        options=replace(errors.options, dispersion=NONE if dispersion_fit is None else terms),
        automatic_options=automatic_options,
        dispersion=None if dispersion_fit is None else dispersion_fit.build_model(design.family, fit.scale),
        is_dispersion_weighted=rows.predictive_ratio is None,
        rows=rows,
    )


def _check_tail_rows(loss: PinballLoss, design: Design) -> None:
    row_count = design.data.total_weight
    tail_probability = min(loss.tau, 1 - loss.tau)
    if row_count * tail_probability < MIN_TAIL_ROWS:
        raise DataError(
            f"tau={loss.tau:g} lies beyond all of the {row_count:,g} rows: it needs "
            f"{MIN_TAIL_ROWS / tail_probability:,.0f} or more. Use a tau nearer to 0.5, or another family."
        )
    if row_count <= design.unpenalized_mask.sum() + 1:
        raise DataError(
            f"{design.unpenalized_mask.sum()} unpenalized coefficients leave too few of the {row_count:g} rows to "
            "estimate the density at the quantile. Use fewer terms or bins."
        )


def _select_dispersion(
    request: ErrorRequest, design: Design, residuals: np.ndarray, eta: np.ndarray
) -> tuple[str, Design | None]:
    sources = select_dispersion_sources(
        design,
        get_dispersion_sources(design, not (request.options.cluster or request.components)),
        residuals,
        Baseline(eta, {}, 0.0, {}),
        DISPERSION_ALPHA,
        row_index=slice(None, None, -(-len(eta) // MAX_SCREENED_ROWS)),
    )
    return build_selected_dispersion(request, design, sources) or (NONE, None)


def _fit_dispersion(design: Design, residuals: np.ndarray, problem: Problem) -> DispersionFit:
    """Fit the mean of the absolute residuals, which are clipped, so that the noise needs no moments."""
    fit = start_dispersion_fit(design)
    noise = Noise(np.ones(len(residuals)))
    for _ in range(MAX_ROUNDS):
        spread = np.abs(residuals) * np.exp(-fit.log_sd)
        spread = np.minimum(spread, MAX_ABSOLUTE_RESIDUAL * np.median(spread))
        # Like a squared normal residual, it has mean 1 and a slope of 2 in the log scale.
        fit = fit.take_step(
            2 * spread / np.average(spread, weights=problem.weights * noise.sd) - 1, problem.weights, noise
        )
        if fit.step_size < PENALIZED_TOLERANCE:
            break
    return fit


def _select_components(
    request: ErrorRequest, design: Design, residuals: np.ndarray, fit: QuantileFit
) -> tuple[Component, ...]:
    """Return the most significant pattern of each kind."""
    limit = MAX_ABSOLUTE_RESIDUAL * np.median(np.abs(residuals))
    # The residuals leave their own row out, but still have the correlation that the fit induces.
    patterns = find_correlation_patterns(design, np.clip(residuals, -limit, limit), fit.mean_fit.edf / len(residuals))
    min_z_score = -ndtri(SELECTION_ALPHA / max(len(patterns), 1))
    terms = {pattern.term.kind: pattern.term for pattern in reversed(patterns) if pattern.z_score > min_z_score}
    if "shared" in terms and "ar1" in terms and terms["ar1"].groups is None:
        del terms["shared"]  # blocks of times contain it
    components = [build_component(term, request.frame, is_latent=True) for term in terms.values()]
    return tuple(each for each in components if find_independent_units(each).max() + 1 >= MIN_CLUSTERS)


def _add_clusters(errors: ErrorModel, components: tuple[Component, ...]) -> ErrorModel:
    if not components:
        return errors
    ways = [*([] if errors.cluster_ids is None else errors.cluster_ids), *map(find_independent_units, components)]
    name = " + ".join(component.name for component in components)
    if len(ways) > MAX_CLUSTER_WAYS:
        raise DataError(
            f"Under family='quantile', cluster= and correlation={name!r} define {len(ways)} ways of clusters; the "
            f"limit is {MAX_CLUSTER_WAYS}. Remove one."
        )
    return replace(
        errors,
        options=replace(errors.options, correlation=name),
        covariance_kind="CR2",
        cluster_ids=np.array(ways),
        cluster_counts=tuple(int(ids.max()) + 1 for ids in ways),
    )


def _fit_clustered(
    problem: Problem,
    loss: PinballLoss,
    relative_scales: np.ndarray,
    errors: ErrorModel,
    design: Design,
    median_fit: QuantileFit,
) -> tuple[QuantileFit, float]:
    """Return the fit and its likelihood power: the fitted values' variance by the model, over that by the clusters."""
    assert errors.cluster_ids is not None
    prior = problem.prior
    max_power = errors.rows.likelihood_power
    power = max_power / INITIAL_DESIGN_EFFECT
    for _ in range(TEMPERING_ROUNDS):
        fit = fit_quantile(problem, loss.tau, relative_scales, power, median_fit)
        scaled = replace(problem, trials=1 / (fit.scale * relative_scales))
        eta = compute_predictor(problem.rows, prior.coefficients(fit.mean_fit.innovations))
        derivatives = compute_quantile_derivatives(scaled, eta, problem.total_weight)
        sample = ScoreSample(problem=scaled, derivatives=derivatives, row_counts=errors.get_row_counts(design.data))
        root = prior.coefficients(fit.mean_fit.conditional.factor.solve_upper(np.eye(len(prior.loc)))).T
        row_variance = np.vdot(root, sample.sum_outer_products() @ root)
        design_effects = []
        for ids in errors.cluster_ids:
            cluster_count = ids.max() + 1
            lost_count = min(fit.mean_fit.edf, cluster_count / 2)  # the fit removes these dimensions of the scores
            variance = np.sum((sample.sum_by_cluster(ids) @ root) ** 2) / row_variance
            design_effects.append(variance + max(variance - 1, 0) * lost_count / (cluster_count - lost_count))
        power = max_power / max(1.0, *design_effects)
    return fit, power
