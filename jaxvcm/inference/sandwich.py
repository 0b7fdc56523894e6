"""Sandwich covariances V (J + S) V, where V is the model's covariance and S the prior's precision.

J estimates the covariance of the score from rows (HC0, HC1, HC3; MacKinnon and White 1985) or clusters (CR1, and CR2
of Bell and McCaffrey 2002). Two-way clustering adds the two J and subtracts that of their intersection (Cameron,
Gelbach and Miller 2011). S lets a penalized curve's intervals allow for its smoothing bias (Marra and Wood 2012).
Matrices are in whitened coordinates, in which V is the identity.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import Array
from jaxvcm.core.predictors import square_rows
from jaxvcm.core.problem import Problem
from jaxvcm.inference.laplace.derivatives import Derivatives, compute_weighted_sum
from jaxvcm.linalg.gram import compute_gram
from jaxvcm.linalg.products import compute_transposed_product, to_array, to_matrix
from jaxvcm.linalg.row_information import build_independent_rows, compute_held_out_scores
from jaxvcm.options import CovarianceKind
from jaxvcm.posterior.satterthwaite import ClusterLeverages
from jaxvcm.runtime.threads import map_row_chunks, parallel_map

MAX_LEVERAGE = 1 - 1e-6  # above it, a residual is zero whatever the noise was
RANK_TOLERANCE = 1e-12
MIN_LEVERAGE = 1e-10
MIN_WHITENED_VARIANCE = 1e-3  # a direction with less is one that the draws do not span
MAX_CR2_CLUSTERS = 2000  # with more, CR2 costs a Python loop and differs negligibly from CR1
MAX_CR2_OPERATIONS = 2e11


@dataclass(frozen=True, eq=False, kw_only=True)
class Bread:
    """V = root root' for the coefficients, of shape `(coefficients, rank)`, and likewise for the family's parameters.

    `penalty` is S in whitened coordinates, of shape `(rank, rank)`.
    """

    root: np.ndarray
    parameter_root: np.ndarray
    penalty: np.ndarray

    @property
    def edf(self) -> float:
        """The effective number of coefficients and parameters."""
        return float(len(self.penalty) - np.trace(self.penalty))


class Meat(NamedTuple):
    """`matrix` is J. `worst_case` is added to it in the directions that one cluster alone determines.

    `jackknife_shifts`, of shape `(clusters, rank)`, is the one-step change of the estimate without each cluster.
    """

    matrix: np.ndarray
    worst_case: Array = 0.0
    degrees_of_freedom: float = np.inf
    leverages: ClusterLeverages | None = None
    is_clustered: bool = False
    jackknife_shifts: np.ndarray | None = None

    def get_coefficient_degrees_of_freedom(self, coefficient_count: int) -> Array:
        """Return a value for each coefficient under clusters, and otherwise a scalar."""
        if self.leverages is not None:
            return self.leverages.compute_degrees_of_freedom(sparse.eye_array(coefficient_count, format="csr"))
        return (
            np.full(coefficient_count, self.degrees_of_freedom, float) if self.is_clustered else self.degrees_of_freedom
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoreSample:
    """The rows' scores at the estimate. `row_counts` are frequency weights, or 1; other weights scale the scores.

    `absorbed_count` absorbed effects reduce the degrees of freedom, and add `absorbed_leverage` to each row's.
    """

    problem: Problem
    derivatives: Derivatives
    row_counts: Array
    absorbed_count: int = 0
    absorbed_leverage: Array = 0.0

    @property
    def row_count(self) -> float:
        return float(np.sum(self.row_counts) if np.ndim(self.row_counts) else len(self.problem.y))

    def get_design_matrix(self) -> np.ndarray | sparse.csr_array:
        return to_matrix(self.problem.rows, sum(self.problem.prior.sizes))

    def sum_outer_products(self, multiplier: Array = 1.0) -> np.ndarray:
        """Return the sum of the rows' outer products of scores, in the coefficients and then the parameters."""
        weights = multiplier * self.problem.weights**2 / self.row_counts
        size = sum(self.problem.prior.sizes)
        score = self.derivatives.score
        parameter_scores = self.derivatives.parameter_scores
        cross = [
            compute_transposed_product(self.problem.rows, weights * score * each, size) for each in parameter_scores.T
        ]
        cross_block = np.reshape(cross, (-1, size))
        parameter_block = parameter_scores.T * weights @ parameter_scores
        loss = self.problem.family.loss  # its scores have a known variance; in a tail, few rows would estimate it
        squares = square_rows(score) if loss is None else loss.information * self.problem.trials**2
        return np.block([[self.compute_dense_gram(weights * squares), cross_block.T], [cross_block, parameter_block]])

    def sum_by_cluster(self, cluster_ids: np.ndarray) -> np.ndarray | sparse.csr_array:
        """Return the clusters' scores, of shape `(clusters, coefficients + parameters)`."""
        weights = np.broadcast_to(self.problem.weights, cluster_ids.shape)
        row_starts = np.arange(len(cluster_ids) + 1)
        scores = weights * self.derivatives.score
        score_ids = np.resize(cluster_ids, scores.size)  # several predictors repeat the rows
        score_sums = sparse.csc_array((scores.ravel(), score_ids, np.arange(scores.size + 1)))
        parameter_sums = sparse.csc_array((weights, cluster_ids, row_starts)) @ self.derivatives.parameter_scores
        rows = self.problem.rows
        if rows.is_dense:
            return np.hstack([*parallel_map(score_sums.dot, rows.get_dense_blocks()), parameter_sums])
        return sparse.hstack([score_sums.tocsr() @ self.get_design_matrix(), sparse.csr_array(parameter_sums)], "csr")

    def compute_dense_gram(self, weights: Array) -> np.ndarray:
        prior = self.problem.prior
        gram = compute_gram(self.problem.rows, weights, prior.sizes, prior.block_diagonal_term_count)
        return gram.matvec(np.eye(sum(prior.sizes))) if prior.block_diagonal_term_count else gram.dense


def compute_meat(sample: ScoreSample, bread: Bread, kind: CovarianceKind, cluster_ids: np.ndarray | None) -> Meat:
    """`cluster_ids` has shape `(ways, rows)`, with ids from 0."""
    residual_df = max(sample.row_count - bread.edf - sample.absorbed_count, 1.0)
    if cluster_ids is None:
        degrees_of_freedom = residual_df if sample.problem.family.is_quadratic and kind != "HC0" else np.inf
        if (loss := sample.problem.family.loss) is not None:
            degrees_of_freedom = min(loss.compute_degrees_of_freedom(sample.row_count), residual_df)
        if kind == "HC3":
            return Meat(_compute_hc3(sample, bread), degrees_of_freedom=degrees_of_freedom)
        correction = sample.row_count / residual_df if kind == "HC1" else 1.0
        return Meat(correction * _whiten(sample.sum_outer_products(), bread), degrees_of_freedom=degrees_of_freedom)
    cluster_count = int(cluster_ids.max(axis=1).min()) + 1
    correction = cluster_count / (cluster_count - 1) * (sample.row_count - 1) / residual_df

    def compute_one_way(ids: np.ndarray, may_adjust: bool = True) -> Meat:
        operation_count = len(ids) * bread.root.shape[1] * min(bread.root.shape[1], len(ids) / (ids.max() + 1))
        if kind == "CR2" and may_adjust and ids.max() < MAX_CR2_CLUSTERS and operation_count < MAX_CR2_OPERATIONS:
            meat = _compute_cr2(sample, bread, ids)  # its leverages omit absorbed effects that cross the clusters
            return meat._replace(matrix=meat.matrix * (1 + sample.absorbed_count / residual_df))
        sums = sample.sum_by_cluster(ids)
        return Meat((correction if may_adjust or kind == "CR1" else 1) * _whiten(to_array(sums.T @ sums), bread))

    meats = [compute_one_way(ids) for ids in cluster_ids]
    if len(meats) == 1:
        return meats[0]._replace(degrees_of_freedom=cluster_count - 1, is_clustered=True)
    intersection = compute_one_way(intersect_clusters(cluster_ids), may_adjust=False)
    matrix = meats[0].matrix + meats[1].matrix - intersection.matrix
    if sample.problem.absorbed_count:
        matrix = _decouple_intercept(matrix, sample, bread)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    matrix = (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T
    return Meat(matrix, meats[0].worst_case + meats[1].worst_case, cluster_count - 1, is_clustered=True)


def _decouple_intercept(matrix: np.ndarray, sample: ScoreSample, bread: Bread) -> np.ndarray:
    """The mean of absorbed effects can have a negative two-way variance, whose removal must not change the others."""
    weights = sample.derivatives.working_weights * np.ones(len(sample.problem.y))
    direction = compute_weighted_sum(sample.problem, weights) @ bread.root
    projection = np.outer(direction, direction) / (direction @ direction)
    complement = np.eye(len(direction)) - projection
    return complement @ matrix @ complement + projection @ matrix @ projection


def apply_sandwich(deviations: np.ndarray, bread: Bread, meat: Meat) -> np.ndarray:
    """Map `deviations`, of shape `(k, coefficients)`, from the model's covariance to the sandwich.

    In whitened coordinates the map is the sandwich's symmetric root (the open-faced sandwich of Shaby 2014).
    """
    eigenvalues, eigenvectors = np.linalg.eigh(meat.matrix + meat.worst_case + bread.penalty)
    change = (eigenvectors * (np.sqrt(np.maximum(eigenvalues, 0)) - 1)) @ eigenvectors.T
    return deviations + _whiten_deviations(deviations, bread) @ (bread.root @ change).T


def match_model_covariance(deviations: np.ndarray, bread: Bread) -> np.ndarray:
    """Map `deviations`, of shape `(k, coefficients)`, from their sample covariance to the model's."""
    whitened = _whiten_deviations(deviations, bread)
    eigenvalues, eigenvectors = np.linalg.eigh(whitened.T @ whitened / (len(whitened) - 1))
    factors = np.where(eigenvalues > MIN_WHITENED_VARIANCE, eigenvalues, 1) ** -0.5
    return deviations + whitened @ ((eigenvectors * (factors - 1)) @ eigenvectors.T) @ bread.root.T


def _whiten_deviations(deviations: np.ndarray, bread: Bread) -> np.ndarray:
    units = np.linalg.norm(bread.root, axis=1) + np.finfo(float).tiny
    return (deviations / units) @ np.linalg.pinv(bread.root / units[:, None], RANK_TOLERANCE).T


def intersect_clusters(cluster_ids: np.ndarray) -> np.ndarray:
    pair_ids = cluster_ids[0].astype(np.int64) * (cluster_ids[1].max() + 1) + cluster_ids[1]
    return np.unique(pair_ids, return_inverse=True)[1]


def _whiten(matrix: np.ndarray, bread: Bread) -> np.ndarray:
    root = np.vstack([bread.root, bread.parameter_root])
    return root.T @ matrix @ root


def _compute_hc3(sample: ScoreSample, bread: Bread) -> np.ndarray:
    rows = sample.problem.rows
    covariance = bread.root @ bread.root.T
    variance = np.concatenate(
        map_row_chunks(lambda chunk: rows.take(chunk).compute_row_variance(covariance), len(rows)), axis=-1
    )
    unit_weights = sample.problem.weights / sample.row_counts
    if sample.problem.family.has_classes:
        information = unit_weights * sample.derivatives.working_weights
        score = compute_held_out_scores(sample.derivatives.score, information, variance, MAX_LEVERAGE)
        return _whiten(
            replace(sample, derivatives=sample.derivatives._replace(score=score)).sum_outer_products(), bread
        )
    leverage = unit_weights * sample.derivatives.working_weights * variance + sample.absorbed_leverage
    has_residual = leverage < MAX_LEVERAGE
    multiplier = 1 / np.where(has_residual, 1 - leverage, 1) ** 2
    if not has_residual.all():  # such a row gets the average squared Pearson residual of the others
        model_sd = np.sqrt(sample.derivatives.working_weights / unit_weights) * np.ones(len(rows))
        squares = (multiplier * sample.derivatives.score**2)[has_residual] / model_sd[has_residual] ** 2
        score = np.where(has_residual, sample.derivatives.score, model_sd * np.sqrt(squares.mean()))
        sample = replace(sample, derivatives=sample.derivatives._replace(score=score))
    return _whiten(sample.sum_outer_products(multiplier), bread)


def _compute_cr2(sample: ScoreSample, bread: Bread, cluster_ids: np.ndarray) -> Meat:
    """Scale each cluster's score by (1 - leverage)^-1/2 along each eigenvector of its share of the information."""
    problem = sample.problem
    scores = sample.sum_by_cluster(cluster_ids) @ np.vstack([bread.root, bread.parameter_root])
    row_counts = np.bincount(cluster_ids, np.broadcast_to(sample.row_counts, cluster_ids.shape))
    information = problem.weights * sample.derivatives.working_weights * np.ones(len(cluster_ids))
    design_matrix, root_weights = build_independent_rows(problem.rows, information, sum(problem.prior.sizes))
    cluster_ids = np.resize(cluster_ids, len(root_weights))
    order = np.argsort(cluster_ids, kind="stable")
    stops = np.cumsum(np.bincount(cluster_ids))
    if problem.latent is not None:
        latent_effects = problem.latent.predict(design_matrix) @ bread.root
    design_matrix = design_matrix[order]
    worst_case = np.zeros_like(bread.penalty)
    shifts = np.empty_like(scores)
    parts = []
    for cluster, (start, stop) in enumerate(zip([0, *stops[:-1]], stops)):
        row_index = order[start:stop]
        rows = root_weights[row_index, None] * (design_matrix[start:stop] @ bread.root)
        if problem.latent is None:
            leverage, directions = _decompose_information(rows)
        else:
            latent_part = root_weights[row_index, None] * (problem.latent.loadings[row_index] @ latent_effects)
            leverage, directions = _decompose_information(rows, rows - latent_part)
        has_residual = leverage < MAX_LEVERAGE
        # Nothing shows the noise in such a direction, so assume that the cluster's rows are perfectly correlated.
        worst_case += row_counts[cluster] * directions[~has_residual].T @ directions[~has_residual]
        adjustment = has_residual / np.sqrt(np.where(has_residual, 1 - leverage, 1))
        shifts[cluster] = ((1 - adjustment**2) * (directions @ scores[cluster])) @ directions - scores[cluster]
        scores[cluster] += ((adjustment - 1) * (directions @ scores[cluster])) @ directions
        parts.append((leverage[has_residual], directions[has_residual]))
    leverages = ClusterLeverages(
        root=bread.root,
        penalty=bread.penalty + worst_case,
        leverage=np.concatenate([leverage for leverage, _ in parts]),
        directions=np.concatenate([directions for _, directions in parts]),
        direction_counts=np.array([len(leverage) for leverage, _ in parts]),
    )
    return Meat(
        scores.T @ scores, worst_case, leverages=leverages if leverages.is_tractable else None, jackknife_shifts=shifts
    )


def _decompose_information(rows: np.ndarray, solved_rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the nonzero eigenvalues of rows' solved_rows (by default rows' rows), and its eigenvectors as rows."""
    if solved_rows is None and len(rows) < rows.shape[1]:
        eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T)
        is_kept = eigenvalues > MIN_LEVERAGE
        return eigenvalues[is_kept], (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).T @ rows
    basis = np.linalg.qr(rows.T)[0] if len(rows) < rows.shape[1] else np.eye(rows.shape[1])
    information = (rows @ basis).T @ ((rows if solved_rows is None else solved_rows) @ basis)
    eigenvalues, eigenvectors = np.linalg.eigh((information + information.T) / 2)
    is_kept = eigenvalues > MIN_LEVERAGE
    return eigenvalues[is_kept], (basis @ eigenvectors[:, is_kept]).T
