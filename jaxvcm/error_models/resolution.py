"""From a `Model`'s error options to the fitted `ErrorModel` that its results carry."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxvcm.core.families import ResponseFamily
from jaxvcm.design.build import Design
from jaxvcm.error_models.components import Component
from jaxvcm.error_models.correlation import get_parameters
from jaxvcm.error_models.dispersion import has_group_terms, start_dispersion_fit
from jaxvcm.error_models.estimation import ErrorFit, compute_component_errors, fit_dispersion_about_mean, fit_errors
from jaxvcm.error_models.hausman import has_confounded_effects
from jaxvcm.error_models.model import ErrorModel, ErrorParameter, RowErrors
from jaxvcm.error_models.options import AUTO, NONE
from jaxvcm.error_models.panel_clusters import select_clusters
from jaxvcm.error_models.pilot import Pilot, build_pilot, is_flexible
from jaxvcm.error_models.quantile import resolve_quantile_errors
from jaxvcm.error_models.request import ErrorRequest
from jaxvcm.error_models.selection import Baseline, Selection, get_automatic_options, select_errors
from jaxvcm.error_models.tempering import MAX_SANDWICH_COEFFICIENTS, temper_likelihood
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.errors import DataError, warn
from jaxvcm.inference.laplace.initialization import find_posterior_mode
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.linalg.factors import is_nested
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.posterior.marginals import draw_standard_normal
from jaxvcm.runtime.precision import use_host_precision

BASELINE_TOLERANCE_SD = 0.2
MIN_ABSORBED_FRACTION = 0.99
MAX_CLUSTER_SLOPES = 3
MAX_PANEL_WORKING_ROWS = 50_000  # projected rows are dense, which makes each step of the working model slow
MIN_CLUSTER_SCALE = 0.03  # relative to the rows' own noise


def build_textbook_errors(request: ErrorRequest, design: Design) -> ErrorModel:
    """Return the error model that has only the weights and the clusters."""
    weights = design.data.weights
    likelihood_power = 1.0
    if request.options.weight_type == "sampling" and design.prior.get_hyperpriors():
        likelihood_power = float(np.mean(weights) ** 2 / np.mean(weights**2))  # Kish's effective sample size, over n
    cluster_ids = request.cluster_ids
    return ErrorModel(
        options=replace(request.options, dispersion=NONE, correlation=NONE),
        covariance_kind=request.get_default_covariance(),
        automatic_options=get_automatic_options(request, design),
        weight_scale=request.weight_scale,
        cluster_counts=() if cluster_ids is None else tuple((cluster_ids.max(axis=1) + 1).tolist()),
        rows=RowErrors(precision=request.get_precision(design), likelihood_power=likelihood_power),
        cluster_ids=cluster_ids,
        cluster_labels=tuple(pd.Index(request.frame[name].unique(), name=name) for name in request.options.cluster),
    )


def fit_baseline(design: Design, textbook: ErrorModel) -> Baseline:
    working = WorkingDesign(design, textbook.rows)
    state = find_posterior_mode(working.build_problem(), working.gram, tolerance_sd=BASELINE_TOLERANCE_SD)
    return build_baseline(design, state, False)


def build_baseline(design: Design, state: LaplaceState, has_scores_at_mode: bool) -> Baseline:
    """An unweighted Gaussian model's scores are its residuals, which saves a pass over the design matrix."""
    if has_scores_at_mode and design.family.is_quadratic and not design.spec.weights:
        eta = design.data.values[design.spec.outcome] - state.derivatives.score / state.derivatives.working_weights
    else:
        eta = compute_predictor(design.build_design_matrix(), design.prior.coefficients(state.newton_iterate))
    parameters = {name: state.hyperparameters[name] for name in design.prior.parameters}
    return Baseline(
        eta,
        parameters,
        float(state.conditional.compute_edf().sum()) + design.spec.absorbed_count,
        state.hyperparameters,
    )


@use_host_precision()
def resolve_errors(
    request: ErrorRequest,
    design: Design,
    get_baseline: Callable[[Design, ErrorModel], Baseline] = fit_baseline,
    *,
    is_shared_by_sweep: bool = False,
    allows_latent: bool = True,
    keeps_coefficients: bool = False,
) -> ErrorModel:
    """Select and estimate the error model. In a sweep, `design` is the largest, and estimation uses smooth curves.

    With `keeps_coefficients`, the caller reports the textbook estimate.
    """
    textbook = build_textbook_errors(request, design)
    if design.family.loss is not None:
        return resolve_quantile_errors(request, design, textbook, is_shared_by_sweep)
    cluster_components = _build_cluster_components(request, design)
    if not (textbook.automatic_options or request.dispersion_design or request.components or cluster_components):
        return textbook
    baseline = get_baseline(design, textbook)
    tests_clusters = design.spec.absorption is not None and "correlation" in textbook.automatic_options
    if tests_clusters and (cluster := select_clusters(request, design, baseline, allows_latent)):
        errors = resolve_errors(
            request.replace_cluster(cluster),
            design,
            lambda *_: baseline,
            is_shared_by_sweep=is_shared_by_sweep,
            keeps_coefficients=keeps_coefficients,
        )
        return replace(errors, automatic_options=textbook.automatic_options)
    selection = select_errors(
        request, design, baseline, allows_latent and not has_group_terms(request.dispersion_design)
    )
    for note in selection.notes:
        warn(note)
    if selection.dispersion_design is None and not selection.components and not cluster_components:
        return temper_likelihood(textbook, design, baseline) if "dispersion" in textbook.automatic_options else textbook
    pilot = selection.pilot
    fit = selection.fit or ErrorFit(eta=baseline.eta, parameters=baseline.parameters)
    if pilot is None or not (is_shared_by_sweep or is_flexible(design.spec)):
        pilot = build_pilot(design, textbook.rows.precision, is_flexible=is_shared_by_sweep, scales=baseline.scales)
        fit = replace(fit, mean_fit=None)
    fit = replace(fit, components=(*selection.components, *cluster_components))
    if not (pilot is selection.pilot and design.family.is_quadratic and not cluster_components):
        fit = fit_errors(pilot, fit)
    tests_confounding = cluster_components and not selection.components and not fit.has_diverged
    if tests_confounding and has_confounded_effects(pilot, fit, textbook.get_row_counts(design.data)):
        if selection.dispersion_design is None:
            return textbook
        fit = fit_errors(pilot, ErrorFit(eta=baseline.eta, parameters=baseline.parameters))
    residual_fit = None
    if selection.dispersion_design is not None and not fit.has_diverged:
        fit, residual_fit = _fit_dispersion(request, pilot, fit, selection.dispersion_design, keeps_coefficients)
    if not fit.has_diverged:
        errors = _build_errors(request, textbook, selection, pilot, fit, residual_fit, keeps_coefficients)
        return temper_likelihood(errors, design, baseline._replace(eta=fit.eta, parameters=fit.parameters))
    if request.names_error_model:
        raise DataError(
            f"The estimates diverge under {request.options}. Simplify those options, give the mean more terms, or use "
            "cluster=."
        )
    if not cluster_components:
        warn("The residuals are correlated, but the estimates diverge under that model. Name the units with cluster=.")
    return (
        textbook
        if cluster_components or not selection.components
        else resolve_errors(
            request.disable_automatic_options("correlation"),
            design,
            lambda *_: baseline,
            is_shared_by_sweep=is_shared_by_sweep,
            keeps_coefficients=keeps_coefficients,
        )
    )


def _fit_dispersion(
    request: ErrorRequest, pilot: Pilot, fit: ErrorFit, design: Design, keeps_coefficients: bool
) -> tuple[ErrorFit, ErrorFit | None]:
    """Return the fit weighted by the dispersion and None, or else `fit` and one that only describes its residuals.

    A dispersion that was not named may make the estimate more precise, but must not change what it estimates. Weights
    by group would do so under correlation, where a larger variance can absorb a group's level. Weights estimated
    from skewed counts or from clusters are correlated with the residuals, which makes tests reject too often.
    """
    start = replace(fit, dispersion=start_dispersion_fit(design))
    is_named = request.dispersion_design is not None or pilot.design.family.is_biased_by_dispersion
    if pilot.design.spec.absorption is not None:  # the projection holds only for the rows' own weights
        tries_weights = False
    elif keeps_coefficients:
        tries_weights = bool(fit.components)
    elif request.options.cluster:
        tries_weights = is_named
    elif fit.components:
        tries_weights = is_named or not has_group_terms(design)
    else:
        tries_weights = is_named or not _has_approximate_weights(pilot.design.family, design)
    if tries_weights:
        weighted = fit_errors(pilot, start, anchor=None if is_named else fit)
        if is_named or not weighted.has_diverged:
            return weighted, None
    return fit, fit_dispersion_about_mean(pilot, start)


def _build_cluster_components(request: ErrorRequest, design: Design) -> list[Component]:
    """Return random intercepts and slopes by cluster: a working model that keeps curves from fitting cluster noise."""
    terms = [term for term in design.spec.terms if term.basis.is_smoothed]
    if request.cluster_ids is None or not terms or design.spec.block_diagonal_term_count:
        return []
    if has_group_terms(request.dispersion_design) or design.family.has_classes:
        return []
    if design.spec.absorption is not None and (len(design.data) > MAX_PANEL_WORKING_ROWS or has_group_terms(design)):
        return []
    names = request.options.cluster
    components = [Component(name=f"cluster({name})", level_index=ids) for name, ids in zip(names, request.cluster_ids)]
    components = [component for component in components if component.level_count < len(design.data)]
    slope_terms = list({term.covariate: term for term in terms if term.covariate}.values())[:MAX_CLUSTER_SLOPES]
    for term in slope_terms if components else ():
        summary = design.data.summarize_product(term.covariate)
        loading = (design.data.compute_product(term.covariate) - summary.mean) / summary.sd
        if _is_spanned_by_effects(design, components[0]):
            cluster_ids = components[0].level_index
            loading = loading - (np.bincount(cluster_ids, loading) / np.bincount(cluster_ids))[cluster_ids]
        components.append(replace(components[0], name=f"{components[0].name}:{term.name}", loading=loading))
    return [component for component in components if not _is_absorbed(design, component)]


def _is_spanned_by_effects(design: Design, component: Component) -> bool:
    return any(is_nested(design.data.values[source], component.level_index) for source in design.spec.absorbed_sources)


def _is_absorbed(design: Design, component: Component) -> bool:
    """Return whether the ordinary columns span the effect, as they do with a dummy for each cluster."""
    if _is_spanned_by_effects(design, component):
        return not np.ndim(component.loading) or not np.mean(component.loading**2) > 1 - MIN_ABSORBED_FRACTION
    column_count = len(design.spec.columns)
    if column_count < component.level_count:
        return False
    effect = component.loading * draw_standard_normal("cluster", component.level_count)[component.level_index]
    weighted_effect = design.data.weights * effect
    cross = design.build_design_matrix().columns @ weighted_effect
    explained = cross @ np.linalg.solve(design.gram.dense[:column_count, :column_count], cross)
    return bool(explained > MIN_ABSORBED_FRACTION * (effect @ weighted_effect))


def _build_errors(
    request: ErrorRequest,
    textbook: ErrorModel,
    selection: Selection,
    pilot: Pilot,
    fit: ErrorFit,
    residual_fit: ErrorFit | None,
    keeps_coefficients: bool,
) -> ErrorModel:
    """`residual_fit` has the dispersion, if `fit` is not weighted by it."""
    assert fit.mean_fit is not None
    assert fit.linearization is not None
    family = pilot.design.family
    sigma = fit.mean_fit.sigma
    named_count = len(selection.components)
    components = fit.components[:named_count]
    components += tuple(each for each in fit.components[named_count:] if (each.scale or 0) > MIN_CLUSTER_SCALE)
    selected_names = {component.name for component in selection.components}
    parameters = {
        name: parameter
        for name, parameter in get_parameters(fit.components, compute_component_errors(pilot, fit)).items()
        if name.rpartition(".")[0] in selected_names
    }
    noise_fit = residual_fit or fit
    assert noise_fit.mean_fit is not None
    noise_sd = noise_fit.mean_fit.sigma
    dispersion = None
    rows = replace(textbook.rows, components=components)
    if components and not family.is_quadratic:
        rows = replace(rows, linearization=fit.linearization)
    if noise_fit.dispersion is not None:
        is_scaled = family.is_quadratic or family.has_fixed_dispersion
        value = float(noise_fit.parameters.get(family.dispersion_name or "", 1))
        dispersion = noise_fit.dispersion.build_model(
            family, noise_sd if is_scaled else value ** (family.dispersion_power / 2)
        )
        ratio = noise_fit.dispersion.variance_ratio * (noise_sd**2 if family.has_fixed_dispersion else 1)
        rows = replace(rows, variance_ratio=ratio) if residual_fit is None else replace(rows, predictive_ratio=ratio)
        if residual_fit is not None and family.has_fixed_dispersion and not keeps_coefficients:
            rows = replace(rows, variance_ratio=np.full(len(ratio), sigma**2))  # so that curves are smoothed enough
    if family.is_quadratic:
        family_parameters = {"sigma": ErrorParameter(noise_sd, (2 * pilot.problem.total_weight) ** -0.5)}
    else:
        family_parameters = {
            name: ErrorParameter(float(value), float(noise_fit.parameter_errors[name]))
            for name, value in noise_fit.parameters.items()
        }
    options = request.options
    covariance_kind = textbook.covariance_kind
    is_small = pilot.design.spec.coefficient_count <= MAX_SANDWICH_COEFFICIENTS
    is_approximate = residual_fit is not None or _has_approximate_weights(family, selection.dispersion_design)
    if (
        covariance_kind == "model"
        and is_approximate
        and (is_small or pilot.design.spec.absorption)
        and not rows.has_latent_effects
    ):
        covariance_kind = "HC3"
    return replace(
        textbook,
        covariance_kind=covariance_kind,
        options=replace(
            options,
            dispersion=(selection.dispersion_terms or NONE) if options.dispersion == AUTO else options.dispersion,
            correlation=" + ".join(component.name for component in selection.components) or NONE,
        ),
        dispersion=dispersion,
        parameters=parameters,
        family_parameters=family_parameters,
        sigma=sigma,
        is_dispersion_weighted=residual_fit is None,
        rows=rows,
    )


def _has_approximate_weights(family: ResponseFamily, dispersion_design: Design | None) -> bool:
    """A count's extra variance usually grows with its mean, which terms in the predictors only approximate."""
    has_predictors = dispersion_design is not None and dispersion_design.spec.coefficient_count > 1
    return has_predictors and not family.is_location_family
