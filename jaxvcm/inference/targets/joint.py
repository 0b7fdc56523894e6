"""Any family: the joint posterior of the hyperparameters and whitened coefficients.

innovations = m(h) + L(h)'^-1 noise, where m and L L' are the mean and precision of the Laplace approximation given
the hyperparameters h. The approximation only reparameterizes, so the posterior is exact.
"""

from collections.abc import Sequence
from dataclasses import replace

from jaxvcm.core.arrays import Array, Values, pytree
from jaxvcm.core.priors import ModelPrior
from jaxvcm.core.problem import Problem
from jaxvcm.inference.hyperparameters import HyperparameterTransform, build_transform
from jaxvcm.inference.laplace.derivatives import recenter_rows
from jaxvcm.inference.laplace.quadratic import ConditionalGaussian, Quadratic, condition_on_hyperparameters
from jaxvcm.inference.laplace.state import LaplaceState
from jaxvcm.inference.likelihood import Likelihood, build_likelihood
from jaxvcm.inference.padding import pad_coefficients, pad_rows
from jaxvcm.inference.targets.base import Draw, ExactTarget, PreparedTarget, build_whitened_transform
from jaxvcm.runtime.backend import Backend

MAX_SMALL_ROWS = 256
MAX_SMALL_DIMENSION = 64


@pytree
class JointTarget(ExactTarget):
    """`fixed_conditional` is the reparameterization, if the prior has no hyperparameters."""

    transform: HyperparameterTransform
    quadratic: Quadratic
    prior: ModelPrior
    likelihood: Likelihood
    fixed_conditional: ConditionalGaussian | None

    @classmethod
    def prepare(
        cls, problem: Problem, state: LaplaceState, group_priors: Sequence[ModelPrior], backend: Backend
    ) -> PreparedTarget:
        prior = problem.prior
        center = prior.coefficients(state.quadratic.expansion_point)
        padded_prior, unpadded_index = pad_coefficients(prior, group_priors)
        family_transform = build_transform(prior.parameters, state.hyperparameters)
        family_transform = replace(family_transform, scale_matrix=state.parameter_root)
        target = cls(
            transform=build_whitened_transform(prior, state).concatenate(family_transform),
            quadratic=state.quadratic,
            prior=padded_prior,
            likelihood=build_centered_likelihood(problem, state, group_priors, backend),
            fixed_conditional=None if prior.get_hyperpriors() else state.conditional,
        )
        return PreparedTarget(target=target, center=center, unpadded_index=unpadded_index)

    @property
    def dimension(self) -> int:
        return len(self.transform) + self.quadratic.score.shape[-1]

    @property
    def row_count(self) -> int:
        return self.likelihood.data.y.shape[-1]

    @property
    def is_small(self) -> bool:
        has_few_values = self.row_count <= MAX_SMALL_ROWS and self.dimension <= MAX_SMALL_DIMENSION
        return has_few_values and self.fixed_conditional is not None and self.likelihood.data.family.is_builtin

    def compute_potential(self, position: Array) -> Array:
        hyperparameters, deviation, log_prior = self._constrain(position)
        return -log_prior - self.likelihood.log_prob(deviation, hyperparameters)

    def decode(self, position: Array, noise: Array) -> Draw:
        return self._constrain(position)[:2]

    def _constrain(self, position: Array) -> tuple[Values, Array, Array]:
        hyperparameters, log_hyperprior = self.transform.constrain(position[: len(self.transform)])
        conditional = self.fixed_conditional
        if conditional is None:
            conditional = condition_on_hyperparameters(self.quadratic, self.prior, hyperparameters)
        shift, log_prior = conditional.draw(position[len(self.transform) :])
        return hyperparameters, self.prior.coefficients(shift), log_hyperprior + log_prior


def build_centered_likelihood(
    problem: Problem, state: LaplaceState, group_priors: Sequence[ModelPrior], backend: Backend
) -> Likelihood:
    """Return the likelihood of the padded coefficients' deviations from the expansion point of `state`."""
    prior = problem.prior
    data = recenter_rows(problem.data, prior.coefficients(state.quadratic.expansion_point))
    likelihood = build_likelihood(pad_rows(data, prior, group_priors), backend)
    if backend.dtype == "float32":
        return likelihood.subtract_baseline({name: state.hyperparameters[name] for name in prior.parameters})
    return likelihood
