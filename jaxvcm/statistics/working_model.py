"""The working linear model of iteratively reweighted least squares (IRLS), and efficient scores under it.

With H = X'WX, prior precision P, and r = X'W (working response - X prior_mean), the coefficients T under test have

    score = r_T - H_TN (H_NN + P_N)^-1 r_N,    information = H_TT - H_TN (H_NN + P_N)^-1 H_NT,

where N are the other coefficients. The prior of T does not enter: it shrinks a curve toward the null hypotheses, so
a test of the shrunken estimate would have almost no power.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxvcm.core.arrays import Array, Values, get_block_slices
from jaxvcm.core.families import ResponseFamily
from jaxvcm.core.group_correlations import GroupMatrix
from jaxvcm.core.predictors import PredictorMatrix, multiply_rows
from jaxvcm.core.priors import PriorMoments
from jaxvcm.core.problem import Problem
from jaxvcm.design.spec import Spec
from jaxvcm.error_models.model import RowErrors
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.inference.laplace.derivatives import (
    Derivatives,
    compute_derivatives,
    compute_weighted_gram,
    compute_weighted_sum,
)
from jaxvcm.inference.laplace.quadratic import ConditionalGaussian, Quadratic, condition
from jaxvcm.inference.quantile_correction import compute_quantile_derivatives
from jaxvcm.inference.sandwich import ScoreSample, intersect_clusters
from jaxvcm.linalg.gram import Gram
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.records import ModelRecord
from jaxvcm.statistics.score_tests import ScoreStatistic

MIN_NUISANCE_INFORMATION = 1e-9  # relative to that with no other term
MAX_ROW_SCORE_VALUES = 5e6  # with more rows, random signs give almost the distribution of the sandwich
MAX_NULL_ITERATIONS = 40
MAX_NULL_STEP = 1.0  # in the linear predictor
NULL_STEP_TOLERANCE = 1e-3
FLAT_PRIOR_SD = 1e4  # a larger one would cancel digits in the Schur complement


class SandwichUnits(NamedTuple):
    """The independent units: the clusters of `cluster_ids`, of shape `(ways, rows)`, or else `row_counts` of each row.

    With `flips_signs`, a test's null distribution is that of the units' scores under random signs.
    """

    row_counts: Array
    cluster_ids: np.ndarray | None = None
    flips_signs: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class WorkingLinearModel:
    """`normal_equations_rhs` is r, and `deviations` are the fitted coefficients minus their prior mean.

    Both have shape `(coefficients,)`. `prior_sd` has shape `(innovations,)`, and is 0 for a fixed innovation.
    """

    problem: Problem
    derivatives: Derivatives
    gram: Gram
    normal_equations_rhs: np.ndarray
    deviations: np.ndarray
    prior_sd: np.ndarray
    correlations: tuple[GroupMatrix, ...] = ()

    @cached_property
    def block_edfs(self) -> list[float]:
        """The effective degrees of freedom of each block."""
        edf = self.compute_edf()
        return [float(edf[block].sum()) for block in get_block_slices(self.problem.prior.innovation_sizes)]

    @property
    def residual_df(self) -> float:
        return self.problem.unabsorbed_weight - sum(self.block_edfs)

    @property
    def row_information(self) -> Array:
        """Each row's weighted information about the formula's predictor, averaged over its copies."""
        information = self.derivatives.working_weights
        if isinstance(rows := self.problem.rows, PredictorMatrix):
            information = np.diagonal(information)[:, : rows.layout.copy_count].mean(axis=1)
        return information * self.problem.weights

    def compute_edf(self) -> np.ndarray:
        return self._fitted_conditional.compute_edf()

    def compute_mode(self) -> np.ndarray:
        """Return the `deviations` after a Newton step."""
        return self.problem.prior.coefficients(self._fitted_conditional.shift)

    def multiply_covariance(self, vectors: np.ndarray) -> np.ndarray:
        """Apply the coefficients' covariance at the fitted scales to each row of `vectors`, `(k, coefficients)`."""
        prior = self.problem.prior
        return prior.coefficients(self._condition(self.prior_sd).solve(prior.pull_back(vectors)))

    def compute_row_scores(self, deviations: np.ndarray) -> np.ndarray:
        """Return the rows' scores for the linear predictor at other `deviations`, to first order."""
        eta_change = self.problem.rows.matvec(self.deviations - deviations)
        if self.problem.latent is not None:
            eta_change = self.problem.latent.solve(eta_change)
        return self.derivatives.score + multiply_rows(self.derivatives.working_weights, eta_change)

    def balance_scores(self) -> WorkingLinearModel:
        """Return the model whose mode is the fit. Rows at the kink of a loss have whichever scores achieve that."""
        scores = self.compute_row_scores(self.compute_mode())
        rhs = self.gram.matvec(self.deviations) + compute_weighted_sum(self.problem, scores)
        return replace(self, derivatives=self.derivatives._replace(score=scores), normal_equations_rhs=rhs)

    def use_expected_information(self, parameters: Values) -> WorkingLinearModel:
        """Return the model with Fisher's weights, for a family that `needs_expected_information`."""
        problem = self.problem
        eta = compute_predictor(problem.rows, problem.prior.coefficients(problem.prior.loc) + self.deviations)
        weights = compute_expected_information(problem.family, eta, problem.trials, parameters)
        gram = compute_weighted_gram(problem, weights)
        rhs = gram.matvec(self.deviations) + compute_weighted_sum(problem, self.derivatives.score)
        derivatives = self.derivatives._replace(working_weights=weights)
        return replace(self, derivatives=derivatives, gram=gram, normal_equations_rhs=rhs)

    def compute_block_score(
        self,
        block_indices: list[int],
        *,
        column_indices: list[int],
        nuisance_directions: np.ndarray,
        units: SandwichUnits | None,
    ) -> tuple[ScoreStatistic, np.ndarray]:
        """Return the efficient score of the k coefficients of some blocks, and the `deviations` of the null model.

        The null hypothesis is that they and the ordinary columns `column_indices` are zero, whatever their prior mean.
        `nuisance_directions`, of shape `(count, k)`, are projected out. With `units`, the result includes a sandwich
        covariance.
        """
        prior = self.problem.prior
        null_sd = self.prior_sd.copy()
        for block_index in block_indices:
            null_sd[get_block_slices(prior.innovation_sizes)[block_index]] = 0
        null_sd[column_indices] = 0
        null_model = self._condition(null_sd)
        block = np.concatenate([np.r_[get_block_slices(prior.sizes)[block_index]] for block_index in block_indices])
        selector = (block[:, None] == np.arange(sum(prior.sizes))).astype(float)
        cross_information = self.gram.matvec(selector)
        # Maps a score of all coefficients to the efficient score of the block.
        score_map = selector - prior.coefficients(null_model.solve(prior.pull_back(cross_information)))
        information = score_map @ cross_information.T
        null_deviations = prior.coefficients(null_model.shift)
        score = (self.normal_equations_rhs - self.gram.matvec(null_deviations))[block]
        statistic = ScoreStatistic(score, (information + information.T) / 2)
        for nuisance_direction in _select_informed_directions(
            nuisance_directions, information, cross_information[:, block]
        ):
            nuisance_score = nuisance_direction @ statistic.score
            nuisance_estimate = nuisance_score / statistic.compute_information_along(nuisance_direction)
            null_deviations = null_deviations + nuisance_estimate * (nuisance_direction @ score_map)
            score_map = statistic.build_projection(nuisance_direction) @ score_map
            statistic = statistic.project_out(nuisance_direction)
        if units is not None:
            # Row scores are evaluated under the null: with few rows per bin, the full model's would be far too small.
            statistic = self._add_sandwich(statistic, score_map, self.compute_row_scores(null_deviations), units)
        return statistic, null_deviations

    def linearize_at_null(
        self, find_null_deviations: Callable[[WorkingLinearModel], np.ndarray], parameters: Values
    ) -> WorkingLinearModel | None:
        """Return the model linearized at the mode under a null hypothesis, or None if IRLS does not converge."""
        problem = self.problem
        prior_mean = problem.prior.coefficients(problem.prior.loc)
        deviations = find_null_deviations(self)
        for _ in range(MAX_NULL_ITERATIONS):
            model = build_working_model(
                problem, prior_mean + deviations, parameters, self.prior_sd, problem.total_weight
            )
            model = replace(model, correlations=self.correlations)
            if not np.isfinite(model.normal_equations_rhs).all():
                break
            step = find_null_deviations(model) - deviations
            step_size = np.abs(problem.rows.matvec(step)).max()
            if step_size < NULL_STEP_TOLERANCE:
                return model
            deviations = deviations + step * min(1, MAX_NULL_STEP / step_size)
        return None

    def _add_sandwich(
        self, statistic: ScoreStatistic, score_map: np.ndarray, row_scores: np.ndarray, units: SandwichUnits
    ) -> ScoreStatistic:
        no_parameters = np.zeros((len(self.problem.y), 0))
        derivatives = self.derivatives._replace(score=row_scores, parameter_scores=no_parameters)
        sample = ScoreSample(problem=self.problem, derivatives=derivatives, row_counts=units.row_counts)
        prior_covariance = statistic.information - score_map @ self.gram.matvec(score_map).T
        if units.cluster_ids is None:
            covariance = prior_covariance + score_map @ sample.sum_outer_products() @ score_map.T
            loss = self.problem.family.loss
            df = None if loss is None else loss.compute_degrees_of_freedom(sample.row_count)
            statistic = statistic._replace(covariance=covariance, cluster_count=sample.row_count, covariance_df=df)
            has_single_rows = np.all(units.row_counts == 1)
            if units.flips_signs and has_single_rows and len(row_scores) * len(score_map) <= MAX_ROW_SCORE_VALUES:
                scores = (sample.get_design_matrix() @ score_map.T) * (self.problem.weights * row_scores)[:, None]
                statistic = statistic._replace(cluster_scores=scores)
            return statistic
        scores = [sample.sum_by_cluster(ids) @ score_map.T for ids in units.cluster_ids]
        covariance = sum(way.T @ way for way in scores)
        if len(scores) > 1:
            sums = sample.sum_by_cluster(intersect_clusters(units.cluster_ids))
            eigenvalues, eigenvectors = np.linalg.eigh(covariance - score_map @ ((sums.T @ sums) @ score_map.T))
            covariance = (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T
        return statistic._replace(
            covariance=prior_covariance + covariance,
            cluster_count=min(map(len, scores)),
            cluster_scores=scores[0] if units.flips_signs and len(scores) == 1 else None,
            is_two_way=len(scores) > 1,
        )

    def compute_added_column_score(self, columns: np.ndarray, cluster_ids: np.ndarray | None) -> ScoreStatistic:
        """Return the efficient score of `columns`, of shape `(k, rows)`, which are not in the model.

        With several predictors, their shape is `(k, predictors, rows)`.
        With `cluster_ids`, of shape `(rows,)`, the result includes the clusters' scores.
        """
        problem = self.problem
        prior = problem.prior
        null_model = self._fitted_conditional
        weighted_columns = multiply_rows(self.derivatives.working_weights, columns)
        cross_information = np.array([compute_weighted_sum(problem, column) for column in weighted_columns])
        whitened = null_model.whiten(prior.pull_back(cross_information))
        row_scores = problem.weights * self.compute_row_scores(prior.coefficients(null_model.shift))
        flat_columns = columns.reshape(len(columns), -1)
        information = (weighted_columns * problem.weights).reshape(len(columns), -1) @ flat_columns.T
        statistic = ScoreStatistic(flat_columns @ row_scores.ravel(), information - whitened @ whitened.T)
        if cluster_ids is None:
            return statistic
        projection = prior.coefficients(null_model.solve(prior.pull_back(cross_information)))
        residual_columns = columns - np.moveaxis(problem.rows.matvec(projection.T), -1, 0)
        ids = np.resize(cluster_ids, row_scores.size)
        scores = np.array([np.bincount(ids, np.ravel(column * row_scores)) for column in residual_columns]).T
        return statistic._replace(covariance=scores.T @ scores, cluster_count=len(scores), cluster_scores=scores)

    @cached_property
    def _fitted_conditional(self) -> ConditionalGaussian:
        return self._condition(self.prior_sd)

    def _condition(self, prior_sd: np.ndarray) -> ConditionalGaussian:
        prior = self.problem.prior
        zeros = np.zeros(len(prior_sd))
        quadratic = Quadratic(
            gram=self.gram.pull_back(prior),
            score=prior.pull_back(self.normal_equations_rhs),
            expansion_point=zeros,
            total_weight=0.0,
        )
        is_fixed = prior_sd == 0
        loc = np.where(is_fixed, -prior.loc, 0)  # a fixed innovation is zero
        return condition(quadratic, PriorMoments(loc, np.where(is_fixed, 1.0, prior_sd), is_fixed, self.correlations))


def needs_expected_information(family: ResponseFamily) -> bool:
    """Return whether the working weights of a count depend on it, as the negative binomial's do.

    A run of zeros then has almost no observed information but a nonzero score, which a test would take for evidence.
    """
    return family.is_builtin and family.is_discrete and not (family.has_fixed_dispersion or family.has_classes)


def compute_expected_information(family: ResponseFamily, eta: np.ndarray, trials: Array, parameters: Values) -> Array:
    slope = trials * family.link.compute_inverse_derivative(family.link.inverse(eta))
    return slope**2 / np.maximum(family.compute_variance(eta, trials, parameters), np.finfo(float).tiny)


def _select_informed_directions(directions: np.ndarray, information: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Return a basis of the span of `directions`, without those that no row informs or that other terms explain."""
    if not len(directions):
        return directions
    norms = np.sqrt(np.vecdot(directions @ gram, directions).clip(0))
    directions = directions[norms > 0] / norms[norms > 0, None]
    eigenvalues, eigenvectors = np.linalg.eigh(directions @ information @ directions.T)
    return eigenvectors[:, eigenvalues > MIN_NUISANCE_INFORMATION].T @ directions


def build_working_model(
    problem: Problem, coefficients: np.ndarray, parameters: Values, prior_sd: np.ndarray, row_count: float
) -> WorkingLinearModel:
    """Linearize `problem` at the fitted `coefficients` and family `parameters`. It has `row_count` observations."""
    prior = problem.prior
    eta = compute_predictor(problem.rows, coefficients)
    if problem.family.loss is None:
        derivatives = compute_derivatives(problem, eta, parameters)
    else:
        derivatives = compute_quantile_derivatives(problem, eta, row_count)
    gram = compute_weighted_gram(problem, derivatives.working_weights)
    deviations = coefficients - prior.coefficients(prior.loc)
    return WorkingLinearModel(
        problem=problem,
        derivatives=derivatives,
        gram=gram,
        normal_equations_rhs=gram.matvec(deviations) + compute_weighted_sum(problem, derivatives.score),
        deviations=deviations,
        prior_sd=prior_sd,
    )


def get_working_parameters(record: ModelRecord, rows: RowErrors) -> Values:
    """Return the parameters of the family that `WorkingDesign` has under `rows`."""
    errors = record.errors
    uses_other_fit = errors.has_parametric_meat and rows is errors.rows
    if rows.linearization is not None or (uses_other_fit and record.structure.family.is_quadratic):
        return {"sigma": errors.sigma}
    medians = record.posterior.get_hyperparameter_medians()
    return {name: medians[name] for name in record.structure.family.parameter_specs}


def linearize_record(record: ModelRecord, rows: RowErrors) -> WorkingLinearModel:
    design = record.require_design("test()")
    problem = WorkingDesign(design, rows).build_problem()
    posterior = record.posterior
    parameters = get_working_parameters(record, rows)
    model = build_working_model(problem, posterior.mean, parameters, posterior.prior_sd, design.data.total_weight)
    draws = posterior.flat_hyperparameters
    model = replace(model, correlations=problem.prior.locate_matrices(lambda each: each.build_matrix(draws).mean(0)))
    return model if problem.family.loss is None else model.balance_scores()


def flatten_mean_priors(spec: Spec, prior_sd: np.ndarray) -> np.ndarray:
    """Return `prior_sd` with a flat prior on each column that is a term's covariate or the intercept beside it.

    A term's basis spans that column, so a proper prior on it would add a spurious degree of freedom to the tests.
    """
    covariates = {term.covariate for term in spec.terms}
    prior_sd = prior_sd.copy()
    column_indices = [index for index, column in enumerate(spec.columns) if column.product in covariates]
    prior_sd[spec.layout.build_index(spec.block_sizes)[:, column_indices]] = FLAT_PRIOR_SD
    return prior_sd
