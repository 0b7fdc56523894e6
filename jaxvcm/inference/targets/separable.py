"""A surrogate for the marginal posterior of learned scales, whose cost is linear in the number of terms.

With all other terms held at their modal scales, the marginal likelihood of one term's scales needs a factorization
of that term's Schur complement alone. The surrogate is the product of these marginals. A proposal adds coefficients
from their joint Gaussian conditional, which is exact for the Gaussian family and otherwise the Laplace approximation.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxvcm.core.arrays import Array, Values, pad_array, pytree
from jaxvcm.core.priors import ModelPrior, Prior
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.inference.laplace.quadratic import (
    MIN_PRIOR_SD,
    ConditionalGaussian,
    Quadratic,
    compute_log_marginal,
    compute_variance_term,
    condition,
    condition_on_hyperparameters,
    integrate_innovations,
)
from jaxvcm.inference.laplace.reml import MarginalLoss, build_marginal_transform
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.inference.likelihood import Likelihood
from jaxvcm.inference.targets.base import Draw, SurrogateTarget
from jaxvcm.inference.targets.collapsed import CollapsedTarget
from jaxvcm.inference.targets.joint import JointTarget
from jaxvcm.inference.targets.partition import partition_innovations
from jaxvcm.linalg.elimination import MAX_SMALL_SIZE, SmallGram
from jaxvcm.linalg.gram import Gram
from jaxvcm.runtime.backend import Backend
from jaxvcm.runtime.batching import map_leading_axis, stack_trees

MAX_GROUP_COUNT = 128  # a larger grouping factor is cheaper in the block-arrow factorization of the exact target
HALVED_INFORMATION = 40.0
MIN_DISPERSION_SHIFT = 0.4
DIFFERENCE_STEP = 1e-4
MIN_PRIOR_PRECISION = 0.5  # near that of the logarithm of a half-Cauchy variable


class Conditional(NamedTuple):
    hyperparameters: Values
    gaussian: ConditionalGaussian
    log_ratio: Array  # without the terms that depend on the coefficients


@pytree
class SeparableTarget(SurrogateTarget[Conditional]):
    """`terms` is each term's quadratic, stacked, and `term_index` its innovations' indices, of shape `(terms, size)`.

    `residual_weight` is the total weight minus the effective degrees of freedom outside the terms, and `residual_rss`
    the scaled residual sum of squares at the mode. `likelihood` is None for the Gaussian family. The family's
    parameters follow its mean over `typical_deviations`, of shape `(points, coefficients)`, or else its value at zero.
    """

    transform: HyperparameterTransform
    quadratic: Quadratic
    prior: ModelPrior
    likelihood: Likelihood | None
    terms: Quadratic
    term_index: Array
    residual_weight: Array
    residual_rss: Array
    typical_deviations: Array = None

    max_rejection_rates = (0.1, 0.25)

    @staticmethod
    def supports(prior: ModelPrior) -> bool:
        blocks = [block for block in prior.blocks if block.get_hyperpriors()]
        is_small = all(np.ndim(block.transform) == 2 or len(block.scale) <= MAX_GROUP_COUNT for block in blocks)
        return bool(blocks) and is_small and not (prior.has_non_gaussian_priors or prior.correlated_blocks)

    @classmethod
    def approximate(
        cls,
        target: CollapsedTarget | JointTarget,
        state: LaplaceState,
        backend: Backend,
        is_alone: bool,
        joins_terms: bool,
    ) -> Self:
        """`is_alone` lets the shape depend on the data, so it must be false for models that share a program."""
        at_mode = state.quadratic.recenter(state.conditional.shift)
        edf = state.conditional.mask(state.conditional.compute_edf())
        indices = partition_innovations(target.prior, state.conditional, may_split=is_alone)
        if joins_terms:
            indices = [np.sort(np.concatenate(indices))]
        shape = (max(map(len, indices)),)
        gram_type = SmallGram if backend.is_cpu and shape[0] <= MAX_SMALL_SIZE else Gram
        return cls(
            transform=_whiten_scales(target.transform, target.prior, state),
            quadratic=target.quadratic,
            prior=target.prior,
            likelihood=target.likelihood if isinstance(target, JointTarget) else None,
            terms=stack_trees([_build_term(at_mode, state, index, shape, gram_type) for index in indices]),
            term_index=np.stack([pad_array(index, shape, len(edf)) for index in indices]),
            residual_weight=at_mode.total_weight - np.delete(edf, np.concatenate(indices)).sum(),
            residual_rss=at_mode.scaled_rss,
            typical_deviations=_build_typical_deviations(target.prior, state, edf.sum()) if is_alone else None,
        )

    @property
    def has_small_potential(self) -> bool:
        reads_rows = self.likelihood is not None and bool(self.prior.parameters)
        return isinstance(self.terms.gram, SmallGram) and not reads_rows

    @property
    def noise_size(self) -> int:
        return self.quadratic.score.shape[-1]

    def compute_potential(self, position: Array) -> Array:
        hyperparameters, log_prior = self.transform.constrain(position)
        return -log_prior - self._compute_surrogate_log_marginal(hyperparameters)

    def condition(self, position: Array, potential: Array) -> Conditional:
        hyperparameters, log_prior = self.transform.constrain(position)
        gaussian = condition_on_hyperparameters(self.quadratic, self.prior, hyperparameters)
        return Conditional(
            hyperparameters=hyperparameters,
            gaussian=gaussian,
            log_ratio=log_prior + integrate_innovations(self.quadratic, gaussian) + potential,
        )

    def propose(self, conditional: Conditional, noise: Array) -> tuple[Draw, Array]:
        hyperparameters, gaussian, log_ratio = conditional
        shift = gaussian.draw(noise)[0]
        deviation = self.prior.coefficients(shift)
        if self.likelihood is not None:
            log_likelihood = self.likelihood.log_prob(deviation, hyperparameters)
            log_ratio += log_likelihood - self.quadratic.compute_log_likelihood_change(shift)
        return (hyperparameters, deviation), log_ratio

    def _compute_surrogate_log_marginal(self, hyperparameters: Values) -> Array:
        moments = self.prior.compute_moments(hyperparameters)

        def compute_term(term: Quadratic, index: Array) -> Array:
            loc, sd = (jnp.append(values, fill)[index] for values, fill in ((moments.loc, 0), (moments.sd, 1)))
            return compute_log_marginal(term, ModelPrior((Prior(None, loc, sd, None),), {}), hyperparameters)

        log_marginal = jnp.sum(map_leading_axis(compute_term, self.terms, self.term_index))
        if self.likelihood is None:
            ratio = self.quadratic.compute_variance_ratio(hyperparameters)
            return log_marginal + compute_variance_term(self.residual_weight, self.residual_rss, ratio)
        if self.typical_deviations is not None:
            compute_log_likelihood = jax.vmap(self.likelihood.log_prob, (0, None))
            log_marginal += jnp.mean(compute_log_likelihood(self.typical_deviations, hyperparameters))
        elif self.prior.parameters:  # the family's parameters, with the coefficients at their mode
            log_marginal += self.likelihood.log_prob(jnp.zeros(sum(self.prior.sizes)), hyperparameters)
        return log_marginal


def _build_typical_deviations(prior: ModelPrior, state: LaplaceState, edf: float) -> np.ndarray | None:
    """Return an antithetic pair of draws that lower the log-likelihood by edf / 2, as the posterior does on average.

    At the mode, a dispersion is too small by edf / sqrt(2 n) of its sds. Return None if that is negligible.
    """
    quadratic, conditional = state.quadratic, state.conditional
    is_negligible = edf / np.sqrt(2 * quadratic.total_weight) < MIN_DISPERSION_SHIFT
    if quadratic.sigma is not None or not prior.parameters or is_negligible:
        return None
    shift = conditional.mask(conditional.factor.solve_upper(np.random.default_rng(0).normal(size=len(conditional.sd))))
    shift *= np.sqrt(edf / (shift @ quadratic.gram.matvec(shift)))
    return prior.coefficients(conditional.shift + np.array([shift, -shift]))


def _build_term(
    at_mode: Quadratic, state: LaplaceState, index: np.ndarray, shape: tuple[int], gram_type: type[Gram]
) -> Quadratic:
    """Return the quadratic of the innovations at `index`, padded to `shape`, with all others integrated out."""
    selector = np.zeros((len(index), len(at_mode.score)))
    selector[np.arange(len(index)), index] = 1
    is_fixed = selector.any(axis=0)
    if state.moments.is_fixed is not None:
        is_fixed |= state.moments.is_fixed
    rows = at_mode.gram.matvec(selector)
    whitened = condition(at_mode, state.moments._replace(is_fixed=is_fixed)).whiten(rows)
    # Rounding can leave negative eigenvalues where the other terms explain a direction completely.
    eigenvalues, eigenvectors = np.linalg.eigh(rows[:, index] - whitened @ whitened.T)
    complement = (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T
    return replace(
        at_mode,
        gram=gram_type(pad_array(complement, shape + shape), np.zeros((0, 0, *shape)), np.zeros((0, 0, 0))),
        score=pad_array(at_mode.score[index], shape),
        expansion_point=pad_array(at_mode.expansion_point[index], shape),
        total_weight=0.0,
        scaled_rss=0.0,
    )


def _whiten_scales(
    transform: HyperparameterTransform, prior: ModelPrior, state: LaplaceState
) -> HyperparameterTransform:
    """Return `transform` with all scales standardized by their Fisher information, which couples global and local ones.

    The information of the innovations' log sds is 2 F * F, where F is the whitened hat matrix. Information
    well below `HALVED_INFORMATION` is discounted, since the likelihood of such a scale is flat toward zero.
    """
    names = sorted(prior.get_hyperpriors())
    marginal_transform = build_marginal_transform(state.quadratic, prior, state.hyperparameters, {})
    loss = MarginalLoss(state.quadratic, prior, marginal_transform)
    marginal_index, index = (
        np.concatenate([np.r_[each.get_site_slices()[name]] for name in names])
        for each in (marginal_transform, transform)
    )

    def evaluate(position: np.ndarray) -> np.ndarray:
        gradient, _, moments = loss.differentiate(position)
        return np.append(gradient[marginal_index], np.log(np.maximum(moments.sd, MIN_PRIOR_SD)))

    steps = DIFFERENCE_STEP * np.eye(len(marginal_transform))[marginal_index]
    differences = np.array([evaluate(step) for step in steps]) - evaluate(np.zeros(len(marginal_transform)))
    hessian, jacobian = np.hsplit(differences / DIFFERENCE_STEP, [len(index)])
    whitened = state.conditional.whiten(np.diag(1 / state.conditional.sd))
    information = 2 * jacobian @ (np.eye(len(whitened)) - whitened @ whitened.T) ** 2 @ jacobian.T
    prior_precision = np.maximum(np.diagonal(hessian - information) / 2, MIN_PRIOR_PRECISION)
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    information = (eigenvectors * eigenvalues**2 / (eigenvalues + HALVED_INFORMATION)) @ eigenvectors.T
    eigenvalues, eigenvectors = np.linalg.eigh(information + np.diag(prior_precision))
    scale_matrix = transform.scale_matrix.copy()
    scale_matrix[index] = scale_matrix[:, index] = 0
    scale_matrix[np.ix_(index, index)] = (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T
    return replace(transform, scale_matrix=scale_matrix)
