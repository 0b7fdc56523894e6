"""The iteration of `laplace.solver.find_mode`, on a batch of outcomes that share a design.

Each round searches for the scales under the quadratic expansion, and then takes damped Newton steps to the mode given
those scales. An outcome leaves the batch when it converges. Every array has a leading axis of outcomes.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxvcm.inference.flat_priors import build_flat_prior
from jaxvcm.inference.hyperparameters import HyperparameterTransform, build_transform
from jaxvcm.inference.laplace.quadratic import MIN_PRIOR_SD
from jaxvcm.inference.laplace.reml import INFEASIBLE_LOSS, search_modes
from jaxvcm.inference.laplace.solver import MAX_FINAL_PREDICTOR_STEP, is_stranded
from jaxvcm.inference.laplace.state import HYPERPARAMETER_TOLERANCE_FRACTION, MIN_PARAMETER_INFORMATION
from jaxvcm.inference.laplace.steps import OBJECTIVE_RELATIVE_TOLERANCE
from jaxvcm.inference.point_estimation import REML_TOLERANCE_SD
from jaxvcm.inference.separation import MIN_SEPARATED_VARIANCE_RATIO
from jaxvcm.linalg.cholesky import JITTER_ULPS
from jaxvcm.outcomes.lbfgs import minimize_batch
from jaxvcm.outcomes.programs import Programs
from jaxvcm.outcomes.shared_design import OutcomeRows, SharedDesign
from jaxvcm.runtime.batching import stack_trees

MAX_ROUNDS = 40
MAX_NEWTON_STEPS = 60  # in one round, including halvings
MIN_STEP_INFORMATION = 1e-6
MIN_RELATIVE_SIGMA = 1e-5  # a smaller one needs the safeguards against rounding error of the single solver


class Expansion(NamedTuple):
    """The log-likelihood to second order in the innovations and in the logarithms of the family's parameters.

    That of a Gaussian outcome is at a sigma of 1, and has no parameters.
    """

    value: np.ndarray
    gram: np.ndarray
    score: np.ndarray
    parameter_gradient: np.ndarray
    parameter_information: np.ndarray


class RowDerivatives(NamedTuple):
    """The weighted fields of `Derivatives`, in the predictor before whitening."""

    score: np.ndarray
    working_weights: np.ndarray
    observed_information: np.ndarray | None = None  # None if it equals `working_weights`
    cross_information: np.ndarray | None = None


def take_outcomes[Tree](tree: Tree, index: np.ndarray) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def add_diagonal(grams: np.ndarray, diagonals: np.ndarray) -> np.ndarray:
    total = grams.copy()
    diagonal = np.einsum("...ii->...i", total)
    diagonal += diagonals + JITTER_ULPS * np.finfo(float).eps * np.abs(diagonal)
    return total


def invert_absolute(matrices: np.ndarray, min_eigenvalue: float) -> np.ndarray:
    """Invert symmetric `matrices`, with each eigenvalue replaced by its magnitude, at least `min_eigenvalue`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    return (eigenvectors / np.maximum(np.abs(eigenvalues), min_eigenvalue)[:, None]) @ eigenvectors.mT


class BatchSolver:
    """`solve` leaves the estimates in the attributes. They are valid where `is_converged`.

    `positions` are in the shared transform. `parameters` are the family's, by name; `sigma` is 1 unless it is Gaussian.
    """

    def __init__(self, shared: SharedDesign, programs: Programs, rows: OutcomeRows):
        self.shared = shared
        self.programs = programs
        self.rows = rows
        count = len(rows.y)
        self.parameter_names = [] if shared.family.is_quadratic else sorted(shared.family.parameter_specs)
        self.parameters = np.tile([shared.initial_values[name] for name in self.parameter_names], (count, 1))
        self.innovations = np.zeros((count, len(shared.innovation_gram)))
        self.positions = np.zeros((count, len(shared.transform)))
        self.prior_sd = np.tile(np.concatenate([block.scale for block in shared.prior.blocks]), (count, 1))
        self.sigma = np.ones(count)
        self.is_converged = np.zeros(count, bool)
        if not shared.family.is_quadratic:
            self._transforms = stack_trees([self._build_parameter_transform(y) for y in rows.y])
        self.expansion = self._expand(np.arange(count), self.innovations, self.parameters)

    def solve(self) -> None:
        active = np.flatnonzero(_is_finite(self.expansion))
        initial_parameters = self.parameters.copy()
        may_restart = np.ones(len(self.parameters), bool)
        for _ in range(MAX_ROUNDS):
            if not len(active):
                break
            self._fit_scales(active)
            active = active[(self.sigma[active] > MIN_RELATIVE_SIGMA) & np.isfinite(self.prior_sd[active]).all(axis=1)]
            step, _, decrement = self._compute_steps(active)
            is_finished = decrement < REML_TOLERANCE_SD
            is_regular = np.ones(len(active), bool)
            if self.shared.family.is_discrete:
                is_regular = ~self._may_be_separated(active)
                change = np.abs(self.shared.compute_predictors(step[is_finished])).max(axis=1)
                is_finished[is_finished] = change <= MAX_FINAL_PREDICTOR_STEP
            restarts = is_finished & may_restart[active] & is_stranded(self.expansion.parameter_information[active])
            if len(index := active[restarts]):
                is_finished &= ~restarts
                may_restart[index] = False
                self.parameters[index] = initial_parameters[index]
                for target, values in zip(
                    self.expansion, self._expand(index, self.innovations[index], self.parameters[index])
                ):
                    target[index] = values
            self._recenter(active[is_finished], step[is_finished])
            self.is_converged[active[is_finished & is_regular]] = True
            active = self._find_conditional_modes(active[~is_finished & is_regular])

    def evaluate_losses(self, index: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
        """Return the marginal loss and sigma, of shape `(outcomes, 1)`, and the gradient and the prior sds."""
        value, gram, score, *_ = self.expansion
        rss = -2 * value if self.shared.family.is_quadratic else 0 * value
        outputs = self.programs.differentiate_losses(index, positions, gram, score, self.innovations, rss)
        return np.hsplit(outputs, [1, 2, 2 + positions.shape[1]])

    def differentiate_rows(
        self, index: np.ndarray, innovations: np.ndarray, parameters: np.ndarray
    ) -> tuple[RowDerivatives, Expansion]:
        """Return the rows' derivatives, and the expansion without its `gram` and `score`."""
        y, offset, weights, trials, row_scale = take_outcomes(self.rows, index)
        eta = self.shared.compute_predictors(innovations)
        eta *= row_scale
        if self.shared.family.is_quadratic:
            residuals = np.subtract(y, eta, out=eta)
            value = -np.vecdot(residuals, residuals) / 2
            empty = np.zeros((len(y), 0, 0))
            return RowDerivatives(residuals * row_scale, row_scale**2), Expansion(value, None, None, parameters, empty)
        origin = dict(zip(self.parameter_names, parameters.T))
        transforms = replace(take_outcomes(self._transforms, index), origin=origin)
        result = self.programs.differentiate_likelihoods(transforms, y, eta + offset, trials, weights)
        first, second = weights * row_scale, weights * row_scale**2
        rows = RowDerivatives(
            first * result.score,
            second * result.working_weights,
            second * result.observed_information,
            first[:, :, None] * result.cross_information,
        )
        value = result.log_likelihood + result.log_prior
        return rows, Expansion(value, None, None, result.parameter_gradient, result.parameter_information)

    def get_prior_precision(self, index: np.ndarray) -> np.ndarray:
        """Return the prior precision in the units of `expansion`."""
        return (self.sigma[index, None] / self.prior_sd[index]) ** 2

    def _build_parameter_transform(self, y: np.ndarray) -> HyperparameterTransform:
        shared = self.shared
        prior = build_flat_prior(replace(shared.problem, y=y), shared.design.unpenalized_mask, shared.initial_values)
        return build_transform(prior.parameters, shared.initial_values)

    def _expand(self, index: np.ndarray, innovations: np.ndarray, parameters: np.ndarray) -> Expansion:
        shared = self.shared
        rows, expansion = self.differentiate_rows(index, innovations, parameters)
        if rows.working_weights.shape[1] == 1:
            gram = rows.working_weights[:, :, None] * shared.innovation_gram
        else:
            gram = shared.pull_back(shared.compute_grams(rows.working_weights))
        return expansion._replace(gram=gram, score=rows.score @ shared.matrix @ shared.coefficient_map)

    def _fit_scales(self, index: np.ndarray) -> None:
        shared = self.shared
        if not len(shared.transform):
            return
        tolerance = HYPERPARAMETER_TOLERANCE_FRACTION * REML_TOLERANCE_SD
        searches = {
            member: search_modes(self.positions[member].copy(), shared.rough_start, shared.curve_masks, tolerance)
            for member in index.tolist()
        }
        previous_positions = self.positions[index]
        requests = {member: next(search) for member, search in searches.items()}
        while requests:
            members = np.array(list(requests))

            def evaluate(subset: np.ndarray, positions: np.ndarray, members: np.ndarray = members) -> Any:
                loss, _, gradient, _ = self.evaluate_losses(members[subset], positions)
                is_finite = np.isfinite(loss + gradient.sum(axis=1, keepdims=True))
                return np.where(is_finite, loss, INFEASIBLE_LOSS)[:, 0], np.where(is_finite, gradient, positions)

            starts, tolerances = map(np.array, zip(*requests.values()))
            for member, candidate in zip(members.tolist(), minimize_batch(evaluate, starts, tolerances)):
                try:
                    requests[member] = searches[member].send(candidate)
                except StopIteration as stop:
                    self.positions[member] = stop.value
                    del requests[member]
        is_stale = (self.positions[index] != previous_positions).any(axis=1) | ~previous_positions.any(axis=1)
        if len(index := index[is_stale]):
            _, sigma, _, prior_sd = self.evaluate_losses(index, self.positions[index])
            self.sigma[index], self.prior_sd[index] = sigma[:, 0], np.maximum(prior_sd, MIN_PRIOR_SD)

    def _recenter(self, index: np.ndarray, step: np.ndarray) -> None:
        """Take `step` within the quadratic expansion, with no pass over the rows."""
        change = np.matvec(self.expansion.gram[index], step)
        self.expansion.value[index] += np.vecdot(step, self.expansion.score[index] - change / 2)
        self.expansion.score[index] -= change
        self.innovations[index] += step

    def _compute_steps(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the Newton steps in the innovations and in the log parameters, and their length in posterior sds."""
        _, gram, score, gradient, information = take_outcomes(self.expansion, index)
        precision = self.get_prior_precision(index)
        residual = score - precision * self.innovations[index]
        step = np.linalg.solve(add_diagonal(gram, precision), residual[:, :, None])[:, :, 0]
        squared = np.vecdot(step, np.matvec(gram, step)) / self.sigma[index] ** 2
        squared += np.vecdot(gradient, np.matvec(invert_absolute(information, MIN_PARAMETER_INFORMATION), gradient))
        return step, compute_parameter_steps(gradient, information), np.sqrt(np.abs(squared))

    def _find_conditional_modes(self, index: np.ndarray) -> np.ndarray:
        """Move the outcomes at `index` to their modes given the scales, and return those that have reached them."""
        pending = index
        fraction = np.ones((len(index), 1))
        step, parameter_step, _ = self._compute_steps(index)
        for _ in range(MAX_NEWTON_STEPS):
            if not len(pending):
                break
            precision = self.get_prior_precision(pending)
            innovations = self.innovations[pending] + fraction * step
            parameters = self.parameters[pending] * np.exp(fraction * parameter_step)
            trial = self._expand(pending, innovations, parameters)
            current = self.expansion.value[pending] - np.vecdot(precision, self.innovations[pending] ** 2) / 2
            gain = trial.value - np.vecdot(precision, innovations**2) / 2 - current
            is_better = (gain >= -OBJECTIVE_RELATIVE_TOLERANCE * np.abs(current)) & _is_finite(trial)
            targets = (self.innovations, self.parameters, *self.expansion)
            for target, values in zip(targets, (innovations, parameters, *trial)):
                target[pending[is_better]] = values[is_better]
            fraction = np.where(is_better[:, None], 1, fraction / 2)
            if self.shared.family.is_quadratic:  # one step is exact
                return pending[is_better]
            step, parameter_step, decrement = self._compute_steps(pending)
            is_pending = ~(decrement < REML_TOLERANCE_SD / 2)
            pending, fraction, step, parameter_step = take_outcomes(
                (pending, fraction, step, parameter_step), is_pending
            )
        return np.setdiff1d(index, pending)

    def _may_be_separated(self, index: np.ndarray) -> np.ndarray:
        """The trace is an upper bound on the eigenvalue that `find_separation_direction` tests."""
        precision = self.get_prior_precision(index)
        covariance = np.linalg.inv(add_diagonal(self.expansion.gram[index], precision))
        trace = np.einsum("bij,ij->b", covariance, self.shared.innovation_gram)
        return ~(np.abs(trace) * np.minimum(self.rows.y[index].mean(axis=1), 1) < MIN_SEPARATED_VARIANCE_RATIO / 2)


def compute_parameter_steps(gradient: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return Newton steps of at most 1. The true curvature reaches a boundary, such as alpha = 0, in few steps."""
    step = np.matvec(invert_absolute(information, MIN_STEP_INFORMATION), gradient)
    return step / np.abs(step).max(axis=1, initial=1, keepdims=True)


def _is_finite(expansion: Expansion) -> np.ndarray:
    return np.isfinite(sum(np.sum(array, axis=tuple(range(1, array.ndim))) for array in expansion))
