"""The Gaussian family with learned scales: a collapsed sampler.

U(x) = -log p(hyperparameters) - log marginal likelihood. Each draw's coefficients come from their exact conditional.
"""

from collections.abc import Sequence

from jaxvcm.core.arrays import Array, pytree
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.inference.hyperparameters import HyperparameterTransform
from jaxvcm.inference.laplace.quadratic import Quadratic, compute_log_marginal, condition_on_hyperparameters
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.inference.padding import pad_coefficients
from jaxvcm.inference.targets.base import Draw, ExactTarget, PreparedTarget, build_whitened_transform
from jaxvcm.runtime.backend import Backend


@pytree
class CollapsedTarget(ExactTarget):
    transform: HyperparameterTransform
    quadratic: Quadratic
    prior: ModelPrior

    @classmethod
    def prepare(
        cls, problem: Problem, state: LaplaceState, group_priors: Sequence[ModelPrior], backend: Backend
    ) -> PreparedTarget:
        padded_prior, unpadded_index = pad_coefficients(problem.prior, group_priors)
        return PreparedTarget(
            target=cls(build_whitened_transform(problem.prior, state), state.quadratic, padded_prior),
            center=problem.prior.coefficients(state.quadratic.expansion_point),
            unpadded_index=unpadded_index,
        )

    @property
    def noise_size(self) -> int:
        return self.quadratic.score.shape[-1]

    def compute_potential(self, position: Array) -> Array:
        hyperparameters, log_prior = self.transform.constrain(position)
        return -log_prior - compute_log_marginal(self.quadratic, self.prior, hyperparameters)

    def decode(self, position: Array, noise: Array) -> Draw:
        hyperparameters = self.transform.constrain(position)[0]
        shift = condition_on_hyperparameters(self.quadratic, self.prior, hyperparameters).draw(noise)[0]
        return hyperparameters, self.prior.coefficients(shift)
