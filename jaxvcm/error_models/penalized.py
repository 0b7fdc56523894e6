"""REML for one scale in each block, by the Fellner-Schall update (Wood and Fasiolo 2017).

It iterates scale^2 <- |u|^2 / edf over a block's learned innovations u, and sigma^2 <- RSS / (n - edf). It runs in
NumPy, so estimating an error model compiles nothing.
"""

from dataclasses import dataclass

import numpy as np

from jaxvcm.core.component_scales import ComponentScales
from jaxvcm.core.priors import ModelPrior, Prior, PriorMoments
from jaxvcm.inference.laplace.initialization import INITIAL_INNOVATION_SD
from jaxvcm.inference.laplace.quadratic import ConditionalGaussian, Quadratic, condition

MAX_ITERATIONS = 12
EDF_TOLERANCE = 0.03
MIN_BLOCK_EDF = 0.02  # a scale stops shrinking here, so that it can grow again
MAX_VARIANCE_STEP = 30
OVERRELAXATION = 1.5  # the plain update approaches a scale of zero slowly
MIN_RSS_FRACTION = 1e-12


@dataclass(frozen=True, eq=False, kw_only=True)
class PenalizedFit:
    """`conditional` is the posterior under `prior_sd` and `sigma`."""

    innovations: np.ndarray
    prior_sd: np.ndarray
    sigma: float
    edf: float
    conditional: ConditionalGaussian


def get_initial_prior_sd(prior: ModelPrior, learned_factor: float = 1.0) -> np.ndarray:
    learned_sd = learned_factor * INITIAL_INNOVATION_SD
    return np.concatenate([np.where(block.learned, learned_sd, block.scale) for block in prior.blocks])


def compute_log_evidence(quadratic: Quadratic, prior: ModelPrior, prior_sd: np.ndarray, sigma: float) -> float:
    """Return the log marginal likelihood, up to a constant. `quadratic` is at a sigma of 1."""
    conditional = condition(quadratic, PriorMoments(prior.loc, prior_sd), sigma**2)
    log_likelihood = (
        -quadratic.total_weight * np.log(sigma) - quadratic.compute_scaled_rss(conditional.shift) / 2 / sigma**2
    )
    return float(log_likelihood + conditional.compute_log_prior(conditional.free_shift))


def _split_by_scale(block: Prior) -> list[np.ndarray]:
    """Return the indices of the learned innovations that share each of the block's scales."""
    model = block.scale_model
    if isinstance(model, ComponentScales):
        return [np.flatnonzero(model.suffix_index == index) for index in range(len(model.suffixes))]
    return [np.flatnonzero(block.learned)]


def fit_penalized(quadratic: Quadratic, prior: ModelPrior, prior_sd: np.ndarray, sigma: float | None) -> PenalizedFit:
    """Start at `prior_sd` and `sigma`. `quadratic` is at a sigma of 1, where it stays if `sigma` is None."""
    loc = prior.loc
    learned_indices = [
        span.start + index for block, span in prior.get_innovation_blocks() for index in _split_by_scale(block)
    ]
    learns_sigma = sigma is not None
    sigma = sigma or 1.0
    previous_edf = np.inf
    for iteration in range(MAX_ITERATIONS + 1):
        conditional = condition(quadratic, PriorMoments(loc, prior_sd), sigma**2)
        innovations = quadratic.expansion_point + conditional.shift
        edf = conditional.compute_edf()
        if iteration == MAX_ITERATIONS or np.sum(np.abs(edf - previous_edf)) < EDF_TOLERANCE:
            break
        previous_edf = edf
        if learns_sigma:
            rss = max(quadratic.compute_scaled_rss(conditional.shift), MIN_RSS_FRACTION * quadratic.scaled_rss)
            sigma = float(np.sqrt(rss / max(quadratic.total_weight - edf.sum(), 1)))
        prior_sd = prior_sd.copy()
        for index in filter(len, learned_indices):
            block_edf = edf[index].sum()
            ratio = np.sum((innovations[index] / prior_sd[index]) ** 2) / max(block_edf, np.finfo(float).eps)
            if ratio > 1 or block_edf > MIN_BLOCK_EDF:
                power = OVERRELAXATION if block_edf < len(index) / 4 else 1.0
                prior_sd[index] *= np.clip(ratio**power, 1 / MAX_VARIANCE_STEP, MAX_VARIANCE_STEP) ** 0.5
    return PenalizedFit(
        innovations=innovations, prior_sd=prior_sd, sigma=sigma, edf=float(edf.sum()), conditional=conditional
    )
