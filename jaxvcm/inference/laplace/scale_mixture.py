"""The posterior of the scale of a few groups' effects, by quadrature, and the coefficients' draws given that scale.

At the mode, rotate the effects over their prior sd so that they are independent, with posterior means m and variances
v. Multiplying the scale by exp(t) multiplies both by f = 1 / (1 + v (exp(-2 t) - 1)), and leaves the distribution of
the other coefficients given the effects unchanged. This is exact for a quadratic log-likelihood, given the other
hyperparameters.
"""

from dataclasses import dataclass

import numpy as np

from jaxvcm.core.priors import ModelPrior
from jaxvcm.inference.laplace.state import LaplaceState

MAX_GROUP_COUNT = 50  # with more, Student's t is within about 2% of the normal at the 97.5% quantile
LOG_RATIO_GRID = np.linspace(-8, 8, 1601)
MIN_VARIANCE = 1e-12


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaleMixture:
    """`name` is the scale's site, and `cdf` the posterior distribution function of t on `LOG_RATIO_GRID`.

    The rotated effects are `(coefficients[coefficient_index] - prior_mean) @ rotation`. `regression`, of shape
    `(groups, coefficients)`, holds the slopes of all coefficients on them.
    """

    name: str
    innovation_index: np.ndarray
    coefficient_index: np.ndarray
    prior_mean: np.ndarray
    rotation: np.ndarray
    regression: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    cdf: np.ndarray

    def compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the quantiles of t, the log of the scale over its value at the mode."""
        return np.interp(probabilities, self.cdf, LOG_RATIO_GRID)

    def transform_draws(self, coefficients: np.ndarray, log_ratios: np.ndarray) -> np.ndarray:
        """Map draws at the mode, of shape `(*log_ratios.shape, coefficients)`, to draws given t = `log_ratios`."""
        effects = (coefficients[..., self.coefficient_index] - self.prior_mean) @ self.rotation
        multiplier = _compute_multiplier(self.variances, log_ratios)
        change = (multiplier - 1) * self.means + (np.sqrt(multiplier) - 1) * (effects - self.means)
        return coefficients + change @ self.regression


def build_scale_mixtures(prior: ModelPrior, state: LaplaceState) -> tuple[ScaleMixture, ...]:
    """Return a mixture for each block of at most `MAX_GROUP_COUNT` independent effects with one learned scale."""
    conditional = state.conditional
    correlated_indices = {
        blocks.block_index + offset for blocks in prior.correlated_blocks for offset in range(len(blocks.labels))
    }
    mixtures = []
    for block_index, (block, span) in enumerate(prior.get_innovation_blocks()):
        sites = block.scale_model.get_hyperpriors(block.name)
        if block_index in correlated_indices or np.ndim(block.transform) == 2 or len(sites) != 1:
            continue
        ((name, site),) = sites.items()
        is_free = True if conditional.is_free is None else conditional.is_free[span]
        local_index = np.flatnonzero(block.penalized_mask & is_free)
        if site.shape() or not 0 < len(local_index) <= MAX_GROUP_COUNT:
            continue
        index = span.start + local_index
        sd = conditional.sd[index]
        selector = np.zeros((len(index), len(conditional.sd)))
        selector[np.arange(len(index)), index] = 1 / sd
        covariance = conditional.variance_ratio * conditional.solve(selector)
        variances, eigenvectors = np.linalg.eigh(covariance[:, index] / sd)
        variances = np.clip(variances, MIN_VARIANCE, 1)
        means = ((conditional.free_shift - conditional.prior_mean_offset)[index] / sd) @ eigenvectors
        scales = float(state.hyperparameters[name]) * np.exp(LOG_RATIO_GRID)
        log_prior = np.where(site.support(scales), site.log_prob(scales), -np.inf) + LOG_RATIO_GRID
        unit = np.broadcast_to(block.transform, block.loc.shape)[local_index]
        mixtures.append(
            ScaleMixture(
                name=name,
                innovation_index=index,
                coefficient_index=sum(prior.sizes[:block_index]) + local_index,
                prior_mean=unit * block.loc[local_index],
                rotation=eigenvectors / (unit * sd)[:, None],
                regression=prior.coefficients((eigenvectors / variances).T @ covariance),
                means=means,
                variances=variances,
                cdf=_compute_cdf(means, variances, log_prior),
            )
        )
    return tuple(mixtures)


def _compute_multiplier(variances: np.ndarray, log_ratios: np.ndarray) -> np.ndarray:
    """Return f, of shape `(*log_ratios.shape, groups)`."""
    return 1 / (1 + variances * np.expm1(-2 * log_ratios)[..., None])


def _compute_cdf(means: np.ndarray, variances: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
    multiplier = _compute_multiplier(variances, LOG_RATIO_GRID)
    penalty = np.expm1(-2 * LOG_RATIO_GRID) * (multiplier @ means**2)
    log_density = log_prior - len(means) * LOG_RATIO_GRID + (np.log(multiplier).sum(axis=1) - penalty) / 2
    density = np.exp(log_density - log_density.max())
    return (np.cumsum(density) - density / 2) / density.sum()
