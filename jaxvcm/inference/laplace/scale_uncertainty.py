"""The covariance that the uncertainty of the learned scales adds to the coefficients (Wood, Pya and Saefken 2016).

Let s be the log prior sds of the innovations, with covariance S from the Hessian of their log marginal posterior. Let
P be the prior precision, V the posterior covariance given s, and r the posterior mean minus the prior mean. Expanding
the posterior mean and a square root of V to first order in s adds

    V P ((4 r r' + V) * S) P V,

where * is the elementwise product. With few groups that expansion has tails that are too light, so draws integrate
over the scale of their effects instead: see `ScaleMixture`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxvcm.core.arrays import Values
from jaxvcm.core.priors import ModelPrior
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.inference.laplace.quadratic import MIN_PRIOR_SD, ConditionalGaussian
from jaxvcm.inference.laplace.reml import MarginalLoss, build_marginal_transform
from jaxvcm.inference.laplace.scale_mixture import ScaleMixture, build_scale_mixtures
from jaxvcm.inference.laplace.state import LaplaceState

DIFFERENCE_STEP = 1e-3
MIN_CURVATURE = 0.1  # the marginal likelihood is flat in the log of a scale that is near zero
MIN_RELATIVE_EIGENVALUE = 1e-10


@dataclass(frozen=True, eq=False)
class ScaleUncertainty:
    """`factor` has shape `(coefficients, rank)`, and `factor @ factor.T` is the added covariance.

    `log_scale_errors` maps each scale to the standard error of its logarithm, and a correlation to that of its atanh.
    Draws use `mixtures`, and `draw_factor`, which is `factor` without the scales of those.
    """

    factor: np.ndarray
    log_scale_errors: dict[str, float]
    draw_factor: np.ndarray
    mixtures: tuple[ScaleMixture, ...] = ()

    def __iter__(self) -> Iterator[Any]:
        """Unpack to `factor` and `log_scale_errors`, which describe a point estimate."""
        return iter((self.factor, self.log_scale_errors))


def compute_scale_uncertainty(
    prior: ModelPrior, state: LaplaceState, is_point_estimate: bool = False
) -> ScaleUncertainty:
    """Return the correction at the mode `state`, which was found under `prior`. Call it in float64.

    If `is_point_estimate`, the term in V is omitted for group effects, whose caller uses Student's t instead. Only then
    are correlations in `log_scale_errors`, since draws sample them.
    """
    site_names = list(prior.drop_non_gaussian_priors().get_hyperpriors())
    if not site_names:
        factor = np.zeros((sum(prior.sizes), 0))
        return ScaleUncertainty(factor, {}, factor)
    transform = build_marginal_transform(state.quadratic, prior, state.hyperparameters, state.parameters.posterior_sd)
    scale_names = [
        name
        for block in prior.blocks
        for name, site in block.scale_model.get_hyperpriors(block.name).items()
        if not site.shape()
    ]
    correlation_names = [name for blocks in prior.correlated_blocks for name in blocks.names if is_point_estimate]
    names = [*scale_names, *correlation_names]

    def unconstrain(values: Values) -> np.ndarray:
        values = prior.report_correlations(values)
        correlations = [values[name] for name in correlation_names]
        return np.append(np.log([values[name] for name in scale_names]), np.arctanh(correlations))

    loss = MarginalLoss(state.quadratic, prior, transform)
    root = _compute_log_scale_root(loss, transform, site_names, unconstrain)
    errors = dict(zip(names, np.linalg.norm(root[:, : len(names)], axis=0).tolist()))
    log_sd_root = root[:, len(names) :]
    factor = _compute_factor(prior, state.conditional, log_sd_root, is_point_estimate)
    mixtures = () if is_point_estimate else build_scale_mixtures(prior, state)
    if not mixtures:
        return ScaleUncertainty(factor, errors, factor)
    log_sd_root[:, np.concatenate([mixture.innovation_index for mixture in mixtures])] = 0
    return ScaleUncertainty(factor, errors, _compute_factor(prior, state.conditional, log_sd_root, False), mixtures)


def _compute_factor(
    prior: ModelPrior, conditional: ConditionalGaussian, log_sd_root: np.ndarray, is_point_estimate: bool
) -> np.ndarray:
    """Return a root of the added covariance, given a root of S in shape `(rank, innovations)`."""
    deviations = conditional.free_shift - conditional.prior_mean_offset
    precision = conditional.prior_precision
    mean_directions = log_sd_root * precision.multiply(deviations) + precision.multiply(log_sd_root * deviations)
    # The term in V is omitted for the largest grouping factor, where it is small and its cost would be cubic.
    dense_count = sum(prior.innovation_sizes[: len(prior.blocks) - prior.block_diagonal_term_count])
    is_widened = np.repeat(
        [not is_point_estimate or np.ndim(block.transform) == 2 for block in prior.blocks], prior.innovation_sizes
    )
    root_directions = _compute_root_directions(conditional, (log_sd_root * is_widened)[:, :dense_count])
    directions = np.vstack([mean_directions, root_directions])
    return prior.coefficients(conditional.solve(directions)).T


def _compute_log_scale_root(
    loss: MarginalLoss,
    transform: HyperparameterTransform,
    site_names: list[str],
    unconstrain: Callable[[Values], np.ndarray],
) -> np.ndarray:
    """Return R, with R'R the covariance of what `unconstrain` returns for the hyperparameters, followed by s.

    Derivatives are forward differences in the sites `site_names`, which reuse the compiled gradient.
    """
    slices = transform.get_site_slices()
    # With small groups, their scale is confounded with sigma.
    index = np.concatenate([np.r_[slices[name]] for name in (*site_names, "sigma") if name in slices])

    def evaluate(position: np.ndarray) -> np.ndarray:
        gradient, values, moments = loss.differentiate(position)
        log_sd = np.log(np.maximum(moments.sd, MIN_PRIOR_SD))
        return np.concatenate([gradient[index], unconstrain(values), log_sd])

    steps = DIFFERENCE_STEP * np.eye(len(transform))[index]
    derivatives = (np.array([evaluate(step) for step in steps]) - evaluate(np.zeros(len(transform)))) / DIFFERENCE_STEP
    hessian, jacobian = np.hsplit(derivatives, [len(index)])
    units = np.diagonal(transform.scale_matrix)[index]  # `MIN_CURVATURE` applies on the log scale itself
    eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2 / np.outer(units, units))
    return (eigenvectors / np.sqrt(np.maximum(eigenvalues, MIN_CURVATURE))).T @ (jacobian / units[:, None])


def _compute_root_directions(conditional: ConditionalGaussian, log_sd_root: np.ndarray) -> np.ndarray:
    """Return D, of shape `(rank, innovations)`, with D'D = P (V * S) P on the innovations in `log_sd_root`."""
    index = np.flatnonzero(log_sd_root.any(axis=0))
    selector = np.zeros((len(index), len(conditional.sd)))
    selector[np.arange(len(index)), index] = 1 / conditional.sd[index]
    whitened = conditional.whiten(selector)
    log_sd_covariance = log_sd_root[:, index].T @ log_sd_root[:, index]
    eigenvalues, eigenvectors = np.linalg.eigh(whitened @ whitened.T * log_sd_covariance)
    is_kept = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues.max(initial=0)
    return (eigenvectors[:, is_kept] * np.sqrt(eigenvalues[is_kept])).T @ selector
