"""The log-likelihood as a quadratic in the innovations u, and the Gaussian posterior of u under it.

log L(u0 + d) = constant + g'd - d'Hd / 2. With the prior u ~ Normal(m, S), the posterior precision is H + S^-1, and
integrating u out gives the marginal likelihood of the hyperparameters (REML, if the fixed effects have flat priors).
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, Values, get_namespace, pytree
from jaxvcm.core.group_correlations import GroupMatrix
from jaxvcm.core.priors import ModelPrior, PriorMoments
from jaxvcm.linalg.cholesky import Cholesky
from jaxvcm.linalg.gram import Gram
from jaxvcm.linalg.precision import PriorPrecision, invert_correlations

MIN_PRIOR_SD = 1e-10  # keeps the precision finite in float32


@pytree
class Quadratic:
    """`gram` is H, `score` is g, and `expansion_point` is u0; the vectors have shape `(innovations,)`.

    For the Gaussian family it is exact at `sigma`, and `scaled_rss` is the residual sum of squares at u0 over
    sigma^2. For the others `sigma` is None.
    """

    gram: Gram
    score: Array
    expansion_point: Array
    total_weight: Array
    scaled_rss: Array = 0.0
    sigma: Array = None

    def compute_log_likelihood_change(self, shift: Array) -> Array:
        return shift @ (self.score - self.gram.matvec(shift) / 2)

    def compute_scaled_rss(self, shift: Array) -> Array:
        return self.scaled_rss - 2 * self.compute_log_likelihood_change(shift)

    def compute_variance_ratio(self, hyperparameters: Values) -> Array:
        return 1.0 if self.sigma is None else (hyperparameters["sigma"] / self.sigma) ** 2

    def recenter(self, shift: Array) -> Quadratic:
        return replace(
            self,
            score=self.score - self.gram.matvec(shift),
            expansion_point=self.expansion_point + shift,
            scaled_rss=self.compute_scaled_rss(shift),
        )

    def replace_sigma(self, sigma: float) -> Quadratic:
        ratio = self.compute_variance_ratio({"sigma": sigma})
        gram = self.gram.scale(1 / ratio)
        return replace(self, gram=gram, score=self.score / ratio, scaled_rss=self.scaled_rss / ratio, sigma=sigma)


def compute_variance_term(total_weight: Array, scaled_rss: Array, variance_ratio: Array) -> Array:
    """Return the change of a Gaussian log-likelihood as its variance is scaled, with no cancellation in float32."""
    log_ratio = jnp.log(variance_ratio)
    return -(total_weight * log_ratio + scaled_rss * jnp.expm1(-log_ratio)) / 2


@pytree
class ConditionalGaussian:
    """The posterior of the innovations given the hyperparameters, as a shift from the expansion point.

    `fixed_shift` moves the fixed innovations to their values. In `factor` and `sd` each of those is replaced by an
    independent standard normal variable, which `is_free` (None if all are free) removes from every result.
    """

    fixed_shift: Array
    free_shift: Array
    prior_mean_offset: Array  # the prior mean, relative to the expansion point plus `fixed_shift`
    sd: Array
    variance_ratio: Array
    factor: Cholesky
    is_free: Array
    inverse_correlations: tuple[GroupMatrix, ...] = ()

    @property
    def prior_precision(self) -> PriorPrecision:
        return PriorPrecision(self.sd**-2.0, self.inverse_correlations)

    @property
    def shift(self) -> Array:
        return self.fixed_shift + self.free_shift

    def mask(self, vector: Array) -> Array:
        return vector if self.is_free is None else vector * self.is_free

    def solve(self, vector: Array) -> Array:
        return self.factor.solve(self.mask(vector))

    def whiten(self, vector: Array) -> Array:
        return self.factor.whiten(self.mask(vector))

    def draw(self, noise: Array) -> tuple[Array, Array]:
        """Map standard normal `noise` to a shift. Return it, and its log prior density with the map's Jacobian."""
        noise_scale = get_namespace(self.variance_ratio, noise).sqrt(self.variance_ratio)
        free_shift = self.free_shift + noise_scale * self.factor.solve_upper(noise)
        return self.fixed_shift + self.mask(free_shift), self.compute_log_prior(free_shift)

    def compute_log_prior(self, free_shift: Array) -> Array:
        xp = get_namespace(self, free_shift)
        log_volume = len(self.sd) * xp.log(self.variance_ratio) - self.factor.log_determinant
        for inverse in self.inverse_correlations:
            log_volume = log_volume + inverse.group_count * xp.linalg.slogdet(inverse.matrix)[1]
        return log_volume / 2 - self.compute_penalty(free_shift) - xp.sum(xp.log(self.sd))

    def compute_penalty(self, free_shift: Array) -> Array:
        standardized = product = (free_shift - self.prior_mean_offset) / self.sd
        for inverse in self.inverse_correlations:
            product = inverse.multiply(product)
        return (standardized * product).sum() / 2

    def compute_edf(self) -> np.ndarray:
        """Return each innovation's effective degrees of freedom: the fraction of its precision due to the data."""
        whitened = self.prior_precision.whiten(self.factor.compute_compressed_root())
        return 1 - self.variance_ratio * np.einsum("ij,ij->j", whitened, whitened)


def condition(quadratic: Quadratic, moments: PriorMoments, variance_ratio: Array = 1.0) -> ConditionalGaussian:
    xp = get_namespace(quadratic, moments, variance_ratio)
    sd = xp.maximum(moments.sd, MIN_PRIOR_SD)
    prior_mean_offset = moments.loc - quadratic.expansion_point
    fixed_shift = xp.zeros_like(prior_mean_offset)
    gram = quadratic.gram
    score = quadratic.score
    is_free = None
    if moments.is_fixed is not None:
        is_free = ~moments.is_fixed
        fixed_shift = xp.where(is_free, 0, prior_mean_offset)
        prior_mean_offset = xp.where(is_free, prior_mean_offset, 0)
        sd = xp.where(is_free, sd, 1)
        score = xp.where(is_free, score - gram.matvec(fixed_shift), 0)
        gram = gram.mask(is_free)
    diagonal = variance_ratio * xp.exp(-2 * xp.log(sd))  # the derivative of 1 / sd**2 overflows float32
    precision = PriorPrecision(diagonal, invert_correlations(moments.correlations, is_free))
    factor = precision.factorize_sum(gram)
    return ConditionalGaussian(
        fixed_shift=fixed_shift,
        free_shift=factor.solve(score + precision.multiply(prior_mean_offset)),
        prior_mean_offset=prior_mean_offset,
        sd=sd,
        variance_ratio=variance_ratio,
        factor=factor,
        is_free=is_free,
        inverse_correlations=precision.inverse_correlations,
    )


def condition_on_hyperparameters(quadratic: Quadratic, prior: ModelPrior, values: Values) -> ConditionalGaussian:
    return condition(quadratic, prior.compute_moments(values), quadratic.compute_variance_ratio(values))


def compute_log_marginal(quadratic: Quadratic, prior: ModelPrior, hyperparameters: Values) -> Array:
    """Return the log-likelihood of `hyperparameters` with the innovations integrated out, up to a constant."""
    return integrate_innovations(quadratic, condition_on_hyperparameters(quadratic, prior, hyperparameters))


def integrate_innovations(quadratic: Quadratic, conditional: ConditionalGaussian) -> Array:
    """Return `compute_log_marginal` at the hyperparameters of `conditional`, with no further factorization."""
    free_shift = jax.lax.stop_gradient(conditional.free_shift)  # valid at a maximum, by the envelope theorem
    ratio = conditional.variance_ratio
    fit_term = quadratic.compute_log_likelihood_change(conditional.fixed_shift + free_shift) / ratio
    variance_term = compute_variance_term(quadratic.total_weight, quadratic.scaled_rss, ratio)
    return variance_term + fit_term + conditional.compute_log_prior(free_shift)
