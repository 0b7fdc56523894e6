"""Covariances and score tests of a batch of solved outcomes, as stacks of dense matrices.

These are the formulas of `inference.covariance`, `laplace.scale_uncertainty` and `statistics.working_model` for
independent rows and no groups. tests/test_outcomes.py holds them equal to those.
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from jaxvcm.core.arrays import Array, get_block_slices
from jaxvcm.design.spec import Term
from jaxvcm.inference.covariance import MIN_PARAMETER_INFORMATION
from jaxvcm.inference.laplace.quadratic import MIN_PRIOR_SD
from jaxvcm.inference.laplace.scale_uncertainty import DIFFERENCE_STEP, MIN_CURVATURE
from jaxvcm.outcomes.solver import BatchSolver, add_diagonal, invert_absolute, take_outcomes
from jaxvcm.statistics.hypotheses import INFORMATION_TOLERANCE, MAX_LINEARIZED_RANGE
from jaxvcm.statistics.score_tests import RELATIVE_EIGENVALUE_TOLERANCE, match_cumulants
from jaxvcm.statistics.working_model import (
    FLAT_PRIOR_SD,
    MIN_NUISANCE_INFORMATION,
    compute_expected_information,
    flatten_mean_priors,
    needs_expected_information,
)


class Information(NamedTuple):
    """Row weights W, and X'WX in the coefficients and in the innovations. Each has a leading axis of outcomes."""

    weights: np.ndarray
    gram: np.ndarray
    innovation_gram: np.ndarray


class BatchUncertainty:
    """The outcomes at `index` in `solver`, in their standardized units. `test_sd` is the prior sd that tests use."""

    def __init__(self, solver: BatchSolver, index: np.ndarray):
        self._solver = solver
        self._index = index
        self._shared = shared = solver.shared
        self._innovations = solver.innovations[index]
        self._variance = solver.sigma[index, None] ** 2
        self._rows, expansion = solver.differentiate_rows(index, self._innovations, solver.parameters[index])
        self._parameter_information = expansion.parameter_information
        self._information = self._build_information(self._rows.working_weights / self._variance)
        self.precision = solver.prior_sd[index] ** -2.0
        self._covariance = np.linalg.inv(add_diagonal(self._information.innovation_gram, self.precision))
        self.coefficients = self._innovations @ shared.coefficient_map.T
        max_sd = np.where(shared.design.unpenalized_mask, FLAT_PRIOR_SD, np.inf)
        is_flat = flatten_mean_priors(shared.design.spec, np.zeros(len(max_sd))) > 0
        self.test_sd = np.where(is_flat, FLAT_PRIOR_SD, np.minimum(solver.prior_sd[index], max_sd))

    @cached_property
    def edf(self) -> np.ndarray:
        """The effective degrees of freedom of each innovation."""
        return 1 - self.precision * np.einsum("bii->bi", self._covariance)

    def compute_model_covariance(self) -> np.ndarray:
        """Return the coefficients' covariance from the observed information, given the scales."""
        shared, rows = self._shared, self._rows
        covariance = self._covariance
        if rows.observed_information is not None and rows.cross_information is not None:
            if not np.array_equal(rows.observed_information, rows.working_weights):
                information = shared.pull_back(shared.compute_grams(rows.observed_information))
                covariance = np.linalg.inv(add_diagonal(information, self.precision))
            if rows.cross_information.shape[2]:
                cross = np.stack([each @ shared.matrix for each in np.moveaxis(rows.cross_information, 2, 0)], axis=1)
                cross = cross @ shared.coefficient_map
                sensitivity = cross @ covariance
                schur = self._parameter_information - sensitivity @ cross.mT
                covariance = (
                    covariance + sensitivity.mT @ invert_absolute(schur, MIN_PARAMETER_INFORMATION) @ sensitivity
                )
        return shared.coefficient_map @ covariance @ shared.coefficient_map.T

    def compute_scale_covariance(self) -> np.ndarray:
        """Return what the uncertainty of the scales adds to the coefficients' covariance."""
        shared = self._shared
        if not shared.prior.get_hyperpriors():
            return np.zeros_like(self._information.gram)
        dimension = len(shared.transform)
        positions = self._solver.positions[self._index, None] + DIFFERENCE_STEP * np.eye(dimension + 1, dimension, -1)
        outputs = self._solver.evaluate_losses(self._index.repeat(dimension + 1), positions.reshape(-1, dimension))
        values = np.hstack([outputs[2], np.log(np.maximum(outputs[3], MIN_PRIOR_SD))])
        values = values.reshape(len(positions), dimension + 1, -1)
        units = np.diagonal(shared.transform.scale_matrix)
        derivatives = (values[:, 1:] - values[:, :1]) / (DIFFERENCE_STEP * units[:, None])
        hessian, jacobian = derivatives[:, :, :dimension] / units, derivatives[:, :, dimension:]
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(hessian + hessian.mT) / 2)
        root = (eigenvectors / np.sqrt(np.maximum(eigenvalues, MIN_CURVATURE))[:, None]).mT @ jacobian
        middle = (4 * self._innovations[:, :, None] * self._innovations[:, None] + self._covariance) * (root.mT @ root)
        outer = shared.coefficient_map @ (self._covariance * self.precision[:, None])
        return outer @ middle @ outer.mT

    def summarize_term(self, term: Term, intercepts: np.ndarray, inflation: np.ndarray) -> np.ndarray:
        """Return the edf and the p-values of zero, constant and linear, in shape `(outcomes, 4)`.

        `intercepts` are what standardizing has subtracted from each outcome's predictor. `inflation` is that of
        each outcome's statistics, from `compute_weight_inflation`.
        """
        shared = self._shared
        uses_expected = term.basis.is_smoothed and needs_expected_information(shared.family)
        rows = self._expected_information if uses_expected else self._information
        compute_scores = partial(self._compute_efficient_scores, rows)
        compute_p_values = partial(
            self._compute_p_values, term, rows.weights, inflation if term.basis.is_smoothed else 1.0
        )
        block_index = shared.design.spec.get_block_index(term)
        span = get_block_slices(shared.prior.innovation_sizes)[block_index]
        block = get_block_slices(shared.prior.sizes)[block_index]
        is_free = np.ones(self._innovations.shape[1], bool)
        is_free[span] = False
        score, information = compute_scores(block, is_free, self.coefficients)
        zero = constant = compute_p_values(score, information)
        linear = np.full(len(score), np.nan)
        if term.basis.can_be_linear:
            (direction,) = term.basis.compute_linear_directions()
            product = information @ direction
            is_informed = product @ direction > MIN_NUISANCE_INFORMATION * (
                rows.gram[:, block, block] @ direction @ direction
            )
            slope = product / np.where(is_informed, product @ direction, np.inf)[:, None]
            projected = information - slope[:, :, None] * product[:, None]
            linear = compute_p_values(score - slope * (score @ direction)[:, None], projected)
        if term.mean_column is not None:
            is_free[term.mean_column] = False
            coefficients = self.coefficients.copy()
            coefficients[:, term.mean_column] += intercepts * (term.mean_column == shared.intercept_index)
            zero = compute_p_values(*compute_scores(block, is_free, coefficients))
        return np.column_stack([self.edf[:, span].sum(axis=1) + (term.mean_column is not None), zero, constant, linear])

    def find_steep_curves(self) -> np.ndarray:
        """Return a mask of the discrete outcomes with a curve that spans more than `MAX_LINEARIZED_RANGE`."""
        shared = self._shared
        mask = np.zeros(len(self.coefficients), bool)
        for block in get_block_slices(shared.prior.sizes)[1:] if shared.family.is_discrete else ():
            mask |= np.ptp(shared.matrix[:, block] @ self.coefficients[:, block].T, axis=0) > MAX_LINEARIZED_RANGE
        return mask

    @cached_property
    def _expected_information(self) -> Information:
        shared, solver = self._shared, self._solver
        rows = take_outcomes(solver.rows, self._index)
        eta = shared.compute_predictors(self._innovations) + rows.offset
        parameters = dict(zip(solver.parameter_names, solver.parameters[self._index].T[:, :, None]))
        weights = rows.weights * compute_expected_information(shared.family, eta, rows.trials, parameters)
        return self._build_information(weights)

    def _build_information(self, weights: np.ndarray) -> Information:
        gram = self._shared.compute_grams(weights)
        return Information(weights, gram, self._shared.pull_back(gram))

    @cached_property
    def _coefficient_score(self) -> np.ndarray:
        return self._rows.score @ self._shared.matrix / self._variance

    def _compute_efficient_scores(
        self, rows: Information, block: slice, is_free: np.ndarray, coefficients: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the score and information of the coefficients `block`, with the innovations `is_free` fitted."""
        free_map = self._shared.coefficient_map[:, is_free]
        rhs = np.matvec(rows.gram, coefficients) + self._coefficient_score
        cross = rows.gram[:, block] @ free_map
        nuisance = add_diagonal(rows.innovation_gram[:, is_free][:, :, is_free], self.test_sd[:, is_free] ** -2.0)
        explained = cross @ np.linalg.solve(nuisance, np.dstack([rhs @ free_map, cross.mT]))
        return rhs[:, block] - explained[:, :, 0], rows.gram[:, block, block] - explained[:, :, 1:]

    def _compute_p_values(
        self, term: Term, row_weights: np.ndarray, inflation: Array, score: np.ndarray, information: np.ndarray
    ) -> np.ndarray:
        root = term.basis.compute_test_root() / term.covariate_rms
        eigenvalues, eigenvectors = np.linalg.eigh(root.T @ (information + information.mT) @ (root / 2))
        min_information = INFORMATION_TOLERANCE * row_weights.mean(axis=1, keepdims=True)
        is_kept = eigenvalues > np.maximum(min_information, RELATIVE_EIGENVALUE_TOLERANCE * eigenvalues[:, -1:])
        weights = is_kept / (np.arange(root.shape[1], 0, -1) if term.basis.is_smoothed else 1)
        squares = np.vecmat(score @ root, eigenvectors) ** 2 / np.where(is_kept, eigenvalues, 1)
        residual_df = self._shared.row_count - self.edf.sum(axis=1) if self._shared.family.is_quadratic else None
        cumulants = (np.sum(weights**power, axis=1) for power in (1, 2, 3))
        return match_cumulants(np.vecdot(weights, squares) / inflation, *cumulants, residual_df=residual_df)[2]
