"""The check for single rows that move a reported result.

A large Pareto k alone is common: the last row of a tail, or one of a small group, has one without affecting anything
else. So such a row is listed only if its removal changes an estimate theta by more than its sd. After one Newton step,

    |change of theta| = |Cov(theta, eta_i) score_i| / (1 - h_i),    h_i = w_i Var(eta_i),

where eta_i is the row's linear predictor, and w_i its working weight.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from jaxvcm.core.design_matrix import take_rows
from jaxvcm.design.structure import ModelStructure
from jaxvcm.error_models.selection import compute_pearson_residuals
from jaxvcm.errors import format_list
from jaxvcm.linalg.products import compute_predictor, to_dense
from jaxvcm.linalg.row_information import compute_held_out_scores
from jaxvcm.records import ModelRecord
from jaxvcm.runtime.precision import use_host_precision
from jaxvcm.statistics.criteria import compute_criterion
from jaxvcm.statistics.findings import Finding
from jaxvcm.statistics.points import select_typical_points
from jaxvcm.statistics.residuals import compute_residuals
from jaxvcm.statistics.working_model import linearize_record

MAX_CANDIDATE_ROWS = 200
MAX_LISTED_ROWS = 5
MIN_CHANGE = 1.0  # in sds
MAX_LEVERAGE = 0.999  # a row that alone determines a coefficient has 1, and no residual
MODIFIER_QUANTILES = np.linspace(0.05, 0.95, 10)


def check_influence(record: ModelRecord) -> Iterator[Finding]:
    loo = compute_criterion(record, "loo")
    rows = loo.unreliable_rows
    design = record.require_design("check()")
    if design.family.has_classes:  # without its only row, a class has no parameters to change
        y = design.data.values[design.spec.outcome]
        rows = rows[np.bincount(y)[y[rows]] > 1]
    if loo.pareto_k is None or not len(rows):
        return
    rows = rows[np.argsort(-loo.pareto_k[rows])][:MAX_CANDIDATE_ROWS]
    maps = [_build_reported_map(record, *item) for item in record.structure.split_classes().items()]
    names = [name for class_names, _ in maps for name in class_names]
    matrix = sparse.vstack([class_matrix for _, class_matrix in maps], format="csr")
    if not names:
        return
    changes = _compute_changes(record, matrix, rows)
    largest_changes = changes.max(axis=0)
    listed = np.flatnonzero(largest_changes * _compute_tail_discounts(record, rows) > MIN_CHANGE)
    order = listed[np.argsort(-largest_changes[listed])]
    if not len(order):
        return
    labels = record.require_design("check()").data.index[rows[order]]
    others = f" Other such rows: {format_list(labels[1:], MAX_LISTED_ROWS - 1)}." if len(labels) > 1 else ""
    alternative = ", or family='student_t' for outliers" if design.family.is_quadratic else ""
    alternative = ", or merge rare classes" if design.family.has_classes else alternative
    yield Finding(
        kind="influential rows",
        message=f"without row {labels[0]}, {names[changes[:, order[0]].argmax()]} would change by about "
        f"{largest_changes[order[0]]:.1f} times its sd.{others}",
        remedy=f"Check them for errors; use fewer bins{alternative}.",
        serious=False,
    )


def _compute_tail_discounts(record: ModelRecord, rows: np.ndarray) -> np.ndarray | float:
    """Return each row's quantile residual over its Pearson residual, at most 1, under a skewed continuous family.

    Large scores are common in its long tail, so a row counts as a normal one of the same tail probability.
    """
    family = record.structure.family
    if family.is_discrete or family.is_location_family or family.loss is not None or not family.is_builtin:
        return 1.0
    design = record.require_design("check()")
    eta = compute_predictor(design.build_design_matrix(), record.posterior.mean)
    variance_ratio = record.errors.rows.get_marginal_variance_ratio(family)
    pearson = compute_pearson_residuals(design, eta, record.get_family_parameters()) / np.sqrt(variance_ratio)
    normal = compute_residuals(record, "quantile").to_numpy()
    return np.minimum(np.abs(normal[rows]) / np.maximum(np.abs(pearson[rows]), np.finfo(float).eps), 1)


def _build_reported_map(
    record: ModelRecord, prefix: str, structure: ModelStructure
) -> tuple[list[str], sparse.csr_array]:
    """Return the names and the linear map of the numeric columns' slopes, and of the curves where most rows are."""
    spec = structure.spec
    names = []
    matrices = [sparse.csr_array((0, structure.coefficient_count))]
    for column in spec.columns:
        is_slope = column.product and all(level_index is None for _, level_index in column.product)
        if is_slope and prefix + column.name in record.structure.reported_maps:
            names.append(f"the coefficient of {prefix}{column.name}")
            matrices.append(record.structure.reported_maps[prefix + column.name].matrix)
    for term in spec.terms:
        if term.basis.is_numeric:
            factor = spec.factors[term.modifier]
            points = select_typical_points(term, record.require_design("check()").data, MODIFIER_QUANTILES)
            names += [
                f"the curve {prefix}{term.name} at {factor.name} = {factor.format_value(point)}" for point in points
            ]
            matrices.append(structure.build_curve_map(term, points))
    matrix = sparse.vstack(matrices, format="csr")
    is_estimable = structure.null_space.is_estimable(matrix)
    return [name for name, is_kept in zip(names, is_estimable) if is_kept], matrix[is_estimable]


def _compute_changes(record: ModelRecord, matrix: sparse.csr_array, rows: np.ndarray) -> np.ndarray:
    """Return the absolute change of each row of `matrix` without each of `rows`, in sds: `(len(matrix), len(rows))`."""
    with use_host_precision():
        model = linearize_record(record, record.errors.rows)
    problem = model.problem
    # Under frequency weights, one copy of the row is removed.
    weights = take_rows(problem.weights / record.errors.get_row_counts(record.require_design("check()").data), rows)
    row_matrix = to_dense(problem.rows.take(rows), record.structure.coefficient_count)
    covariances = model.multiply_covariance(row_matrix)
    scores = np.atleast_2d(weights * model.compute_row_scores(model.compute_mode())[..., rows])  # (predictors, rows)
    variances = np.vecdot(covariances.reshape(*scores.shape, -1)[:, None], row_matrix.reshape(*scores.shape, -1))
    information = model.derivatives.working_weights
    information = weights * take_rows(information, rows, np.ndim(information) - 1) * np.ones_like(variances)
    scores = compute_held_out_scores(scores, information, variances, MAX_LEVERAGE)
    changes = np.abs(np.sum((matrix @ covariances.T).reshape(-1, *scores.shape) * scores, axis=1))
    sd = record.posterior.project(matrix).summarize(0.95)[1]
    return changes / np.where(sd > 0, sd, np.inf)[:, None]
