"""Fitting by optimization."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxvcm.design.build import Design
from jaxvcm.design.description import get_unused_prior_warnings
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.request import ErrorRequest
from jaxvcm.error_models.resolution import build_baseline, build_textbook_errors, resolve_errors
from jaxvcm.error_models.selection import Baseline
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.errors import ConvergenceWarning, DataError, check_choice, warn
from jaxvcm.fitting.covariance_options import CovariancePlan, resolve_covariance
from jaxvcm.fitting.estimates import Optimum, build_estimate_record
from jaxvcm.fitting.limits import check_covariance_memory, check_sandwich_size
from jaxvcm.fitting.quantiles import correct_optimum
from jaxvcm.fitting.separation import describe_separation
from jaxvcm.inference.flat_priors import SoftLogUniform
from jaxvcm.inference.point_estimation import compute_point_estimate
from jaxvcm.options import CovarianceType, OptimizationMethod
from jaxvcm.records import EstimateRecord
from jaxvcm.results.estimate import Estimate
from jaxvcm.results.warnings import emit_result_warnings
from jaxvcm.runtime.precision import use_host_precision

if TYPE_CHECKING:
    import optax


def optimize_model(
    design: Design,
    request: ErrorRequest,
    method: OptimizationMethod,
    optimizer: optax.GradientTransformation | None,
    cov: CovarianceType,
) -> Estimate:
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise DataError(f"optimizer must be an optax optimizer, such as optax.adam(0.05); got {optimizer!r}.")
    estimate = Estimate(compute_estimate_record(design, request, method, optimizer, cov))
    if estimate.converged:
        emit_result_warnings(estimate)
    else:
        remedy = "Change its learning rate, or leave optimizer out" if optimizer else "Try method='map', or fewer bins"
        step_count = len(estimate.loss_trace) - 1
        warn(f"The optimizer has not converged after {step_count:,} steps. {remedy}.", ConvergenceWarning)
    return estimate


def compute_estimate_record(
    design: Design,
    request: ErrorRequest,
    method: OptimizationMethod,
    optimizer: optax.GradientTransformation | None,
    cov: CovarianceType,
) -> EstimateRecord:
    _validate_request(design, method)
    plan = resolve_covariance(design, request, cov)
    kind = plan.kind
    if kind != "model" and (kind != "error_model" or design.spec.block_diagonal_term_count):
        check_sandwich_size(design, "Use cov='model'.")
    if method == "map":
        for message in get_unused_prior_warnings(design):
            warn(message)
    with use_host_precision():
        if design.family.loss is None:
            optimum, errors = _optimize_likelihood(design, plan, method, optimizer, cov)
        else:
            optimum, errors = _optimize_quantile(design, request, method, optimizer, cov)
        return build_estimate_record(optimum, errors, method)


def _optimize_likelihood(
    design: Design,
    plan: CovariancePlan,
    method: OptimizationMethod,
    optimizer: optax.GradientTransformation | None,
    cov: CovarianceType,
) -> tuple[Optimum, ErrorModel]:
    optimum = _find_optimum(WorkingDesign(design, build_textbook_errors(plan.request, design).rows), method, optimizer)
    state = optimum.point.solution.state
    errors = resolve_planned_errors(design, plan, cov, lambda: build_baseline(design, state, True))
    is_tempered = errors.rows.likelihood_power != optimum.working.errors.likelihood_power
    if not plan.keeps_coefficients and (errors.rows.components or np.ndim(errors.rows.variance_ratio) or is_tempered):
        optimum = _find_optimum(WorkingDesign(design, errors.rows), method, optimizer)
    return optimum, errors


def resolve_planned_errors(
    design: Design, plan: CovariancePlan, cov: CovarianceType, get_baseline: Callable[[], Baseline]
) -> ErrorModel:
    """Return the error model, with the covariance that `cov` selects. `get_baseline` gives the textbook fit."""
    request, kind, keeps_coefficients = plan
    errors = resolve_errors(
        request,
        design,
        lambda *_: get_baseline(),
        allows_latent=not kind.startswith("HC"),
        keeps_coefficients=keeps_coefficients,
    )
    has_automatic_clusters = errors.options.cluster != request.options.cluster
    if (cov, kind) != ("auto", "model") and not has_automatic_clusters:  # otherwise the error model decides
        is_decided = kind == "error_model" and errors.is_textbook
        errors = replace(errors, covariance_kind=errors.covariance_kind if is_decided else kind)
    return errors


def _optimize_quantile(
    design: Design,
    request: ErrorRequest,
    method: OptimizationMethod,
    optimizer: optax.GradientTransformation | None,
    cov: CovarianceType,
) -> tuple[Optimum, ErrorModel]:
    """The scale of the loss comes first. Every covariance is a sandwich, so `cov` selects only its units."""
    if cov == "model":
        request = request.disable_automatic_options("dispersion", "correlation")
    elif cov in ("HC0", "HC1"):
        request = request.disable_automatic_options("correlation")
    errors = resolve_errors(request, design)
    if cov == "CR1":
        errors = replace(errors, covariance_kind=cov)
    return correct_optimum(_find_optimum(WorkingDesign(design, errors.rows), method, optimizer)), errors


def _find_optimum(
    working: WorkingDesign, method: OptimizationMethod, optimizer: optax.GradientTransformation | None
) -> Optimum:
    design = working.design
    if method == "firth" and working.family.is_quadratic:  # a working response is finite without the correction
        method = "mle"
    point = compute_point_estimate(working.build_problem(), working.gram, design.unpenalized_mask, method, optimizer)
    if point.solution.divergent_direction is not None:
        raise DataError(describe_separation(design, point.solution.divergent_direction))
    sigma_prior = point.problem.prior.parameters.get("sigma")
    if (
        working.family.is_location_family
        and not working.family.is_quadratic
        and isinstance(sigma_prior, SoftLogUniform)
        and sigma_prior.is_at_boundary(point.solution.state.hyperparameters["sigma"])
    ):
        raise DataError(
            f"So many outcomes are tied that the likelihood of family={design.family.name!r} grows without bound as "
            "sigma falls. Use another family."
        )
    return Optimum(working, point)


def _validate_request(design: Design, method: OptimizationMethod) -> None:
    check_choice("method", method, OptimizationMethod)
    if method == "firth" and not design.family.has_fixed_dispersion:
        raise DataError("method='firth' is for the Bernoulli, binomial and Poisson families. Use 'mle' or 'map'.")
    if method == "firth" and design.spec.absorption is not None:
        raise DataError("method='firth' cannot be used with absorbed effects. Use 'mle' or 'map', or write C(g).")
    unpenalized_count = design.unpenalized_mask.sum() + design.spec.absorbed_count
    if method == "mle" and design.family.is_location_family and design.data.total_weight <= unpenalized_count:
        weights_note = " Frequency weights count rows; see weight_type." if design.spec.weights else ""
        raise DataError(
            f"{unpenalized_count} unpenalized coefficients fit {design.data.total_weight:g} rows exactly, which leaves "
            f"nothing to estimate sigma from. Use fewer terms or bins, or method='map'.{weights_note}"
        )
    if method == "firth":  # its leverages need a dense covariance
        check_covariance_memory(design, "Use method='mle' or 'map'.")
