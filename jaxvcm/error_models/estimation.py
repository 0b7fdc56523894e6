"""Restricted maximum likelihood (REML) for an error model, by block coordinate ascent.

Each round linearizes the family, fits the pilot's coefficients and scales by generalized least squares, and takes one
step in the correlation's parameters and one in the dispersion's coefficients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.noise import Noise
from jaxvcm.core.problem import Problem
from jaxvcm.error_models.components import Component, build_inverse_root, build_latent_effects, build_noise
from jaxvcm.error_models.correlation import profile_standard_errors, take_newton_step
from jaxvcm.error_models.dispersion import DispersionFit
from jaxvcm.error_models.model import Linearization, RowErrors
from jaxvcm.error_models.penalized import PenalizedFit, compute_log_evidence, fit_penalized, get_initial_prior_sd
from jaxvcm.error_models.pilot import Pilot
from jaxvcm.error_models.working_design import GAUSSIAN, combine_problems, needs_dense_gram
from jaxvcm.inference.hyperparameters import build_transform
from jaxvcm.inference.laplace.derivatives import compute_derivatives
from jaxvcm.inference.laplace.quadratic import Quadratic
from jaxvcm.inference.laplace.state import ParameterState, differentiate_at, expand_likelihood
from jaxvcm.linalg.latent import LatentEffects
from jaxvcm.linalg.products import compute_predictor, to_matrix
from jaxvcm.runtime.threads import raise_if_cancelled

MAX_ROUNDS = 40
# In standard errors. With learned scales the criterion is itself uncertain, so less accuracy is needed.
TOLERANCE = 0.005
PENALIZED_TOLERANCE = 0.25
MAX_FINAL_STEP = 3.0
# A bound on the squared distance of two consistent estimates, in the posterior sds of the less efficient one.
DISTANCE_PER_EDF = 2.0
MIN_DISTANCE_LIMIT = 30.0
MAX_NEGLIGIBLE_LEVERAGE = 1e-3  # below it, REML equals maximum likelihood, which needs only the residuals
MAX_LEVERAGE_VALUES = 2e7
MAX_PREDICTOR_STEP = 3.0  # on the scale of a link other than the identity
MIN_RELATIVE_WORKING_WEIGHT = 1e-8
MIN_PARAMETER_INFORMATION = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class ErrorFit:
    """The state of the ascent. `eta` is the pilot's linear predictor, and `parameters` are those of its family.

    `parameter_errors` are standard errors on the unconstrained scale.
    """

    eta: np.ndarray
    parameters: Values
    parameter_errors: Values = field(default_factory=dict)
    components: tuple[Component, ...] = ()
    component_errors: np.ndarray = field(default_factory=lambda: np.zeros(0))
    dispersion: DispersionFit | None = None
    linearization: Linearization | None = None
    mean_fit: PenalizedFit | None = None
    log_evidence: float = np.nan
    has_diverged: bool = False


def fit_errors(pilot: Pilot, state: ErrorFit, relinearizes: bool = True, anchor: ErrorFit | None = None) -> ErrorFit:
    """Without `relinearizes`, the working response is fixed, so that log evidences can be compared.

    The result `has_diverged` if the mean does not converge, or differs from that of `anchor` beyond noise.
    """
    is_penalized = bool(pilot.problem.prior.get_hyperpriors())
    for _ in range(MAX_ROUNDS):
        raise_if_cancelled()
        if relinearizes:
            state = _linearize(pilot, state)
        state, step_size = _fit_mean(pilot, state)
        if not relinearizes or pilot.problem.family.is_quadratic:
            step_size = 0.0
        is_moving = not step_size < MAX_FINAL_STEP
        if anchor is not None and _is_distant(pilot, state.eta, anchor):
            return replace(state, has_diverged=True)
        if state.dispersion is not None:
            dispersion = _step_dispersion(pilot, state)
            step_size = max(step_size, dispersion.step_size)
        if state.components:
            state, gain = _step_correlation(pilot, state)
            step_size = max(step_size, np.sqrt(2 * gain))
        if state.dispersion is not None:
            state = replace(state, dispersion=dispersion)
        if step_size < (PENALIZED_TOLERANCE if is_penalized else TOLERANCE):
            break
    if is_moving:
        return replace(state, has_diverged=True)
    if state.components or state.dispersion is not None:
        state = _fit_mean(pilot, _linearize(pilot, state) if relinearizes else state)[0]
    return state


def fit_dispersion_about_mean(pilot: Pilot, state: ErrorFit) -> ErrorFit:
    """Fit the dispersion and the family's parameters to the marginal residuals of a mean that is held fixed."""
    assert state.mean_fit is not None
    mean_fit = state.mean_fit
    problem = pilot.problem
    leverage = min((mean_fit.edf + problem.absorbed_count) / problem.total_weight, 1 - 1 / problem.total_weight)
    for _ in range(MAX_ROUNDS):
        raise_if_cancelled()
        state = _linearize(pilot, state)
        assert state.linearization is not None
        response, variance = state.linearization
        outcome = problem.y if problem.family.is_location_family else response
        squares = (outcome - state.eta) * (response - state.eta) / variance
        sigma = float(np.sqrt(np.sum(problem.weights * squares) / problem.total_weight / (1 - leverage)))
        state = replace(state, mean_fit=replace(mean_fit, sigma=sigma))
        assert state.dispersion is not None
        if state.dispersion.step_size < PENALIZED_TOLERANCE:
            break
        dispersion = state.dispersion.take_step(squares, problem.weights, Noise(np.sqrt(variance)))
        state = replace(state, dispersion=dispersion)
    return state


def _is_distant(pilot: Pilot, eta: np.ndarray, anchor: ErrorFit) -> bool:
    """Two weightings agree within noise unless the mean is misspecified."""
    assert anchor.linearization is not None
    assert anchor.mean_fit is not None
    noise = build_noise(anchor.linearization.variance, anchor.components)
    latent = build_latent_effects(noise, anchor.components, pilot.problem.weights)
    change = noise.whiten(eta - anchor.eta) / anchor.mean_fit.sigma
    distance = (pilot.problem.weights * change) @ (change if latent is None else latent.solve(change))
    return not distance < MIN_DISTANCE_LIMIT + DISTANCE_PER_EDF * anchor.mean_fit.edf


def compute_fitted_root(pilot: Pilot, state: ErrorFit) -> np.ndarray | None:
    """Return a root of the fitted values' covariance over their noise variance, in shape `(rows, rank)`, if small."""
    assert state.mean_fit is not None
    assert state.linearization is not None
    row_count = len(state.eta)
    factor = state.mean_fit.conditional.factor
    if (
        state.mean_fit.edf < MAX_NEGLIGIBLE_LEVERAGE * row_count
        or row_count * len(factor.inverse_dense) > MAX_LEVERAGE_VALUES
    ):
        return None
    root = pilot.problem.prior.coefficients(factor.compute_compressed_root())
    return to_matrix(pilot.problem.rows, root.shape[1]) @ root.T / np.sqrt(state.linearization.variance)[:, None]


def _linearize(pilot: Pilot, state: ErrorFit) -> ErrorFit:
    """Compute the working response, and take a Newton step in the family's parameters."""
    problem = pilot.problem
    ratio = 1.0 if state.dispersion is None else state.dispersion.variance_ratio
    variance = ratio / pilot.precision * np.ones(len(problem.y))
    if problem.family.is_quadratic:
        return replace(state, linearization=Linearization(problem.y, variance))
    sd: Array = 1.0
    if problem.family.is_location_family:
        sd = np.sqrt(variance)
        standardized = replace(problem, y=(problem.y - state.eta) / sd)
        derivatives = compute_derivatives(standardized, np.zeros(len(sd)), state.parameters)
    else:
        weighted = RowErrors(variance_ratio=variance).weight_problem(problem)
        derivatives = compute_derivatives(weighted, state.eta, state.parameters)
        if problem.family.has_row_dispersion:  # the derivatives include it
            variance = np.ones(len(variance))
    weights = _compute_expected_information(problem, state, derivatives.working_weights)
    eigenvalues, eigenvectors = np.linalg.eigh(derivatives.parameter_information)
    covariance = (eigenvectors / np.maximum(np.abs(eigenvalues), MIN_PARAMETER_INFORMATION)) @ eigenvectors.T
    step = covariance @ derivatives.parameter_gradient
    transform = build_transform(problem.prior.parameters, state.parameters)
    return replace(
        state,
        linearization=Linearization(state.eta + sd * derivatives.score / weights, variance / weights),
        parameters=transform.constrain_on_host(step / max(1.0, np.abs(step).max(initial=0))),
        parameter_errors=dict(zip(sorted(state.parameters), np.sqrt(np.diagonal(covariance)))),
    )


def _compute_expected_information(problem: Problem, state: ErrorFit, working_weights: np.ndarray) -> np.ndarray:
    """Weights that depend on the outcome would bias the estimating equations of correlated rows."""
    family = problem.family
    if family.is_location_family or not family.is_builtin:
        return np.full(len(state.eta), working_weights.mean())
    if not (family.has_fixed_dispersion or family.has_row_dispersion):
        slope = problem.trials * family.link.compute_inverse_derivative(family.link.inverse(state.eta))
        working_weights = slope**2 / family.compute_variance(state.eta, problem.trials, state.parameters)
    return np.maximum(working_weights, MIN_RELATIVE_WORKING_WEIGHT * working_weights.mean())


def _whiten(pilot: Pilot, linearization: Linearization, components: Sequence[Component]) -> tuple[Problem, float]:
    """Return the Gaussian problem of the whitened rows, and the log determinant of their covariance."""
    prior = pilot.problem.prior
    if needs_dense_gram(pilot.design, components):
        prior = replace(prior, block_diagonal_term_count=0)
    problem = replace(pilot.problem, y=linearization.response, trials=1.0, family=GAUSSIAN, prior=prior)
    noise = build_noise(linearization.variance, components)
    own_weight, previous_weight = noise.get_filter()
    previous = None if previous_weight is None else problem.take(noise.previous_index)
    latent = build_latent_effects(noise, components, problem.weights)
    log_determinant = _compute_log_determinant(problem, noise, latent)
    return replace(combine_problems(problem, own_weight, previous, previous_weight), latent=latent), log_determinant


def _compute_log_determinant(problem: Problem, noise: Noise, latent: LatentEffects | None) -> float:
    """Absorbed effects remove their share of the rows' dimensions."""
    own_part = -2 * np.sum(problem.weights * noise.log_jacobian) * (problem.unabsorbed_weight / problem.total_weight)
    return own_part + (latent.log_determinant if latent else 0)


def _expand(problem: Problem, innovations: np.ndarray) -> Quadratic:
    point = ParameterState(innovations, {"sigma": 1.0})
    return expand_likelihood(problem, None, point, differentiate_at(problem, innovations, point.hyperparameters))


def _fit_mean(pilot: Pilot, state: ErrorFit) -> tuple[ErrorFit, float]:
    """Return the state with new coefficients and scales, and the change of the predictor in standard errors."""
    assert state.linearization is not None
    problem, log_determinant = _whiten(pilot, state.linearization, state.components)
    prior = problem.prior
    response, variance = state.linearization
    start = state.mean_fit
    quadratic = _expand(problem, prior.loc if start is None else start.innovations)
    sigma = float(np.sqrt(np.mean((response - state.eta) ** 2 / variance))) if start is None else start.sigma
    fit = fit_penalized(quadratic, prior, get_initial_prior_sd(prior) if start is None else start.prior_sd, sigma)
    change = compute_predictor(pilot.problem.rows, prior.coefficients(fit.innovations)) - state.eta
    if not pilot.problem.family.link.is_identity:
        change = np.clip(change, -MAX_PREDICTOR_STEP, MAX_PREDICTOR_STEP)
    log_evidence = compute_log_evidence(quadratic, prior, fit.prior_sd, fit.sigma) - log_determinant / 2
    step_size = np.sqrt(np.sum(problem.weights * change**2 / variance)) / fit.sigma
    return replace(state, eta=state.eta + change, mean_fit=fit, log_evidence=log_evidence), step_size


def _step_correlation(pilot: Pilot, state: ErrorFit) -> tuple[ErrorFit, float]:
    step = take_newton_step(state.components, _build_correlation_objective(pilot, state))
    return replace(state, components=step.components, component_errors=step.standard_errors), step.gain


def compute_component_errors(pilot: Pilot, state: ErrorFit) -> np.ndarray:
    """Return the standard errors to report for the correlation's parameters, at the converged `state`."""
    return profile_standard_errors(state.components, state.component_errors, _build_correlation_objective(pilot, state))


def _build_correlation_objective(pilot: Pilot, state: ErrorFit) -> Callable[[Sequence[Component]], float]:
    """Return the log-likelihood of the components. Its first call must be at `state.components`."""
    linearization = state.linearization
    fit = state.mean_fit
    assert linearization is not None
    assert fit is not None
    total_weight = pilot.problem.unabsorbed_weight
    weights = pilot.problem.weights

    def compute_profile_likelihood(components: Sequence[Component]) -> float:
        noise = build_noise(linearization.variance, components)
        latent = build_latent_effects(noise, components, weights)
        innovations = noise.whiten(linearization.response - state.eta)
        rss = (weights * innovations) @ (innovations if latent is None else latent.solve(innovations))
        log_determinant = _compute_log_determinant(pilot.problem, noise, latent)
        return -(total_weight * np.log(rss) + log_determinant) / 2

    reference_log_determinant = []

    def compute_restricted_likelihood(components: Sequence[Component]) -> float:
        problem, log_determinant = _whiten(pilot, linearization, components)
        reference_log_determinant.append(log_determinant)
        # Holding the determinant of the covariance fixed makes sigma orthogonal to the correlation's parameters.
        sigma = fit.sigma * np.exp((reference_log_determinant[0] - log_determinant) / (2 * total_weight))
        quadratic = _expand(problem, fit.innovations)
        return compute_log_evidence(quadratic, problem.prior, fit.prior_sd, sigma) - log_determinant / 2

    is_large = fit.edf < MAX_NEGLIGIBLE_LEVERAGE * len(state.eta)
    return compute_profile_likelihood if is_large else compute_restricted_likelihood


def _step_dispersion(pilot: Pilot, state: ErrorFit) -> DispersionFit:
    """With latent effects this uses the marginal residuals, and ignores their correlation."""
    assert state.dispersion is not None
    assert state.linearization is not None
    assert state.mean_fit is not None
    response, variance = state.linearization
    sd = state.mean_fit.sigma * np.sqrt(variance)
    has_latent_effects = any(component.is_latent for component in state.components)
    noise = Noise(sd) if has_latent_effects else build_noise(variance, state.components)
    inverse_root = build_inverse_root(noise)
    precision = inverse_root.T @ inverse_root
    outcome = pilot.problem.y if pilot.problem.family.is_location_family else response
    squares = (outcome - state.eta) / sd * (precision @ ((response - state.eta) / sd))
    root = compute_fitted_root(pilot, state)
    squares += state.mean_fit.edf / pilot.problem.total_weight if root is None else np.vecdot(root, precision @ root)
    return state.dispersion.take_step(squares, pilot.problem.weights, noise)


def standardize_residuals(pilot: Pilot, fit: ErrorFit) -> np.ndarray:
    """Return the pilot's residuals or, under autoregression of the rows' own noise, their innovations."""
    assert fit.linearization is not None
    response, variance = fit.linearization
    return build_noise(variance, fit.components).whiten(response - fit.eta)


def compute_innovations(pilot: Pilot, fit: ErrorFit) -> np.ndarray:
    """Return the standardized residuals, less the predicted latent effects."""
    assert fit.linearization is not None
    noise = build_noise(fit.linearization.variance, fit.components)
    latent = build_latent_effects(noise, fit.components, pilot.problem.weights)
    values = standardize_residuals(pilot, fit)
    return values if latent is None else latent.solve(values)
