"""How a linear function t of the coefficients changes when each unit (a row or a cluster) is left out.

At fixed hyperparameters the change is one Newton step, which `linalg.deletion` gives. Without unit g, the log marginal
likelihood L of the hyperparameters x loses log p(y_g | other rows, x). By the implicit function theorem t then changes
by a further -a' grad log p(y_g | other rows, x), where a = (-L'')^-1 dt/dx. So one directional derivative serves all
units, however many hyperparameters there are.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxvcm.core.arrays import Array
from jaxvcm.core.bases import Basis
from jaxvcm.core.design_matrix import DesignMatrix
from jaxvcm.core.predictors import multiply_rows
from jaxvcm.core.priors import PriorMoments
from jaxvcm.core.problem import Problem
from jaxvcm.design.build import Design
from jaxvcm.error_models.components import build_inverse_root
from jaxvcm.error_models.correlation import DIFFERENCE_STEP, constrain_components, unconstrain_components
from jaxvcm.error_models.working_design import WorkingDesign
from jaxvcm.inference.laplace.derivatives import Derivatives, compute_weighted_sum
from jaxvcm.inference.laplace.quadratic import ConditionalGaussian, Quadratic, condition
from jaxvcm.inference.laplace.reml import MarginalLoss, build_marginal_transform
from jaxvcm.inference.laplace.state import LaplaceState, differentiate_at, expand_likelihood
from jaxvcm.linalg.deletion import Batch, Deletion, batch_units, delete_units
from jaxvcm.linalg.factors import is_nested
from jaxvcm.linalg.latent import LatentEffects
from jaxvcm.linalg.products import compute_predictor, to_matrix
from jaxvcm.posterior.marginals import draw_standard_normal

SCALE_STEP = 1e-4
MIN_CURVATURE = 0.1  # the marginal likelihood is flat in the log of a scale that is near zero
MIN_PARAMETER_INFORMATION = 1e-2
MIN_EXACT_ROWS = 5_000
EXACT_ROWS_PER_EDF = 200  # with more rows, only those of highest leverage need it, since the mean is under 0.005
PROBE_COUNT = 48  # for each component; levels this far apart count as uncorrelated


class Expansion(NamedTuple):
    """The log-likelihood under one error model, to second order about the mode."""

    working: WorkingDesign
    problem: Problem
    derivatives: Derivatives
    quadratic: Quadratic

    @property
    def log_constant(self) -> float:
        """What the marginal likelihood of a Gaussian `quadratic` omits."""
        log_jacobian = np.sum(self.problem.weights * self.working.log_jacobian)
        log_determinant = 0.0 if self.problem.latent is None else self.problem.latent.log_determinant
        return float(log_jacobian - (log_determinant + self.quadratic.scaled_rss) / 2)


class HeldOutFit(NamedTuple):
    """`scores` are those of the fit with every unit. `log_density` is log p(y_g | other rows) up to a constant."""

    conditional: ConditionalGaussian
    scores: np.ndarray
    deletion: Deletion
    log_density: np.ndarray
    covariances: np.ndarray  # of t with each row's predictors


class UnitChanges(NamedTuple):
    """Changes by unit. `total` includes `correlation`, the part that is due to the parameters of the correlation.

    `variance` is the relative change of the model's variance of t at fixed hyperparameters. By row, `weight_slopes` is
    dt / d log(weight), and `squares` is the squared standardized residual.
    """

    total: np.ndarray
    correlation: Array
    variance: np.ndarray
    weight_slopes: np.ndarray
    squares: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Sensitivity:
    """`state` is the mode of `problem`, and t is `gradient @ innovations`. `unit_ids` has shape `(rows,)`.

    A position holds the standardized hyperparameters of the prior, and then those of the correlation.
    """

    working: WorkingDesign
    problem: Problem
    state: LaplaceState
    gradient: np.ndarray
    unit_ids: np.ndarray

    def compute_changes(self) -> UnitChanges:
        base = self._hold_out(self._expansion, self.state.moments, 1.0)
        held_out_scores, weighted_covariances = base.deletion.scores
        covariances = base.covariances
        total = -self._sum_by_unit(covariances * held_out_scores)
        direction = base.conditional.solve(self.gradient)
        variance = self.gradient @ direction or np.inf  # 0 if t is a hyperparameter
        variance_changes = self._sum_by_unit(covariances * weighted_covariances) / variance
        responses = [0.0]
        for adjoint in self._solve_adjoints():
            step = SCALE_STEP / max(np.linalg.norm(adjoint), np.finfo(float).tiny ** 0.5)
            moved = self._hold_out(*self._move(step * adjoint))
            responses.append((base.log_density - moved.log_density) / step)
            if len(responses) == 2:
                direction = direction + (moved.conditional.shift - base.conditional.shift) / step
        if len(responses) > 1:
            covariances = self._predict(self._expansion, direction)
        total += responses[-1] + self._compute_parameter_response(base, direction)
        problem, derivatives = self.problem, self._expansion.derivatives
        squares = np.zeros(len(problem.y))
        if not problem.family.has_classes:
            residuals = base.scores[0] / np.maximum(derivatives.working_weights, np.finfo(float).tiny)
            if problem.family.is_location_family and not problem.family.is_quadratic:
                residuals = problem.weights * (problem.y - problem.rows.compute_predictor(self._coefficients))
            squares = held_out_scores[0] * residuals / problem.weights
        return UnitChanges(
            total=total,
            correlation=responses[-1] - responses[1] if len(responses) > 2 else 0.0,
            variance=variance_changes,
            weight_slopes=np.sum(covariances * base.scores, axis=0),
            squares=squares,
        )

    @cached_property
    def _coefficients(self) -> np.ndarray:
        return self.problem.prior.coefficients(self.state.parameters.innovations)

    @cached_property
    def _has_row_units(self) -> bool:
        return bool(self.unit_ids.max() == len(self.unit_ids) - 1)

    @cached_property
    def _batches(self) -> list[Batch]:
        """The units whose leverage is computed: all, or the rows with the largest upper bound on it."""
        problem, conditional = self.problem, self.state.conditional
        count = max(MIN_EXACT_ROWS, int(EXACT_ROWS_PER_EDF * conditional.mask(conditional.compute_edf()).sum()))
        if (
            count >= len(problem.y)
            or not self._has_row_units
            or problem.latent is not None
            or problem.family.has_classes
        ):
            return batch_units(self.unit_ids)
        sd = np.linalg.norm(
            problem.prior.coefficients(conditional.mask(conditional.factor.compute_compressed_root())), axis=0
        )
        bases = tuple(Basis(basis.index, np.abs(basis.weight)) for basis in problem.rows.bases)
        bounds = compute_predictor(DesignMatrix(np.abs(problem.rows.columns), bases, 0.0), sd) ** 2
        index = np.argpartition(-bounds * problem.weights * self.state.derivatives.working_weights, count)[:count]
        return [index[batch] for batch in batch_units(np.arange(count))]

    def _sum_by_unit(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.unit_ids, values[0] if len(values) == 1 else values.sum(axis=0))

    @cached_property
    def _expansion(self) -> Expansion:
        """The derivative of the mode needs the observed information, unless that is not positive definite."""
        derivatives, quadratic = self.state.derivatives, self.state.quadratic
        if not np.array_equal(derivatives.observed_information, derivatives.working_weights):
            observed = derivatives._replace(working_weights=derivatives.observed_information)
            gram = expand_likelihood(self.problem, None, self.state.parameters, observed).gram
            try:
                self.state.conditional.prior_precision.factorize_sum(gram)
                quadratic = replace(quadratic, gram=gram)
            except np.linalg.LinAlgError:
                derivatives = derivatives._replace(observed_information=derivatives.working_weights)
        return Expansion(self.working, self.problem, derivatives, quadratic)

    @cached_property
    def _correlation_position(self) -> tuple[np.ndarray, np.ndarray]:
        """The unconstrained parameters of the correlation, and a basis of those that are not at a bound."""
        if not self.working.errors.components:
            return np.zeros(0), np.zeros((0, 0))
        position, lower, upper = unconstrain_components(self.working.errors.components)
        is_free = (lower + DIFFERENCE_STEP < position) & (position < upper - DIFFERENCE_STEP)
        return position, np.eye(len(position))[is_free]

    def _expand(self, shift: np.ndarray) -> Expansion:
        """Return the expansion with the free parameters of the correlation moved by `shift`."""
        if not shift.any():
            return self._expansion
        origin, basis = self._correlation_position
        errors = self.working.errors
        components = constrain_components(errors.components, origin + shift @ basis)
        working = WorkingDesign(self.working.design, replace(errors, components=components))
        problem = replace(working.build_problem(), prior=self.problem.prior)
        parameters = self.state.parameters
        derivatives = differentiate_at(problem, parameters.innovations, parameters.hyperparameters)
        return Expansion(working, problem, derivatives, expand_likelihood(problem, None, parameters, derivatives))

    def _build_loss(self, quadratic: Quadratic) -> MarginalLoss:
        prior, parameters = self.problem.prior, self.state.parameters
        transform = build_marginal_transform(quadratic, prior, parameters.hyperparameters, parameters.posterior_sd)
        return MarginalLoss(quadratic, prior, transform)

    @cached_property
    def _scale_units(self) -> np.ndarray:
        """The size of each standardized hyperparameter of the prior. Under a flat prior, sigma alone has no effect."""
        prior, parameters = self.problem.prior, self.state.parameters
        if not prior.get_hyperpriors():
            return np.zeros(0)
        transform = build_marginal_transform(
            self.state.quadratic, prior, parameters.hyperparameters, parameters.posterior_sd
        )
        return np.diagonal(transform.scale_matrix)

    def _move(self, position: np.ndarray) -> tuple[Expansion, PriorMoments, float]:
        """Return the expansion, the prior's moments and the ratio of the noise variance at `position`."""
        scales, shift = np.split(position, [len(self._scale_units)])
        expansion = self._expand(shift)
        if not len(scales):
            return expansion, self.state.moments, 1.0
        _, values, moments = self._build_loss(expansion.quadratic).differentiate(scales)
        return expansion, moments, float(expansion.quadratic.compute_variance_ratio(values))

    def _solve_adjoints(self) -> list[np.ndarray]:
        """Return a with the correlation held fixed, and then with its parameters free if it has any."""
        scale_count, correlation_count = len(self._scale_units), len(self._correlation_position[1])
        size = scale_count + correlation_count
        if not size:
            return []
        hessian, slopes = np.zeros((size, size)), np.zeros(size)
        base_loss = self._build_loss(self._expansion.quadratic) if scale_count else None

        def evaluate(scales: np.ndarray, shift: np.ndarray) -> tuple[float, np.ndarray, float]:
            """Return the loss, its gradient in the prior's hyperparameters, and t."""
            expansion = self._expand(shift)
            quadratic = expansion.quadratic
            gradient, moments, ratio = np.zeros(0), self.state.moments, 1.0
            if base_loss is not None:
                loss = self._build_loss(quadratic) if shift.any() else base_loss
                gradient, values, moments = loss.differentiate(scales)
                ratio = float(quadratic.compute_variance_ratio(values))
            conditional = condition(quadratic, moments, ratio)
            value = 0.0
            if correlation_count and not scales.any():
                change = quadratic.compute_log_likelihood_change(conditional.shift)
                value = -expansion.log_constant - change - conditional.compute_log_prior(conditional.free_shift)
                if base_loss is None:  # sigma is profiled out
                    rss = quadratic.compute_scaled_rss(conditional.shift)
                    value += (quadratic.total_weight * np.log(rss) - rss) / 2
            return value, gradient, self.gradient @ conditional.shift

        no_scales, no_shift = np.zeros(scale_count), np.zeros(correlation_count)
        value, gradient, estimate = evaluate(no_scales, no_shift)
        for index, step in enumerate(SCALE_STEP * np.eye(scale_count)):
            _, moved_gradient, moved_estimate = evaluate(step, no_shift)
            hessian[index, :scale_count] = (moved_gradient - gradient) / SCALE_STEP
            slopes[index] = (moved_estimate - estimate) / SCALE_STEP
        shifts = DIFFERENCE_STEP * np.eye(correlation_count)
        forward_values = []
        for index, shift in enumerate(shifts, scale_count):
            forward, backward = evaluate(no_scales, shift), evaluate(no_scales, -shift)
            hessian[index, index] = (forward[0] + backward[0] - 2 * value) / DIFFERENCE_STEP**2
            hessian[index, :scale_count] = (forward[1] - backward[1]) / (2 * DIFFERENCE_STEP)
            hessian[:scale_count, index] = hessian[index, :scale_count]
            slopes[index] = (forward[2] - backward[2]) / (2 * DIFFERENCE_STEP)
            forward_values.append(forward[0])
        for row, column in combinations(range(correlation_count), 2):
            mixed = evaluate(no_scales, shifts[row] + shifts[column])[0] - forward_values[row] - forward_values[column]
            hessian[scale_count + row, scale_count + column] = 2 * (mixed + value) / DIFFERENCE_STEP**2
        units = np.append(self._scale_units, np.ones(correlation_count))
        hessian = (hessian + hessian.T) / 2 / np.outer(units, units)
        adjoints = []
        for count in dict.fromkeys([scale_count, size]):
            eigenvalues, eigenvectors = np.linalg.eigh(hessian[:count, :count])
            solution = eigenvectors @ ((slopes / units)[:count] @ eigenvectors / np.maximum(eigenvalues, MIN_CURVATURE))
            adjoints.append(np.pad(solution, (0, size - count)) / units)
        return adjoints

    def _build_row_filter(self, working: WorkingDesign) -> tuple[sparse.csr_array | None, Array]:
        """Return the map to rows whose deletion equals that of the data's rows, and its log Jacobian.

        Under autoregression a row enters its own innovation and the next. The map combines the two.
        """
        noise = working.errors.noise
        if not (working.is_whitened and self._has_row_units) or noise is None or noise.previous_index is None:
            return None, working.log_jacobian
        transposed = sparse.csr_array(build_inverse_root(noise).T)
        norms = np.sqrt((transposed * transposed).sum(axis=1))
        return sparse.csr_array(sparse.diags_array(1 / norms) @ transposed), np.log(norms / noise.sd)

    def _predict(self, expansion: Expansion, innovations: np.ndarray) -> np.ndarray:
        """Return the rows' predictors, less their latent effects, in shape `(predictors, rows)`."""
        problem = expansion.problem
        values = compute_predictor(replace(problem.rows, offset=0.0), problem.prior.coefficients(innovations))
        if problem.latent is not None:
            values = problem.latent.solve(values)
        row_filter = self._build_row_filter(expansion.working)[0]
        return np.atleast_2d(values if row_filter is None else row_filter @ values)

    def _hold_out(self, expansion: Expansion, moments: PriorMoments, ratio: float) -> HeldOutFit:
        working, problem, derivatives, quadratic = expansion
        row_count, prior = len(problem.y), problem.prior
        conditional = condition(quadratic, moments, ratio)
        row_filter, log_jacobian = self._build_row_filter(working)
        information = problem.weights * derivatives.observed_information * np.ones(row_count) / ratio
        information = information if information.ndim == 3 else information[None, None]
        initial_scores = derivatives.score if row_filter is None else row_filter @ derivatives.score
        initial_scores = np.atleast_2d(problem.weights * initial_scores / ratio)
        eta_change = self._predict(expansion, conditional.shift)
        scores = initial_scores - multiply_rows(information, eta_change)
        covariances = self._predict(expansion, ratio * conditional.solve(self.gradient))

        factor = conditional.factor
        if self._has_row_units:
            root = factor.compute_compressed_root()
        else:
            root = factor.solve_upper(np.eye(len(self.gradient)))
        root = np.ascontiguousarray(np.sqrt(ratio) * prior.coefficients(conditional.mask(root)).T)
        matrix = None if problem.latent is None and row_filter is None else to_matrix(problem.rows, len(root))
        if (latent := problem.latent) is not None:
            assert isinstance(latent, LatentEffects)
            latent_root = latent.predict(matrix) @ root
            probes = _build_probes([each.level_count for each in working.errors.components if each.is_latent])
            solved_probes = ratio * quadratic.sigma**2 * latent.factor.solve(probes)

        def get_factors(index: Batch) -> tuple[np.ndarray, np.ndarray]:
            rows = index.ravel()
            selector = None if row_filter is None else row_filter[rows]
            own_rows = to_matrix(problem.rows.take(rows), len(root)) if selector is None else selector @ matrix
            left = right = own_rows @ root
            if latent is not None:
                loadings = latent.loadings[rows] if selector is None else selector @ latent.loadings
                shared = left - loadings @ latent_root
                left, right = (np.hstack([shared, loadings @ each]) for each in (probes, solved_probes))
            return left.reshape(len(scores), *index.shape, -1), right.reshape(len(scores), *index.shape, -1)

        leverage, nested_leverage = _compute_absorbed_leverages(working.design, information[0, 0], self.unit_ids)
        vectors = np.stack([scores, multiply_rows(information, covariances)])
        deletion = delete_units(vectors, information, get_factors, self._batches, leverage)
        shifts = deletion.shifts[0]
        if np.ndim(leverage):
            shifts = shifts + leverage * deletion.scores[0] / information[0]
        if quadratic.sigma is None:
            log_likelihood = eta_change * (initial_scores + scores) / 2
        else:
            log_likelihood = (problem.weights - nested_leverage) * (log_jacobian - np.log(ratio) / 2)
            log_likelihood = log_likelihood - scores**2 / information[0] / 2
        log_density = self._sum_by_unit(log_likelihood + (deletion.log_determinant / len(scores) - scores * shifts) / 2)
        return HeldOutFit(conditional, scores, deletion, log_density, covariances)

    def _compute_parameter_response(self, base: HeldOutFit, direction: np.ndarray) -> Array:
        """Return the change of t due to the family's parameters. `direction` is dt / d(score of the innovations)."""
        problem, derivatives = self.problem, self.state.derivatives
        if not derivatives.cross_information.shape[1]:
            return 0.0
        cross = np.array([compute_weighted_sum(problem, column) for column in derivatives.cross_information.T])
        cross = problem.prior.pull_back(cross)
        solved_cross = base.conditional.solve(cross)
        eigenvalues, eigenvectors = np.linalg.eigh(derivatives.parameter_information - solved_cross @ cross.T)
        adjoint = eigenvectors @ (cross @ direction @ eigenvectors / np.maximum(eigenvalues, MIN_PARAMETER_INFORMATION))
        scores = derivatives.parameter_scores + derivatives.cross_information * base.deletion.shifts[0].T
        through_coefficients = self._predict(self._expansion, adjoint @ solved_cross) * base.deletion.scores[0]
        return self._sum_by_unit(problem.weights * (scores @ adjoint) - through_coefficients)


def _build_probes(level_counts: list[int]) -> np.ndarray:
    """Return R, of shape `(levels, probes)`, such that R R' A is close to A near its diagonal (probing).

    It is exact for a component with at most `PROBE_COUNT` levels, or whose levels are uncorrelated.
    """
    blocks = []
    for count in level_counts:
        signs = np.sign(draw_standard_normal("probes", count))
        blocks.append(sparse.csr_array((signs, np.arange(count) % PROBE_COUNT, np.arange(count + 1))))
    return sparse.block_diag(blocks).toarray()


def _compute_absorbed_leverages(design: Design, information: np.ndarray, unit_ids: np.ndarray) -> tuple[Array, Array]:
    """Return each row's leverage from the absorbed factors that cross the units, and from those nested in them."""
    if design.spec.absorbed_effects is None:
        return 0.0, 0.0
    complements = np.ones((2, len(unit_ids)))
    for source in design.spec.absorbed_effects.sources:
        levels = design.data.values[source]
        complements[int(is_nested(levels, unit_ids))] *= 1 - information / np.bincount(levels, information)[levels]
    return np.maximum(1 - complements[0] - information / information.sum(), 0), 1 - complements[1]
