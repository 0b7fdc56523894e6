"""One iteration of penalized iteratively reweighted least squares (PIRLS).

It expands the log-likelihood about the current innovations, sets the hyperparameters by the marginal likelihood of
that quadratic (performance iteration), and solves for the Newton step.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from jaxvcm.core.arrays import Values
from jaxvcm.core.priors import ModelPrior, PriorMoments
from jaxvcm.core.problem import Problem
from jaxvcm.inference.laplace import reml
from jaxvcm.inference.laplace.derivatives import (
    Derivatives,
    compute_derivatives,
    compute_weighted_gram,
    compute_weighted_sum,
    rescale_gaussian_derivatives,
)
from jaxvcm.inference.laplace.quadratic import ConditionalGaussian, Quadratic, condition
from jaxvcm.linalg.gram import Gram
from jaxvcm.linalg.products import compute_predictor
from jaxvcm.runtime.threads import raise_if_cancelled

HYPERPARAMETER_TOLERANCE_FRACTION = 1 / 40  # of the coefficients' tolerance
MIN_PARAMETER_INFORMATION = 1.0  # bounds the step where the likelihood is flat


@dataclass(frozen=True, eq=False)
class ParameterState:
    """`posterior_sd` is the approximate unconstrained sd of each coefficient that has a non-Gaussian prior."""

    innovations: np.ndarray
    hyperparameters: Values
    posterior_sd: Values = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class LaplaceState:
    """`parameter_root` is a square root of the covariance V of the family's unconstrained parameters."""

    parameters: ParameterState
    quadratic: Quadratic
    derivatives: Derivatives
    moments: PriorMoments
    conditional: ConditionalGaussian
    parameter_root: np.ndarray

    @property
    def hyperparameters(self) -> Values:
        return self.parameters.hyperparameters

    @property
    def newton_iterate(self) -> np.ndarray:
        return self.parameters.innovations + self.conditional.shift

    @property
    def parameter_step(self) -> np.ndarray:
        return self.parameter_root @ (self.parameter_root.T @ self.derivatives.parameter_gradient)

    @property
    def newton_decrement(self) -> float:
        """sqrt((d'Hd + g'Vg) / total_weight), for the coefficient step d and the family parameters' gradient g."""
        shift = self.conditional.shift
        squared = shift @ self.quadratic.gram.matvec(shift) + self.derivatives.parameter_gradient @ self.parameter_step
        return float(np.sqrt(abs(squared) / self.quadratic.total_weight))

    def compute_penalty(self, innovations: np.ndarray) -> float:
        """Return minus the log prior density of the free innovations, up to a constant."""
        return float(self.conditional.compute_penalty(self.conditional.mask(innovations - self.parameters.innovations)))


def differentiate_at(problem: Problem, innovations: np.ndarray, hyperparameters: Values) -> Derivatives:
    eta = compute_predictor(problem.rows, problem.prior.coefficients(innovations))
    return compute_derivatives(problem, eta, hyperparameters)


def update_laplace_state(
    problem: Problem, gram: Gram | None, parameters: ParameterState, tolerance: float, use_sigma_prior: bool
) -> LaplaceState:
    """`gram` is X'WX for the row weights alone, if available. It is all that a Gaussian likelihood needs.

    Without `use_sigma_prior`, a `sigma` that is the only hyperparameter is set by REML, which compiles nothing.
    """
    raise_if_cancelled()
    prior = problem.prior
    derivatives = differentiate_at(problem, parameters.innovations, parameters.hyperparameters)
    quadratic = expand_likelihood(problem, gram, parameters, derivatives)
    values, moments = _fit_hyperparameters(quadratic, prior, parameters, tolerance, use_sigma_prior)
    if quadratic.sigma is not None:
        variance_ratio = float(quadratic.compute_variance_ratio(values))
        derivatives = rescale_gaussian_derivatives(derivatives, problem.total_weight, variance_ratio)
        quadratic = quadratic.replace_sigma(float(values["sigma"]))
    return build_laplace_state(replace(parameters, hyperparameters=values), quadratic, derivatives, moments)


def build_laplace_state(
    parameters: ParameterState, quadratic: Quadratic, derivatives: Derivatives, moments: PriorMoments
) -> LaplaceState:
    eigenvalues, eigenvectors = np.linalg.eigh(derivatives.parameter_information)
    return LaplaceState(
        parameters=parameters,
        quadratic=quadratic,
        derivatives=derivatives,
        moments=moments,
        conditional=condition(quadratic, moments),
        parameter_root=eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), MIN_PARAMETER_INFORMATION)),
    )


def expand_likelihood(
    problem: Problem, gram: Gram | None, parameters: ParameterState, derivatives: Derivatives
) -> Quadratic:
    if gram is not None and np.ndim(derivatives.working_weights) == 0:
        information = gram.scale(derivatives.working_weights)
    else:
        information = compute_weighted_gram(problem, derivatives.working_weights)
    quadratic = Quadratic(
        gram=information.pull_back(problem.prior),
        score=problem.prior.pull_back(compute_weighted_sum(problem, derivatives.score)),
        expansion_point=parameters.innovations,
        total_weight=problem.unabsorbed_weight,
    )
    if not problem.family.is_quadratic:
        return quadratic
    return replace(quadratic, scaled_rss=derivatives.scaled_rss, sigma=float(parameters.hyperparameters["sigma"]))


def _fit_hyperparameters(
    quadratic: Quadratic, prior: ModelPrior, parameters: ParameterState, tolerance: float, use_sigma_prior: bool
) -> tuple[Values, PriorMoments]:
    values = parameters.hyperparameters
    has_sigma = quadratic.sigma is not None
    if not prior.get_hyperpriors() and not (has_sigma and use_sigma_prior):
        return {"sigma": reml.estimate_sigma(quadratic, prior)} if has_sigma else values, prior.compute_moments({})
    is_spectral = any(block.scale_model.is_spectral for block in prior.blocks)
    if has_sigma and is_spectral and np.array_equal(parameters.innovations, prior.loc):
        # The initial sigma can be hundreds of sds from its mode, and each step of a search with surfaces is costly.
        values = values | {"sigma": reml.estimate_sigma(quadratic, prior, values)}
    gradient_tolerance = HYPERPARAMETER_TOLERANCE_FRACTION * tolerance * quadratic.total_weight**0.5
    needs_whitening = bool(parameters.posterior_sd)  # coefficients with non-Gaussian priors can be strongly correlated
    for _ in range(2 if needs_whitening else 1):
        transform = reml.build_marginal_transform(quadratic, prior, values, parameters.posterior_sd)
        if needs_whitening:
            transform = reml.whiten_hyperparameters(quadratic, prior, transform)
        best_values, moments = reml.maximize_marginal_likelihood(quadratic, prior, transform, gradient_tolerance)
        values = values | best_values
    return values, moments
