"""The Gaussian family with fixed normal priors, reduced to the marginal posterior of sigma.

In the eigenbasis of the prior-scaled Gram matrix, with eigenvalues e and r = (sigma / sigma_0)^2, the coefficients are
independent given sigma, and integrating them out costs O(P): sum(log((e + r) / r) + q / (e + r)) / 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, Values, pad_array, pytree
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.inference.hyperparameters import HyperparameterTransform, build_transform
from jaxvcm.inference.laplace.quadratic import compute_variance_term
from jaxvcm.inference.laplace.reml import MIN_RELATIVE_SIGMA
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.inference.targets.base import Draw, ExactTarget, PreparedTarget
from jaxvcm.runtime.backend import Backend

SIZE_MULTIPLE = 64  # the spectrum is padded with zeros to a multiple of this, so that most fits share one program
FACTORS_PER_LOGARITHM = 4
EIGENVALUE_TOLERANCE = 1e-14  # relative to the largest


@pytree
class SpectralTarget(ExactTarget):
    transform: HyperparameterTransform
    eigenvalues: Array
    prior_quadratic_terms: Array  # q = eigenvalue * (least-squares estimate - prior mean)^2
    scaled_rss: Array
    total_weight: Array
    sigma: Array

    thinning = 4  # one-dimensional NUTS is autocorrelated, and its steps are nearly free
    needs_padded_innovations = False
    cpu_padding_slack = 256

    @classmethod
    def prepare(
        cls, problem: Problem, state: LaplaceState, group_priors: Sequence[ModelPrior], backend: Backend
    ) -> PreparedTarget:
        prior = problem.prior
        quadratic = state.quadratic.recenter(state.conditional.fixed_shift)
        sd = state.conditional.mask(state.conditional.sd)
        eigenvalues, eigenvectors = np.linalg.eigh(quadratic.gram.dense * sd * sd[:, None])
        is_identified = eigenvalues > EIGENVALUE_TOLERANCE * eigenvalues[-1]
        eigenvalues = np.where(is_identified, eigenvalues, 0)
        score = np.where(is_identified, (sd * quadratic.score) @ eigenvectors, 0)
        prior_mean = (state.conditional.prior_mean_offset / state.conditional.sd) @ eigenvectors
        least_squares = score / np.where(is_identified, eigenvalues, 1)
        # Data that are fitted exactly would otherwise send sigma to zero.
        min_rss = quadratic.total_weight * (MIN_RELATIVE_SIGMA * prior.outcome_scale / quadratic.sigma) ** 2
        residual_df = max(quadratic.total_weight - np.sum(eigenvalues / (eigenvalues + 1)), 1)
        max_size = int(np.max([other.innovation_sizes for other in group_priors], axis=0).sum())
        shape = (-(-max_size // SIZE_MULTIPLE) * SIZE_MULTIPLE,)
        target = cls(
            transform=build_transform(prior.parameters, state.hyperparameters, {"sigma": (2 * residual_df) ** -0.5}),
            eigenvalues=pad_array(eigenvalues, shape),
            prior_quadratic_terms=pad_array(eigenvalues * (least_squares - prior_mean) ** 2, shape),
            scaled_rss=max(quadratic.scaled_rss - score @ least_squares, min_rss),
            total_weight=quadratic.total_weight,
            sigma=quadratic.sigma,
        )
        return PreparedSpectralTarget(
            target=target,
            center=prior.coefficients(quadratic.expansion_point),
            unpadded_index=slice(None),
            sigma=quadratic.sigma,
            eigenvalues=eigenvalues,
            score=score,
            prior_mean=prior_mean,
            eigenvector_coefficients=prior.coefficients(eigenvectors.T * sd),
        )

    @property
    def is_small(self) -> bool:
        return True

    def compute_potential(self, position: Array) -> Array:
        hyperparameters, log_prior = self.transform.constrain(position)
        ratio = (hyperparameters["sigma"] / self.sigma) ** 2
        precision = self.eigenvalues + ratio
        factors = precision / (self.eigenvalues + 1)  # near 1, so several can share a logarithm, the costly operation
        products = reduce(jnp.multiply, jnp.split(factors, FACTORS_PER_LOGARITHM))
        log_determinant = jnp.sum(jnp.log(products)) - len(factors) * jnp.log(ratio)
        marginal_term = (log_determinant + jnp.sum(self.prior_quadratic_terms / precision)) / 2
        return marginal_term - compute_variance_term(self.total_weight, self.scaled_rss, ratio) - log_prior

    def decode(self, position: Array, noise: Array) -> Draw:
        return self.transform.constrain(position)[0], jnp.zeros(1)  # the host draws the coefficients


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedSpectralTarget(PreparedTarget):
    """The vectors are in the eigenbasis. `eigenvector_coefficients` has shape `(eigenvalues, coefficients)`."""

    sigma: float
    eigenvalues: np.ndarray
    score: np.ndarray
    prior_mean: np.ndarray
    eigenvector_coefficients: np.ndarray

    def compute_coefficients(
        self, hyperparameters: Values, deviations: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        sigma = hyperparameters["sigma"].astype(float)
        ratio = (sigma.reshape(-1, 1) / self.sigma) ** 2
        variance = 1 / (self.eigenvalues + ratio)
        draws = rng.standard_normal(variance.shape)
        draws *= np.sqrt(ratio * variance)
        draws += (self.score + ratio * self.prior_mean) * variance
        return self.center + (draws @ self.eigenvector_coefficients).reshape(*sigma.shape, -1)
