"""From an optimum to its `EstimateRecord`: the covariance, the parameters and the log-likelihood."""

from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from jaxvcm.core.arrays import Values, get_block_slices
from jaxvcm.core.scale_models import get_scale_site
from jaxvcm.design.correlated_terms import find_correlated_blocks, get_correlation_names
from jaxvcm.design.spec import Spec
from jaxvcm.error_models.covariance import compute_error_model_meat
from jaxvcm.error_models.model import ErrorModel
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.inference.covariance import (
    compute_bread,
    compute_model_covariance,
    compute_parameter_errors,
    compute_prior_precision,
)
from jaxvcm.inference.group_quadrature import integrate_groups, needs_group_quadrature
from jaxvcm.inference.laplace.scale_uncertainty import compute_scale_uncertainty
from jaxvcm.inference.point_estimation import PointEstimate
from jaxvcm.inference.sandwich import Bread, Meat, apply_sandwich, compute_meat
from jaxvcm.inference.status import Status
from jaxvcm.linalg.gram import Gram
from jaxvcm.linalg.grouped_covariance import add_outer_product, to_dense_covariance
from jaxvcm.options import OptimizationMethod
from jaxvcm.posterior.containers import GaussianPosterior
from jaxvcm.posterior.satterthwaite import GroupScale
from jaxvcm.records import EstimateRecord, ModelRecord, OptimizationInfo
from jaxvcm.statistics.marginal_criteria import compute_marginal_log_density
from jaxvcm.statistics.residuals import compute_residuals
from jaxvcm.statistics.sandwich import build_score_sample
from jaxvcm.statistics.working_model import FLAT_PRIOR_SD, flatten_mean_priors

MAX_STUDENT_T_GROUPS = 100
MIN_GROUP_CURVE_DF = 4  # one of a curve's scales is often near 0, where the error of its logarithm is no guide
EDF_DECIMALS = 8  # so that an unpenalized model has a whole number of parameters


@dataclass(frozen=True, eq=False)
class Optimum:
    """`gram` is set if the estimate has other working weights than the solver's last state."""

    working: WorkingDesign
    point: PointEstimate
    gram: Gram | None = None


def build_estimate_record(optimum: Optimum, errors: ErrorModel, method: OptimizationMethod) -> EstimateRecord:
    design = optimum.working.design
    point = optimum.point
    state = point.solution.state
    precision = compute_prior_precision(point.problem.prior, state)
    arguments = (point.problem, state.derivatives, optimum.gram or state.quadratic.gram, precision)
    bread = meat = None
    if errors.covariance_kind == "model":
        covariance, parameter_variances, edf = compute_model_covariance(*arguments)
        is_student_t = design.family.is_quadratic
        residual_df = design.data.total_weight - design.spec.absorbed_count - edf
        degrees_of_freedom = max(residual_df, 1.0) if is_student_t else np.inf
    else:
        bread = compute_bread(*arguments)
        edf = bread.edf - len(bread.parameter_root)
        meat = _compute_meat(optimum, errors, bread)
        whitened = meat.matrix + meat.worst_case + bread.penalty
        covariance = bread.root @ whitened @ bread.root.T
        parameter_variances = np.vecdot(bread.parameter_root @ whitened, bread.parameter_root)
        degrees_of_freedom = meat.get_coefficient_degrees_of_freedom(len(covariance))
    prior = point.problem.prior.drop_non_gaussian_priors()
    values = state.hyperparameters
    parameters: Values = {name: values[name] for name in prior.parameters}
    parameter_errors = compute_parameter_errors(point.problem, values, parameter_variances, edf)
    if optimum.working.errors.linearization is not None:
        parameters = {name: each.value for name, each in errors.family_parameters.items()}
        parameter_errors = {name: each.summarize(1)[1] for name, each in errors.family_parameters.items()}
    innovations = point.solution.innovations
    is_converged = point.solution.status is Status.CONVERGED
    scale_factor, log_scale_errors = compute_scale_uncertainty(point.problem.prior, state, is_point_estimate=True)
    integrates_groups = is_converged and method != "firth" and needs_group_quadrature(point.problem, state)
    if integrates_groups:
        quadrature = integrate_groups(point.problem, state)
        innovations, edf, is_converged = quadrature.innovations, quadrature.edf, quadrature.is_converged
        covariance = quadrature.covariance
        if bread is not None and meat is not None:
            covariance = apply_sandwich(apply_sandwich(to_dense_covariance(covariance), bread, meat).T, bread, meat)
        if len(quadrature.scales) == len(log_scale_errors):  # its covariance includes these scales' uncertainty
            scale_factor = scale_factor[:, :0]
        values = values | quadrature.scales
        log_scale_errors |= quadrature.log_scale_errors
    covariance = add_outer_product(covariance, scale_factor)
    scales = prior.report_correlations(
        {name: values[name] for name in prior.get_hyperpriors() if not np.ndim(values[name])}
    )
    correlation_names = get_correlation_names(design.spec)
    for name, error in log_scale_errors.items():
        parameter_errors[name] = error * (1 - scales[name] ** 2 if name in correlation_names else scales[name])
    max_prior_sd = np.where(design.unpenalized_mask, FLAT_PRIOR_SD, np.inf)
    prior_sd = np.minimum(prior.compute_moments(values).effective_sd, max_prior_sd)
    group_scales = _get_group_scales(design.spec, scales, log_scale_errors) if meat is None else ()
    posterior = GaussianPosterior(
        mean=prior.coefficients(innovations),
        covariance=covariance,
        hyperparameters={name: np.float64(value) for name, value in (parameters | scales).items()},
        prior_sd=flatten_mean_priors(design.spec, prior_sd),
        degrees_of_freedom=degrees_of_freedom,
        leverages=None if meat is None else meat.leverages,
        group_scales=group_scales,
        scale_root=scale_factor if group_scales and scale_factor.size else None,
    )
    model = ModelRecord(structure=design.structure, design=design, posterior=posterior, errors=errors)
    error_parameter_count: float = len(errors.parameters) if optimum.working.errors.components else 0
    if np.ndim(optimum.working.errors.variance_ratio):
        error_parameter_count = errors.parameter_count
    info = OptimizationInfo(
        method=method,
        converged=is_converged,
        log_likelihood=_compute_log_likelihood(optimum, model, integrates_groups),
        parameter_count=round(edf, EDF_DECIMALS)
        + design.spec.absorbed_count
        + len(design.prior.parameters)
        + error_parameter_count,
        parameter_errors={name: float(error) for name, error in parameter_errors.items()},
    )
    return EstimateRecord(
        structure=design.structure,
        design=design,
        posterior=posterior,
        errors=errors,
        optimization_info=info,
        loss_trace=_build_loss_trace(point, info),
        mode=replace(state.parameters, innovations=point.solution.innovations),
    )


def _get_group_scales(spec: Spec, scales: Values, log_errors: dict[str, float]) -> tuple[GroupScale, ...]:
    """Return the scales of the terms that have few groups."""
    group_scales = []
    precision_rows = _get_precision_rows(spec, scales)
    for term, span in zip(spec.terms, get_block_slices(spec.expanded_block_sizes)[1:]):
        if term.basis.is_numeric or term.basis.bin_count > MAX_STUDENT_T_GROUPS:
            continue
        if term.along is not None and spec.layout.copy_count > 1:  # the effects of one scale are not consecutive
            continue
        start = span.start
        min_df = min(MIN_GROUP_CURVE_DF, term.basis.bin_count - 1)
        max_log_error = np.inf if term.along is None else (2 * min_df) ** -0.5
        for suffix, functions in groupby(term.basis.get_scale_suffixes()):
            name = f"{term.name}.{suffix}"
            stop = start + len(list(functions)) * term.basis.bin_count * spec.layout.copy_count
            log_error = min(log_errors[name], max_log_error)
            group_scales.append(GroupScale(start, stop, float(scales[name]), log_error, precision_rows.get(start, ())))
            start = stop
    return tuple(group_scales)


def _get_precision_rows(spec: Spec, scales: Values) -> dict[int, tuple[tuple[int, float], ...]]:
    """Return the `precision_row` of each correlated term, by its start."""
    rows: dict[int, tuple[tuple[int, float], ...]] = {}
    for blocks in find_correlated_blocks(spec):
        terms = spec.terms[blocks.block_index - 1 :][: len(blocks.labels)]
        starts = [get_block_slices(spec.expanded_block_sizes)[spec.get_block_index(term)].start for term in terms]
        sd = np.array([scales[get_scale_site(term.name)] for term in terms])
        precision = np.linalg.inv(blocks.build_matrix(scales)) / sd / sd[:, None]
        rows |= {start: tuple(zip(starts, row)) for start, row in zip(starts, precision.tolist())}
    return rows


def _compute_meat(optimum: Optimum, errors: ErrorModel, bread: Bread) -> Meat:
    design = optimum.working.design
    derivatives = optimum.point.solution.state.derivatives
    sample = build_score_sample(
        design, errors, optimum.point.problem, derivatives, errors.sandwich_kind, errors.cluster_ids
    )
    if errors.has_parametric_meat:
        return compute_error_model_meat(design, errors, sample, bread)
    return compute_meat(sample, bread, errors.sandwich_kind, errors.cluster_ids)


def _compute_log_likelihood(optimum: Optimum, model: ModelRecord, has_moved: bool) -> float:
    """A quasi-likelihood or a working model has none, so those sum the rows' marginal log densities.

    So does an estimate that `has_moved` from the optimum.
    """
    working = optimum.working
    rows = working.errors
    weights = working.design.data.weights
    if (loss := working.family.loss) is not None:  # the asymmetric Laplace likelihood, at its best scale
        total_weight = working.design.data.total_weight
        residuals = compute_residuals(model, "response").to_numpy()
        mean_loss = max(np.sum(weights * loss.compute_exact(residuals)) / total_weight, np.finfo(float).tiny)
        return float(total_weight * (np.log(loss.information / mean_loss) - 1))
    is_quasi = np.ndim(rows.variance_ratio) and not working.family.is_location_family
    if has_moved or is_quasi or rows.linearization is not None or (rows.components and model.errors.cluster_counts):
        row_weights = 1.0 if working.design.family.has_row_dispersion and np.ndim(rows.precision) else weights
        return float(np.sum(row_weights * compute_marginal_log_density(model)))
    problem = optimum.point.problem
    log_likelihood = optimum.point.compute_log_likelihood()
    if working.is_whitened:
        log_likelihood += np.sum(problem.weights * working.log_jacobian)
        log_likelihood -= 0 if problem.latent is None else problem.latent.log_determinant / 2
    return float(log_likelihood / rows.likelihood_power)


def _build_loss_trace(point: PointEstimate, info: OptimizationInfo) -> np.ndarray:
    """Restore the constant of the log-likelihood, which the solver's steps omit."""
    final_loss = point.solution.state.compute_penalty(point.solution.innovations) - info.log_likelihood
    if not len(point.losses):
        return np.array([final_loss])
    return point.losses + final_loss - point.losses[-1] if info.converged else point.losses
