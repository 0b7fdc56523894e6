"""Empirical Bayes: maximize log p(hyperparameters) + log marginal likelihood of a `Quadratic`, by L-BFGS-B.

With flat priors this is restricted maximum likelihood (REML). A curve's scales often have one mode at which it is
flat and another at which it follows the data, so the search is repeated from large scales (multistart).
"""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxvcm.core.arrays import Array, Values
from jaxvcm.core.priors import ModelPrior, PriorMoments
from jaxvcm.core.scale_models import get_local_site, get_scale_site
from jaxvcm.inference.hyperparameters import HyperparameterTransform, build_transform, clip_to_support
from jaxvcm.inference.laplace.host_loss import HostLoss, prefers_host
from jaxvcm.inference.laplace.padded_loss import bind_loss
from jaxvcm.inference.laplace.quadratic import Quadratic, compute_log_marginal, condition
from jaxvcm.runtime.xla import jit_with_options

MIN_RELATIVE_SIGMA = 1e-13  # to the outcome's scale: an exact fit leaves only rounding error
MIN_RELATIVE_RSS = 1e-14
MIN_RESIDUAL_DEGREES_OF_FREEDOM = 1e-3
MAX_SIGMA_ITERATIONS = 50
SIGMA_TOLERANCE = 1e-4
LBFGS_OPTIONS = {"ftol": 1e-14, "maxiter": 400, "maxcor": 20}
INFEASIBLE_LOSS = 1e30  # makes the line search backtrack
WHITENING_STEP = 0.3  # in sds
WHITENING_PASSES = 2  # the first finds the sd that the second steps by
MIN_WHITENING_CURVATURE = 0.3
ROUGH_INNOVATION_SD = 10.0
ROUGH_LOG_LOCAL_SCALE = 2.0
RESTART_GRADIENT_TOLERANCE = 0.3
MIN_STANDARDIZED_GROUPS = 1000  # so many determine a log scale far better than the default unit of 1
MIN_LOSS_DECREASE = 0.1  # smaller differences between modes are ignored


class Candidate(NamedTuple):
    """The end of a minimization, which has lowered the loss by `decrease`."""

    loss: float
    position: np.ndarray
    decrease: float


type ModeSearch = Generator[tuple[np.ndarray, float], Candidate, np.ndarray]


def build_marginal_transform(
    quadratic: Quadratic, prior: ModelPrior, values: Values, posterior_sd: Values
) -> HyperparameterTransform:
    """Return the transform of every hyperparameter that the marginal likelihood depends on."""
    for block in prior.blocks:
        if np.ndim(block.transform) == 1 and block.learned.sum() >= MIN_STANDARDIZED_GROUPS:
            posterior_sd = {get_scale_site(block.name): float(block.learned.sum()) ** -0.5} | posterior_sd
    for blocks in prior.correlated_blocks:
        if (group_count := prior.innovation_sizes[blocks.block_index]) >= MIN_STANDARDIZED_GROUPS:
            posterior_sd = dict.fromkeys(blocks.site_names, 2 * group_count**-0.5) | posterior_sd
    if quadratic.sigma is None:
        return build_transform(prior.get_hyperpriors(), values, posterior_sd)
    posterior_sd = posterior_sd | {"sigma": (2 * max(quadratic.total_weight, 1)) ** -0.5}
    return build_transform(prior.get_hyperpriors() | prior.parameters, values, posterior_sd)


def drop_coefficient_maps(prior: ModelPrior) -> ModelPrior:
    """Return the prior of the innovations themselves, so that padded priors share one compiled program."""
    blocks = tuple(replace(block, transform=np.ones(len(block.scale))) for block in prior.blocks)
    return replace(prior, blocks=blocks, parameters={})


def differentiate_loss(
    position: Array, transform: HyperparameterTransform, quadratic: Quadratic, prior: ModelPrior
) -> tuple[tuple[Array, tuple[Values, PriorMoments]], Array]:
    def compute_loss(position: Array) -> tuple[Array, tuple[Values, PriorMoments]]:
        values, log_prior = transform.constrain(position)
        return -log_prior - compute_log_marginal(quadratic, prior, values), (values, prior.compute_moments(values))

    return jax.value_and_grad(compute_loss, has_aux=True)(position)


_compute_loss_and_gradient = jit_with_options(differentiate_loss)


class MarginalLoss:
    """Minus the log marginal posterior of the hyperparameters, as a function of the position in `transform`."""

    def __init__(self, quadratic: Quadratic, prior: ModelPrior, transform: HyperparameterTransform):
        prior = drop_coefficient_maps(prior)
        if prefers_host(quadratic, prior):
            self._evaluate: Callable[[np.ndarray], Any] = HostLoss(transform, quadratic, prior).evaluate
        else:
            self._evaluate = bind_loss(_compute_loss_and_gradient, transform, quadratic, prior)

    def compute_value_and_gradient(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        (device_loss, _), device_gradient = self._evaluate(position)
        loss = float(device_loss)
        gradient = np.asarray(device_gradient)
        return (loss, gradient) if np.isfinite(loss + gradient.sum()) else (INFEASIBLE_LOSS, position)

    def differentiate(self, position: np.ndarray) -> tuple[np.ndarray, Values, PriorMoments]:
        """Return the gradient at `position`, the hyperparameters there, and the prior's moments under them."""
        (_, (values, moments)), gradient = self._evaluate(position)
        return jax.device_get((gradient, values, moments))

    def minimize(self, start: np.ndarray, gradient_tolerance: float) -> Candidate:
        from scipy.optimize import minimize

        initial_loss = self.compute_value_and_gradient(start)[0]
        if gradient_tolerance == np.inf:
            return Candidate(initial_loss, start, 0.0)
        options = LBFGS_OPTIONS | {"gtol": gradient_tolerance}
        result = minimize(self.compute_value_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        return Candidate(float(result.fun), result.x, initial_loss - result.fun)


def maximize_marginal_likelihood(
    quadratic: Quadratic, prior: ModelPrior, transform: HyperparameterTransform, gradient_tolerance: float
) -> tuple[Values, PriorMoments]:
    """Return the best hyperparameters, and the prior's moments under them."""
    loss = MarginalLoss(quadratic, prior, transform)
    search = search_modes(np.zeros(len(transform)), *build_rough_start(prior, transform), gradient_tolerance)
    request = next(search)
    try:
        while True:
            request = search.send(loss.minimize(*request))
    except StopIteration as stop:
        return loss.differentiate(stop.value)[1:]


def search_modes(
    origin: np.ndarray, rough_start: np.ndarray, curve_masks: list[np.ndarray], gradient_tolerance: float
) -> ModeSearch:
    """Yield the start and gradient tolerance of each minimization, receive its result, and return the best position."""
    best = yield origin, gradient_tolerance
    # If the origin was already a mode, then an earlier call has compared it with the rough one.
    if not curve_masks or best.decrease <= MIN_LOSS_DECREASE:
        return best.position
    start = np.where(np.any(curve_masks, axis=0), rough_start, best.position)
    rough = yield start, max(gradient_tolerance, RESTART_GRADIENT_TOLERANCE)
    combined, other = (best, rough) if best.loss <= rough.loss else (rough, best)
    for mask in curve_masks:  # take a curve's scales from the other mode if that lowers the loss
        if (candidate := (yield np.where(mask, other.position, combined.position), np.inf)).loss < combined.loss:
            combined = candidate
    if best.loss - combined.loss > MIN_LOSS_DECREASE:
        best = yield combined.position, gradient_tolerance
    return best.position


def build_rough_start(prior: ModelPrior, transform: HyperparameterTransform) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return a position at which every curve is barely penalized, and a mask of each curve's coordinates."""
    slices = transform.get_site_slices()
    shift = np.zeros(len(transform))
    curve_masks = []
    for block in prior.blocks:
        scale_site = get_scale_site(block.name)
        local_site = get_local_site(block.name)
        if scale_site not in slices or np.ndim(block.transform) < 2 or not block.learned.any():
            continue
        mask = np.zeros(len(transform), bool)
        mask[slices[scale_site]] = True
        innovation_sd = block.scale[block.learned][0] * transform.origin[scale_site]
        shift[slices[scale_site]] = np.log(ROUGH_INNOVATION_SD / innovation_sd)
        if local_site in slices:
            mask[slices[local_site]] = True
            shift[slices[local_site]] = ROUGH_LOG_LOCAL_SCALE - transform.origin[local_site]
        curve_masks.append(mask)
    return np.linalg.solve(transform.scale_matrix, shift), curve_masks


def whiten_hyperparameters(
    quadratic: Quadratic, prior: ModelPrior, transform: HyperparameterTransform
) -> HyperparameterTransform:
    """Return `transform`, standardized by the Hessian at its origin.

    The Hessian is a difference of gradients, which reuses the compiled gradient and averages over a finite step.
    Local scales are skipped, since their posterior is close to their prior and far from normal.
    """
    local_sites = {get_local_site(block.name) for block in prior.blocks}
    spans = [span for name, span in transform.get_site_slices().items() if name not in local_sites]
    if not spans:
        return transform
    index = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    steps = WHITENING_STEP * np.eye(len(transform))[index]
    arguments = jax.device_put((quadratic, drop_coefficient_maps(prior)))
    for _ in range(WHITENING_PASSES):
        device_transform = jax.device_put(transform)
        forward, backward = (
            np.array([_compute_loss_and_gradient(sign * step, device_transform, *arguments)[1] for step in steps])
            for sign in (1, -1)
        )
        hessian = (forward - backward)[:, index] / (2 * WHITENING_STEP)
        if not np.isfinite(hessian).all():
            break
        eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
        inverse_root = (eigenvectors / np.sqrt(np.maximum(eigenvalues, MIN_WHITENING_CURVATURE))) @ eigenvectors.T
        scale_matrix = transform.scale_matrix.copy()
        scale_matrix[:, index] = scale_matrix[:, index] @ inverse_root
        transform = replace(transform, scale_matrix=scale_matrix)
    return transform


def estimate_sigma(quadratic: Quadratic, prior: ModelPrior, scales: Values | None = None) -> float:
    """Return the REML sigma given any learned `scales`: the fixed point of sigma^2 = RSS / (n - edf), in NumPy."""
    moments = prior.compute_moments(scales or {})
    sigma = quadratic.sigma
    for _ in range(MAX_SIGMA_ITERATIONS):
        conditional = condition(quadratic, moments, quadratic.compute_variance_ratio({"sigma": sigma}))
        scaled_rss = max(quadratic.compute_scaled_rss(conditional.shift), MIN_RELATIVE_RSS * quadratic.scaled_rss)
        residual_df = max(quadratic.total_weight - conditional.compute_edf().sum(), MIN_RESIDUAL_DEGREES_OF_FREEDOM)
        previous_sigma = sigma
        sigma = max(quadratic.sigma * np.sqrt(scaled_rss / residual_df), MIN_RELATIVE_SIGMA * prior.outcome_scale)
        if abs(sigma / previous_sigma - 1) < SIGMA_TOLERANCE:
            break
    return float(clip_to_support(prior.parameters["sigma"], sigma, sigma * (2 * quadratic.total_weight) ** -0.5))
