"""Pointwise predictive scores where the fitted likelihood is not a product over rows.

    elpd_i = log p(y_i | estimate) - W_i x_i' V x_i,

with p the row's marginal density, W_i its information for the linear predictor, and V the covariance of the
coefficients under the error model or the clusters. The sum is the quasi-likelihood information criterion (QIC; Pan
2001): it estimates the score of rows that are independent of the fitted ones.
"""

import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.predictors import PredictorMatrix
from jaxvcm.design.absorption.counts import compute_absorbed_leverage
from jaxvcm.design.build import Design
from jaxvcm.error_models.model import RowErrors
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.inference.laplace.derivatives import compute_derivatives
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.records import ModelRecord
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.runtime.threads import map_row_chunks
from jaxvcm.statistics.cutpoints import order_cutpoints
from jaxvcm.statistics.pointwise import Pointwise


def get_row_family(record: ModelRecord, eta: Array, trials: Array, parameters: Values) -> tuple[ResponseFamily, Values]:
    """Return the marginal distribution of the training rows, which are the last axis of `eta`."""
    family = record.structure.family
    ratio = record.errors.rows.get_marginal_variance_ratio(family)
    return family.scale_variance(eta, trials, parameters, ratio) if np.ndim(ratio) else (family, parameters)


@use_host_precision()
def compute_marginal_log_density(record: ModelRecord, eta_shift: Array = 0.0) -> np.ndarray:
    """Return each training row's unweighted log density at the estimate."""
    problem = record.require_design("The log-likelihood").build_problem()
    eta = compute_predictor(problem.rows, record.posterior.mean) + eta_shift
    family, parameters = get_row_family(record, eta, problem.trials, record.get_family_parameters())
    if family.is_quadratic:  # compiles nothing
        sigma = parameters["sigma"]
        return -(((problem.y - eta) / sigma) ** 2 + np.log(2 * np.pi * sigma**2)) / 2
    return np.asarray(family.log_prob(problem.y, eta, problem.trials, parameters))


@use_host_precision()
def compute_marginal_pointwise(record: ModelRecord, covariance: np.ndarray, eta_shift: Array) -> Pointwise:
    """The parameters of the family and of the dispersion are charged equally to all rows."""
    design = record.require_design("The criterion")
    errors = record.errors
    variance = _compute_row_optimism(design, record, covariance)
    variance += compute_absorbed_leverage(design, errors.get_row_counts(design.data))
    dispersion_count = errors.parameter_count - len(errors.parameters)
    variance += (len(design.family.parameter_specs) + dispersion_count) / design.data.total_weight
    log_density = compute_marginal_log_density(record)
    elpd = (compute_marginal_log_density(record, eta_shift) if np.ndim(eta_shift) else log_density) - variance
    return Pointwise(lppd=log_density, elpd=elpd, variance=variance, pareto_k=np.zeros(len(variance)))


def compute_held_out_shift(record: ModelRecord, shifts: np.ndarray, cluster_ids: np.ndarray) -> np.ndarray:
    """Return the change of each row's predictor under its cluster's row of `shifts`, `(clusters, coefficients)`."""
    rows = record.require_design("The criterion").build_design_matrix()
    if isinstance(rows, PredictorMatrix):
        shifts = order_cutpoints(record, record.posterior.mean + shifts) - record.posterior.mean
        copies = [_multiply_by_cluster(rows.single_copy, shifts[:, index], cluster_ids) for index in rows.index]
        return np.vstack([*copies, shifts[:, rows.constant_slice][cluster_ids].T])
    return _multiply_by_cluster(rows, shifts, cluster_ids)


def _multiply_by_cluster(rows: DesignMatrix, shifts: np.ndarray, cluster_ids: np.ndarray) -> np.ndarray:
    eta_shift = sum(column * shifts[cluster_ids, index] for index, column in enumerate(rows.columns))
    return eta_shift + sum(weight * shifts[cluster_ids, index] for index, weight in rows.get_gathers())


def _compute_row_optimism(design: Design, record: ModelRecord, covariance: np.ndarray) -> np.ndarray:
    rows = record.errors.rows
    ratio = rows.dispersion_ratio
    problem = WorkingDesign(design, RowErrors(variance_ratio=ratio, precision=rows.precision)).build_problem()
    eta = compute_predictor(problem.rows, record.posterior.mean)
    information = compute_derivatives(problem, eta, record.get_family_parameters()).working_weights
    if not design.family.has_row_dispersion:
        information = information / ratio
    chunks = map_row_chunks(lambda chunk: problem.rows.take(chunk).compute_row_variance(covariance), len(problem.y))
    return np.reshape(information * np.concatenate(chunks, axis=-1), (-1, len(problem.y))).sum(axis=0)  # a trace
